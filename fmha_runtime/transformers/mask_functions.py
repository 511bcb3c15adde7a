"""What a `mask_function` says, read from how it was put together.

Calling one for every query and key would take quadratic time, and calling it for a few would prove nothing. But
transformers composes nearly all of them from a handful of closures, whose meanings are known.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor
from transformers import masking_utils

from fmha_runtime.transformers.closures import origin

MaskFunction = Callable[..., Tensor]


@dataclass
class Chunks:
    """A token's chunk is (index - left_padding) // size. Its index is its position, if `positions` are given."""

    size: int
    left_padding: Tensor
    positions: Tensor | None


@dataclass
class Rule:
    """A query sees the keys that are within `left` and `right` of it, and in its own chunk and document."""

    left: int | None = None
    right: int | None = None
    chunks: list[Chunks] = field(default_factory=list)
    documents: list[Tensor] = field(default_factory=list)
    """Each has a label for every token."""
    blocks: list[Tensor] = field(default_factory=list)
    """Likewise. The rule does not hold for a query whose label is 0 or more: that one sees its whole block too."""

    def narrow(self, left: int | None, right: int | None) -> None:
        if left is not None:
            self.left = left if self.left is None else min(self.left, left)
        if right is not None:
            self.right = right if self.right is None else min(self.right, right)


def rule_of(function: MaskFunction) -> Rule | None:
    """None if the function says anything that a Rule cannot."""
    rule = Rule()
    return rule if _add(rule, function, positions=None) and (rule.left or 0) >= 0 else None


def _add(rule: Rule, function: MaskFunction, positions: Tensor | None) -> bool:
    if function is masking_utils.causal_mask_function:
        rule.narrow(None, 0)
        return True
    if function is masking_utils.bidirectional_mask_function:
        return True
    factory, given = origin(function)
    if factory == "and_masks":
        return all(_add(rule, part, positions) for part in given["mask_functions"])
    if factory == "sliding_window_overlay":
        rule.narrow(given["sliding_window"] - 1, None)
    elif factory == "sliding_window_bidirectional_overlay":
        rule.narrow(given["sliding_window"], given["sliding_window"])
    elif factory == "chunked_overlay":
        rule.chunks.append(Chunks(given["chunk_size"], given["left_padding"], positions))
    elif positions is not None:
        return False
    elif factory == "packed_sequence_mask_function":
        rule.documents.append(given["packed_sequence_mask"])
    elif factory == "remap_positions_for_packed_sequence":
        # It comes with documents in which the positions count up by one, so distances are those between slots.
        return _add(rule, given["mask_function"], given["position_ids"])
    elif factory == "or_masks":
        return _add_with_blocks(rule, *given["mask_functions"])
    else:
        return False
    return True


def _add_with_blocks(rule: Rule, function: MaskFunction, *overlays: MaskFunction) -> bool:
    for factory, given in map(origin, overlays):
        if factory != "blockwise_overlay":
            return False
        rule.blocks.append(given["block_sequence_ids"])
    return _add(rule, function, positions=None)
