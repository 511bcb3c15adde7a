"""Attention for PyTorch: differentiable, traceable, and aware of autocast."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad

from fmha_runtime.api.forward import attend
from fmha_runtime.errors import ArgumentError
from fmha_runtime.torch import eager, operators, passes
from fmha_runtime.torch.eager import is_traced
from fmha_runtime.torch.passes import BY_HEAD, BY_TOKEN, Axes

__all__ = ["attention"]


def attention(q: Tensor, k: Tensor, v: Tensor, *, deterministic: bool = False, **options: Any) -> Any:
    """`fmha_runtime.attention`, with gradients from `out` and `lse` to `q`, `k`, `v` and `sinks`.

    With `deterministic`, or under `torch.use_deterministic_algorithms`, the gradients have the same bits on every run.
    `out`, `lse`, `workspace` and `stream` are for eager calls that record no gradient.
    """
    return _route(BY_TOKEN, q, k, v, deterministic, options)


def attention_by_head(q: Tensor, k: Tensor, v: Tensor, *, deterministic: bool = False, **options: Any) -> Any:
    """For adapters whose inputs are (batch, heads, seq, dim). The output is (batch, seq, heads, dim)."""
    return _route(BY_HEAD, q, k, v, deterministic, options)


def _route(axes: Axes, q: Tensor, k: Tensor, v: Tensor, deterministic: bool, options: dict[str, Any]) -> Any:
    if forward_ad._current_level >= 0:
        refuse_tangents(q=q, k=k, v=v, **options)
    if _is_any_autocast_enabled():
        q, k, v, options = _autocast(q, k, v, options)
    if is_traced(q, k, v):
        q, k, v = axes.by_token((q, k, v))
        out, lse = operators.run_forward(passes.checked(q, k, v, options), deterministic)
        return (out, lse) if options.get("return_lse") else out
    sinks = options.get("sinks")
    if is_grad_enabled() and (
        q.requires_grad or k.requires_grad or v.requires_grad or getattr(sinks, "requires_grad", False)
    ):
        return eager.record(q, k, v, sinks, (axes, passes.checked(q, k, v, options), deterministic))
    return attend(axes.forward, q, k, v, options)


def refuse_tangents(**arguments: Any) -> None:
    """torch would take the results' tangents to be zero."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise ArgumentError(f"{name} has a tangent, and attention has no forward-mode derivative")


def _autocast(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor, Any]:
    if not isinstance(q, Tensor) or q.is_meta or not torch.is_autocast_enabled(q.device.type):
        return q, k, v, options
    dtype, eligible = torch.get_autocast_dtype(q.device.type), (torch.float32, torch.bfloat16, torch.float16)

    def cast(x: Any) -> Any:
        return x.to(dtype) if isinstance(x, Tensor) and x.dtype in eligible else x

    q, k, v = cast(q), cast(k), cast(v)
    if "q_rope" in options:
        options = {**options, "q_rope": cast(options["q_rope"])}
    sinks = options.get("sinks")
    if isinstance(sinks, Tensor) and sinks.dtype != q.dtype:
        options = {**options, "sinks": sinks.float()}
    return q, k, v, options
