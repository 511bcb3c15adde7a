"""A thread block: its registers, memories and barriers."""

import numpy as np

from .barriers import Barrier
from .errors import Fault, Unsupported, require
from .shared import RANK_SHIFT, START, Shared
from .tensor_memory import TensorMemory
from .warp import Warp

JUNK = 0x7FF7_7FF7_7FF7_7FF7  # a NaN in every float format, and a large integer


def _register_files(program, warps, symbols):
    """Arrays of shape (warps, rows, lanes), by NumPy type. Those of one width are views of each other."""
    files = {}
    for file, rows in program.rows.items():
        files[file] = np.full((warps, len(rows), 32), np.array(JUNK).astype(file))
        for name, operand in rows.items():
            if not isinstance(name, tuple):
                require(isinstance(name, int) or name in symbols, f"unknown operand {name}", Unsupported)
                files[file][:, operand.row] = np.array(symbols.get(name, name))
    return files | {view: files[f"i{view[1]}"].view(view) for view in ("u2", "u4", "f4", "u8")}


class Block:
    def __init__(self, launch, index, cluster):
        """It joins the list `cluster`."""
        self.launch, self.index, self.cluster, self.rank = launch, index, cluster, len(cluster)
        cluster.append(self)
        self.shared, self.mbarriers = Shared(self.rank << RANK_SHIFT, START + launch.shared_bytes), {}
        program, threads = launch.program, np.arange(launch.threads).reshape(-1, 32)
        symbols = {"_": 0, "%tid.x": threads, "%ctaid.x": index, "%nctaid.x": launch.blocks}
        symbols |= dict.fromkeys(program.shared_symbols, self.shared.base + START)
        self.files = _register_files(program, len(threads), symbols | launch.symbols)
        self.warps = [Warp(self, i, {file: rows[i] for file, rows in self.files.items()}) for i in range(len(threads))]
        self.barriers = [Barrier(f"barrier {number}", self.warps) for number in range(16)]
        self.warpgroups = [Barrier("its warpgroup", self.warps[i : i + 4]) for i in range(0, len(threads), 4)]
        self.cluster_barrier, self.pair = Barrier("the cluster's barrier", []), Barrier("the peer block", [])
        cluster[0].cluster_barrier.warps += self.warps
        registers = min(256, 65536 // (launch.threads * program.directives.get("minnctapersm", 1)) // 8 * 8)
        self.register_counts, self.register_budget = [registers] * len(threads), registers * len(threads)
        self.tensor_memory, self.overlaps_predecessor = TensorMemory(), launch.overlaps

    def __str__(self):
        return f"block {self.index}"

    @property
    def exited(self):
        return not any(warp.live for warp in self.warps)

    def peer(self, rank):
        require(0 <= rank < len(self.cluster), f"the cluster has no block of rank {rank}")
        require(not self.cluster[rank].exited, f"the block of rank {rank} has exited, and its shared memory is gone")
        return self.cluster[rank]

    def mbarrier(self, address, anywhere=False):
        owner = self.peer(address >> RANK_SHIFT) if anywhere else self
        if address not in owner.mbarriers:
            raise Fault(f"no mbarrier has been initialised at {address - owner.shared.base:#x} of {owner}")
        return owner.mbarriers[address]

    def global_memory(self):
        require(not self.overlaps_predecessor, "global memory is used before griddepcontrol.wait")
        return self.launch.memory

    def note_exit(self):
        """Called when a warp has exited."""
        for barrier in [*self.barriers, self.cluster[0].cluster_barrier]:
            barrier.settle()
        if self.exited:
            self.launch.resident -= 1
            self.shared.check(-1, "given up")
            require(not self.tensor_memory.allocated, "the block exits with tensor memory allocated")
