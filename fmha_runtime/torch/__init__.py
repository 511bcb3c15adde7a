"""Attention for PyTorch: differentiable, traceable, and aware of autocast."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fmha_runtime.api import forward
from fmha_runtime.api.calls import execute
from fmha_runtime.errors import ArgumentError
from fmha_runtime.torch import operators, passes

__all__ = ["attention"]


def attention(q: Tensor, k: Tensor, v: Tensor, *, deterministic: bool = False, **options: Any) -> Any:
    """`fmha_runtime.attention`, with gradients from `out` and `lse` to `q`, `k`, `v` and `sinks`.

    With `deterministic`, or under `torch.use_deterministic_algorithms`, the gradients have the same bits on every run.
    `out`, `lse`, `workspace` and `stream` are for eager calls that record no gradient.
    """
    if forward_ad._current_level >= 0:
        refuse_tangents(q=q, k=k, v=v, **options)
    if _is_any_autocast_enabled():
        q, k, v, options = _autocast(q, k, v, options)
    if is_traced(q, k, v):
        out, lse = operators.run_forward(passes.checked(q, k, v, options), deterministic)
    elif is_grad_enabled() and (
        q.requires_grad or k.requires_grad or v.requires_grad or getattr(options.get("sinks"), "requires_grad", False)
    ):
        out, lse = _record(q, k, v, options.get("sinks"), passes.checked(q, k, v, options), deterministic)
    else:
        return forward.attention(q, k, v, **options)
    return (out, lse) if options.get("return_lse") else out


def attention_by_head(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
    """For adapters whose inputs are (batch, heads, seq, dim). The output is (batch, seq, heads, dim)."""
    is_plain = not (is_grad_enabled() or forward_ad._current_level >= 0 or _is_any_autocast_enabled())
    if is_plain and not is_traced(q, k, v) and "deterministic" not in options:
        return execute(forward.FORWARD_BY_HEAD, {"q": q, "k": k, "v": v, **options})["out"]
    return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)


def is_traced(q: Tensor, k: Tensor, v: Tensor) -> Any:
    """Whether a compiler, a mode or a tensor subclass has to see a call. If not, it is spared the dispatcher's cost."""
    return (
        is_dynamo_compiling()
        or not type(q) is type(k) is type(v) is Tensor
        or q.is_meta
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


class EagerAttention(torch.autograd.Function):
    """A call that only autograd has to see."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        arguments: passes.Arguments,
        deterministic: bool,
    ) -> Any:
        results = passes.run_forward(arguments)
        passes.remember(ctx, arguments, deterministic, results)
        return results

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        is_seen = is_grad_enabled() or is_traced(dout, dout, dout)
        run = operators.run_backward if is_seen else passes.run_backward
        return *passes.differentiate(ctx, dout, dlse, run), None, None


_record = super(torch.autograd.Function, EagerAttention).apply
"""`EagerAttention.apply` without the part in Python, which is for the transforms that `is_traced` has ruled out."""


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
