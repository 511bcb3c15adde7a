"""The rules for the lists of block-sparse attention."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fmha_runtime.errors import ArgumentError
from fmha_runtime.packs.convention import LEAST_BLOCK, MLA_DIMS
from fmha_runtime.problem.layout import Layout
from fmha_runtime.problem.options import BLOCK_LISTS
from fmha_runtime.problem.rules import LIMIT, broadcast, expect_dtype
from fmha_runtime.problem.sizes import ceil_div

MOST_ROWS = 1 << 20
"""Of queries, and of keys. A list counts its tiles, of 32 rows or more, in 16 bits."""


def block_lists(
    arrays: Mapping[str, Layout], settings: Mapping[str, Any], scores: tuple[int, int, int, int]
) -> dict[str, Layout]:
    """Counts as (batch, head, block of queries), and indices with a further axis."""
    given = [name for names in BLOCK_LISTS for name in names if name in arrays]
    if (given or settings["block_size"]) and "block_counts" not in given:
        raise ArgumentError(f"{next(iter(given), 'block_size')} was given without block_counts")
    if not given:
        return {}
    rivals = {
        "packed sequences": "cu_seqlens_q" in arrays or "cu_seqlens_k" in arrays,
        "head dims 576/512": arrays["k"].shape[-1] == MLA_DIMS[0],
        "batch_invariant": settings.get("batch_invariant"),
        "num_splits over 1": (settings.get("num_splits") or 1) > 1,
    }
    if rival := next((name for name, is_there in rivals.items() if is_there), None):
        raise ArgumentError(f"block_counts was given with {rival}; need one or the other")
    batch, heads, queries, keys = scores
    if queries > MOST_ROWS or keys > MOST_ROWS:
        raise ArgumentError(f"block_counts was given with {queries} queries and {keys} keys; need at most {MOST_ROWS}")
    shape, operands = (batch, heads, ceil_div(queries, settings["block_size"] or LEAST_BLOCK)), {}
    for counts, indices in BLOCK_LISTS:
        if (counts in arrays) != (indices in arrays):
            raise ArgumentError(f"only one of {counts} and {indices} was given; need both")
        if counts in arrays:
            width = arrays[indices].shape[-1:]
            if not width or width[0] >= LIMIT:
                raise ArgumentError(f"{indices} has shape {arrays[indices].shape}; need a last axis, below 2^30")
            for name, wanted in ((counts, shape), (indices, (*shape, *width))):
                expect_dtype(name, arrays[name], ("int32",))
                operands[name] = broadcast(name, arrays[name], wanted)
    return operands
