"""What the kernels cannot do exactly goes to torch, with the mask spelt out."""

from __future__ import annotations

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from fmha_runtime.transformers.calls import Options
from fmha_runtime.transformers.patterns import Pattern, is_capturing

_MOST_SCORES = 1 << 27
"""That are held at once, where torch has no fused function."""

_NEED_NO_WARM_UP = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN cannot start while a graph is captured, and the run before the capture may have been on our kernels."""

_logged: set[str] = set()


@dataclass
class HandedOver:
    pattern: Pattern
    reason: str
    _masks: tuple[Tensor, Tensor] | None = None

    def run(self, query: Tensor, key: Tensor, value: Tensor, layer: Options) -> Any:
        _log_once(self.reason)
        sees, is_blind = self._masks or self._make_masks()
        group = query.shape[1] // key.shape[1]
        if group > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        if "softcap" in layer or "sinks" in layer:
            out = _in_blocks(query, key, value, sees, layer)
        else:
            is_captured = not torch.compiler.is_compiling() and is_capturing(query.device)
            with sdpa_kernel(_NEED_NO_WARM_UP) if is_captured else nullcontext():
                out = scaled_dot_product_attention(query, key, value, sees, scale=layer.get("scale"))
        return out.masked_fill(is_blind, 0).transpose(1, 2).contiguous()

    def _make_masks(self) -> tuple[Tensor, Tensor]:
        """A query that sees no key is shown all, and its output is cleared. No back end can then make a NaN of it."""
        sees = self.pattern.spelt_out()
        is_blind = ~sees.any(-1, keepdim=True)
        masks = sees | is_blind, is_blind
        if not torch.compiler.is_compiling():
            self._masks = masks
        return masks


@torch.compiler.assume_constant_result
def _log_once(reason: str) -> None:
    """The compiler calls this as it traces, and leaves it out of the graph."""
    if reason not in _logged:
        _logged.add(reason)
        logging.getLogger("fmha_runtime").warning("fmha_aot hands attention over to torch, because %s", reason)


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, sees: Tensor, layer: Options) -> Tensor:
    batch, heads, queries, dim = query.shape
    scale, softcap, sinks = layer.get("scale", dim**-0.5), layer.get("softcap"), layer.get("sinks")
    if sinks is not None:
        sinks = (sinks[:, None, None] if sinks.ndim == 1 else sinks).expand(batch, heads, queries, 1)
    step = max(_MOST_SCORES // max(batch * heads * key.shape[2], 1), 1)
    if queries <= step:
        return _unfused(query, key, value, sees, sinks, scale, softcap)
    sees, parts = sees.expand(-1, -1, queries, -1), []
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        arguments = (query[:, :, rows], key, value, sees[:, :, rows], None if sinks is None else sinks[:, :, rows])
        parts.append(checkpoint(_unfused, *arguments, scale, softcap, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(parts, 2)


def _unfused(
    query: Tensor, key: Tensor, value: Tensor, sees: Tensor, sinks: Tensor | None, scale: float, softcap: float | None
) -> Tensor:
    scores = (query.float() * scale) @ key.float().mT
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~sees, -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.to(scores.dtype)), -1)
    return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value
