"""Pipelines: rings of shared-memory stages that one role fills and another drains."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from cutlass import Int32

from build_kernels.device.shared import SharedMemory
from build_kernels.device.threads import elected, sync_warp
from build_kernels.device.tracing import Value, Variable, ptx, where


@dataclass(frozen=True)
class Barrier:
    """An mbarrier. Whole warps call these methods, and a warp counts as one arrival."""

    address: Int32

    def wait(self, parity: Value) -> None:
        attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
        ptx(f"{{ .reg .pred done; again: {attempt} @!done bra again; }}", self.address, parity)

    def arrive(self, only_if: Value = True) -> None:
        ptx("mbarrier.arrive.shared::cta.b64 _, [$0];", self.address, only_if=elected() & only_if)

    def arrive_after_copies(self) -> None:
        """Arrives, and holds the phase open until all that the lanes have started with `copy_chunk` has landed."""
        ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", self.address)
        sync_warp()
        self.arrive()

    def expect(self, size: Value) -> None:
        """Arrives, and holds the phase open until TMA has delivered `size` bytes."""
        ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", self.address, size, only_if=elected())


class Ring:
    """Stages of `size` bytes. One is full once `writers` warps have arrived, and free again after `readers` have.

    Several `copies` of a ring run independently of each other.
    """

    def __init__(
        self, memory: SharedMemory, stages: int, size: int, *, readers: int, writers: int = 1, copies: int = 1
    ) -> None:
        self.memory, self.stages = memory, stages
        self.stage_bytes = size
        self.data = memory.reserve(copies * stages * size)
        self.full = memory.barriers(copies * stages, writers)
        self.free = memory.barriers(copies * stages, readers)


@dataclass(frozen=True)
class Stage:
    ring: Ring
    index: Value

    @property
    def address(self) -> Int32:
        return self.ring.memory.address(self.ring.data + self.index * self.ring.stage_bytes)

    @property
    def full(self) -> Barrier:
        return Barrier(self.ring.memory.address(self.ring.full + 8 * self.index))

    @property
    def free(self) -> Barrier:
        return Barrier(self.ring.memory.address(self.ring.free + 8 * self.index))


class Cursor:
    """One role's place in a ring. A writer calls `next_free`, a reader `next_full`; each waits, then moves on."""

    def __init__(self, ring: Ring, copy: Value = 0) -> None:
        self.ring = ring
        self._first = copy * ring.stages
        self._position = Variable(0)  # counts through two laps, one for each parity

    def next_full(self) -> Stage:
        stage, parity = self._advance()
        stage.full.wait(parity)
        return stage

    def next_free(self) -> Stage:
        stage, parity = self._advance()
        stage.free.wait(parity ^ 1)
        return stage

    @property
    def latest(self) -> Stage:
        """The stage that the last call returned."""
        return self._locate(self._wrapped(self._position.value + (2 * self.ring.stages - 1)))[0]

    def _advance(self) -> tuple[Stage, Int32]:
        position = self._position.value
        self._position.value = self._wrapped(position + 1)
        return self._locate(position)

    def _wrapped(self, position: Int32) -> Int32:
        period = 2 * self.ring.stages
        if period.bit_count() == 1:
            return position & (period - 1)
        return where(position >= period, position - period, position)

    def _locate(self, position: Int32) -> tuple[Stage, Int32]:
        stages = self.ring.stages
        if stages.bit_count() == 1:
            index, lap = position & (stages - 1), position >> (stages.bit_length() - 1)
        else:
            index, lap = where(position >= stages, position - stages, position), where(position >= stages, 1, 0)
        return Stage(self.ring, self._first + index), lap


class Signal:
    """A lone barrier on which one warp waits, once for each arrival."""

    def __init__(self, memory: SharedMemory) -> None:
        self._memory, self._offset = memory, memory.barriers(1, 1)

    @property
    def barrier(self) -> Barrier:
        return Barrier(self._memory.address(self._offset))

    def waiter(self) -> Callable[[], None]:
        parity = Variable(0)

        def wait() -> None:
            self.barrier.wait(parity.value)
            parity.value ^= 1

        return wait
