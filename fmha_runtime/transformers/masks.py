"""transformers' masks, reduced once in a forward pass to what `attention` takes: a window, and where sequences lie."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, prepare_padding_mask

from fmha_runtime.errors import ArgumentError


@dataclass(frozen=True)
class Packing:
    """Packed sequences made from the rows of a batch, laid end to end."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    queries: Tensor | None = None
    keys: Tensor | None = None
    """The rows that are kept, or None for all."""

    @classmethod
    def of(cls, begins: Tensor, is_key: Tensor, is_query: Tensor, query_slots: Tensor) -> Packing:
        """A sequence starts at each (batch, slot) that `begins`. A query belongs to the one that holds its slot."""
        sequence = begins.flatten().cumsum(0).view_as(begins) - 1
        queries, keys = (kept.flatten().nonzero()[:, 0] for kept in (is_query, is_key))
        marks = torch.arange(int(sequence[-1, -1]) + 2, device=begins.device)
        cu_seqlens_q = torch.searchsorted(sequence[:, query_slots].flatten()[queries], marks, out_int32=True)
        cu_seqlens_k = torch.searchsorted(sequence.flatten()[keys], marks, out_int32=True)
        longest = torch.stack((cu_seqlens_q, cu_seqlens_k)).diff().amax(1).tolist()
        return cls(
            cu_seqlens_q,
            cu_seqlens_k,
            max_seqlen_q=longest[0],
            max_seqlen_k=longest[1],
            queries=None if len(queries) == is_query.numel() else queries,
            keys=None if len(keys) == is_key.numel() else keys,
        )


@dataclass(frozen=True)
class Mask:
    """Which keys a layer's queries see. With neither `lengths` nor `packing`, every slot holds a key."""

    causal: bool
    window: tuple[int | None, int | None] = (None, None)
    starts: Tensor | None = None
    lengths: Tensor | None = None
    """Each sequence has so many keys, from slot `starts` or 0 on."""
    packing: Packing | None = None
    _documents: list[Packing | None] = field(default_factory=list, compare=False, repr=False)

    ndim = 4
    """To transformers, a mask of four axes is a finished one."""

    def documents(self, position_ids: Tensor) -> Packing | None:
        """The sequences that start wherever the positions start again. The first layer works it out for the others."""
        if not self._documents:
            begins = position_ids == position_ids.amin(1, keepdim=True)
            begins[:, 0] = True
            every, slots = torch.ones_like(begins), torch.arange(begins.shape[1], device=begins.device)
            self._documents.append(Packing.of(begins, every, every, slots) if begins[:, 1:].any() else None)
        return self._documents[0]


def make_mask(
    *,
    mask_function: Callable[..., Tensor] = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    **shape: Any,
) -> Mask:
    """The mask function. `attention_mask` says which tokens are not padding."""
    if isinstance(attention_mask, Mask):  # `generate` makes a static cache's mask before the model asks for it
        return attention_mask
    if use_vmap:
        raise ArgumentError("the model has an or_mask_function or and_mask_function, which fmha_aot cannot follow")
    slots, mask = _Slots.of(**shape), Mask(True, (None if local_size is None else local_size - 1, None))
    if "allow_is_bidirectional_skip" in shape:  # only the makers of bidirectional masks pass it
        mask = Mask(False, (local_size, local_size))
        mask = mask if attention_mask is None else _bidirectional(mask, attention_mask, slots)
    elif mask_function is not causal_mask_function or attention_mask is not None or not slots.are_full():
        mask = _causal(mask, mask_function, attention_mask, slots)
    return mask


@dataclass(frozen=True)
class _Slots:
    """The keys that a layer is given. The first has the index `offset` in the whole sequence."""

    batch: int
    count: int
    offset: int
    queries: int
    used: Tensor | int
    """Up to the last query's own. A static cache has more, and may know the number only on the device."""
    device: torch.device | str

    @classmethod
    def of(
        cls, batch_size: int, q_length: int, kv_length: int, q_offset: Any = 0, kv_offset: int = 0, **others: Any
    ) -> _Slots:
        return cls(batch_size, kv_length, kv_offset, q_length, q_offset + q_length - kv_offset, others["device"])

    def are_full(self) -> bool:
        return not isinstance(self.used, Tensor) and self.used == self.count

    def indices(self) -> Tensor:
        return torch.arange(self.count, device=self.device)

    def unpadded(self, attention_mask: Tensor | None) -> Tensor:
        if attention_mask is None:
            return torch.ones(self.batch, self.count, dtype=torch.bool, device=self.device)
        padding = prepare_padding_mask(attention_mask, self.count, self.offset)
        return padding[:, self.offset : self.offset + self.count].expand(self.batch, -1)


@torch.compiler.disable
def _bidirectional(mask: Mask, attention_mask: Tensor, slots: _Slots) -> Mask:
    is_key = slots.unpadded(attention_mask)
    if is_key.all():
        return mask
    begins = (slots.indices() == 0).expand_as(is_key)
    # Without a window the queries may be another sequence's, of which the padding says nothing.
    is_query = is_key.new_ones(slots.batch, slots.queries) if mask.window[0] is None else is_key[:, -slots.queries :]
    return replace(mask, packing=Packing.of(begins, is_key, is_query, slots.indices().new_zeros(slots.queries)))


@torch.compiler.disable
def _causal(mask: Mask, sees: Callable[..., Tensor], attention_mask: Tensor | None, slots: _Slots) -> Mask:
    index = slots.indices()
    is_key = slots.unpadded(attention_mask) & (index < slots.used)
    lengths = is_key.sum(1, dtype=torch.int32)
    starts = (slots.used - lengths).int()

    # Packed documents and chunks show as tokens that do not see the one before them.
    batch, token = torch.arange(slots.batch, device=slots.device)[:, None], index[1:] + slots.offset
    begins = torch.ones_like(is_key)
    begins[:, 1:] = ~sees(batch, 0, token, token - 1) & (index[1:] < slots.used)
    facts = (
        sees(batch, 0, token - 1, token).any(),
        begins[:, 1:].any() | (is_key & (index < starts[:, None])).any(),
        starts.any(),
        (lengths < slots.count).any(),
    )
    looks_ahead, is_broken, is_left_padded, is_short = torch.stack(facts).tolist()
    if looks_ahead:
        raise ArgumentError("the model lets some tokens see later ones (block_sequence_ids), which fmha_aot cannot do")
    if is_broken:
        own = torch.arange(-slots.queries, 0, device=slots.device) + slots.used
        return replace(mask, packing=Packing.of(begins, is_key, is_key[:, own], own))
    return replace(mask, starts=starts if is_left_padded else None, lengths=lengths if is_short else None)
