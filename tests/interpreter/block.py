"""Thread blocks and their clusters."""

import math

import numpy as np

from .barriers import Barrier
from .errors import Fault
from .shared import RANK_SHIFT, Shared
from .tensor_memory import TensorMemory
from .warp import Warp


class Cluster:
    def __init__(self, launch, first):
        self.blocks = [Block(launch, self, first + rank, rank) for rank in range(launch.cluster_size)]
        self.warps = [warp for block in self.blocks for warp in block.warps]
        self.barrier = Barrier("the cluster's barrier", self.warps)

    def block(self, rank):
        if rank >= len(self.blocks):
            raise Fault(f"the cluster has no block of rank {rank}")
        if self.blocks[rank].exited:
            raise Fault(f"{self.blocks[rank]} has exited, and its shared memory is gone")
        return self.blocks[rank]


class Block:
    def __init__(self, launch, cluster, number, rank):
        self.launch, self.cluster, self.rank, self.base = launch, cluster, rank, rank << RANK_SHIFT
        self.index = tuple(int(i) for i in np.unravel_index(number, launch.grid, order="F"))
        threads = math.prod(launch.block)
        count = -(-threads // 32)
        self.views = launch.layout.allocate(count, self._named_values(count))
        self.warps = [Warp(self, index, min(32, threads - 32 * index)) for index in range(count)]
        self.shared, self.mbarriers = Shared(launch.shared_size), {}
        self.barriers = [Barrier(f"barrier {index}", self.warps) for index in range(16)]
        self.warpgroups = [Barrier("its warpgroup", self.warps[first : first + 4]) for first in range(0, count, 4)]
        self.tensor_memory, self.pair = TensorMemory(), Barrier("the peer block", [])
        self.register_counts = [launch.register_count] * count
        self.overlaps_predecessor = launch.waits_for_predecessor
        self.exited = False

    def __str__(self):
        return f"block {self.index}"

    def _named_values(self, warps):
        launch, thread = self.launch, np.arange(32 * warps).reshape(warps, 32)
        x, y, _ = launch.block
        size = launch.cluster_size
        triples = {
            "tid": (thread % x, thread // x % y, thread // (x * y)),
            "ntid": launch.block,
            "ctaid": self.index,
            "nctaid": launch.grid,
            "cluster_ctaid": (self.rank, 0, 0),
            "cluster_nctaid": (size, 1, 1),
            "clusterid": (self.index[0] // size, *self.index[1:]),
            "nclusterid": (launch.grid[0] // size, *launch.grid[1:]),
        }
        named = {f"%{name}.{axis}": values[i] for name, values in triples.items() for i, axis in enumerate("xyz")}
        named |= {"%laneid": thread % 32, "%cluster_ctarank": self.rank, "%cluster_nctarank": size}
        return named | launch.parameter_addresses | {name: self.base + at for name, at in launch.shared_offsets.items()}

    def resolve(self, address, anywhere=False):
        """The block that a shared address belongs to, and the offset there."""
        rank, offset = address >> RANK_SHIFT & 0xFF, address & (1 << RANK_SHIFT) - 1
        if rank != self.rank and not anywhere:
            raise Fault(f"shared address {address:#x} is outside this block")
        return self.cluster.block(rank), offset

    def find_global(self, address):
        """The start and the bytes of the parameters, or of the allocation, that hold `address`."""
        if self.launch.is_parameter(address):
            return self.launch.parameters_start, self.launch.parameters
        if self.overlaps_predecessor:
            raise Fault("global memory is used before griddepcontrol.wait, while the kernel before may still run")
        return self.launch.memory.find(address)

    def note_exit(self):
        """Called when a warp has exited."""
        for barrier in [*self.barriers, self.cluster.barrier]:
            barrier.settle()
        if not any(warp.live for warp in self.warps):
            self.exited = True
            self.shared.check_idle()
            self.tensor_memory.check_idle()
