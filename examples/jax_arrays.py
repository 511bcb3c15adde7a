"""Attention on JAX arrays, outside `jit`. Under `jit` or `grad`, use `fmha_runtime.jax.attention`."""

import jax
import jax.numpy as jnp

import fmha_runtime as fmha

q, k, v = jax.random.normal(jax.random.key(0), (3, 2, 512, 4, 128), jnp.bfloat16)

out = fmha.attention(q, k, v, causal=True)

expected = jax.nn.dot_product_attention(*(x.astype(jnp.float32) for x in (q, k, v)), is_causal=True)
error = float(jnp.abs(out - expected).max())
print(f"largest error: {error:.1e}")
assert error < 3e-2
