"""A batch's page tables and lengths. SGLang keeps a slot for each token of each request, from which they are picked."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fmha_runtime.engines import Bounds, Step
from fmha_runtime.sglang.pools import Pool, RoutedPool


@dataclass
class Tables:
    steps: list[Step]
    """For the main pool, and for the windows' if there is one."""
    queries: Bounds | None = None
    """None unless the batch has prompts."""
    has_prefix: bool = True
    window_slots: Tensor | None = None
    """Of the new tokens."""

    @cached_property
    def keys(self) -> Bounds:
        """Of all keys, were they packed."""
        return _bounds(self.steps[0].seqlens_k), self.steps[0].max_seqlen_k


def _bounds(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


class Reader:
    def __init__(self, runner: Any, pool: Pool | RoutedPool, drafts: int) -> None:
        self._slots, self._page_size = runner.req_to_token_pool.req_to_token, runner.page_size
        self._pool, self._drafts = pool, drafts
        self._kept: list[Step] = []

    def read(self, batch: Any) -> Tables:
        mode, lengths, on_host = batch.forward_mode, batch.seq_lens.to(torch.int32), batch.seq_lens_cpu
        drafts = self._drafts if mode.is_target_verify() else 0  # the lengths do not count these
        longest = self._slots.shape[1] if on_host is None else max(on_host.tolist(), default=0) + drafts
        slots = [self._slots[batch.req_pool_indices, : longest : self._page_size]]
        if self._pool.has_window_pool:
            slots.append(self._pool.window_slots(slots[0]).to(torch.int32))
        pages = [each // self._page_size for each in slots] if self._page_size > 1 else slots
        lengths = lengths + drafts if drafts else lengths
        if not mode.is_extend_without_speculative():
            return Tables([Step(table, lengths, longest) for table in pages])
        queries = _bounds(batch.extend_seq_lens), max(batch.extend_seq_lens_cpu, default=0)
        steps = [Step(table, lengths, longest, *queries) for table in pages]
        return Tables(steps, queries, has_prefix=any(batch.extend_prefix_lens_cpu))

    def reserve(self, sequences: int) -> None:
        """Makes the buffers that graphs read, with room for any length."""
        keys, pages = self._slots.shape[1], self._slots[:, :: self._page_size].shape[1]
        lengths = self._slots.new_zeros(sequences)
        tables = self._slots.new_zeros((1 + self._pool.has_window_pool, sequences, pages))
        self._kept = [Step(table, lengths, keys) for table in tables]

    def read_for_graph(self, batch: Any) -> Tables:
        """Only the part of each buffer that is in use is written."""
        fresh, count = self.read(batch).steps, batch.batch_size
        steps = [replace(x, page_table=x.page_table[:count], seqlens_k=x.seqlens_k[:count]) for x in self._kept]
        steps[0].seqlens_k.copy_(fresh[0].seqlens_k)
        for kept, new in zip(steps, fresh, strict=True):
            kept.page_table[:, : new.page_table.shape[1]] = new.page_table
        return Tables(steps)
