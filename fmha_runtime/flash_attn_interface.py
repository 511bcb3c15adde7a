"""FlashAttention-3's functions, with its argument order, defaults and results.

`pack_gqa`, `sm_margin` and `scheduler_metadata` only steer its planner, and ours has no use for them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmha_runtime.api.merge import merge_states
from fmha_runtime.errors import ArgumentError
from fmha_runtime.torch.kv_cache import Append, Cache, attend_to_cache
from fmha_runtime.torch.lenient import attend, host_number, padded, translated

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Dense attention. Returns `out`, or `(out, lse)` with `return_attn_probs`."""
    options = translated(
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        attention_chunk=attention_chunk,
        num_splits=num_splits,
    )
    options |= _descales(q, k, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    return attend(q, k, v, qv=qv, **options, deterministic=bool(deterministic), return_lse=bool(return_attn_probs))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over packed sequences. Returns `out`, or `(out, lse)` with `return_attn_probs`."""
    options = translated(
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        attention_chunk=attention_chunk,
        num_splits=num_splits,
    )
    options.update(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqlens_q=seqused_q, seqlens_k=seqused_k)
    options.update(max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k)
    options |= _descales(q, k, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    return attend(q, k, v, qv=qv, **options, deterministic=bool(deterministic), return_lse=bool(return_attn_probs))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (batch, seq, 3, heads, dim), or (batch, seq, heads + 2 * kv_heads, dim) with `num_heads_q`."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.ndim == 4 and num_heads_q and (rest := qkv.shape[2] - num_heads_q) > 0 and rest % 2 == 0:
        q, k, v = qkv.split((num_heads_q, rest // 2, rest // 2), 2)
    else:
        raise ArgumentError(
            f"qkv has shape {tuple(qkv.shape)} and num_heads_q is {num_heads_q}; "
            "need (batch, seq, 3, heads, dim) or (batch, seq, num_heads_q + 2 * kv_heads, dim)"
        )
    options = translated(
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        attention_chunk=attention_chunk,
        num_splits=1,
    )
    options |= _descales(q, k, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    return attend(q, k, v, **options, deterministic=bool(deterministic), return_lse=bool(return_attn_probs))


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the cache after `cache_seqlens`, then attends to it. Records no gradient.

    With `return_softmax_lse` it returns `(out, lse, None, None)`; FlashAttention-3's last two are its scratch memory.
    """
    cache = Cache(
        k=k_cache, v=v_cache, seqlens=cache_seqlens, batch_idx=cache_batch_idx, leftpad=cache_leftpad, table=page_table
    )
    new = Append(
        k=k,
        v=v,
        cos=rotary_cos,
        sin=rotary_sin,
        interleaved=bool(rotary_interleaved),
        cu_seqlens=cu_seqlens_k_new,
        rotary_seqlens=rotary_seqlens,
    )
    options = translated(
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        attention_chunk=attention_chunk,
        num_splits=num_splits,
    )
    options |= _descales(q, k_cache, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    if cu_seqlens_q is not None:
        options.update(cu_seqlens_q=cu_seqlens_q, max_seqlen_q=host_number("max_seqlen_q", max_seqlen_q))
    results = attend_to_cache(q, cache, new, qv=qv, **options, return_lse=bool(return_softmax_lse))
    return (*results, None, None) if return_softmax_lse else results


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *others: Any,
    **options: Any,
) -> Tensor:
    """A placeholder. Our kernels share their work out as they run, so there is nothing to prepare."""
    return cache_seqlens.new_zeros(1)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges (splits, batch, seq, heads, dim) and (splits, batch, seq, heads) along their first axis."""
    if out is None:
        out = out_partial.new_empty(out_partial.shape[1:], dtype=out_dtype)
    elif out_dtype not in (None, out.dtype):
        raise ArgumentError(f"out has dtype {out.dtype}, and out_dtype is {out_dtype}; need them to agree")
    elif out.shape != out_partial.shape[1:]:
        raise ArgumentError(f"out has shape {tuple(out.shape)}; need {tuple(out_partial.shape[1:])}, as a part has")
    lses, dim = lse_partial.mT.unbind(), out.shape[-1]
    if dim % 8:
        parts = padded(out_partial).contiguous()
        wide, lse = merge_states(parts.unbind(), lses, out=parts.new_empty(parts.shape[1:], dtype=out.dtype))
        out.copy_(wide[..., :dim])
    else:
        _, lse = merge_states(out_partial.unbind(), lses, out=out)
    return out, lse.mT


def _descales(q: Tensor, k: Tensor, *, q_descale: Any, k_descale: Any, v_descale: Any) -> dict[str, Any]:
    """Those of fp8 tensors. Servers pass all three whatever the dtypes."""
    descales = {"k_descale": k_descale, "v_descale": v_descale} if k.element_size() == 1 else {}
    return descales | {"q_descale": q_descale} if q.element_size() == 1 else descales
