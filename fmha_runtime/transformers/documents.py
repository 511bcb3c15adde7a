"""Documents that a layer is told of by its keywords: positions that start again, or `cu_seq_lens_*`.

transformers puts them in the mask only if it has no cache and no padding mask, and only in some models.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmha_runtime.errors import ArgumentError
from fmha_runtime.transformers.calls import Options, Packed, window_options
from fmha_runtime.transformers.compiled import Compiled
from fmha_runtime.transformers.masks import Mask, mask_of
from fmha_runtime.transformers.patterns import Pattern, is_capturing


@dataclass
class _Marked:
    """A mask with documents, the tensor that marked them, and the layer that looked at it."""

    mask: Mask
    marks: Tensor
    module: torch.nn.Module


def by_positions(mask: Mask, module: torch.nn.Module, query: Tensor, positions: Tensor) -> Mask:
    if (known := _recall(mask, module, positions)) is not None:
        return known
    pattern = mask.pattern
    if not _can_mark(pattern, module, positions) or _are_known_to_rise(positions):
        return _keep(mask, module, query, positions, Mask(pattern, mask.call))
    starts = _restarts(pattern, module, positions.to(pattern.device))
    return _keep(mask, module, query, positions, _cut(mask, starts))


def by_bounds(
    mask: Mask, module: torch.nn.Module, query: Tensor, bounds_q: Tensor, keywords: dict[str, Any], *, is_spelt: bool
) -> Mask:
    """`is_spelt` asks for a pattern that has the documents in it, as a layer needs that may not run on packed keys."""
    pattern, bounds_k = mask.pattern, keywords.get("cu_seq_lens_k")
    if bounds_k is None:
        raise ArgumentError("cu_seq_lens_q was given without cu_seq_lens_k")
    if (known := _recall(mask, module, bounds_q)) is not None and (known.pattern.begins is not None or not is_spelt):
        return known
    is_padded = pattern.is_key is not None and not (mask.is_traced or is_capturing(pattern.device))
    if is_padded or (pattern.is_windowed() and not pattern.ends_with_queries()):
        raise ArgumentError("cu_seq_lens_q was given with padding or a static cache; packed sequences have neither")
    if not is_spelt and (mask.has_documents or (pattern.begins is None and not mask.call.has_mask)):
        options = window_options(pattern.left, pattern.right)
        options |= _side("q", bounds_q, keywords, pattern) | _side("k", bounds_k, keywords, pattern)
        return _keep(mask, module, query, bounds_q, Mask(pattern, Packed(options)))
    if pattern.queries != pattern.slots:
        raise ArgumentError("cu_seq_lens_q was given with a cache, to a layer that has chunks or an overlay; drop one")
    rows = torch.arange(pattern.batch * pattern.queries, device=pattern.device).view(pattern.batch, -1)
    bounds = bounds_q.to(pattern.device, torch.int64)
    starts = torch.searchsorted(bounds, rows, right=True) != torch.searchsorted(bounds, rows)
    return _keep(mask, module, query, bounds_q, _cut(mask, starts))


def _side(side: str, bounds: Tensor, keywords: dict[str, Any], pattern: Pattern) -> Options:
    """The longest length is only a hint, and not worth a wait for the device."""
    options = {f"cu_seqlens_{side}": bounds.to(pattern.device, torch.int32)}
    longest = keywords.get(f"max_length_{side}")
    if longest is not None and not isinstance(longest, Tensor):
        options[f"max_seqlen_{side}"] = longest
    return options


def _recall(mask: Mask, module: torch.nn.Module, marks: Tensor) -> Mask | None:
    """When the same layer comes again it is another forward pass, and the marks may have been changed in place."""
    marked: _Marked | None = mask.marked
    if marked is None or marked.marks is not marks:
        return None
    if torch.compiler.is_compiling():
        return marked.mask if mask.is_traced else None
    return None if marked.module is module else marked.mask


def _keep(mask: Mask, module: torch.nn.Module, query: Tensor, marks: Tensor, result: Mask) -> Mask:
    """A compiled checkpoint may have no side effects. In training, the compiler itself merges the layers' work."""
    if not torch.compiler.is_compiling() or (mask.is_traced and not query.requires_grad):
        mask.marked = _Marked(result, marks, module)
    return result


def _can_mark(pattern: Pattern, module: torch.nn.Module, positions: Tensor) -> bool:
    """Positions of several axes mark nothing, and the queries' positions say nothing of another sequence's keys."""
    if positions.ndim != 2 or positions.shape[1] != pattern.queries or positions.shape[0] not in (1, pattern.batch):
        return False
    if _is_causal(pattern, module):
        return pattern.holds_queries()
    return pattern.queries == pattern.slots and pattern.ends_with_queries() and not _may_be_cross_attention(module)


def _is_causal(pattern: Pattern, module: torch.nn.Module) -> bool:
    """An overlay may let some of a decoder's tokens see later ones."""
    return pattern.right == 0 or (pattern.overlay is not None and getattr(module, "is_causal", False))


def _may_be_cross_attention(module: torch.nn.Module) -> bool:
    """For a layer that is not causal. Models have no common way to say so."""
    config = getattr(module, "config", None)
    return (
        "Cross" in type(module).__name__
        or getattr(module, "is_cross_attention", False)
        or getattr(module, "is_decoder", False)
        or getattr(config, "is_decoder", False)
        or getattr(config, "is_encoder_decoder", False)
    )


def _are_known_to_rise(positions: Tensor) -> bool:
    if torch.compiler.is_compiling() or is_capturing(positions.device):
        return False
    return bool((np.diff(positions.detach().cpu().numpy()) > 0).all())


def _restarts(pattern: Pattern, module: torch.nn.Module, positions: Tensor) -> Tensor:
    """The queries whose position is their row's lowest again, or 0 if a cache holds earlier tokens.

    The positions of padding mean nothing: `generate` makes them 0, and RoBERTa makes them the padding token's id.
    """
    is_token = positions >= 0
    if pattern.is_key is not None:
        is_token = is_token & pattern.is_key[:, pattern.query_slots()]
    padding = getattr(getattr(module, "config", None), "pad_token_id", None)
    if padding and not _is_causal(pattern, module):
        is_token = is_token & ((positions != padding) | (positions.amin(1, keepdim=True) != padding))
    lowest = torch.where(is_token, positions, positions.amax()).amin(1, keepdim=True)
    return is_token & (positions == lowest * (pattern.first == 0)) & (is_token.cumsum(1) > 1)


def _cut(mask: Mask, starts: Tensor) -> Mask:
    pattern = mask.pattern.cut(starts)
    if torch.compiler.is_compiling() and not mask.call.has_mask:  # a reading has shown that there are no holes
        return Mask(pattern, Compiled.of(pattern))
    return mask_of(pattern)
