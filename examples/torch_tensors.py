"""Causal grouped-query attention on torch tensors, dense and then packed."""

import torch

import fmha_runtime as fmha

torch.manual_seed(0)
q = torch.randn(2, 1000, 8, 128, dtype=torch.bfloat16, device="cuda")
k, v = torch.randn(2, 2, 1000, 2, 128, dtype=torch.bfloat16, device="cuda")

out = fmha.attention(q, k, v, causal=True)

by_head = (x.transpose(1, 2).float() for x in (q, k, v))
expected = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)
error = (out - expected).abs().max().item()
print(f"largest error: {error:.1e}")
assert error < 3e-2

# The same two sequences, end to end. Their lengths could now differ.
bounds = torch.tensor([0, 1000, 2000], dtype=torch.int32, device="cuda")
tokens = (x.flatten(0, 1) for x in (q, k, v))
packed = fmha.attention(*tokens, cu_seqlens_q=bounds, cu_seqlens_k=bounds, max_seqlen_q=1000, causal=True)
assert (packed - expected.flatten(0, 1)).abs().max() < 3e-2
