"""Where a scheduler leaves its work: on a queue for other warps, or on the desk of a block that has no such roles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from cutlass import Boolean, Int32

from build_kernels.device.memory import Record, load, store
from build_kernels.device.shared import SharedMemory
from build_kernels.device.threads import sync_block, thread_index, uniform, warp_index
from build_kernels.device.tracing import when


class Outlet(Protocol):
    def put(self, work: Record) -> Int32:
        """Returns the record's address."""

    def close(self) -> None: ...

    def pacer(self) -> Callable[[Int32], None]:
        """A function that waits until the work just put, which has so many tiles, is running low."""

    def leads(self) -> Boolean:
        """True in one of the threads that schedule."""

    def from_leader(self, value: Int32) -> Int32: ...


@dataclass(frozen=True)
class Desk:
    """Every warp schedules alike, and the block does each piece of work as soon as it is put.

    Where warps cannot trade registers, one that only scheduled would take as many as one that computes.
    """

    memory: SharedMemory
    record: int
    word: int
    do: Callable[[Int32], None] = lambda address: None

    @classmethod
    def reserve(cls, memory: SharedMemory, record: type[Record]) -> Desk:
        return cls(memory, memory.reserve(record.size()), memory.reserve(4))

    def doing(self, do: Callable[[Int32], None]) -> Desk:
        return replace(self, do=do)

    def put(self, work: Record) -> Int32:
        """All of shared memory is then free for it."""
        address = self.memory.address(self.record)
        sync_block()
        with when(warp_index() == 0):
            work.write(address)
        sync_block()
        self.do(address)
        return address

    def close(self) -> None:
        pass

    def pacer(self) -> Callable[[Int32], None]:
        return lambda tiles: None

    def leads(self) -> Boolean:
        return thread_index() == 0

    def from_leader(self, value: Int32) -> Int32:
        address = self.memory.address(self.word)
        sync_block()
        store(address, [value], only_if=self.leads())
        sync_block()
        return uniform(load(address))
