"""A validated attention call, with no address in it: the key to a plan."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

ITEM_BYTES = {
    **{"bool": 1, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1},
    **{f"float{bits}": bits // 8 for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Layout:
    """Shape and strides, in elements. An axis of extent 1, or one that is broadcast, has stride 0."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, shape: Sequence[int], dtype: str, strides: Sequence[int] | None = None) -> Layout:
        """Row-major unless `strides` says otherwise. Strides that address nothing are made uniform."""
        if strides is None or 0 in shape:
            strides = row_major(shape)
        return cls(tuple(shape), tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True)), dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> tuple[int, int]:
        """The byte offsets of the lowest element and of the end of the highest."""
        if 0 in self.shape:
            return 0, 0
        item = ITEM_BYTES[self.dtype]
        reaches = [(extent - 1) * stride * item for extent, stride in zip(self.shape, self.strides, strict=True)]
        return sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0) + item


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a contiguous array."""
    return tuple(math.prod(extent or 1 for extent in shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Problem:
    """What to compute. `operands` has the arrays that the call has, under their argument names:

    q, k, v, out                     (batch, row, head, dim); packed has a batch of 1, paged has pages for a batch
    lse                              (batch, head, row); packed has a batch of 1
    sinks                            (head,)
    alibi_slopes                     (batch, head)
    q_descale, k_descale, v_descale  (batch, kv head)
    cu_seqlens_q, cu_seqlens_k       (batch + 1,)
    seqlens_k                        (batch,)
    page_table                       (batch, page)
    """

    operands: Mapping[str, Layout]
    batch: int
    max_len_q: int
    max_len_k: int
    left: int | None
    right: int | None
    scale: float
    softcap: float | None
    num_splits: int | None
    batch_invariant: bool
    variant: str | None
    fills_unowned_rows: bool
    """The results are ours to allocate, so packed rows outside every sequence are written too."""
    values_in_keys: bool
    """MLA: V starts at K's address and has K's strides."""
