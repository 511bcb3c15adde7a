"""Attention for PyTorch: differentiable, traceable, and aware of autocast."""

from fmha_runtime.torch.routes import attention
from fmha_runtime.torch.sdpa import replace_sdpa, scaled_dot_product_attention

__all__ = ["attention", "replace_sdpa", "scaled_dot_product_attention"]
