"""The ring method: keys and values go from rank to rank, and the next are on their way while a rank attends."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmha_runtime.api.backward import attention_backward
from fmha_runtime.api.forward import attention as attend
from fmha_runtime.api.merge import merge_states
from fmha_runtime.torch.parallel import pairs
from fmha_runtime.torch.parallel.order import Order
from fmha_runtime.torch.parallel.pairs import Pair
from fmha_runtime.torch.parallel.ranks import Arrival, Ranks
from fmha_runtime.torch.passes import addressable

MOST_PARTS = 4
"""Partial results that a stretch keeps before it merges them. More would save traffic, and take memory."""


def attention(
    q: Tensor, k: Tensor, v: Tensor, ranks: Ranks, order: Order, deterministic: bool, options: dict[str, Any]
) -> Tensor:
    out: Tensor = _RingAttention.apply(q, k, v, options.get("sinks"), Ring(ranks, order, options), deterministic)
    return out


@dataclass(frozen=True)
class Ring:
    ranks: Ranks
    order: Order
    options: dict[str, Any]

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        *batch, tokens, heads, _ = q.shape
        out, lse = q.new_empty((*q.shape[:-1], v.shape[-1])), q.new_empty((*batch, heads, tokens), dtype=torch.float32)
        parts: list[list[tuple[Tensor, Tensor]]] = [[] for _ in range(self.order.stretches)]
        for step, *cache in self._round(k, v):
            for pair in step:
                queries, (keys, values) = self._rows(q, pair.queries), (self._rows(x, pair.keys) for x in cache)
                part, part_lse = attend(
                    queries, keys, values, return_lse=True, **pair.options(queries, keys, self.options)
                )
                for i, stretch in enumerate(pair.queries):
                    own = parts[stretch]
                    if len(own) == MOST_PARTS:
                        own[:] = [_merged(own, out=torch.empty_like(own[0][0], dtype=torch.float32))]
                    own.append(self._results(part, part_lse, range(i, i + 1)))
        for stretch, own in enumerate(parts):
            _merged(own, *self._results(out, lse, range(stretch, stretch + 1)))
        return out, lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, deterministic: bool
    ) -> list[Tensor | None]:
        """Given the merged results, a pair's call gives its share. dK and dV follow their keys, a step late."""
        dq, *sums = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
        dsinks, count = [], 0
        arrival: Arrival | None = None
        for count, (step, *cache) in enumerate(self._round(k, v)):
            if count:
                arrival = self.ranks.pass_on(sums)
            for pair in step:
                queries, (keys, values) = self._rows(q, pair.queries), (self._rows(x, pair.keys) for x in cache)
                given = self._rows(dout, pair.queries), queries, keys, values, *self._results(out, lse, pair.queries)
                options = pair.options(queries, keys, self.options)
                shares = attention_backward(*given, deterministic=deterministic, **options)
                sums, arrival = arrival() if arrival else sums, None
                self._rows(dq, pair.queries).add_(shares.dq)
                for total, share in zip(sums, (shares.dk, shares.dv), strict=True):
                    self._rows(total, pair.keys).add_(share)
                dsinks += [] if shares.dsinks is None else [shares.dsinks]
            sums, arrival = arrival() if arrival else sums, None
        gradients = [total.to(q.dtype) for total in sums]
        dk, dv = self.ranks.pass_on(gradients, -count)() if count else gradients
        return [dq.to(q.dtype), dk, dv, torch.stack(dsinks).sum(0) if dsinks else None]

    def _round(self, k: Tensor, v: Tensor) -> Iterator[tuple[list[Pair], Tensor, Tensor]]:
        has_positions = "cu_seqlens_q" in self.options or "alibi_slopes" in self.options
        *steps, last = pairs.steps(self.order, self.ranks.rank, self.options["window"], has_positions)
        for step in steps:
            arrival = self.ranks.pass_on([k, v])
            yield step, k, v
            k, v = arrival()
        yield last, k, v

    def _rows(self, tensor: Tensor, stretches: range, dim: int = -3) -> Tensor:
        return tensor.narrow(dim, stretches.start * self.order.length, len(stretches) * self.order.length)

    def _results(self, out: Tensor, lse: Tensor, stretches: range) -> tuple[Tensor, Tensor]:
        return self._rows(out, stretches), self._rows(lse, stretches, -1)


def _merged(parts: list[tuple[Tensor, Tensor]], out: Tensor, lse: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return merge_states([part for part, _ in parts], [part for _, part in parts], out=out, lse=lse)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ring: Ring, deterministic: bool
    ) -> Any:
        out, lse = ring.forward(q, k, v)
        ctx.ring, ctx.deterministic = ring, deterministic
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        deterministic = ctx.deterministic or torch.are_deterministic_algorithms_enabled()
        return *ctx.ring.backward(addressable(dout), *ctx.saved_tensors, deterministic), None, None
