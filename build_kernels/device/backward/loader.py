"""The warp that schedules a backward pass and fetches its tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Boolean, Int32

from build_kernels.device.backward.arguments import PassArguments
from build_kernels.device.backward.schedule import Geometry, Scheduler, Step, Work
from build_kernels.device.backward.workspace import Workspace
from build_kernels.device.pipeline import Barrier, Cursor, Ring, Signal, Stage
from build_kernels.device.shared import SharedMemory, Tile, publish_to_async_units, shared_address
from build_kernels.device.threads import elected, sync_warp
from build_kernels.device.tma import TensorMap
from build_kernels.device.tracing import ptx, when, where
from build_kernels.device.work import Queue

Place = tuple[Int32, Int32, Int32]
"""(head, row, batch)"""


class Feed:
    """The ring through which one array's tiles come."""

    def __init__(self, memory: SharedMemory, name: str, tile: Tile, stages: int, readers: int) -> None:
        self.name, self.tile = name, tile
        self.ring = Ring(memory, stages, tile.bytes, readers=readers)
        self.delivered = Signal(memory)


class Statistics:
    """The offsets and deltas of passing queries, which share the stages of a feed."""

    def __init__(self, memory: SharedMemory, feed: Feed) -> None:
        self.rows = feed.tile.rows
        self.bytes = 8 * self.rows
        self._data = memory.reserve(feed.ring.stages * self.bytes)

    def address(self, stage: Stage) -> Int32:
        return shared_address(self._data + stage.index * self.bytes)

    def fetch(self, stage: Stage, workspace: Workspace, slot: Int32, row: Int32, barrier: Barrier) -> None:
        copy = f"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], {4 * self.rows}, [$2];"
        for i, array in enumerate((workspace.offsets, workspace.deltas)):
            ptx(copy, self.address(stage) + 4 * i * self.rows, workspace.statistic(array, slot, row), barrier.address)


class _Fetcher:
    """Zero times junk may be NaN, so the warp takes delivery of a `ragged` tile itself and clears its last rows."""

    def __init__(self, feed: Feed, source: TensorMap) -> None:
        self.feed, self.source, self.cursor = feed, source, Cursor(feed.ring)
        self._wait_for_delivery = feed.delivered.waiter()
        source.warm()

    def start(self, place: Place, ragged: Boolean, more_bytes: int = 0) -> Barrier:
        stage, tile = self.cursor.next_free(), self.feed.tile
        barrier = Barrier(where(ragged, self.feed.delivered.barrier.address, stage.full.address))
        barrier.expect(tile.bytes + more_bytes)
        with when(elected()):
            self.source.load(tile.at(stage.address), place, barrier)
        return barrier

    def clear_from(self, row: Int32) -> None:
        self._wait_for_delivery()
        self.feed.tile.at(self.cursor.latest.address).clear_from(row)
        publish_to_async_units()
        sync_warp()
        self.cursor.latest.full.arrive()


@dataclass(frozen=True)
class Loader:
    geometry: Geometry
    held: Sequence[Feed]
    passing: Sequence[Feed]
    statistics: Statistics | None
    lookahead: int
    """How many tiles ahead the passing side is brought into L2."""

    def run(self, arguments: PassArguments, queue: Queue) -> None:
        held, passing = ([_Fetcher(f, getattr(arguments, f.name)) for f in side] for side in (self.held, self.passing))
        for read in Scheduler(arguments.shape, arguments.order, self.geometry).fill(queue):
            work = read()
            _prefetch(held, (work.held_head, work.held_row, work.held_batch), work.count > 0)
            for step in work.steps(self.geometry.passing):
                self._fetch_passing(passing, arguments, read(), step)
                with when(step.index == 0):  # later than the first passing tile, whose stage is free sooner
                    self._fetch_held(held, arguments, read())

    def _fetch_held(self, fetchers: Sequence[_Fetcher], arguments: PassArguments, work: Work) -> None:
        ragged = (work.used < self.geometry.held) & (arguments.has_junk != 0)
        for fetcher in reversed(fetchers):
            fetcher.start((work.held_head, work.held_row, work.held_batch), ragged)
        _clear(fetchers, ragged, work.used)

    def _fetch_passing(self, fetchers: Sequence[_Fetcher], arguments: PassArguments, work: Work, step: Step) -> None:
        rows, statistics = work.length - step.position, self.statistics
        head, row = work.passing_head + step.head, work.passing_row + step.position
        ragged = (rows < self.geometry.passing) & (arguments.has_junk != 0)
        barrier = fetchers[0].start((head, row, work.passing_batch), ragged, statistics.bytes if statistics else 0)
        if statistics:
            with when(elected()):
                slot = work.slot + step.head * work.head_slots
                statistics.fetch(fetchers[0].cursor.latest, arguments.shape.workspace, slot, step.position, barrier)
        fetchers[1].start((head, row, work.passing_batch), ragged)
        if self.lookahead:
            ahead = head, row - self.lookahead * self.geometry.passing, work.passing_batch
            _prefetch(fetchers, ahead, step.index + self.lookahead * work.heads < work.count)
        _clear(fetchers, ragged, rows)


def _prefetch(fetchers: Sequence[_Fetcher], place: Place, wanted: Boolean) -> None:
    with when(elected() & wanted):
        for fetcher in fetchers:
            fetcher.source.prefetch(fetcher.feed.tile, place)


def _clear(fetchers: Sequence[_Fetcher], ragged: Boolean, rows: Int32) -> None:
    with when(ragged):
        for fetcher in fetchers:
            fetcher.clear_from(rows)
