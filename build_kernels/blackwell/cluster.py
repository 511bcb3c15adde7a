"""A block alone, or a pair of blocks whose tensor cores work as one. The first block of a pair is its leader."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Int32

from build_kernels.device.pipeline import Barrier
from build_kernels.device.threads import block_index, elected
from build_kernels.device.tracing import Value, ptx


@dataclass(frozen=True)
class RemoteBarrier(Barrier):
    """An mbarrier in either block of a pair. Only its own block can wait on it."""

    def arrive(self, only_if: Value = True) -> None:
        ptx("mbarrier.arrive.shared::cluster.b64 _, [$0];", self.address, only_if=elected() & only_if)

    def expect(self, size: Value) -> None:
        ptx("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [$0], $1;", self.address, size, only_if=elected())


@dataclass(frozen=True)
class Cluster:
    size: int

    @property
    def paired(self) -> bool:
        return self.size > 1

    @property
    def rank(self) -> Value:
        return block_index() & 1 if self.paired else 0

    @property
    def qualifier(self) -> str:
        return f"cta_group::{self.size}"

    @property
    def multicast_mask(self) -> int:
        return (1 << self.size) - 1

    def in_block(self, rank: Value, barrier: Barrier) -> Barrier:
        """The barrier at the same place in another block."""
        if not self.paired:
            return barrier
        return RemoteBarrier(ptx("mapa.shared::cluster.u32 $0, $1, $2;", barrier.address, rank, out=Int32, pure=True))

    def sync(self) -> None:
        """All threads of a pair meet."""
        if self.paired:
            ptx("barrier.cluster.arrive.aligned;")
            ptx("barrier.cluster.wait.aligned;")
