"""FlexAttention's lists of blocks, as options of ours."""

from __future__ import annotations

from typing import Any

from fmha_runtime.errors import ArgumentError


def block_lists(block_mask: Any) -> dict[str, Any]:
    """The options for every block that a `BlockMask` lists, with no copy.

    Its `mask_mod` is not applied: within those blocks, `causal`, `window` or a variant must hide what it would.
    """
    queries, keys = block_mask.BLOCK_SIZE
    if queries != keys:
        raise ArgumentError(f"the BlockMask has blocks of {queries} by {keys}; need square ones")
    return {
        "block_counts": block_mask.kv_num_blocks,
        "block_indices": block_mask.kv_indices,
        "full_block_counts": block_mask.full_kv_num_blocks,
        "full_block_indices": block_mask.full_kv_indices,
        "block_size": keys,
    }
