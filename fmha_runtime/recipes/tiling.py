"""How a kernel's tiles cover a problem. Uses only what the host knows."""

from __future__ import annotations

from dataclasses import dataclass

from fmha_runtime.packs.manifest import Kernel
from fmha_runtime.problem.attention import Problem
from fmha_runtime.problem.sizes import ceil_div, least, most
from fmha_runtime.recipes.kernels import STRETCHES


@dataclass(frozen=True)
class Tiling:
    """A launch over the sequences that have `shortest` to `longest` queries, with `heads` query heads to a token."""

    problem: Problem
    kernel: Kernel
    shortest: int
    longest: int
    heads: int

    @classmethod
    def best(cls, problem: Problem, kernel: Kernel, shortest: int, longest: int) -> Tiling:
        """Packs the heads that share keys so as to make the fewest tiles, and if it can, one for each slab."""
        group, rows = problem.group, group_rows(kernel)
        if problem.is_sparse:  # a tile is then a part of one block of one head
            return cls(problem, kernel, shortest, longest, 1)
        counts = sorted({ceil_div(group, slabs) for slabs in range(ceil_div(group, rows), group + 1)}, reverse=True)
        if problem.settings["batch_invariant"] and not kernel.has(STRETCHES):  # the packing moves a window's tiles
            return cls(problem, kernel, shortest, longest, next(n for n in counts if group % n == 0 and rows % n == 0))
        if not kernel.has("packing.heads_per_kv_head"):
            counts = [heads for heads in counts if group % heads == 0]
        options = (cls(problem, kernel, shortest, longest, heads) for heads in counts)
        return min(options, key=lambda option: 2 * option.units + least(option.query_tiles - 1, 1))

    @property
    def group_tokens(self) -> int:
        return 1 if self.problem.has("key_indices") else group_rows(self.kernel) // self.heads

    @property
    def tokens(self) -> int:
        return self.kernel.tile_q // group_rows(self.kernel) * self.group_tokens

    @property
    def slabs_per_kv_head(self) -> int:
        return ceil_div(self.problem.group, self.heads)

    @property
    def slabs(self) -> int:
        return int(self.problem.operands["k"].shape[2]) * self.slabs_per_kv_head

    @property
    def query_tiles(self) -> int:
        """In the longest sequence."""
        return ceil_div(self.longest, self.tokens)

    @property
    def key_tiles(self) -> int:
        """The most that one tile of queries sees."""
        keys, (left, right) = self.problem.max_len_k, self.problem.settings["window"]
        if self.problem.has("key_indices"):
            keys = self.problem.most_seen_keys
        elif left is not None:
            keys = least(keys, left + (self.longest if right is None else right + self.tokens))
        if chunk := self.problem.settings["chunk"]:
            keys = least(keys, chunk * (1 + ceil_div(self.tokens - 1, chunk)))
        return ceil_div(keys, self.kernel.tile_k)

    @property
    def piece_rows(self) -> int:
        """The most rows that a tile of queries has, whatever the hints."""
        return least(self.tokens, self.problem.operands["q"].shape[1]) * self.heads

    @property
    def most_units(self) -> int:
        """A bound on the tiles of queries that holds whatever the lengths on the device."""
        problem, rows = self.problem, self.problem.operands["q"].shape[1]
        if "cu_seqlens_q" in problem.operands:
            return (rows // self.tokens + problem.batch + 2) * self.slabs
        return problem.batch * ceil_div(rows, self.tokens) * self.slabs

    @property
    def units(self) -> int:
        """The tiles of queries to expect."""
        sequences = self.problem.batch
        if self.shortest > 1:  # so many can be that long, if each of the others has one query
            spare = self.problem.operands["q"].shape[1] - self.longest - (sequences - 1)
            sequences = least(sequences, 1 + most(spare, 0) // (self.shortest - 1))
        return least(self.most_units, most(sequences * self.query_tiles, 1) * self.slabs)


def group_rows(kernel: Kernel) -> int:
    return kernel.group_rows or box_rows(kernel, "q")


def box_rows(kernel: Kernel, operand: str) -> int:
    """The rows that one copy fills."""
    box = next(parameter for parameter in kernel.parameters if parameter.name == operand)
    return box.box[box.axes.index("row")]
