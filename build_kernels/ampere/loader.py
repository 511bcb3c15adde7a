"""How the forward kernel's queries, keys and values get into shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int32

from build_kernels.attention.arguments import ForwardArguments
from build_kernels.attention.lists import Lists
from build_kernels.attention.picks import NO_KEY
from build_kernels.attention.results import is_owned
from build_kernels.attention.work import Packing, Place, Work, tile_at
from build_kernels.device.memory import load_words, store
from build_kernels.device.shared import SharedMemory, Tile
from build_kernels.device.threads import WARP, lane_index, thread_index
from build_kernels.device.tracing import Value, Variable, afresh, either, when, where
from build_kernels.feeds.chunks import Copier, Ring, commit, land
from build_kernels.feeds.pages import is_stray, is_used, look_up, mark_corrupt
from build_kernels.feeds.rows import RowSource


@dataclass(frozen=True)
class AmpereArguments(ForwardArguments):
    q_rows: RowSource
    k_rows: RowSource
    v_rows: RowSource


class PlaceTable:
    """The token and the head of each of a group's rows. In registers they would crowd the tiles out."""

    def __init__(self, memory: SharedMemory) -> None:
        self._memory, self._offset = memory, memory.reserve(8 * WARP)

    def fill(self, packing: Packing) -> None:
        place = packing.place(0, lane_index())
        store(self._address(lane_index()), [place.token, place.head], only_if=thread_index() < WARP)

    def place(self, packing: Packing, group: Value, row: Int32) -> Place:
        token, head = load_words(self._address(row), 2)
        return Place(group * packing.group_tokens + token, head, token < packing.group_tokens)

    def _address(self, row: Int32) -> Int32:
        return self._memory.address(self._offset + 8 * row)


@dataclass(frozen=True)
class Places(Sequence[Place]):
    """Of a thread's rows, each read from the table wherever it is used."""

    table: PlaceTable
    packing: Packing
    group: Value
    rows: int

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: Any) -> Any:
        return self.table.place(self.packing, self.group, (afresh(lane_index()) >> 2) + 8 * range(self.rows)[index])


class Loader:
    """Tiles of keys and of values take turns, each a group of copies. A stage is refilled as soon as it is free."""

    def __init__(
        self,
        arguments: AmpereArguments,
        copier: Copier,
        slot: Int32,
        keys: Ring,
        values: Ring,
        pivots: bool,
        lists: Lists | None,
    ) -> None:
        self._arguments, self._copier, self._slot, self._pivots = arguments, copier, slot, pivots
        self._keys, self._values, self._lists = keys, values, lists
        self._page = Variable(self._look_up(0))
        """Of this lane's row in the next tiles."""

    def begin(self, queries: Tile, table: PlaceTable, group_rows: int) -> None:
        work, row, source = Work.read(self._slot), self._copier.lane_row(), self._arguments.q_rows
        place = table.place(self._arguments.packing, row // group_rows, row % group_rows)
        address = source.array.at(work.q_batch, work.q_row + place.token, work.head + place.head)
        self._copier.start(queries, self._copier.deal(queries, (address, is_owned(work, place))), source.row_bytes)
        for step in range(self._keys.stages):
            self._fetch(step, is_keys=True)
            if step + 1 < self._keys.stages:
                self._fetch(step, is_keys=False)

    def land(self) -> None:
        """The earliest tile that is on its way. The queries come with the first."""
        land(later=2 * self._keys.stages - 2)

    def keys(self, step: Int32) -> Tile:
        self.land()
        self._fetch(step + (self._keys.stages - 1), is_keys=False)
        return self._keys[step]

    def values(self, step: Int32) -> Tile:
        self.land()
        self._fetch(step + self._keys.stages, is_keys=True)
        return self._values[step]

    def start(self, work: Work, step: Value) -> Int32:
        """Of a step's tile, counted from the work's first key."""
        is_in_order = not (self._pivots or self._lists)
        return (step if is_in_order else tile_at(step, work.pivot, work.tiles, self._lists)) * self._keys.tile.rows

    def _fetch(self, step: Value, *, is_keys: bool) -> None:
        arguments, cache, work = self._arguments, self._arguments.cache, Work.read(self._slot)
        tile, source = (self._keys[step], arguments.k_rows) if is_keys else (self._values[step], arguments.v_rows)

        def contiguous() -> None:
            first = work.first_key + self.start(work, step)
            self._copier.start_run(tile, source, (work.k_batch, work.k_row + first, work.kv_head), work.length - first)

        def paged() -> None:
            key, page = self._key(work, step), self._page.value
            self._copier.start(tile, self._copier.deal(tile, source.locate(cache, work, key, page)), source.row_bytes)
            if is_keys:
                mark_corrupt(self._slot, (key >= 0) & is_stray(cache, page))
            else:
                self._page.value = self._look_up(step + 1)

        with when(work.tiles > step):
            either(cache.page_table == 0, contiguous, paged)
        commit()

    def _key(self, work: Work, step: Value) -> Int32:
        """The position of that in this lane's row, or NO_KEY."""
        first, row = work.first_key + self.start(work, step), self._copier.lane_row()
        return where(is_used(self._arguments.cache, work, first, row, self._keys.tile.rows), first + row, NO_KEY)

    def _look_up(self, step: Value) -> Int32:
        cache, work = self._arguments.cache, Work.read(self._slot)
        key = self._key(work, step)
        return look_up(cache, work, key, (key >= 0) & (cache.page_table != 0) & (work.tiles > step))
