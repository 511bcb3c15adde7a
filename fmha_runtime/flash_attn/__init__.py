"""FlashAttention-2's functions, with its argument order, defaults and results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fmha_runtime.errors import ArgumentError
from fmha_runtime.flash_attn import alibi
from fmha_runtime.flash_attn.weights import signed_weights
from fmha_runtime.torch.kv_cache import Append, Cache, attend_to_cache, paged_lengths
from fmha_runtime.torch.lenient import attend, translated
from fmha_runtime.torch.routes import draw_seed

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Dense attention. Returns `out`, or with `return_attn_probs` also the LSE and `signed_weights`."""
    options = translated(
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap, dropout_p=dropout_p
    )
    if alibi_slopes is not None:
        options["alibi_slopes"] = alibi_slopes
    if not return_attn_probs:
        return attend(q, k, v, **options, deterministic=bool(deterministic))
    if "dropout" in options:
        options["dropout_seed"] = draw_seed(q.device)
    out, lse = attend(q, k, v, **options, deterministic=bool(deterministic), return_lse=True)
    if alibi.is_shifted(options, k.shape[1]):
        lse = alibi.shifted_dense(lse, alibi_slopes, k.shape[1])
    return out, lse, signed_weights(q, k, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over packed sequences. With `block_table`, `k` and `v` are pages, and there is no backward pass."""
    options = translated(
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap, dropout_p=dropout_p
    )
    if alibi_slopes is not None:
        options["alibi_slopes"] = alibi_slopes
    options.update(cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k)
    if block_table is None:
        options.update(cu_seqlens_k=cu_seqlens_k)
    else:
        cache = Cache(k=k, v=v, table=block_table)
        options.update(page_table=block_table, seqlens_k=paged_lengths(q, cache, cu_seqlens_q, cu_seqlens_k))
    if not return_attn_probs:
        return attend(q, k, v, **options, deterministic=bool(deterministic))
    if "dropout" in options:
        options["dropout_seed"] = draw_seed(q.device)
    out, lse = attend(q, k, v, **options, deterministic=bool(deterministic), return_lse=True)
    if alibi.is_shifted(options, max_seqlen_k):
        lse = alibi.shifted_packed(lse, alibi_slopes, cu_seqlens_q, cu_seqlens_k)
    return out, lse, signed_weights(q, k, options)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Any:
    """`flash_attn_func` on one (batch, seq, 3, heads, dim) tensor."""
    q, k, v = _unstack("qkv", qkv, 5)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    """`flash_attn_func` with keys and values in one (batch, seq, 2, heads, dim) tensor."""
    k, v = _unstack("kv", kv, 5)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Any:
    """`flash_attn_varlen_func` on one (tokens, 3, heads, dim) tensor."""
    q, k, v = _unstack("qkv", qkv, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    """`flash_attn_varlen_func` with keys and values in one (tokens, 2, heads, dim) tensor."""
    k, v = _unstack("kv", kv, 4)
    return flash_attn_varlen_func(q, k, v, *args, **options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the cache after `cache_seqlens`, then attends to it. Records no gradient."""
    cache = Cache(
        k=k_cache, v=v_cache, seqlens=cache_seqlens, batch_idx=cache_batch_idx, leftpad=cache_leftpad, table=block_table
    )
    new = Append(k=k, v=v, cos=rotary_cos, sin=rotary_sin, interleaved=bool(rotary_interleaved))
    options = translated(
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap, num_splits=num_splits
    )
    if alibi_slopes is not None:
        options["alibi_slopes"] = alibi_slopes
    if not return_softmax_lse:
        return attend_to_cache(q, cache, new, **options)
    out, lse = attend_to_cache(q, cache, new, **options, return_lse=True)
    if alibi.is_shifted(options, cache.room):
        ends = cache.lengths(q.shape[0]) + new.dense_rows
        lse = alibi.shifted_dense(lse, alibi_slopes, ends if cache_leftpad is None else ends - cache_leftpad)
    return out, lse


def _unstack(name: str, stacked: Tensor, rank: int) -> Any:
    if stacked.ndim != rank or stacked.shape[-3] != len(name):
        rows = "batch, seq" if rank == 5 else "tokens"
        raise ArgumentError(f"{name} has shape {tuple(stacked.shape)}; need ({rows}, {len(name)}, heads, dim)")
    return stacked.unbind(-3)
