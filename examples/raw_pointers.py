"""Attention on memory that you allocated yourself, with no framework."""

import numpy as np
from cuda.bindings import driver as cuda

import fmha_runtime as fmha


def check(result):
    if result[0]:
        raise RuntimeError(result[0].name)
    return result[-1]


check(cuda.cuInit(0))
check(cuda.cuCtxPushCurrent(check(cuda.cuDevicePrimaryCtxRetain(check(cuda.cuDeviceGet(0))))))

shape = batch, length, heads, dim = 1, 100, 2, 128
host = np.random.default_rng(0).standard_normal((3, *shape)).astype(np.float16)
memory = int(check(cuda.cuMemAlloc(4 * host[0].nbytes)))
check(cuda.cuMemcpyHtoD(memory, host.ctypes.data, host.nbytes))
q, k, v, out = (fmha.DeviceArray.from_pointer(memory + i * host[0].nbytes, shape, "float16") for i in range(4))

fmha.attention(q, k, v, causal=True, out=out)
result = out.numpy()

# A plan validates once. Each run then only launches, on any addresses with the same layouts.
plan = fmha.plan(q, k, v, causal=True)
plan.run(q=q.address, k=k.address, v=v.address, out=out.address, stream=0)
assert np.array_equal(out.numpy(), result)

scores = np.einsum("bqhd,bkhd->bhqk", host[0], host[1], dtype=np.float32) / dim**0.5
weights = np.exp(scores) * np.tri(length)
expected = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), host[2])
error = np.abs(result - expected).max()
print(f"largest error: {error:.1e}")
assert error < 5e-3

check(cuda.cuMemFree(memory))
check(cuda.cuCtxPopCurrent())
