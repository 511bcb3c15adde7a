"""`torch.ops.fmha_aot.attention` and `attention_backward`: the passes as compilers and tensor subclasses see them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from fmha_runtime.errors import ArgumentError, ArgumentTypeError
from fmha_runtime.problem.options import DIFFERENTIABLE, OPTIONS, Option, Pass
from fmha_runtime.torch import passes
from fmha_runtime.torch.mapping import mapped
from fmha_runtime.torch.passes import Arguments

# The forward operator carries `deterministic` for its backward pass.
FORWARD = [o for o in OPTIONS if o.schema and (o.passes & Pass.FORWARD or o.name == "deterministic")]
BACKWARD = [o for o in OPTIONS if o.schema and o.passes & Pass.BACKWARD]

# Plain tuples, which Dynamo can trace through.
_FORWARD_ORDER, _BACKWARD_ORDER = (tuple((o.name, o.default) for o in each) for each in (FORWARD, BACKWARD))
_BIAS = [option.name for option in FORWARD].index("bias")


def _encoded(name: str, value: Any) -> Any:
    """A schema's list has no None, so an unbounded side of the window is -1."""
    if name != "window":
        return value
    if not isinstance(value, (tuple, list)):
        raise ArgumentTypeError(f"window is {value}; need (left, right), each an int or None")
    return [-1 if side is None else side for side in value]


def in_order(order: Sequence[tuple[str, Any]], arguments: Arguments) -> list[Any]:
    return [_encoded(name, arguments.get(name, default)) for name, default in order]


def by_name(options: Sequence[Option], values: Sequence[Any]) -> Arguments:
    """The dispatcher leaves out the last values where they are the defaults."""
    return {option.name: value for option, value in zip(options, values, strict=False) if value is not None}


def run_forward(arguments: Arguments, deterministic: bool) -> Any:
    values = in_order(_FORWARD_ORDER, {**arguments, "deterministic": deterministic})
    return (_Transformed.apply if _is_transformed() else attention)(*values)


def run_backward(arguments: Arguments) -> list[Tensor | None]:
    run = _TransformedBackward.apply if _is_transformed() else attention_backward
    pairs = zip(DIFFERENTIABLE, run(*in_order(_BACKWARD_ORDER, arguments)), strict=True)
    return [gradient if has_gradient(name, arguments) else None for name, gradient in pairs]


def has_gradient(name: str, arguments: Arguments) -> Any:
    return arguments.get("return_dbias") if name == "bias" else name in arguments


def _is_transformed() -> bool:
    return not torch.compiler.is_dynamo_compiling() and torch._C._are_functorch_transforms_active()


def _operator(name: str, options: Sequence[Option], results: int) -> Any:
    """All after the last required tensor have defaults, so a program exported before one existed still runs."""
    required = 1 + max(i for i, option in enumerate(options) if option.schema == "Tensor")
    listed = [f"{o.schema} {o.name}" for o in options[:required]]
    listed += [f"{o.schema} {o.name}={_encoded(o.name, o.default)}" for o in options[required:]]
    schema = f"({', '.join(listed)}) -> ({', '.join(['Tensor'] * results)})"
    return torch.library.custom_op(f"fmha_aot::{name}", mutates_args=(), schema=schema)


@_operator("attention", FORWARD, results=2)
def attention(*values: Any) -> Any:
    return passes.run_forward({**by_name(FORWARD, values), "deterministic": None})


@attention.register_fake
def _attention_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    if q.ndim not in (3, 4):
        raise ArgumentError(f"q has shape {tuple(q.shape)}; need (batch, seq, heads, dim) or (tokens, heads, dim)")
    *batch, tokens, heads, _dim = q.shape
    out = q.new_empty((*batch, tokens, heads, v.shape[-1]), dtype=torch.bfloat16 if q.element_size() == 1 else q.dtype)
    return out, q.new_empty((*batch, heads, tokens), dtype=torch.float32)


@_operator("attention_backward", BACKWARD, results=len(DIFFERENTIABLE))
def attention_backward(*values: Any) -> tuple[Tensor, ...]:
    """The gradient of an absent tensor is empty."""
    arguments = by_name(BACKWARD, values)
    return tuple(arguments["q"].new_empty(0) if x is None else x for x in passes.run_backward(arguments))


@attention_backward.register_fake
def _gradient_shapes(*values: Any) -> tuple[Tensor, ...]:
    arguments = by_name(BACKWARD, values)
    inputs = (arguments[name] if has_gradient(name, arguments) else None for name in DIFFERENTIABLE)
    return tuple(arguments["q"].new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs)


def _remember(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    arguments = by_name(FORWARD, inputs)
    passes.remember(ctx, arguments, arguments.pop("deterministic", False), output)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    wants_dbias = any(ctx.needs_input_grad[_BIAS : _BIAS + 1])
    arguments = passes.recall(ctx, dout, dlse, wants_dbias=wants_dbias)
    gradients = dict(zip(DIFFERENTIABLE, run_backward(arguments), strict=True))
    return tuple(gradients.get(option.name) for option in FORWARD)


attention.register_autograd(_differentiate, setup_context=_remember)


class _Transformed(torch.autograd.Function):
    """`torch.func` cannot see through the rule that a custom operator registers."""

    generate_vmap_rule = True
    forward = staticmethod(lambda *values: attention(*values))
    setup_context = staticmethod(_remember)
    backward = staticmethod(_differentiate)


class _TransformedBackward(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda *values: attention_backward(*values))
    setup_context = staticmethod(lambda ctx, inputs, output: None)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise ArgumentError("attention has no second derivative")


def _register(
    operator: Any, options: Sequence[Option], order: Sequence[tuple[str, Any]], products: Sequence[int]
) -> None:
    """`products` says how many a pass has over the head dim of the keys, and over that of the values."""

    def run(arguments: Arguments) -> Any:
        return operator(*in_order(order, arguments))

    def map_over(info: Any, axes: Sequence[Any], *values: Any) -> Any:
        results = mapped(run, info.batch_size, by_name(options, values), by_name(options, axes))
        return results, (0,) * len(results)

    def count(*values: Any, out_val: Any = None) -> Any:
        arguments = by_name(options, values)
        dims = arguments["k"].shape[-1], arguments["v"].shape[-1]
        return 2 * _scores(arguments) * sum(times * dim for times, dim in zip(products, dims, strict=True))

    operator.register_vmap(map_over)
    register_flop_formula(getattr(torch.ops.fmha_aot, operator._name), get_raw=True)(count)


def _scores(arguments: Arguments) -> Any:
    """As torch counts its own: masks make no difference, and a packed sequence is as long as its hint says."""
    q, k = arguments["q"], arguments["k"]
    keys = k.shape[-3] * (arguments["page_table"].shape[1] if "page_table" in arguments else 1)
    return q.shape[:-1].numel() * min(keys, arguments.get("max_seqlen_k", keys))


_register(attention, FORWARD, _FORWARD_ORDER, (1, 1))
_register(attention_backward, BACKWARD, _BACKWARD_ORDER, (3, 2))
