"""No card has checked the interpreter's model of tcgen05, so kernels that others vouch for do."""

import struct
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.interpreter import machine, tensor_map
from tests.interpreter.memory import Memory

cutlass = pytest.importorskip("cutlass")

from tests.interpreter.checks import dsl_product, small_attention  # noqa: E402
from tests.interpreter.checks.dsl_product import Product  # noqa: E402

DTYPES = {"BFloat16": ml_dtypes.bfloat16, "Float16": np.float16, "Float8E4M3FN": ml_dtypes.float8_e4m3fn}


def compiled(function, *types):
    with tempfile.TemporaryDirectory() as folder:
        options = f"--gpu-arch sm_100a --divmod-semantics=legacy --keep-ptx --dump-dir '{folder}'"
        cutlass.cute.compile(function, *(kind(0) for kind in types), options=options)
        return next(Path(folder).glob("*.ptx")).read_text().rstrip("\0")


def small_attention_ptx():
    return compiled(small_attention.trace, cutlass.Int64, cutlass.Int32, cutlass.Int32, cutlass.Float32)


def upload(memory, array):
    address = memory.allocate(array.nbytes)
    memory.view(address, array.nbytes)[:] = array.view(np.uint8).ravel()
    return address


@pytest.mark.parametrize(
    "product",
    [
        Product("BFloat16", 128),
        Product("Float16", 128, transposed_b=True, a_in_tensor_memory=True),
        Product("Float8E4M3FN", 128),
        Product("Float8E4M3FN", 128, transposed_b=True, a_in_tensor_memory=True),
        Product("Float8E4M3FN", 256, transposed_b=True),
        Product("BFloat16", 128, blocks=2),
        Product("BFloat16", 128, blocks=2, transposed_b=True, a_in_tensor_memory=True),
        Product("BFloat16", 256, blocks=2, transposed_b=True),
    ],
    ids=str,
)
def test_a_product_built_from_the_dsls_layouts(product):
    """One for each form of product in our kernels. Small integers make the sums exact."""
    rng, memory = np.random.default_rng(0), Memory()
    a, b = (rng.integers(-8, 9, (rows, dsl_product.DEPTH)) for rows in (128 * product.blocks, product.columns))
    c = np.full((len(a), len(b)), np.nan, np.float32)
    addresses = [upload(memory, array) for array in (*(x.astype(DTYPES[product.dtype]) for x in (a, b)), c)]
    machine.Launch(
        compiled(product.trace, *[cutlass.Int64] * 3),
        memory,
        blocks=product.blocks,
        threads=dsl_product.THREADS,
        shared_bytes=dsl_product.SHARED_BYTES,
        parameters=[struct.pack("<Q", address) for address in addresses],
        seed=0,
        cluster=product.blocks,
    ).run()
    np.testing.assert_array_equal(memory.view(addresses[2], c.nbytes).view(np.float32).reshape(c.shape), a @ b.T)


def run_small_attention(text, seed):
    rng, memory, scale = np.random.default_rng(seed), Memory(), 0.125
    arrays = [rng.standard_normal((rows, 64)).astype(ml_dtypes.bfloat16) for rows in (256, 384, 384, 256)]
    addresses = [upload(memory, array) for array in arrays]
    maps = [
        tensor_map.encode(2, address, [64, len(array)], [128], [64, 128], 128)
        for address, array in zip(addresses, arrays, strict=True)
    ]
    machine.Launch(
        text,
        memory,
        blocks=2,
        threads=small_attention.THREADS,
        shared_bytes=small_attention.SHARED_BYTES,
        parameters=[*maps, struct.pack("<i", 3), struct.pack("<f", scale)],
        seed=seed,
    ).run()
    q, k, v, _ = (array.astype(np.float64) for array in arrays)
    weights = np.exp2(q @ k.T * scale)
    out = memory.view(addresses[3], arrays[3].nbytes).view(ml_dtypes.bfloat16).reshape(q.shape).astype(np.float64)
    np.testing.assert_allclose(out, weights @ v / weights.sum(1, keepdims=True), atol=2**-9)


def test_the_kernel_that_a_verifier_proved_right():
    text = small_attention_ptx()
    for seed in range(3):
        run_small_attention(text, seed)
