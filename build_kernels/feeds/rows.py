"""Keys or values gathered row by row, for pages too small for TMA's boxes and for keys that are picked one by one.

Each lane finds where one row lies. Then eight lanes at a time copy a line of a row. What is not used arrives as zeros.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from cutlass import Boolean, Int32, Int64

from build_kernels.attention.arguments import Cache
from build_kernels.attention.picks import NO_KEY, Picks
from build_kernels.attention.work import Work
from build_kernels.device.memory import Array, copy_chunk
from build_kernels.device.pipeline import Cursor
from build_kernels.device.shared import LINE, Tile
from build_kernels.device.threads import WARP, address_from_lane, from_lane, lane_index, votes
from build_kernels.device.tracing import Pointer, Registers, either, pinned, where
from build_kernels.feeds.pages import is_stray, is_used, look_up, mark_corrupt
from fmha_runtime.dtypes import ITEM_BYTES

CHUNK = 16
LINE_LANES = LINE // CHUNK
ROWS_AT_ONCE = WARP // LINE_LANES


@dataclass(frozen=True)
class RowSource:
    array: Array
    row_bytes: Int32

    def locate(self, cache: Cache, work: Work, key: Int32, page: Int32, first_byte: int = 0) -> tuple[Pointer, Boolean]:
        """The address of a key's row, and whether it may be read."""
        is_paged = cache.page_table != 0
        batch = where(is_paged, page, work.k_batch)
        row = where(is_paged, cache.page_size.remainder(key), work.k_row + key)
        return self.array.at(batch, row, work.kv_head) + first_byte, (key >= 0) & ~(is_paged & is_stray(cache, page))


@dataclass(frozen=True)
class Gathering:
    is_on: Int32
    k: RowSource
    v: RowSource


class Gatherer:
    def __init__(
        self,
        tile: Tile,
        source: RowSource,
        first_column: int,
        cache: Cache,
        picks: Picks | None,
        spare_registers: int,
        checks: bool,
    ) -> None:
        self._tile, self._source, self._cache, self._picks, self._checks = tile, source, cache, picks, checks
        self._first_byte = first_column * ITEM_BYTES[tile.dtype]
        self._firsts = range(0, tile.rows, WARP)
        self.lookups, self.is_frugal = len(self._firsts), len(self._firsts) > spare_registers

    def look_up(self, work: Work, first_key: Int32) -> list[Int32]:
        cache = self._cache
        return [look_up(cache, work, key, (key >= 0) & (cache.page_table != 0)) for key in self._keys(work, first_key)]

    def fetch(self, cursor: Cursor, slot: Int32, work: Work, first_key: Int32, pages: Sequence[Int32]) -> None:
        cache, keys = self._cache, self._keys(work, first_key, slot if self._checks else None)
        stage = cursor.next_free()
        if self._checks:
            strays = [(key >= 0) & is_stray(cache, page) for key, page in zip(keys, pages, strict=True)]
            mark_corrupt(slot, (cache.page_table != 0) & reduce(operator.or_, strays))
        for first, key, page in zip(self._firsts, keys, pages, strict=True):
            self._copy(
                self._tile.at(stage.address), first, *self._source.locate(cache, work, key, page, self._first_byte)
            )
        stage.full.arrive_after_copies()

    def _keys(self, work: Work, first_key: Int32, slot: Int32 | None = None) -> list[Int32]:
        """The position of the key in each of this lane's rows, or NO_KEY. Given a `slot`, it checks those listed."""
        picks, rows = self._picks, [first + lane_index() for first in self._firsts]
        consecutive = [
            where(is_used(self._cache, work, first_key, row, self._tile.rows), first_key + row, NO_KEY) for row in rows
        ]
        if not picks:
            return consecutive
        keys = Registers(len(rows), Int32)

        def picked() -> None:
            listed = picks.read(work, first_key, self._tile.rows)
            keys.assign(where(picks.shows(work, key), key, NO_KEY) for key in listed)
            if slot is not None:
                mark_corrupt(slot, reduce(operator.or_, (key >= work.length for key in listed)))

        either(picks.are_given, picked, lambda: keys.assign(consecutive))
        return list(keys)

    def _copy(self, tile: Tile, first: int, address: Pointer, exists: Boolean) -> None:
        """Copies the lanes' rows to those of the tile from `first` on."""
        lane = lane_index()
        if self.is_frugal:  # or what follows from it is held in registers all along
            (lane,) = pinned([lane])
        own_row, chunk = lane >> 3, lane & (LINE_LANES - 1)
        existing = votes(exists) >> own_row
        width = self._source.row_bytes - self._first_byte - chunk * CHUNK
        # The shuffle hides that a part of the sum is uniform, of which the assembler makes an illegal instruction.
        first_target = from_lane(tile.chunk(own_row, chunk), lane)
        for row in range(0, min(WARP, tile.rows - first), ROWS_AT_ONCE):
            source = address_from_lane(address, row + own_row) + Int64(chunk * CHUNK)
            target = (first_target ^ row % 8 * CHUNK) + (first + row) * LINE  # as the swizzle has it
            for panel in range(tile.panels):
                is_blank = (existing & (1 << row) == 0) | (width <= panel * LINE)
                copy_chunk(target + panel * tile.panel_bytes, source + panel * LINE, is_blank, self._cache.policy)
