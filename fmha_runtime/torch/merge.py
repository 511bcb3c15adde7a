"""`merge_states`, with gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmha_runtime.api import merge
from fmha_runtime.errors import ArgumentTypeError


def merge_states(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`fmha_runtime.merge_states`, with gradients from both results to every part."""
    merge.check_parts(outs, lses)
    if not all(isinstance(part, Tensor) for part in (*outs, *lses)):
        raise ArgumentTypeError("outs or lses holds something else; need torch tensors")
    merged: tuple[Tensor, Tensor] = _merge(list(outs), list(lses))
    return merged


@torch.library.custom_op("fmha_aot::merge_states", mutates_args=())
def _merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return merge.merge_states(outs, lses)


@_merge.register_fake
def _shapes(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape)


def _remember(ctx: Any, inputs: tuple[list[Tensor], list[Tensor]], output: Any) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1])


def _differentiate(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """A part with no keys gets zeros, whatever its values."""
    saved, dout = ctx.saved_tensors, dout.float()
    outs, lses = saved[: len(saved) // 2], torch.stack(saved[len(saved) // 2 :])
    is_empty = lses == -math.inf
    weights = lses.softmax(0).masked_fill(is_empty, 0)
    dots = torch.stack([(dout * out).sum(-1).mT for out in outs]).masked_fill(is_empty, 0)
    dlses = (weights * (dlse + dots - (weights * dots).sum(0))).masked_fill(is_empty, 0)
    return [(weight.mT[..., None] * dout).to(out.dtype) for weight, out in zip(weights, outs, strict=True)], list(dlses)


_merge.register_autograd(_differentiate, setup_context=_remember)
