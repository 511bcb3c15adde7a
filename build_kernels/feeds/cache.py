"""The warps that fetch keys and values for each piece of work in the queue, in boxes or by rows as a launch says."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from typing import Protocol

from cutlass import Boolean, Int32

from build_kernels.attention.arguments import Cache
from build_kernels.attention.lists import Lists
from build_kernels.attention.picks import Picks
from build_kernels.attention.work import Work, tile_at
from build_kernels.device.pipeline import Cursor, Ring, Signal, Stage
from build_kernels.device.queue import Queue
from build_kernels.device.shared import SharedMemory, Tile, publish_to_async_units
from build_kernels.device.threads import sync_warp
from build_kernels.device.tma import TensorMap
from build_kernels.device.tracing import Registers, Value, Variable, either, loop, minimum, repeat
from build_kernels.feeds.boxes import Boxes
from build_kernels.feeds.rows import Gatherer, Gathering, RowSource


class Feed(Protocol):
    """The last link of the chain that brings a cache to the tensor cores."""

    tile: Tile
    ring: Ring


class CacheLoader:
    """Fetches a cache's columns from `first_column` on.

    The one that `leads` checks the pages, and tells the scheduler when the work is running low. One that `clears` junk
    feeds values. One that `prefetches` brings boxes that other blocks read too into L2, while it waits for a stage.
    """

    def __init__(
        self,
        memory: SharedMemory,
        tile: Tile,
        stages: int,
        readers: int,
        *,
        leads: bool,
        clears: bool,
        prefetches: bool,
        spare_registers: int,
        first_column: int,
    ) -> None:
        self.tile, self._first_column, self._leads = tile, first_column, leads
        self._prefetches, self._spare_registers = prefetches, spare_registers
        self.ring = self.gathered_ring = Ring(memory, stages, tile.bytes, readers=readers)
        self._delivered = Signal(memory) if clears else None

    def boxes(self, source: TensorMap) -> TensorMap:
        return replace(source, first_column=self._first_column)

    def run(
        self,
        queue: Queue,
        cache: Cache,
        gathering: Gathering,
        boxes: TensorMap,
        rows: RowSource,
        picks: Picks | None,
        lists: Lists | None,
    ) -> None:
        self._lists = lists

        def by_rows() -> None:
            gatherer = Gatherer(self.tile, rows, self._first_column, cache, picks, self._spare_registers, self._leads)
            self._each_tile(queue, self.gathered_ring, gatherer)

        def in_boxes() -> None:
            source = self.boxes(boxes)
            fetcher = Boxes(self.tile, source, cache, self._delivered, checks=self._leads, prefetches=self._prefetches)
            self._each_tile(queue, self.ring, fetcher)

        either(gathering.is_on != 0, by_rows, in_boxes)

    def _each_tile(self, queue: Queue, ring: Ring, fetcher: Boxes | Gatherer) -> None:
        cursor, walk = Cursor(ring), self._frugally if fetcher.is_frugal else self._looking_ahead
        for slot, _ in queue.slots():
            for work, index, pages in walk(fetcher, slot):
                if self._leads:
                    queue.report_progress(index, work.tiles)
                fetcher.fetch(cursor, slot, work, self._first_key(work, index), pages)

    def _looking_ahead(self, fetcher: Boxes | Gatherer, slot: Int32) -> Iterator[tuple[Work, Int32, list[Int32]]]:
        """Looks each tile's pages up while the tile before is fetched."""
        work, ahead = Work.read(slot), Registers(fetcher.lookups, Int32)
        ahead.assign(fetcher.look_up(work, self._first_key(work, 0)))
        for index in loop(0, work.tiles):
            pages = list(ahead)
            ahead.assign(fetcher.look_up(work, self._first_key(work, minimum(index + 1, work.tiles - 1))))
            yield work, index, pages

    def _frugally(self, fetcher: Boxes | Gatherer, slot: Int32) -> Iterator[tuple[Work, Int32, list[Int32]]]:
        """Holds nothing in registers from one tile to the next, but its index."""
        index = Variable(0)
        with repeat(lambda: index.value < Work.read(slot).tiles):
            work = Work.read(slot)
            yield work, index.value, fetcher.look_up(work, self._first_key(work, index.value))
            index.value += 1

    def _first_key(self, work: Work, index: Value) -> Int32:
        return work.first_key + tile_at(index, work.pivot, work.tiles, self._lists) * self.tile.rows


class Fencer:
    """A spare warp that passes gathered tiles on, and so spares their readers the fence. Boxes go straight to those."""

    def __init__(self, memory: SharedMemory, source: CacheLoader) -> None:
        self.tile, self.ring = source.tile, source.ring
        self._landing = source.gathered_ring = copy(source.ring)
        self._landing.full = memory.barriers(self.ring.stages, 1)

    def stepper(self) -> Callable[[], None]:
        cursor = Cursor(self._landing)

        def step() -> None:
            stage = cursor.next_full()
            publish_to_async_units()
            sync_warp()
            Stage(self.ring, stage.index).full.arrive()

        return step


class Reader:
    """A warpgroup's place in a feed, whose tiles it gives to the tensor cores."""

    def __init__(self, feed: Feed, is_gathered: Boolean) -> None:
        self._tile, self._cursor = feed.tile, Cursor(feed.ring)
        self._needs_fence = is_gathered if isinstance(feed, CacheLoader) else None

    def next(self) -> Tile:
        stage = self._cursor.next_full()
        if self._needs_fence is not None:
            publish_to_async_units(only_if=self._needs_fence)
        return self._tile.at(stage.address)

    def release(self) -> None:
        self._cursor.latest.free.arrive()
