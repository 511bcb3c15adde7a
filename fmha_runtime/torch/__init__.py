"""Attention for PyTorch: differentiable, traceable, and aware of autocast."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled

from fmha_runtime import api
from fmha_runtime.torch import operators
from fmha_runtime.torch.operators import is_traced

__all__ = ["attention"]


def attention(q: Tensor, k: Tensor, v: Tensor, *, deterministic: bool = False, **options: Any) -> Any:
    """`fmha_runtime.attention`, with gradients from `out` and `lse` to `q`, `k`, `v` and `sinks`.

    With `deterministic`, or under `torch.use_deterministic_algorithms`, the gradients have the same bits on every run.
    `out`, `lse`, `workspace` and `stream` are for eager calls that record no gradient.
    """
    if _is_any_autocast_enabled():
        q, k, v, options = _autocast(q, k, v, options)
    if is_traced(q, k, v):
        run = operators.attention
    elif is_grad_enabled() and (
        q.requires_grad or k.requires_grad or v.requires_grad or getattr(options.get("sinks"), "requires_grad", False)
    ):
        run = operators.EagerAttention.apply
    else:
        return api.attention(q, k, v, **options)
    out, lse = run(*operators.arguments(q, k, v, deterministic=deterministic, **options))
    return (out, lse) if options.get("return_lse") else out


def _autocast(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor, Any]:
    if not isinstance(q, Tensor) or q.is_meta or not torch.is_autocast_enabled(q.device.type):
        return q, k, v, options
    dtype, eligible = torch.get_autocast_dtype(q.device.type), (torch.float32, torch.bfloat16, torch.float16)
    q, k, v = (x.to(dtype) if isinstance(x, Tensor) and x.dtype in eligible else x for x in (q, k, v))
    sinks = options.get("sinks")
    if isinstance(sinks, Tensor) and sinks.dtype != q.dtype:
        options = {**options, "sinks": sinks.float()}
    return q, k, v, options
