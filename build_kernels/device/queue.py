"""The queue on which a block's scheduler hands records of work to the other warps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from cutlass import Boolean, Int32

from build_kernels.device.memory import Record, load, store
from build_kernels.device.pipeline import Cursor, Ring, Signal, Stage
from build_kernels.device.shared import SharedMemory
from build_kernels.device.threads import elected, lane_index, sync_warp, uniform
from build_kernels.device.tracing import Value, Variable, repeat, when


class Queue:
    DEPTH = 4
    NOTICE = 3
    """The scheduler needs about as long as so many tiles take to make the next work ready."""

    def __init__(self, memory: SharedMemory, readers: int, record: type[Record]) -> None:
        """A record's first word is its count of tiles."""
        self._record = record
        self.ring = Ring(memory, self.DEPTH, record.size(), readers=readers)
        self.running_low = Signal(memory)

    def report_progress(self, tile: Value, tiles: Int32, only_if: Value = True) -> None:
        """One loader calls this before it fetches each of a piece of work's tiles."""
        self.running_low.barrier.arrive(only_if=(tile == tiles - self.NOTICE) & only_if)

    def take(self, cursor: Cursor) -> Int32:
        """Waits for the next work and returns its count of tiles."""
        return uniform(load(cursor.next_full().address))

    def slots(self) -> Iterator[tuple[Int32, Int32]]:
        """A loop on the GPU over the address of each piece of work, and its count of tiles."""
        cursor = Cursor(self.ring)
        tiles = Variable(self.take(cursor))
        with repeat(lambda: tiles.value > 0):
            yield cursor.latest.address, tiles.value
            sync_warp()
            cursor.latest.free.arrive()
            tiles.value = self.take(cursor)

    def __iter__(self) -> Iterator[tuple[Any, Int32]]:
        """As `slots`, with the work read."""
        for address, tiles in self.slots():
            yield self._record.read(address), tiles


class QueueOutlet:
    """The end of a queue that its one scheduling warp has."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._cursor = queue, Cursor(queue.ring)

    def put(self, work: Record) -> Int32:
        stage = self._cursor.next_free()
        work.write(stage.address)
        _hand_over(stage)
        return self._cursor.latest.address

    def close(self) -> None:
        stage = self._cursor.next_free()
        store(stage.address, [0], only_if=elected())
        _hand_over(stage)

    def pacer(self) -> Callable[[Int32], None]:
        wait = self._queue.running_low.waiter()

        def pace(tiles: Int32) -> None:
            with when(tiles >= Queue.NOTICE):
                wait()

        return pace

    def leads(self) -> Boolean:
        return lane_index() == 0

    def from_leader(self, value: Int32) -> Int32:
        return uniform(value)


def _hand_over(stage: Stage) -> None:
    sync_warp()
    stage.full.arrive()
