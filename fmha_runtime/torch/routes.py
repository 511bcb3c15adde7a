"""`attention`, and the way that each call takes: through the operators, through autograd alone, or straight."""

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


def attention(q: Tensor, k: Tensor, v: Tensor, *, deterministic: bool = False, **options: Any) -> Any:
    """`fmha_runtime.attention`, with gradients from `out` and `lse` to `q`, `k`, `v`, `sinks` and `bias`.

    Unless it is given, `dropout_seed` is drawn from torch's generator for the GPU.
    With `deterministic`, or under `torch.use_deterministic_algorithms`, the gradients have the same bits on every run.
    `out`, `lse`, `workspace` and `stream` are for eager calls that record no gradient.
    """
    return route(BY_TOKEN, q, k, v, deterministic, options)


def attention_by_head(q: Tensor, k: Tensor, v: Tensor, *, deterministic: bool = False, **options: Any) -> Any:
    """For adapters whose inputs are (batch, heads, seq, dim). The output is (batch, seq, heads, dim)."""
    return route(BY_HEAD, q, k, v, deterministic, options)


def route(axes: Axes, q: Tensor, k: Tensor, v: Tensor, deterministic: bool, options: dict[str, Any]) -> Any:
    if forward_ad._current_level >= 0:
        refuse_tangents(q=q, k=k, v=v, **options)
    if _is_any_autocast_enabled():
        q, k, v, options = autocast(q, k, v, options)
    if options.get("dropout") and options.get("dropout_seed") is None:
        options["dropout_seed"] = draw_seed(q.device)
    if is_traced(q, k, v):
        q, k, v = axes.by_token((q, k, v))
        arguments = passes.checked(q, k, v, options)
        if hasattr(q, "device_mesh"):
            from fmha_runtime.torch.sharding import distributed

            arguments = distributed(arguments)
        out, lse = operators.run_forward(arguments, deterministic)
        return (out, lse) if options.get("return_lse") else out
    sinks, bias = options.get("sinks"), options.get("bias")
    if is_grad_enabled() and (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or any(getattr(x, "requires_grad", False) for x in (sinks, bias))
    ):
        return eager.record(q, k, v, sinks, bias, (axes, passes.checked(q, k, v, options), deterministic))
    return attend(axes.forward, q, k, v, options)


def draw_seed(device: torch.device) -> Tensor:
    """A graph's replay draws a new one, and a checkpoint's second run the same."""
    return torch.randint(2**63 - 1, (1,), device=device)


def refuse_tangents(**arguments: Any) -> None:
    """torch would take the results' tangents to be zero."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise ArgumentError(f"{name} has a tangent, and attention has no forward-mode derivative")


def autocast(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor, Any]:
    if not isinstance(q, Tensor) or q.is_meta or not torch.is_autocast_enabled(q.device.type):
        return q, k, v, options
    dtype, eligible = torch.get_autocast_dtype(q.device.type), (torch.float32, torch.bfloat16, torch.float16)

    def cast(x: Any) -> Any:
        return x.to(dtype) if isinstance(x, Tensor) and x.dtype in eligible else x

    q, k, v = cast(q), cast(k), cast(v)
    options = {**options, **{name: cast(options[name]) for name in ("q_rope", "bias") if name in options}}
    sinks = options.get("sinks")
    if isinstance(sinks, Tensor) and sinks.dtype != q.dtype:
        options = {**options, "sinks": sinks.float()}
    return q, k, v, options
