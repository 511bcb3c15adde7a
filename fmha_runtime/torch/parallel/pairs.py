"""The calls that make up attention between two ranks' shares: one for each pair of stretches that meet."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fmha_runtime.torch.parallel.order import Order

Window = tuple[int | None, int | None]


@dataclass(frozen=True)
class Pair:
    """Some of one rank's stretches of queries, and some of another's of keys."""

    queries: range
    keys: range
    starts: tuple[int, int] | None
    """Of both, in the whole sequence. None if that makes no difference, since every query sees every key alike."""

    def options(self, q: Tensor, k: Tensor, given: dict[str, Any]) -> dict[str, Any]:
        """For its call. The sinks count once, where a stretch meets itself."""
        if self.starts is None:
            # With a window, though it hides nothing, blocks draw their work. So none waits for an SM that NCCL holds.
            return given | {"window": (None, q.shape[-3] + k.shape[-3]), "sinks": None}
        first_query, first_key = self.starts
        options = given if first_query == first_key else given | {"sinks": None}
        if (bounds := given.get("cu_seqlens_q")) is None:
            return options | {"q_offsets": q.new_full(q.shape[:1], first_query - first_key, dtype=torch.int32)}
        return options | {
            "cu_seqlens_q": (bounds - first_query).clamp(0, len(q)),
            "cu_seqlens_k": (bounds - first_key).clamp(0, len(k)),
            "q_offsets": bounds[:-1].clamp(min=first_query) - bounds[:-1].clamp(min=first_key),
        }


@lru_cache(maxsize=64)
def steps(order: Order, rank: int, window: Window, has_positions: bool) -> list[list[Pair]]:
    """A rank's pairs with the keys of each rank before it, its own first, as far back as any rank has a pair.

    Scores that have positions depend on those even where the window hides nothing.
    """

    def pairs(own: int, distance: int) -> list[Pair]:
        return _joined(_pairs(order, own, (own - distance) % order.ranks, window, has_positions))

    farthest = next((d for d in range(order.ranks - 1, 0, -1) if any(pairs(own, d) for own in range(order.ranks))), 0)
    return [pairs(rank, distance) for distance in range(farthest + 1)]


def _pairs(order: Order, own: int, other: int, window: Window, has_positions: bool) -> list[Pair]:
    left, right = (order.ranks * order.stretches * order.length if side is None else side for side in window)
    pairs, spread = [], order.length - 1
    for (i, first_query), (j, first_key) in product(enumerate(order.starts(own)), enumerate(order.starts(other))):
        lead, is_itself = first_query - first_key, (own, i) == (other, j)
        if is_itself or -right - spread <= lead <= left + spread:
            is_open = -right + spread <= lead <= left - spread and not (has_positions or is_itself)
            pairs.append(Pair(range(i, i + 1), range(j, j + 1), None if is_open else (first_query, first_key)))
    return pairs


def _joined(pairs: list[Pair]) -> list[Pair]:
    """Open pairs that share their queries become one, and then those that share their keys."""
    for shared, other in (("queries", "keys"), ("keys", "queries")):
        joined: list[Pair] = []
        for pair in pairs:
            last = joined[-1] if joined else None
            if last and not (last.starts or pair.starts) and getattr(last, shared) == getattr(pair, shared):
                both: dict[str, Any] = {other: range(getattr(last, other).start, getattr(pair, other).stop)}
                joined[-1] = replace(last, **both)
            else:
                joined.append(pair)
        pairs = joined
    return pairs
