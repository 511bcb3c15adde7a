"""Typed pipelines: the shared `Ring`, between two parties.

From its parties a pipeline works out how many arrivals each barrier counts, in which block it lies, which thread
signals it, with which instruction, and which fences go with the signal and the wait.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from build_kernels.blackwell import mma
from build_kernels.blackwell.cluster import Cluster
from build_kernels.blackwell.tensor_memory import fence_after_wait, fence_before_signal
from build_kernels.device.pipeline import Barrier, Cursor, Ring, Stage
from build_kernels.device.shared import SharedMemory, publish_to_async_units
from build_kernels.device.threads import sync_warp
from build_kernels.device.tracing import Value


@dataclass(frozen=True)
class Threads:
    """Warps that read or write a stage themselves. In each, one lane signals for all."""

    warps: int = 4
    in_tensor_memory: bool = False


class Tma:
    """One warp that issues copies: loads if it writes, stores if it reads."""

    warps, in_tensor_memory = 1, False


class Mma:
    """The one warp of a cluster that issues products. It signals by a commit."""

    warps, in_tensor_memory = 1, True


Party: TypeAlias = Threads | Tma | Mma


@dataclass(frozen=True)
class Pipelines:
    """Makes a kernel's pipelines."""

    memory: SharedMemory
    cluster: Cluster

    def __call__(self, writer: Party, reader: Party, size: int = 0, *, stages: int = 1, copies: int = 1) -> Pipeline:
        """`size` is a stage's bytes of shared memory; one that guards other memory has none."""
        writers, readers = self._arrivals(writer, reader), self._arrivals(reader, writer)
        ring = Ring(self.memory, stages, size, writers=writers, readers=readers, copies=copies)
        return Pipeline(self.cluster, ring, writer, reader)

    def _arrivals(self, sender: Party, receiver: Party) -> int:
        return sender.warps * (self.cluster.size if isinstance(receiver, Mma) else 1)


@dataclass(frozen=True)
class Pipeline:
    cluster: Cluster
    ring: Ring
    writing: Party
    reading: Party

    def writer(self, copy: Value = 0) -> End:
        return End(self, copy, writes=True)

    def reader(self, copy: Value = 0) -> End:
        return End(self, copy, writes=False)


class End:
    """One role's end of a pipeline. Whole warps call its methods."""

    def __init__(self, pipeline: Pipeline, copy: Value, *, writes: bool) -> None:
        self._cluster, self._cursor, self._writes = pipeline.cluster, Cursor(pipeline.ring, copy), writes
        parties = pipeline.writing, pipeline.reading
        self._party, self._other = parties if writes else parties[::-1]

    @property
    def latest(self) -> Stage:
        return self._cursor.latest

    def acquire(self) -> Stage:
        """Waits until the next stage is ours."""
        stage = self._cursor.next_free() if self._writes else self._cursor.next_full()
        if self._party.in_tensor_memory:
            fence_after_wait()
        return stage

    def barrier(self, stage: Stage) -> Barrier:
        """What the other party waits on. A TMA load that is given this releases the stage as it lands."""
        barrier = stage.full if self._writes else stage.free
        return self._cluster.in_block(0, barrier) if isinstance(self._other, Mma) else barrier

    def release(self, stage: Stage) -> None:
        """Hands a stage over."""
        if isinstance(self._party, Mma):
            return mma.commit(self._cluster, self.barrier(stage))
        if self._party.in_tensor_memory:
            fence_before_signal()
        elif self._writes and not isinstance(self._other, Threads):
            publish_to_async_units()
        sync_warp()
        self.barrier(stage).arrive()

    @contextmanager
    def stage(self) -> Iterator[Stage]:
        stage = self.acquire()
        yield stage
        self.release(stage)

    def drain(self) -> None:
        """A writer's last act if the reader is the MMA, whose commits must not arrive in a block that has exited."""
        for _ in range(self._cursor.ring.stages):
            self._cursor.next_free()
