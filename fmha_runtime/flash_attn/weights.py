"""What `return_attn_probs` shows of dropout. It is for tests: it waits for the GPU, and takes quadratic memory."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmha_runtime.packs.convention import dropout_threshold
from fmha_runtime.problem import dropout

_TILE = 128


def signed_weights(q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    """Each weight over its row's largest, and negative if it was dropped. It is empty if there is no dropout.

    The shape is (batch, heads, queries, keys), with the longest lengths rounded up to multiples of 128.
    """
    if "dropout" not in options:
        return q.new_empty(0)
    q, k = q.detach(), k.detach()
    queries, keys = _sequences(q, options.get("cu_seqlens_q")), _sequences(k, options.get("cu_seqlens_k"))
    if "page_table" in options:
        tables = zip(options["page_table"], options["seqlens_k"].tolist(), strict=True)
        keys = [k[pages[: -(-length // k.shape[1])]].flatten(0, 1)[:length] for pages, length in tables]
    longest = (
        max(int(options.get(f"max_seqlen_{x}", 0)), 0, *map(len, each)) for x, each in (("q", queries), ("k", keys))
    )
    signed = q.new_zeros(len(queries), q.shape[-2], *(length + -length % _TILE for length in longest))
    least = torch.finfo(q.dtype).tiny * torch.finfo(q.dtype).eps  # a zero would lose its sign to a comparison
    for index, (own_q, own_k) in enumerate(zip(queries, keys, strict=True)):
        if len(own_q) and len(own_k):
            weights = _weights(own_q, own_k, index, options).clamp_(min=least)
            signed[index, :, : len(own_q), : len(own_k)] = weights.where(_kept(weights, index, options), -weights)
    return signed


def _sequences(tensor: Tensor, bounds: Tensor | None) -> list[Tensor]:
    return list(tensor) if bounds is None else [tensor[start:end] for start, end in pairwise(bounds.tolist())]


def _weights(q: Tensor, k: Tensor, index: int, options: dict[str, Any]) -> Tensor:
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", q.float() * options.get("scale", q.shape[2] ** -0.5), k.float())
    ahead = torch.arange(len(k), device=q.device) - torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    if softcap := options.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    if (slopes := options.get("alibi_slopes")) is not None:
        scores -= (slopes if slopes.ndim == 1 else slopes[index])[:, None, None] * ahead.abs()
    left, right = (len(q) + len(k) if side < 0 else side for side in options.get("window", (-1, -1)))
    scores.masked_fill_((ahead < -left) | (ahead > (0 if options.get("causal") else right)), -torch.inf)
    return (scores - scores.amax(-1, keepdim=True)).exp_().nan_to_num_(0.0)


def _kept(weights: Tensor, index: int, options: dict[str, Any]) -> Tensor:
    heads, queries, keys = weights.shape
    words = dropout.words(int(options["dropout_seed"]), index, heads, np.arange(queries), np.arange(keys))
    of_queries, of_keys = (torch.from_numpy(each.astype(np.int64)).to(weights.device) for each in words)
    return of_queries[..., None] * of_keys & 0xFFFFFFFF >= 2 * dropout_threshold(options["dropout"])
