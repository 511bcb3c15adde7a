"""Sliding-window attention on CuPy arrays, on a stream of CuPy's."""

import cupy
import numpy as np

import fmha_runtime as fmha

length, dim = 500, 64
host = np.random.default_rng(0).standard_normal((3, 1, length, 4, dim)).astype(np.float16)

with cupy.cuda.Stream(non_blocking=True):
    q, k, v = (cupy.asarray(x) for x in host)
    out = fmha.attention(q, k, v, window=(63, 0))
    result = out.get()

scores = np.einsum("bqhd,bkhd->bhqk", host[0], host[1], dtype=np.float32) / dim**0.5
weights = np.exp(scores) * (np.tri(length) - np.tri(length, k=-64))
expected = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), host[2])
error = np.abs(result - expected).max()
print(f"largest error: {error:.1e}")
assert error < 5e-3
