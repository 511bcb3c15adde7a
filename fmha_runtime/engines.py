"""What the back ends of serving engines share: the check of a layer at start-up, and the call for one step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmha_runtime import ArgumentError, DeviceArray, attention, why_not
from fmha_runtime.packs.convention import MLA_DIMS

_TOKENS, _PAGE = 256, 16
"""Of the calls that stand for all of a layer's."""


def refuse(wishes: Mapping[str, object]) -> None:
    """Takes the things that we lack, each with whether the engine asks for it."""
    if asked := [name for name, is_asked in wishes.items() if is_asked]:
        raise ArgumentError(f"fmha-aot cannot serve {' or '.join(asked)}; choose another attention back end")


@dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: Any
    cache_dtype: Any

    def check(self, **options: Any) -> None:
        """Raises now if a prefill or a decode would be refused later. That also loads their kernels."""
        q = placeholder((_TOKENS, self.heads, self.head_dim), self.dtype)
        k = placeholder((1, _PAGE, self.kv_heads, self.head_dim), self.cache_dtype)
        strides = k.strides if self.head_dim == MLA_DIMS[0] else None
        v = DeviceArray.from_pointer(0, (*k.shape[:3], self.value_dim), self.cache_dtype, strides)
        tables = {"cu_seqlens_q": (3,), "seqlens_k": (2,), "page_table": (2, _TOKENS)}
        options |= {name: placeholder(shape, "int32") for name, shape in tables.items()}
        for longest in (1, _TOKENS):
            if reason := why_not(q, k, v, max_seqlen_q=longest, **options):
                raise ArgumentError(f"fmha-aot cannot serve this model's attention: {reason}")


def placeholder(shape: tuple[int, ...], dtype: Any) -> DeviceArray:
    return DeviceArray.from_pointer(0, shape, dtype)


def window(reach: int, causal: bool) -> tuple[int, int]:
    """An engine's window, of `reach` keys beside a query's own, has two sides unless it is causal."""
    return reach, 0 if causal else reach


def rounds_queries(dtype: Any, cache_dtype: Any, sinks: Tensor | None) -> bool:
    """Queries follow an fp8 cache, as on an engine's own back ends. They then give bfloat16, and take no sinks."""
    return cache_dtype == torch.float8_e4m3fn and dtype == torch.bfloat16 and sinks is None


Bounds = tuple[Tensor, int]
"""Where each packed sequence starts and the last ends, and the longest's length."""


def attend_packed(q: Tensor, k: Tensor, v: Tensor, queries: Bounds, keys: Bounds, **options: Any) -> Any:
    """Over keys that are not in the cache."""
    options["cu_seqlens_q"], options["max_seqlen_q"] = queries
    options["cu_seqlens_k"], options["max_seqlen_k"] = keys
    return attention(q, k, v, **options)


@dataclass
class Step:
    """Where a batch's queries and cached keys lie. Every layer of a kind shares one."""

    page_table: Tensor
    seqlens_k: Tensor
    max_seqlen_k: int
    cu_seqlens_q: Tensor | None = None
    """None if all sequences have as many queries, which spares each layer a launch."""
    max_seqlen_q: int | None = None

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None, q_rope: Tensor | None = None, **options: Any
    ) -> Tensor:
        """`q`, `q_rope` and the result are (tokens, heads, dim), and `k` and `v` (pages, page_size, heads, dim)."""
        options |= {"page_table": self.page_table, "seqlens_k": self.seqlens_k, "max_seqlen_k": self.max_seqlen_k}
        if self.cu_seqlens_q is not None:
            options |= {"cu_seqlens_q": self.cu_seqlens_q, "max_seqlen_q": self.max_seqlen_q}
            return attention(q, k, v, out=out, q_rope=q_rope, **options)
        batch = self.seqlens_k.shape[0]
        rows = batch, q.shape[0] // max(batch, 1)
        q, q_rope, out = (None if x is None else x.view(*rows, *x.shape[1:]) for x in (q, q_rope, out))
        return attention(q, k, v, out=out, q_rope=q_rope, **options).flatten(0, 1)
