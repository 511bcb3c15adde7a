"""Random torch tensors for a serving cell."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fmha_runtime.commands.bench.cells import Cell
from fmha_runtime.commands.bench.inputs import FP8_DESCALE, Inputs, int32, normal
from fmha_runtime.commands.bench.serving_cells import FP8, ServingCell


@dataclass(frozen=True)
class Layer:
    """Packed queries, and pools of (pages, page_size, kv_heads, dim)."""

    q: Tensor
    k: Tensor
    v: Tensor


Attend = Callable[[Layer, Tensor], object]
"""Writes a layer's attention into a packed output."""


@dataclass(frozen=True)
class Step:
    """As in a model, the layers share their lengths and their page table, and so a contender's plan."""

    cell: ServingCell
    layers: tuple[Layer, ...]
    pages: Tensor
    """The pages of each sequence in turn, which are all of the pool's, shuffled."""
    k_descale: float
    v_descale: float

    @classmethod
    def random(cls, cell: ServingCell, layers: int, device: torch.device) -> Step:
        """Standard normal values. fp8 values keep a scale of 1, since any other costs FlashInfer a second kernel."""
        torch.manual_seed(0)
        pool = sum(cell.pages), cell.page_size, cell.kv_heads
        k_descale, v_descale = FP8_DESCALE if cell.cache_dtype == FP8 else 1.0, 1.0

        def layer() -> Layer:
            q = normal((sum(cell.queries), cell.heads, cell.head_dim), "bfloat16", device)
            k = normal((*pool, cell.head_dim), cell.cache_dtype, device, k_descale)
            if cell.is_mla:
                return Layer(q, k, k[..., : cell.value_dim])
            return Layer(q, k, normal((*pool, cell.value_dim), cell.cache_dtype, device, v_descale))

        pages = torch.randperm(pool[0], device=device).int()
        return cls(cell, tuple(layer() for _ in range(layers)), pages, k_descale, v_descale)

    @property
    def device(self) -> torch.device:
        return self.pages.device

    def page_table(self) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(self.pages.split(self.cell.pages)), batch_first=True)

    def key_lengths(self) -> Tensor:
        return int32(self.cell.keys, self.device)

    def new_output(self) -> Tensor:
        shape = sum(self.cell.queries), self.cell.heads, self.cell.value_dim
        return torch.empty(shape, dtype=torch.bfloat16, device=self.device)

    def first_sequence(self) -> Inputs:
        """That of the first layer, out of its pages and descaled, for the reference."""
        cell, layer, (queries, keys) = self.cell, self.layers[0], self.cell.sequences[0]
        pages = self.pages[: cell.pages[0]].long()
        k, v = (
            pool.float()[pages].flatten(0, 1)[None, :keys] * descale
            for pool, descale in ((layer.k, self.k_descale), (layer.v, self.v_descale))
        )
        dense = Cell(cell.name, (keys,), cell.heads, cell.kv_heads, cell.head_dim, cell.value_dim, causal=True)
        return Inputs(dense, layer.q[None, :queries], k, v)
