"""`variant` and `aux` reach the kernels through the torch and JAX adapters."""

import pytest

pytest.importorskip("torch")

import numpy as np
import torch

from fmha_runtime.torch import attention
from tests.adapters.plain import check, normal

pytestmark = pytest.mark.usefixtures("variant_pack", "device")


def biased(q, k, v, bias):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5 + bias
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


def test_torch(torch_device):
    torch.manual_seed(0)
    qkv, bias = normal(torch_device, 3, 1, 24, 1, 128), normal(torch_device, 1, 1, 24, 24)
    check(lambda *x: attention(*x, variant="bias", aux=(bias,)), lambda *x: biased(*x, bias), *qkv)


def test_jax(jax_device):
    import jax

    from fmha_runtime.jax import attention

    torch.manual_seed(0)
    qkv, bias, dout = normal("cpu", 3, 1, 24, 1, 128), normal("cpu", 1, 1, 24, 24), normal("cpu", 1, 24, 1, 128)
    exact = torch.autograd.functional.vjp(lambda qkv: biased(*qkv, bias), qkv.float(), dout.float())
    qkv, bias, dout = (jax.numpy.bfloat16(x.float().numpy()) for x in (qkv, bias, dout))
    out, pull_back = jax.vjp(lambda qkv: attention(*qkv, variant="bias", aux=(bias,)), qkv)
    for got, expected in zip((out, *pull_back(dout)), exact, strict=True):
        np.testing.assert_allclose(np.float32(got), expected, atol=3e-2, equal_nan=False)
