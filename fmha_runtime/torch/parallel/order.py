"""Which tokens each rank holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fmha_runtime.errors import ArgumentError

_STRETCHES = {"contiguous": 1, "balanced": 2}


@dataclass(frozen=True)
class Order:
    """Each rank has one stretch of the sequence, or one from each end, which evens out the work of a causal mask."""

    ranks: int
    stretches: int
    """Of each rank."""
    length: int
    """Of each stretch."""

    @classmethod
    def of(cls, name: str, ranks: int, tokens: int) -> Order:
        if name not in _STRETCHES:
            raise ArgumentError(f"order is {name!r:.80}; need {' or '.join(_STRETCHES)}")
        count = ranks * _STRETCHES[name]
        if tokens % count:
            raise ArgumentError(
                f"the sequence has {tokens} tokens; in {name} order, {ranks} ranks need a multiple of {count}"
            )
        return cls(ranks, _STRETCHES[name], tokens // count)

    def starts(self, rank: int) -> list[int]:
        return [place * self.length for place in (rank, 2 * self.ranks - 1 - rank)[: self.stretches]]

    def share(self, whole: Tensor, rank: int, dim: int) -> Tensor:
        """A copy, so that the whole can be freed."""
        return torch.cat([whole.narrow(dim, start, self.length) for start in self.starts(rank)], dim)

    def whole(self, shares: Sequence[Tensor], dim: int) -> Tensor:
        rounds = [[share.narrow(dim, i * self.length, self.length) for share in shares] for i in range(self.stretches)]
        return torch.cat([stretch for i, each in enumerate(rounds) for stretch in (each[::-1] if i else each)], dim)
