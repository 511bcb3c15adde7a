"""Which keys each query sees, said in linear memory. Nothing here waits for the device."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass
class Pattern:
    """Each row of the batch has `slots` places for keys, and its queries stand at the slots from `first` on.

    A query sees the slots that hold a key, lie in its own sequence, and are at most `left` before and `right` after it.
    """

    batch: int
    queries: int
    slots: int
    first: int | Tensor
    """A static cache knows it only on the device."""
    device: torch.device
    left: int | None = None
    right: int | None = None
    is_key: Tensor | None = None
    """(batch, slots). None if nothing is padding."""
    begins: Tensor | None = None
    """(batch, slots): where a document or a chunk begins, as one does at slot 0. None if each row is one sequence."""
    most_sequences: int = 1
    """In a row, whatever `begins` holds."""
    overlay: Tensor | None = None
    """A further condition, for the masks that need one. It broadcasts to (batch, heads, queries, slots)."""

    def is_windowed(self) -> bool:
        return self.left is not None or self.right is not None

    def is_plain(self) -> bool:
        """Whether each query sees all keys, or is causal among as many keys as there are queries."""
        has_tensors = self.is_key is not None or self.begins is not None or self.overlay is not None
        is_square = self.ends_with_queries() and self.queries == self.slots
        return not has_tensors and self.left is None and (self.right is None or (self.right == 0 and is_square))

    def holds_queries(self) -> bool:
        """Whether each query has a slot, as it has in self-attention."""
        return isinstance(self.first, Tensor) or 0 <= self.first <= self.slots - self.queries

    def ends_with_queries(self) -> bool:
        return not isinstance(self.first, Tensor) and self.first + self.queries == self.slots

    def query_slots(self) -> Tensor:
        return torch.arange(self.queries, device=self.device) + self.first

    def is_query(self) -> Tensor | None:
        """(batch, slots). None if there is a query at every slot."""
        if self.queries == self.slots and self.ends_with_queries():
            return None
        after_first = torch.arange(self.slots, device=self.device) - self.first
        return ((after_first >= 0) & (after_first < self.queries)).expand(self.batch, -1)

    def cut(self, starts: Tensor) -> Pattern:
        """The same, with a new sequence at each (batch, query) that `starts` one."""
        begins = torch.zeros(self.batch, self.slots, dtype=torch.bool, device=self.device)
        begins = begins.index_copy(1, self.query_slots(), starts.expand(self.batch, -1))
        before = torch.arange(self.slots, device=self.device) == 0 if self.begins is None else self.begins
        return replace(self, begins=begins | before, most_sequences=self.most_sequences + self.queries)

    def to(self, device: torch.device) -> Pattern:
        moved = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, device=device, **moved)

    def among(self, indices: Tensor) -> Pattern:
        """The same, where each query sees only the slots that it lists: (batch, queries, count), negative for none."""
        is_listed = indices.new_zeros(*indices.shape[:-1], self.slots + 1, dtype=torch.bool)
        is_listed = is_listed.scatter(-1, indices.long().where(indices >= 0, self.slots), True)[:, None, :, :-1]
        return replace(self, overlay=is_listed if self.overlay is None else is_listed & self.overlay)

    def beyond_window(self) -> Tensor | None:
        """All its other conditions, as a mask that broadcasts to (batch, heads, queries, slots)."""
        sees = self.overlay
        conditions = [] if self.is_key is None else [self.is_key[:, None, None]]
        if self.begins is not None:
            sequence = self.begins.cumsum(1)
            conditions.append(sequence[:, None, self.query_slots(), None] == sequence[:, None, None])
        for condition in conditions:
            sees = condition if sees is None else sees & condition
        return sees

    def spelt_out(self) -> Tensor:
        """As a (batch, 1 or heads, queries, slots) mask."""
        slots, own = torch.arange(self.slots, device=self.device), self.query_slots()
        sees = torch.ones(self.batch, 1, self.queries, self.slots, dtype=torch.bool, device=self.device)
        if self.left is not None:
            sees &= slots >= own[:, None] - self.left
        if self.right is not None:
            sees &= slots <= own[:, None] + self.right
        rest = self.beyond_window()
        return sees if rest is None else sees & rest


def is_capturing(device: torch.device) -> bool:
    """While a CUDA graph is captured the host cannot read the device, and a replay may bring other data."""
    return device.type == "cuda" and bool(torch.cuda.is_current_stream_capturing())
