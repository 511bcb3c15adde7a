"""The rule for `vmap`: one launch over a larger batch where that is the same thing, or else a loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fmha_runtime.problem.options import BY_SCORE, OPTIONS
from fmha_runtime.torch.passes import Arguments

_BY_SEQUENCE = frozenset(option.name for option in OPTIONS if option.is_by_sequence)


def mapped(
    run: Callable[[Arguments], Sequence[Tensor]], size: int, arguments: Arguments, axes: Mapping[str, Any]
) -> Any:
    """Each result has the mapped axis first. `axes` says where that is in the arguments that have it."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    stacks = {name: tensor.movedim(axes[name], 0) for name, tensor in tensors.items() if name in axes}
    own = {
        name: tensor for name, tensor in tensors.items() if name in stacks or not _is_shared(name, tensor, arguments)
    }
    every = {name: stacks[name] if name in stacks else x.expand(size, *x.shape) for name, x in own.items()}
    batch = every["q"].shape[1]
    can_join = all(
        name in _BY_SEQUENCE or (name in BY_SCORE and x.ndim == 5 and x.shape[1] == batch) for name, x in every.items()
    )
    if can_join and "k" in stacks and "variant" not in arguments:
        results = run(arguments | {name: _readable(stack.flatten(0, 1)) for name, stack in every.items()})
        return tuple(x.unflatten(0, (size, batch)) if x.ndim > 1 else x.expand(size, 0) for x in results)
    each = [run(arguments | {name: _readable(stack[i]) for name, stack in stacks.items()}) for i in range(size)]
    return tuple(map(torch.stack, zip(*each, strict=True)))


def _is_shared(name: str, tensor: Tensor, arguments: Arguments) -> bool:
    """Whether it holds the same for every sequence, and needs no gradient of each call's own."""
    if name in BY_SCORE:
        return (tensor.ndim < 4 or len(tensor) == 1) and not (name == "bias" and arguments.get("return_dbias"))
    return tensor.ndim == 1 and (name == "alibi_slopes" or (name == "sinks" and "dout" not in arguments))


def _readable(tensor: Tensor) -> Tensor:
    """The mapped axis may have been the innermost."""
    return tensor if tensor.stride()[-1:] == (1,) else tensor.contiguous()
