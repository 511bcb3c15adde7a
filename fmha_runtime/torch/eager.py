"""Calls that only autograd has to see, which are spared the dispatcher's cost."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from fmha_runtime.torch import operators, passes
from fmha_runtime.torch.passes import Arguments, Axes


def is_traced(q: Tensor, k: Tensor, v: Tensor) -> Any:
    """Whether a compiler, a mode or a tensor subclass has to see a call."""
    return (
        is_dynamo_compiling()
        or not type(q) is type(k) is type(v) is Tensor
        or q.is_meta
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


class EagerAttention(torch.autograd.Function):
    """Takes the tensors that get gradients, and then the call: its axes, its arguments, and `deterministic`."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        bias: Tensor | None,
        call: tuple[Axes, Arguments, bool],
    ) -> Any:
        ctx.axes, arguments, deterministic = call
        results = passes.run_forward(arguments, ctx.axes)
        passes.remember(ctx, arguments, deterministic, results)
        return results if arguments.get("return_lse") else results[0]

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        axes, arguments = ctx.axes, passes.recall(ctx, dout, dlse, wants_dbias=ctx.needs_input_grad[4])
        if not (is_grad_enabled() or is_traced(dout, dout, dout)):
            return *passes.run_backward(arguments, axes), None
        arguments |= zip("qkv", axes.by_token([arguments[name] for name in "qkv"]), strict=True)
        *gradients, dsinks, dbias = operators.run_backward(arguments)
        return *axes.by_token(gradients), dsinks, dbias, None


record = super(torch.autograd.Function, EagerAttention).apply
"""`EagerAttention.apply` without the part in Python, which is for the transforms that `is_traced` has ruled out."""
