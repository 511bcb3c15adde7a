"""The forward and backward passes on named arguments, as eager autograd and the custom operators both run them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmha_runtime.api.backward import BACKWARD
from fmha_runtime.api.calls import execute
from fmha_runtime.api.forward import FORWARD
from fmha_runtime.api.structures import Operation
from fmha_runtime.errors import ArgumentError, ArgumentTypeError
from fmha_runtime.problem.options import DIFFERENTIABLE, WITHOUT_BACKWARD, Form, Pass, descale, options_of, spread

Arguments = dict[str, Any]
"""Those of a pass that are not None. Each tensor of `aux` has a name of its own."""

_OPTIONS, _OF_BACKWARD = options_of(Pass.FORWARD), options_of(Pass.BACKWARD)
_INPUTS = frozenset(name for name, option in _OPTIONS.items() if option.form is Form.INPUT)
_EAGER_ONLY = frozenset(("stream", *(name for name, option in _OPTIONS.items() if option.form is Form.OUTPUT)))
_GRADIENTS = tuple(f"d{name}" for name in DIFFERENTIABLE)


@dataclass(frozen=True)
class Axes:
    """The passes for one order of the axes of q, k, v and their gradients."""

    forward: Operation
    backward: Operation
    swaps: bool

    def by_token(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """To or from the order that the custom operators take."""
        return [tensor.transpose(1, 2) for tensor in tensors] if self.swaps else tensors


BY_TOKEN = Axes(FORWARD, BACKWARD, swaps=False)
BY_HEAD = Axes(FORWARD.by_head("q", "k", "v"), BACKWARD.by_head("q", "k", "v", "dq", "dk", "dv"), swaps=True)
LIKE_INPUTS = Axes(
    FORWARD.by_head("q", "k", "v", out="q"),
    BACKWARD.by_head("q", "k", "v", "dq", "dk", "dv", dq="q", dk="k", dv="v"),
    swaps=True,
)
"""As `BY_HEAD`, and results lie in memory as the inputs do. So do those of torch's own attention."""


def checked(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Arguments:
    """Refuses what torch could not record. The core checks the rest."""
    arguments: Arguments = {}
    given = {"q": q, "k": k, "v": v, **options}
    if "aux" in given:
        given.update(spread(given.pop("aux")))
    for name, value in given.items():
        if name in _INPUTS:
            if isinstance(value, Tensor):
                if value.requires_grad and name not in DIFFERENTIABLE and torch.is_grad_enabled():
                    raise ArgumentError(f"{name} needs a gradient, and only q, k, v, sinks and bias get one; detach it")
            elif _OPTIONS[name].may_be_number and isinstance(value, (int, float)):
                value = q.new_full((), descale(value, name), dtype=torch.float32)
            elif value is not None or name in ("q", "k", "v"):
                raise ArgumentTypeError(f"{name} is a {type(value).__name__}; need a torch tensor")
        elif name in _EAGER_ONLY:
            if value is not None:
                raise ArgumentError(f"{name} was given to a call that torch records or traces; leave it out")
        elif name not in _OPTIONS:
            raise ArgumentTypeError(f"attention has no option {name}")
        if value is not None:
            arguments[name] = value
    return arguments


def run_forward(arguments: Arguments, axes: Axes = BY_TOKEN) -> tuple[Tensor, Tensor]:
    results = execute(axes.forward, {**arguments, "return_lse": True})
    return results["out"], results["lse"]


def run_backward(arguments: Arguments, axes: Axes = BY_TOKEN) -> Sequence[Tensor | None]:
    """The gradients of `DIFFERENTIABLE`."""
    arguments["dout"] = addressable(arguments["dout"])  # autograd chooses its strides: those of a sum's are all 0
    if torch.are_deterministic_algorithms_enabled():
        arguments["deterministic"] = True
    return list(map(execute(axes.backward, arguments).get, _GRADIENTS))


def addressable(tensor: Tensor) -> Tensor:
    """A 16-bit tensor if a kernel can read it where it is, or else a contiguous copy."""
    if not tensor.data_ptr() % 16:
        if tensor.is_contiguous():
            return tensor
        *strides, last = tensor.stride()
        if last == 1 and not any(stride % 8 for stride in strides):
            return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def remember(ctx: Any, arguments: Arguments, deterministic: bool, results: tuple[Tensor, Tensor]) -> None:
    tensors = {"out": results[0], "lse": results[1]}
    settings = {"deterministic": deterministic}
    for name, value in arguments.items():
        if name in _OF_BACKWARD:
            (tensors if name in _INPUTS else settings)[name] = value
    ctx.kept = tuple(tensors), settings, arguments.keys() & WITHOUT_BACKWARD
    ctx.save_for_backward(*tensors.values())
    ctx.set_materialize_grads(False)


def recall(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *, wants_dbias: bool) -> Arguments:
    """The arguments of the backward pass."""
    names, settings, obstacles = ctx.kept
    if obstacles:
        raise ArgumentError(f"a call with {min(obstacles)} has no backward pass; run it under torch.no_grad()")
    arguments = dict(zip(names, ctx.saved_tensors, strict=True), **settings)
    if wants_dbias:
        arguments["return_dbias"] = True
    arguments["dout"], arguments["dlse"] = torch.zeros_like(arguments["out"]) if dout is None else dout, dlse
    return arguments
