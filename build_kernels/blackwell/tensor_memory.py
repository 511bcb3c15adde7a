"""Tensor memory: 128 lanes by 512 columns of words. A thread reaches one lane, that of its index in its warpgroup."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from cutlass import Float32, Int32

from build_kernels.blackwell.cluster import Cluster
from build_kernels.device.memory import load
from build_kernels.device.pipeline import Signal
from build_kernels.device.shared import SharedMemory
from build_kernels.device.threads import WARP, thread_index, warp_index
from build_kernels.device.tracing import Value, Variable, either, operands, ptx, when

BURST = 32
"""Columns that one instruction moves."""

_ALLOCATED, _FINISHED = 1, 2  # named barriers


def fence_before_signal() -> None:
    ptx("tcgen05.fence::before_thread_sync;")


def fence_after_wait() -> None:
    ptx("tcgen05.fence::after_thread_sync;")


@dataclass(frozen=True)
class Region:
    """Consecutive columns. The address has the lane in its upper half and the column in its lower."""

    address: Int32
    columns: int

    def part(self, first: Value, columns: int) -> Region:
        return Region(self.address + first, columns)

    def load(self) -> list[Float32]:
        """This thread's row."""
        text = f"tcgen05.ld.sync.aligned.32x32b.x{BURST}.b32 {operands(0, BURST)}, [${BURST}];"
        bursts = [ptx(text, self._own(first), out=[Float32] * BURST) for first in range(0, self.columns, BURST)]
        ptx("tcgen05.wait::ld.sync.aligned;")
        return [value for burst in bursts for value in burst]

    def store(self, words: Sequence[Value]) -> None:
        """Writes this thread's row, or the beginning of it."""
        burst = min(len(words), BURST)
        text = f"tcgen05.st.sync.aligned.32x32b.x{burst}.b32 [$0], {operands(1, burst)};"
        for first in range(0, len(words), burst):
            ptx(text, self._own(first), *words[first : first + burst])
        ptx("tcgen05.wait::st.sync.aligned;")

    def _own(self, column: int) -> Int32:
        return self.address + ((thread_index() & 3 * WARP) << 16) + column


class TensorMemory:
    """An allocation. `users` lists the warps that touch it, and the first of them allocates and frees it."""

    def __init__(self, memory: SharedMemory, cluster: Cluster, columns: int, users: Sequence[int]) -> None:
        self._cluster, self._users = cluster, users
        self._columns = 1 << (columns - 1).bit_length()
        self._slot = partial(memory.address, memory.reserve(4))
        self._peer_finished = Signal(memory) if cluster.paired else None

    @contextmanager
    def allocated(self) -> Iterator[Region]:
        """Every warp enters, before the roles branch. Only the users wait, and only they get the address."""
        warp, group = warp_index(), self._cluster.qualifier
        uses = (Int32(sum(1 << user for user in self._users)) >> warp) & 1 != 0
        address = Variable(0)
        self._cluster.sync()  # the peer is running, and its barriers are ready
        with when(warp == self._users[0]):
            slot = self._slot()
            ptx(f"tcgen05.alloc.{group}.sync.aligned.shared::cta.b32 [$0], {self._columns};", slot)
            ptx(f"tcgen05.relinquish_alloc_permit.{group}.sync.aligned;")
        with when(uses):
            self._meet("sync", _ALLOCATED)
            fence_after_wait()
            address.value = load(self._slot())
        self._cluster.sync()  # the leader's products go to the peer's allocation too
        yield Region(address.value, self._columns)
        with when(uses):
            either(warp == self._users[0], lambda: self._free(address.value), lambda: self._meet("arrive", _FINISHED))

    def _meet(self, how: str, barrier: int) -> None:
        fence_before_signal()
        ptx(f"bar.{how} {barrier}, {WARP * len(self._users)};")

    def _free(self, address: Int32) -> None:
        """In a pair this also keeps each block alive for as long as the other can signal it."""
        self._meet("sync", _FINISHED)
        if self._peer_finished:
            self._cluster.in_block(self._cluster.rank ^ 1, self._peer_finished.barrier).arrive()
            self._peer_finished.barrier.wait(0)
        fence_after_wait()
        ptx(f"tcgen05.dealloc.{self._cluster.qualifier}.sync.aligned.b32 $0, {self._columns};", address)
