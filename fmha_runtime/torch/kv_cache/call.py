"""The way in: checks a call on a cache, and chooses how it runs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fmha_runtime.problem.rules import LIMIT
from fmha_runtime.torch.eager import is_traced
from fmha_runtime.torch.kv_cache.arguments import Append, Cache, count_sequences, expect_tensor, expect_vector
from fmha_runtime.torch.kv_cache.operator import traced_step
from fmha_runtime.torch.kv_cache.places import Places
from fmha_runtime.torch.kv_cache.screen import Screen
from fmha_runtime.torch.kv_cache.step import append_and_attend
from fmha_runtime.torch.kv_cache.tokens import Spans
from fmha_runtime.torch.lenient import attend
from fmha_runtime.torch.routes import refuse_tangents


@torch.no_grad()
def attend_to_cache(q: Tensor, cache: Cache, new: Append, **options: Any) -> Any:
    """Appends in place, then attends. A call that is refused writes nothing, and nor does a corrupt sequence."""
    batch = count_sequences(q, options.get("cu_seqlens_q"))
    new.check(q, cache, batch)
    if q.is_meta or not torch.is_autocast_enabled(q.device.type):
        return _run(q, cache, new, batch, options)
    if q.dtype in (torch.float32, torch.bfloat16, torch.float16):  # a cache stays as it is, so q follows it
        q = q.to(cache.k.dtype if cache.k.element_size() > 1 else torch.get_autocast_dtype(q.device.type))
    with torch.autocast(q.device.type, enabled=False):
        return _run(q, cache, new, batch, options)


def paged_lengths(q: Tensor, cache: Cache, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> Tensor:
    """`seqlens_k` for a paged cache whose lengths are given as running sums."""
    batch = count_sequences(q, cu_seqlens_q)
    cache.check(q, batch, 0)
    expect_tensor("cu_seqlens_k", cu_seqlens_k, q)
    expect_vector("cu_seqlens_k", cu_seqlens_k, batch + 1, q)
    screen, spans = Screen(q), Spans(cu_seqlens_k, LIMIT)
    spans.screen("cu_seqlens_k", screen)
    return screen.marked(spans.counts)


def _run(q: Tensor, cache: Cache, new: Append, batch: int, options: dict[str, Any]) -> Any:
    if cache.seqlens is None and cache.batch_idx is None and cache.leftpad is None and cache.table is None:
        return attend(q, cache.k[:batch], cache.v[:batch], **options)
    if new.k is None or not batch:
        screen = Screen(q)
        return attend(q, **Places(cache, batch, None, screen).arguments(screen), **options)
    if forward_ad._current_level >= 0:
        refuse_tangents(q=q, k=new.k, v=new.v, k_cache=cache.k, v_cache=cache.v, **options)
    step = traced_step if is_traced(q, cache.k, cache.v) else append_and_attend
    return step(q, cache, new, batch, options)
