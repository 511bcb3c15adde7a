"""`torch.ops.fmha_aot.attention` and `attention_backward`, with their shape functions and the gradient rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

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


def is_traced(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether a compiler, a mode or a tensor subclass has to see a call. If not, it is spared the dispatcher's cost."""
    return bool(
        is_dynamo_compiling()
        or not type(q) is type(k) is type(v) is Tensor
        or q.is_meta
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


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


def _keywords(parameters: Mapping[str, Any], values: Sequence[Any]) -> dict[str, Any]:
    """An operator's arguments as the core takes them."""
    keywords = {name: value for name, value in zip(parameters, values, strict=True) if value is not None}
    if aux := [keywords.pop(name) for name in AUX if name in keywords]:
        keywords["aux"] = aux
    return keywords


def _forward(*values: Any) -> Any:
    keywords = _keywords(_FORWARD, values)
    del keywords["deterministic"]
    return api.attention(**keywords, return_lse=True)


def _attention_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    if q.ndim not in (3, 4):
        raise ArgumentError(f"q has shape {tuple(q.shape)}; need (batch, seq, heads, dim) or (tokens, heads, dim)")
    *batch, tokens, heads, _dim = q.shape
    out = q.new_empty((*batch, tokens, heads, v.shape[-1]), dtype=torch.bfloat16 if q.element_size() == 1 else q.dtype)
    return out, q.new_empty((*batch, heads, tokens), dtype=torch.float32)


def _backward(*values: Any) -> tuple[Tensor, ...]:
    """The gradient of absent sinks is empty."""
    keywords = _keywords(_BACKWARD, values)
    keywords["dout"] = addressable(keywords["dout"])  # autograd chooses its strides: those of a sum's are all 0
    keywords["deterministic"] |= torch.are_deterministic_algorithms_enabled()
    dq, dk, dv, dsinks = backward.attention_backward(**keywords)
    return dq, dk, dv, dq.new_empty(0) if dsinks is None else dsinks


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
    run = (
        attention_backward if torch.is_grad_enabled() or is_traced(kept["q"], kept["out"], kept["dout"]) else _backward
    )
    gradients = dict(zip(_DIFFERENTIABLE, run(*(kept[name] for name in _BACKWARD)), strict=True))
    return tuple(None if kept[name] is None else gradients.get(name) for name in _FORWARD)


class EagerAttention(torch.autograd.Function):
    """The forward operator and its gradient rule, for a call that only autograd has to see."""

    @staticmethod
    def forward(ctx: Any, *values: Any) -> Any:
        results = _forward(*values)
        _remember(ctx, values, results)
        return results

    backward = staticmethod(_differentiate)


def _operator(name: str, parameters: Mapping[str, tuple[str, Any]], results: int, run: Any, shapes: Any) -> Any:
    listed = ", ".join(f"{kind} {parameter}" for parameter, (kind, _) in parameters.items())
    schema = f"({listed}) -> ({', '.join(['Tensor'] * results)})"
    operator = torch.library.custom_op(f"fmha_aot::{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(shapes)
    return operator


attention = _operator("attention", _FORWARD, 2, _forward, _attention_shapes)
attention_backward = _operator("attention_backward", _BACKWARD, 4, _backward, _gradient_shapes)
attention.register_autograd(_differentiate, setup_context=_remember)
