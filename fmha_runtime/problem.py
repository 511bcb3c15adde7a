"""A validated attention call, with no address in it: the key to a plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "float32": 4, "int32": 4}


@dataclass(frozen=True)
class Layout:
    """Shape and strides, in elements. An axis of extent 1, or one that is broadcast, has stride 0."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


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
    """V starts at K's address and has K's strides."""
