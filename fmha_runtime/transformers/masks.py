"""The mask function: what transformers asks for becomes a pattern and its call, once for all layers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    prepare_padding_mask,
    sdpa_mask,
)

from fmha_runtime.errors import ArgumentError
from fmha_runtime.transformers.calls import Call, Options
from fmha_runtime.transformers.handover import HandedOver
from fmha_runtime.transformers.lazy import LazyTensor
from fmha_runtime.transformers.mask_functions import Chunks, MaskFunction, Rule, rule_of
from fmha_runtime.transformers.models import WITH_ADDITIVE_MASKS
from fmha_runtime.transformers.patterns import Pattern, is_capturing
from fmha_runtime.transformers.planning import plan, plan_masked, plan_unread, plan_whole
from fmha_runtime.transformers.readings import Reading, read


class Mask(LazyTensor):
    """To a model that computes with it, it is the tensor that sdpa would get.

    Not a dataclass, since FSDP copies those for each layer, and the layers share what is kept here.
    """

    ndim = 4
    """To transformers, a mask of four axes is a finished one."""

    def __init__(self, pattern: Pattern, call: Call) -> None:
        self.pattern = pattern
        self.call = call
        self.has_documents = False
        """The sequences of `pattern` are those that transformers found in the positions, and no others."""
        self.is_traced = torch.compiler.is_compiling()
        """It was made inside a compiled graph, and so serves one forward pass."""
        self.marked: Any = None
        """What the first layer made of its positions or bounds."""
        self.additive: torch.dtype | None = None
        """The dtype of the tensor that eager would get, if that is what its model expects."""
        self._derived: dict[Any, Any] = {}

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.pattern.batch, 1, self.pattern.queries, self.pattern.slots))

    def tensor(self) -> Tensor:
        def spell() -> Tensor:
            sees = self.pattern.spelt_out()
            if self.additive is None:
                return sees
            return torch.zeros_like(sees, dtype=self.additive).masked_fill_(~sees, torch.finfo(self.additive).min)

        return self._derive("tensor", spell)

    @torch.compiler.disable
    def on(self, device: torch.device) -> Mask:
        """For the layers of a model that is spread over several devices."""
        moved: Mask = self._derive(device, lambda: mask_of(self.pattern.to(device)))
        moved.has_documents = self.has_documents
        return moved

    def call_for(self, layer: Options) -> Call:
        if "bias" not in layer or self.call.takes_bias:
            return self.call
        call: Call = self._derive("bias", lambda: plan_masked(self.pattern))
        return call

    def handed_over(self, reason: str) -> Call:
        call: Call = self._derive(reason, lambda: HandedOver(self.pattern, reason))
        return call

    def _derive(self, key: Any, make: Callable[[], Any]) -> Any:
        """Made once for all layers, unless they are compiled: a checkpoint may then have no side effects."""
        if torch.compiler.is_compiling():
            return make()
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Mask:
    """Takes the arguments of transformers' `sdpa_mask`. `attention_mask` says which tokens are not padding."""
    if isinstance(attention_mask, Mask):  # `generate` makes a static cache's mask before the model asks for it
        return attention_mask
    # The subtraction also copies a static cache's counter, which the layers are about to raise in place.
    pattern = Pattern(batch_size, q_length, kv_length, q_offset - kv_offset, torch.device(device))
    is_causal = mask_function is causal_mask_function
    if attention_mask is None and (is_causal or mask_function is bidirectional_mask_function):
        pattern.right = 0 if is_causal else None
        mask = Mask(pattern, plan_whole(pattern))
    else:
        mask = _follow(pattern, mask_function, attention_mask, kv_offset, is_custom=use_vmap)
    if type(hints.get("config")) in WITH_ADDITIVE_MASKS:
        mask.additive = hints.get("dtype", torch.float32)
    return mask


def _follow(pattern: Pattern, function: MaskFunction, padding: Tensor | None, offset: int, is_custom: bool) -> Mask:
    """`offset` is the index of slot 0 in the whole sequence. A custom function has parts that are the model's own."""
    if padding is not None:
        pattern.is_key = _keys(pattern, padding, offset)
    rule = rule_of(function)
    mask = None if rule is None else _mask_of_rule(pattern, rule, offset, is_custom)
    if mask is not None:
        return mask
    overlay = sdpa_mask(
        batch_size=pattern.batch,
        q_length=pattern.queries,
        kv_length=pattern.slots,
        q_offset=pattern.first + offset,
        kv_offset=offset,
        mask_function=function,
        allow_is_causal_skip=False,
        use_vmap=is_custom,
        device=pattern.device,
    )
    return mask_of(replace(pattern, overlay=overlay.bool()))


def _keys(pattern: Pattern, padding: Tensor, offset: int) -> Tensor:
    """The part of a padding mask that covers the slots."""
    if padding.ndim != 2:
        raise ArgumentError(f"attention_mask has shape {tuple(padding.shape)}; need a (batch, seq) padding mask")
    if offset or padding.shape != (pattern.batch, pattern.slots):
        padding = prepare_padding_mask(padding, pattern.slots, offset)
        padding = padding[:, offset : offset + pattern.slots].expand(pattern.batch, -1)
    if padding.dtype is not torch.bool or padding.device != pattern.device:
        padding = padding.to(pattern.device, torch.bool)
    return padding


def _mask_of_rule(pattern: Pattern, rule: Rule, offset: int, is_custom: bool) -> Mask | None:
    """None if the rule's tensors hold what a pattern cannot say."""
    if not (rule.chunks or rule.documents or rule.blocks):
        pattern.left, pattern.right = rule.left, rule.right
        return mask_of(pattern)
    if not pattern.holds_queries():
        return None
    pattern = replace(pattern, left=rule.left, right=rule.right)
    documents = [labels.to(pattern.device)[:, offset : offset + pattern.slots] for labels in rule.documents]
    chunks = [_chunk_labels(pattern, each, offset) for each in rule.chunks]
    if documents or chunks:
        pattern.begins = _changes(pattern, documents + chunks)
        most_chunks = 1 + sum(pattern.slots // each.size + 1 for each in rule.chunks)
        pattern.most_sequences = pattern.slots if documents else most_chunks

    conditions = [_is_in_runs(labels) for labels in documents if is_custom]
    for labels in rule.blocks:
        conditions.append((labels.to(pattern.device)[:, pattern.query_slots() + offset] < 0).all())
    if not conditions:
        mask = mask_of(pattern)
    elif not _can_read(pattern):
        return None
    else:
        reading = read(pattern, is_exact=torch.stack(conditions).all())
        if not reading.is_exact:
            return None
        mask = _planned(pattern, reading)
    mask.has_documents = len(documents) > 0 and not chunks and not is_custom
    return mask


def _chunk_labels(pattern: Pattern, chunks: Chunks, offset: int) -> Tensor:
    if chunks.positions is None:
        index = torch.arange(offset, offset + pattern.slots, device=pattern.device)
    else:
        index = chunks.positions.to(pattern.device)
    return (index - chunks.left_padding[:, None]) // chunks.size


def _changes(pattern: Pattern, labellings: list[Tensor]) -> Tensor:
    """Slot 0, and those at which any label changes."""
    changes = torch.zeros(pattern.batch, pattern.slots - 1, dtype=torch.bool, device=pattern.device)
    for labels in labellings:
        changes |= labels[:, 1:] != labels[:, :-1]
    return torch.nn.functional.pad(changes, (1, 0), value=True)


def _is_in_runs(labels: Tensor) -> Tensor:
    """Whether the tokens of each label lie side by side."""
    return (labels.diff() != 0).sum() == (labels.sort().values.diff() != 0).sum()


def _can_read(pattern: Pattern) -> bool:
    return not (torch.compiler.is_compiling() or pattern.device.type == "meta" or is_capturing(pattern.device))


def mask_of(pattern: Pattern) -> Mask:
    if pattern.overlay is not None or (pattern.is_key is None and pattern.begins is None):
        return Mask(pattern, plan_masked(pattern))
    if not _can_read(pattern):
        return Mask(pattern, plan_unread(pattern))
    return _planned(pattern, read(pattern))


def _planned(pattern: Pattern, reading: Reading) -> Mask:
    """The pattern loses what the reading has shown to say nothing."""
    # A static cache's last step fills it. That must not look new to the compiled graph that has served the others.
    if reading.is_key is None and not isinstance(pattern.first, Tensor):
        pattern.is_key = None
    if reading.begins is None:
        pattern.begins, pattern.most_sequences = None, 1
    return Mask(pattern, plan(pattern, reading))
