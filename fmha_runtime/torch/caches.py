"""KV caches as other libraries keep them: appending, rotary embedding and left padding, in plain torch operations.

None of it reads device memory on the host, so all of it can be captured in a CUDA graph.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    """For each row of a dense or packed tensor: the sequence that it is in, and its offset there."""

    sequence: Tensor
    offset: Tensor
    counts: Tensor | int
    """Of each sequence's rows."""
    source: Tensor | slice
    """Indexes the tensor. Packed rows outside every sequence repeat the nearest that is inside."""

    @classmethod
    def of(cls, tensor: Tensor, cu_seqlens: Tensor | None) -> Tokens:
        if cu_seqlens is None:
            sequence, offset = (torch.arange(extent, device=tensor.device) for extent in tensor.shape[:2])
            return cls(sequence[:, None], offset, tensor.shape[1], slice(None))
        rows = torch.arange(len(tensor), device=tensor.device).clamp(cu_seqlens[0], cu_seqlens[-1] - 1).clamp(min=0)
        sequence = torch.searchsorted(cu_seqlens[1:-1], rows, right=True)
        return cls(sequence, rows - cu_seqlens[sequence], cu_seqlens.diff(), rows)

    def after(self, lengths: Tensor) -> Tensor:
        """Each row's position, when its sequence has that many before it."""
        return lengths[self.sequence] + self.offset


@dataclass(frozen=True)
class Rotary:
    """Tables of (position, pair). The columns of a head past twice the number of pairs are left as they are."""

    cos: Tensor
    sin: Tensor
    interleaved: bool

    def apply(self, tensor: Tensor, positions: Tensor) -> Tensor:
        cos, sin = (table[positions].unsqueeze(-2).float() for table in (self.cos, self.sin))
        pairs, axis = cos.shape[-1], -1 if self.interleaved else -2
        x, y = tensor[..., : 2 * pairs].unflatten(-1, (pairs, 2) if self.interleaved else (2, pairs)).unbind(axis)
        turned = torch.stack((x * cos - y * sin, x * sin + y * cos), axis).flatten(-2)
        return torch.cat((turned.to(tensor.dtype), tensor[..., 2 * pairs :]), -1)


def left_padded(k: Tensor, v: Tensor, starts: Tensor, lengths: Tensor) -> dict[str, Any]:
    """The arguments of `attention` for `lengths` keys from slot `starts` on, in (batch, slot, head, dim) caches."""
    batch, slots = k.shape[:2]
    pitch = k.stride(0) // max(k.stride(1), 1)
    in_step = pitch >= slots and all(x.stride(0) == pitch * x.stride(1) for x in (k, v))
    if in_step and batch and not (k.requires_grad or v.requires_grad or torch.compiler.is_compiling()):
        # The view's rows run on through what lies between two sequences, such as the first one's other heads.
        k, v = (x.as_strided(((batch - 1) * pitch + slots, *x.shape[2:]), x.stride()[1:]) for x in (k, v))
    else:
        k, v, pitch = k.flatten(0, 1), v.flatten(0, 1), slots
    rows = torch.arange(batch + 1, dtype=torch.int32, device=k.device) * pitch
    bounds = (rows + torch.nn.functional.pad(starts, (0, 1))).clamp(max=len(k))
    return {"k": k, "v": v, "cu_seqlens_k": bounds, "seqlens_k": lengths, "max_seqlen_k": slots}
