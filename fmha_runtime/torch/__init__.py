"""Attention for PyTorch: differentiable, traceable, and aware of autocast."""

import sys

from fmha_runtime.torch.flex import block_lists
from fmha_runtime.torch.merge import merge_states
from fmha_runtime.torch.parallel import context_parallel_attention, shard, unshard
from fmha_runtime.torch.routes import attention
from fmha_runtime.torch.sdpa import replace_sdpa, scaled_dot_product_attention

if "torch.distributed.tensor" in sys.modules:  # it is slow to import, so otherwise the first DTensor brings the rules
    import fmha_runtime.torch.sharding  # noqa: F401

__all__ = [
    "attention",
    "block_lists",
    "context_parallel_attention",
    "merge_states",
    "replace_sdpa",
    "scaled_dot_product_attention",
    "shard",
    "unshard",
]
