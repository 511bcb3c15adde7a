"""The calls that serve a pattern. Each reads the keys where they lie.

A call is made once for all layers, so `run` does as little as it can: a small model's step is bound by the host.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fmha_runtime.torch.routes import attention, attention_by_head

Options = dict[str, Any]
"""Keywords of `attention`. Each costs host time, so only those that are set are there."""


class Call:
    has_mask = False
    takes_bias = False
    """A bias needs each row of the batch to be one sequence."""

    def run(self, query: Tensor, key: Tensor, value: Tensor, layer: Options) -> Any:
        """Inputs are (batch, heads, seq, dim), and the output is (batch, seq, heads, dim)."""
        raise NotImplementedError


def window_options(left: int | None, right: int | None) -> Options:
    if left is None and right is None:
        return {}
    if left is None and right == 0:
        return {"causal": True}
    return {"window": (left, right)}


def tokens(tensor: Tensor) -> Tensor:
    """(batch, heads, seq, dim) as (batch * seq, heads, dim)."""
    return tensor.transpose(1, 2).flatten(0, 1)


@dataclass
class Dense(Call):
    """Each row is one sequence, whose keys start at slot 0."""

    options: Options
    takes_bias = True

    def run(self, query: Tensor, key: Tensor, value: Tensor, layer: Options) -> Any:
        return attention_by_head(query, key, value, **self.options, **layer)


class Masked(Dense):
    """Its options have a boolean mask, which says all that a window cannot."""

    has_mask = True


@dataclass
class Packed(Call):
    """The rows, laid end to end, hold many sequences."""

    options: Options

    def run(self, query: Tensor, key: Tensor, value: Tensor, layer: Options) -> Any:
        out = attention(tokens(query), tokens(key), tokens(value), **self.options, **layer)
        return out.unflatten(0, (query.shape[0], query.shape[2]))


@dataclass
class LeftPadded(Call):
    """Each row is one sequence, whose keys start at its own slot. To the kernels they are packed keys, with gaps."""

    options: Options
    starts: Tensor
    """Of each row's keys, and then the number of slots."""
    _layouts: dict[Any, tuple[Any, Any, Options]] = field(default_factory=dict)

    def run(self, query: Tensor, key: Tensor, value: Tensor, layer: Options) -> Any:
        if is_compiling():
            key_view, value_view, options = None, None, self._options(key, pitch=key.shape[2])
        else:
            has_gradient = key.requires_grad or value.requires_grad
            layout = (key.shape, key.stride(), value.shape, value.stride(), has_gradient)
            known = self._layouts.get(layout)
            if known is None:
                known = self._layouts[layout] = self._views(key, value, has_gradient)
            key_view, value_view, options = known
        if key_view is None or value_view is None:
            return attention(query.transpose(1, 2), tokens(key), tokens(value), **options, **layer)
        key, value = key.as_strided(*key_view), value.as_strided(*value_view)
        return attention(query.transpose(1, 2), key, value, **options, **layer)

    def _views(self, key: Tensor, value: Tensor, has_gradient: bool) -> tuple[Any, Any, Options]:
        """The shapes and strides of `key` and `value` as packed arrays, or None if `tokens` has to make those.

        A view's rows run on through what lies between two sequences, such as the first one's other heads.
        """
        batch, heads, slots, _ = key.shape
        pitch = key.stride(0) // max(key.stride(2), 1)
        in_step = all(x.stride(0) == pitch * x.stride(2) and x.stride(2) >= x.shape[3] for x in (key, value))
        if has_gradient or pitch < slots or not in_step:
            return None, None, self._options(key, pitch=slots)
        rows = (batch - 1) * pitch + slots
        key_view, value_view = (((rows, heads, x.shape[3]), (x.stride(2), x.stride(1), 1)) for x in (key, value))
        return key_view, value_view, self._options(key, pitch)

    def _options(self, key: Tensor, pitch: int) -> Options:
        """For rows of the batch that lie `pitch` keys apart."""
        batch, _, slots, _ = key.shape
        rows = torch.arange(batch + 1, dtype=torch.int32, device=key.device).clamp_(max=batch - 1)
        return {**self.options, "cu_seqlens_k": rows * pitch + self.starts, "max_seqlen_k": slots}
