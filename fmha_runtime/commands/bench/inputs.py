"""Random torch tensors for a cell, and the same data in other layouts."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fmha_runtime.commands.bench.cells import Cell

FP8_DESCALE = 1 / 64
"""Spreads standard normal values over e4m3's range."""


@dataclass(frozen=True)
class Inputs:
    """Operands, and the keyword arguments with which `attention` computes the cell."""

    cell: Cell
    q: Tensor
    k: Tensor
    v: Tensor
    options: dict[str, Any] = field(default_factory=dict)
    dout: Tensor | None = None

    def locate(self, tensor: Tensor, sequence: int) -> Tensor:
        """The rows of one sequence in an operand or an output."""
        start, length = sum(self.cell.lengths[:sequence]), self.cell.lengths[sequence]
        return tensor[start : start + length] if tensor.dim() == 3 else tensor[sequence, :length]

    def packed(self) -> Inputs:
        """A ragged cache with its padding taken out."""
        if self.q.dim() == 3:
            return self
        lengths = self.cell.lengths
        k, v = (torch.cat([self.locate(cache, i) for i in range(len(lengths))]) for cache in (self.k, self.v))
        options = _packing((1,) * len(lengths), lengths, k.device)
        return replace(self, q=self.q.flatten(0, 1), k=k, v=v, options=options)

    def paged(self, page_size: int) -> Inputs:
        """The keys and values moved to a pool of shuffled pages."""
        lengths = int32(self.cell.lengths, self.k.device)
        used = torch.arange(0, self.k.shape[1], page_size, device=self.k.device) < lengths[:, None]
        order = torch.randperm(int(used.sum()), device=self.k.device)
        table = torch.zeros_like(used, dtype=torch.int32)
        table[used] = order.argsort().int()
        sources = used.flatten().nonzero()[order, 0]
        k = self.k.view(-1, page_size, *self.k.shape[2:])[sources]
        if self.cell.values_in_keys:
            v = k[..., : self.cell.value_dim]
        else:
            v = self.v.view(-1, page_size, *self.v.shape[2:])[sources]
        return replace(self, k=k, v=v, options={**self.options, "page_table": table, "seqlens_k": lengths})


def int32(values: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def bounds(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    """Where each of these lengths starts when they are packed, and where the last ends."""
    return int32((0, *accumulate(lengths)), device)


def normal(shape: tuple[int, ...], dtype: str, device: torch.device, descale: float = FP8_DESCALE) -> Tensor:
    """Standard normal values. Those in fp8 are so once multiplied by `descale`."""
    values = torch.randn(shape, dtype=torch.bfloat16, device=device)
    if dtype == "float8_e4m3fn":
        values = (values / descale).clamp(-448, 448)
    return values.to(getattr(torch, dtype))


def _packing(lengths_q: tuple[int, ...], lengths_k: tuple[int, ...], device: torch.device) -> dict[str, Any]:
    return {
        "cu_seqlens_q": bounds(lengths_q, device),
        "cu_seqlens_k": bounds(lengths_k, device),
        "max_seqlen_q": max(lengths_q),
        "max_seqlen_k": max(lengths_k),
    }


def _aux(cell: Cell, device: torch.device) -> tuple[Tensor, ...]:
    batch, length = len(cell.lengths), cell.lengths[0]
    if cell.variant == "bias":
        return (torch.randn(batch, cell.heads, length, length, dtype=torch.bfloat16, device=device),)
    documents = torch.repeat_interleave(int32(cell.documents, device))
    return documents.repeat(batch, 1), bounds(cell.documents, device).repeat(batch, 1)


def _options(cell: Cell, device: torch.device) -> dict[str, Any]:
    options: dict[str, Any] = {"causal": cell.causal}
    if cell.window:
        options["window"] = (cell.window - 1, 0)
    if cell.sinks:
        options["sinks"] = torch.randn(cell.heads, device=device)
    if cell.dtype == "float8_e4m3fn":
        descale = torch.full((len(cell.lengths), cell.kv_heads), FP8_DESCALE, device=device)
        options.update(q_descale=descale, k_descale=descale, v_descale=descale)
    if cell.variant:
        options.update(variant=cell.variant, aux=_aux(cell, device))
    if cell.ragged and cell.phase == "decode":
        options["seqlens_k"] = int32(cell.lengths, device)
    elif cell.ragged:
        options.update(_packing(cell.lengths, cell.lengths, device))
    return options


def random_inputs(cell: Cell, device: torch.device) -> Inputs:
    """Standard normal operands: dense, packed for ragged prefill, or a padded cache for ragged decode."""

    def operand(*shape: int) -> Tensor:
        return normal(shape, cell.dtype, device)

    batch, decode = len(cell.lengths), cell.phase == "decode"
    keys = (sum(cell.lengths),) if cell.ragged and not decode else (batch, max(cell.lengths))
    queries = (batch, 1) if decode else keys
    q = operand(*queries, cell.heads, cell.head_dim)
    k = operand(*keys, cell.kv_heads, cell.head_dim)
    v = k[..., : cell.value_dim] if cell.values_in_keys else operand(*keys, cell.kv_heads, cell.value_dim)
    if cell.score_offset:  # with the largest number that fp8 has
        largest = torch.finfo(q.dtype).max
        channels = round(cell.score_offset * cell.head_dim**0.5 / (largest * FP8_DESCALE) ** 2)
        q[..., :channels] = k[..., :channels] = torch.tensor(largest).to(q.dtype)
    if cell.value_mean:
        v = (v.float() + cell.value_mean / FP8_DESCALE).clamp(-448, 448).to(v.dtype)
    dout = operand(*queries, cell.heads, cell.value_dim) if cell.phase == "backward" else None
    return Inputs(cell, q, k, v, _options(cell, device), dout)
