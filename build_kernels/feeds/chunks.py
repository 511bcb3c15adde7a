"""Tiles that all of a block's threads copy together with `cp.async`, eight lanes to a line. The rest is zeros."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64

from build_kernels.device.shared import LINE, SharedMemory, Tile
from build_kernels.device.threads import address_from_lane, lane_index, sync_block, thread_index, votes
from build_kernels.device.tracing import Pointer, Value, afresh, ptx
from build_kernels.feeds.rows import CHUNK, LINE_LANES, ROWS_AT_ONCE, RowSource

Row = tuple[Pointer, Boolean]
"""Its address, and whether it may be read."""


def commit() -> None:
    """Ends a group of copies, which may be empty."""
    ptx("cp.async.commit_group;")


def land(later: int = 0) -> None:
    """Waits for all of the block's copies but the last `later` groups. Each warp is then done with what came before."""
    ptx(f"cp.async.wait_group {later};")
    sync_block()


def copy(target: Int32, source: Pointer, is_blank: Value = False) -> None:
    ptx("cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;", target, source, is_blank)


@dataclass(frozen=True)
class Ring:
    """Stages that a block's warps fill and drain together."""

    memory: SharedMemory
    offset: int
    tile: Tile
    stages: int

    @classmethod
    def reserve(cls, memory: SharedMemory, tile: Tile, stages: int = 1) -> Ring:
        return cls(memory, memory.reserve(stages * tile.bytes), tile, stages)

    def __getitem__(self, step: Value) -> Tile:
        return self.tile.at(self.memory.address(self.offset + step % self.stages * self.tile.bytes))


@dataclass(frozen=True)
class Copier:
    """Goes down a tile in passes, in each of which a thread copies a chunk of every panel of one row."""

    threads: int

    def _passes(self, tile: Tile) -> range:
        return range(0, tile.rows, self.threads // LINE_LANES)

    def lane_row(self) -> Int32:
        """The row that this lane must locate for `deal`. It may lie past the tile's end."""
        lane = lane_index()
        return (lane >> 2) * (self.threads // LINE_LANES) + (thread_index() >> 5) * ROWS_AT_ONCE + (lane & 3)

    def deal(self, tile: Tile, located: Row) -> list[Row]:
        """A thread's row in each pass, where it takes so long to locate one that the lanes share that work."""
        (address, exists), first = located, lane_index() >> 3
        existing = votes(exists) >> first
        lanes = range(0, ROWS_AT_ONCE * len(self._passes(tile)), ROWS_AT_ONCE)
        return [(address_from_lane(address, first + lane), existing & (1 << lane) != 0) for lane in lanes]

    def start(self, tile: Tile, rows: Sequence[Row], row_bytes: Int32) -> None:
        thread = afresh(thread_index())
        chunk = thread & (LINE_LANES - 1)
        target, width = tile.chunk(thread >> 3, chunk), row_bytes - chunk * CHUNK
        for first, (address, exists) in zip(self._passes(tile), rows, strict=True):
            source, own = address + Int64(chunk * CHUNK), target ^ first % 8 * CHUNK if first % 8 else target
            for panel in range(tile.panels):
                is_blank = ~exists | (width <= panel * LINE)
                copy(own + (first * LINE + panel * tile.panel_bytes), source + panel * LINE, is_blank)

    def start_run(self, tile: Tile, source: RowSource, place: tuple[Int32, Int32, Int32], count: Int32) -> None:
        """Of `count` consecutive rows from `place`, which is (batch, row, head)."""
        (batch, row, head), own = place, afresh(thread_index()) >> 3
        address, stride = source.array.at(batch, row + own, head), source.array.row_stride
        rows = [(address + stride * first, own + first < count) for first in self._passes(tile)]
        self.start(tile, rows, source.row_bytes)
