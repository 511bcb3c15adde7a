"""`torch.ops.fmha_aot.attention` and `attention_backward`, with their shape functions and the gradient rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fmha_runtime import api, backward
from fmha_runtime.errors import ArgumentError, ArgumentTypeError
from fmha_runtime.validate import AUX, spread

_DESCALES = ("q_descale", "k_descale", "v_descale")
_TENSOR = "Tensor?", None

# Each parameter's type in a schema, and its default.
_SHARED: dict[str, tuple[str, Any]] = {
    **dict.fromkeys(("q", "k", "v"), ("Tensor", None)),
    **dict.fromkeys(("sinks", "alibi_slopes", "cu_seqlens_q", "cu_seqlens_k", "seqlens_k", *AUX), _TENSOR),
    "causal": ("bool", False),
    "window": ("SymInt[]", (None, None)),
    **dict.fromkeys(("scale", "softcap"), ("float?", None)),
    **dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), ("SymInt?", None)),
    "variant": ("str?", None),
    "deterministic": ("bool", False),
}
_FORWARD = {
    **_SHARED,
    **dict.fromkeys(("page_table", *_DESCALES), _TENSOR),
    "num_splits": ("SymInt?", None),
    "batch_invariant": ("bool", False),
}
_BACKWARD = {**_SHARED, **dict.fromkeys(("dout", "out", "lse"), ("Tensor", None)), "dlse": _TENSOR}
_DIFFERENTIABLE = ("q", "k", "v", "sinks")


def call(q: Tensor, k: Tensor, v: Tensor, deterministic: bool, options: Mapping[str, Any]) -> Any:
    """Calls the forward operator with the options of `attention`."""
    out, lse = attention(*arguments(q, k, v, deterministic=deterministic, **options))
    return (out, lse) if options.get("return_lse") else out


def arguments(q: Tensor, k: Tensor, v: Tensor, *, aux: Any = (), return_lse: bool = False, **given: Any) -> list[Any]:
    """The forward operator's arguments, in order."""
    for name in ("out", "lse", "workspace", "stream"):
        if given.pop(name, None) is not None:
            raise ArgumentError(f"{name} was given to a call that torch records or traces; leave it out")
    for name in given:
        if name not in _FORWARD:
            raise ArgumentTypeError(f"attention has no option {name}")
    given.update(q=q, k=k, v=v, **dict(zip(AUX, spread(aux), strict=True)))
    values = {name: given.get(name, default) for name, (_, default) in _FORWARD.items()}
    for name, (kind, _) in _FORWARD.items():
        value = values[name]
        if name in _DESCALES and isinstance(value, (int, float)):
            values[name] = q.new_full((), value, dtype=torch.float32)
        elif kind == "Tensor" or (kind == "Tensor?" and value is not None):
            _check_tensor(name, value)
    if not isinstance(values["window"], (tuple, list)):
        raise ArgumentTypeError(f"window is {values['window']}; need (left, right), each an int or None")
    values["window"] = [-1 if side is None else side for side in values["window"]]
    return list(values.values())


def _check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}; need a torch tensor")
    if name not in _DIFFERENTIABLE and value.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(f"{name} needs a gradient, and only q, k, v and sinks get one; detach it")


def addressable(tensor: Tensor) -> Tensor:
    """The tensor if a kernel can read it where it is, or else a contiguous copy."""
    steps = (stride * tensor.element_size() for stride in tensor.stride()[:-1])
    if tensor.stride(-1) == 1 and not any(offset % 16 for offset in (tensor.data_ptr(), *steps)):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _operator(name: str, parameters: Mapping[str, tuple[str, Any]], results: str) -> Any:
    listed = ", ".join(f"{kind} {parameter}" for parameter, (kind, _) in parameters.items())
    return torch.library.custom_op(f"fmha_aot::{name}", mutates_args=(), schema=f"({listed}) -> {results}")


def _keywords(parameters: Mapping[str, Any], values: Sequence[Any]) -> dict[str, Any]:
    """An operator's arguments as the core takes them."""
    keywords = {name: value for name, value in zip(parameters, values, strict=True) if value is not None}
    if aux := [keywords.pop(name) for name in AUX if name in keywords]:
        keywords["aux"] = aux
    return keywords


@_operator("attention", _FORWARD, "(Tensor, Tensor)")
def attention(*values: Any) -> Any:
    keywords = _keywords(_FORWARD, values)
    del keywords["deterministic"]
    return api.attention(**keywords, return_lse=True)


@attention.register_fake
def _attention_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    if q.ndim not in (3, 4):
        raise ArgumentError(f"q has shape {tuple(q.shape)}; need (batch, seq, heads, dim) or (tokens, heads, dim)")
    *batch, tokens, heads, _dim = q.shape
    out = q.new_empty((*batch, tokens, heads, v.shape[-1]), dtype=torch.bfloat16 if q.element_size() == 1 else q.dtype)
    return out, q.new_empty((*batch, heads, tokens), dtype=torch.float32)


@_operator("attention_backward", _BACKWARD, "(Tensor, Tensor, Tensor, Tensor)")
def attention_backward(*values: Any) -> tuple[Tensor, ...]:
    """The gradient of absent sinks is empty."""
    keywords = _keywords(_BACKWARD, values)
    keywords["dout"] = addressable(keywords["dout"])  # autograd chooses its strides: those of a sum's are all 0
    keywords["deterministic"] |= torch.are_deterministic_algorithms_enabled()
    dq, dk, dv, dsinks = backward.attention_backward(**keywords)
    return dq, dk, dv, dq.new_empty(0) if dsinks is None else dsinks


@attention_backward.register_fake
def _gradient_shapes(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
    return tuple(q.new_empty(0) if x is None else x.new_empty(x.shape) for x in (q, k, v, sinks))


def _remember(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    kept = dict(zip(_FORWARD, inputs, strict=True), out=output[0], lse=output[1])
    ctx.names = [name for name, value in kept.items() if isinstance(value, Tensor)]
    ctx.save_for_backward(*(kept.pop(name) for name in ctx.names))
    ctx.others = kept
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    kept = {**ctx.others, **dict(zip(ctx.names, ctx.saved_tensors, strict=True))}
    if kept["page_table"] is not None:
        raise ArgumentError("a call with page_table has no backward pass; run it under torch.no_grad()")
    kept.update(dout=torch.zeros_like(kept["out"]) if dout is None else dout, dlse=dlse)
    gradients = dict(zip(_DIFFERENTIABLE, attention_backward(*(kept[name] for name in _BACKWARD)), strict=True))
    return tuple(None if kept[name] is None else gradients.get(name) for name in _FORWARD)


attention.register_autograd(_differentiate, setup_context=_remember)
