"""The warp that schedules a backward pass and fetches its tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Boolean, Int32

from build_kernels.attention.backward.arguments import PassArguments
from build_kernels.attention.backward.schedule import Geometry, Scheduler, Step, Work
from build_kernels.attention.backward.workspace import statistics_of
from build_kernels.attention.changes import Custom
from build_kernels.device.pipeline import Barrier, Cursor, Ring, Signal, Stage
from build_kernels.device.queue import Queue, QueueOutlet
from build_kernels.device.shared import SharedMemory, Tile
from build_kernels.device.threads import elected
from build_kernels.device.tma import TensorMap
from build_kernels.device.tracing import Pointer, ptx, when
from build_kernels.feeds.junk import Clearer

Place = tuple[Int32, Int32, Int32]
"""(head, row, batch)"""


class Feed:
    """The ring through which one array's tiles come."""

    def __init__(self, memory: SharedMemory, name: str, tile: Tile, stages: int, readers: int) -> None:
        self.name, self.tile = name, tile
        self.ring = Ring(memory, stages, tile.bytes, readers=readers)
        self.delivered = Signal(memory)


class Statistics:
    """Those of passing queries, one plane after another. They share the stages and the barriers of a feed."""

    def __init__(self, memory: SharedMemory, feed: Feed, planes: int) -> None:
        self._plane_bytes = 4 * feed.tile.rows
        self._stage_bytes = planes * self._plane_bytes
        self._data = memory.reserve(feed.ring.stages * self._stage_bytes)

    def address(self, stage: Stage) -> Int32:
        return stage.ring.memory.address(self._data + stage.index * self._stage_bytes)

    def fetch(self, stage: Stage, sources: Sequence[Pointer], barrier: Barrier) -> None:
        copy = (
            f"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], {self._plane_bytes}, [$2];"
        )
        with when(elected()):
            for plane, source in enumerate(sources):
                ptx(copy, self.address(stage) + plane * self._plane_bytes, source, barrier.address)


class _Fetcher:
    def __init__(self, feed: Feed, source: TensorMap) -> None:
        self.feed, self.source, self.cursor = feed, source, Cursor(feed.ring)
        self.clearer = Clearer(feed.delivered)
        source.warm()

    def start(self, place: Place, ragged: Boolean, more_bytes: int = 0) -> Barrier:
        stage, tile = self.cursor.next_free(), self.feed.tile
        barrier = self.clearer.barrier(stage, ragged)
        barrier.expect(tile.bytes + more_bytes)
        with when(elected()):
            self.source.load(tile.at(stage.address), place, barrier)
        return barrier


@dataclass(frozen=True)
class Loader:
    arguments: PassArguments
    custom: Custom
    geometry: Geometry
    scheduler: Scheduler
    statistics: Statistics | None

    def run(self, queue: Queue, *sides: Sequence[Feed]) -> None:
        arguments = self.arguments
        held, passing = ([_Fetcher(feed, getattr(arguments, feed.name)) for feed in side] for side in sides)
        for read in self.scheduler.fill(QueueOutlet(queue)):
            work = read()
            with when(elected() & (work.count > 0)):
                for fetcher in held:
                    fetcher.source.prefetch(fetcher.feed.tile, (work.held_head, work.held_row, work.held_batch))
            for step in work.steps(self.geometry.passing, self.custom.lists):
                self._fetch_passing(passing, read(), step)
                with when(step.index == 0):  # later than the first passing tile, whose stage is free sooner
                    self._fetch_held(held, read())

    def _fetch_held(self, fetchers: Sequence[_Fetcher], work: Work) -> None:
        ragged = (work.used < self.geometry.held) & (self.arguments.has_junk != 0)
        for fetcher in reversed(fetchers):
            fetcher.start((work.held_head, work.held_row, work.held_batch), ragged)
        _clear(fetchers, ragged, work.used)

    def _fetch_passing(self, fetchers: Sequence[_Fetcher], work: Work, step: Step) -> None:
        rows, slot = work.length - step.position, work.slot + step.head * work.head_slots
        place = work.passing_head + step.head, work.passing_row + step.position, work.passing_batch
        ragged = (rows < self.geometry.passing) & (self.arguments.has_junk != 0)
        planes = statistics_of(self.custom) if self.statistics else ()
        barrier = fetchers[0].start(place, ragged, more_bytes=4 * self.geometry.passing * len(planes))
        if self.statistics:
            sources = [self.arguments.shape.workspace.statistic(plane, slot, step.position) for plane in planes]
            self.statistics.fetch(fetchers[0].cursor.latest, sources, barrier)
        for fetcher in fetchers[1:]:
            fetcher.start(place, ragged)
        _clear(fetchers, ragged, rows)


def _clear(fetchers: Sequence[_Fetcher], ragged: Boolean, rows: Int32) -> None:
    with when(ragged):
        for fetcher in fetchers:
            fetcher.clearer.pass_on(fetcher.cursor.latest, fetcher.feed.tile, rows)
