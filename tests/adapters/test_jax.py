"""`fmha_runtime.jax` under each transformation."""

from functools import partial

import pytest

pytest.importorskip("jax")

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

import fmha_runtime as fmha
from fmha_runtime import jax as adapter
from fmha_runtime.jax import attention

pytestmark = pytest.mark.usefixtures("jax_device")


def normal(*shapes, dtype=jnp.bfloat16):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def qkv(*leading):
    return normal((*leading, 20, 2, 64), (*leading, 33, 1, 64), (*leading, 33, 1, 64))


def on_device(value):
    return fmha.DeviceArray.from_numpy(value) if isinstance(value, np.ndarray) else value


def through_pointers(q, k, v, dout, dlse=None, **options):
    """The core's results and gradients, which the kernels' tests hold to the accuracy rule."""
    q, k, v, dout, dlse = map(on_device, (q, k, v, dout, dlse))
    options = {name: on_device(value) for name, value in options.items()}
    out, lse = fmha.attention(q, k, v, return_lse=True, **options)
    gradients = fmha.attention_backward(dout, q, k, v, out, lse, dlse=dlse, deterministic=True, **options)
    return [array.numpy() for array in (out, lse, *gradients) if array is not None]


def assert_same(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype and np.isfinite(np.float32(a)).all()
        np.testing.assert_array_equal(np.float32(a), np.float32(b), strict=True)


def assert_close(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.float32(a), np.float32(b), rtol=2**-6, atol=2**-7, equal_nan=False, strict=True)


def test_results_and_gradients_have_the_cores_bits():
    inputs, (dout,) = qkv(1), normal((1, 20, 2, 64))
    sinks, dlse = normal((2,), (1, 2, 20), dtype=np.float32)
    options = {"window": [9, 2], "scale": 0.3, "softcap": 4.0, "alibi_slopes": np.float32([0.5, 0.1])}

    @jax.jit
    def step(*primals):
        def layer(q, k, v, sinks):
            return attention(q, k, v, sinks=sinks, return_lse=True, deterministic=True, **options)

        results, pull_back = jax.vjp(layer, *primals)
        return *results, *pull_back((dout, dlse))

    assert_same(step(*inputs, sinks), through_pointers(*inputs, dout, dlse, sinks=sinks, **options))


def test_packed_rows_outside_every_sequence_get_zeros():
    inputs = qkv()
    options = {"cu_seqlens_q": np.int32([0, 7, 7, 18]), "cu_seqlens_k": np.int32([1, 12, 15, 33]), "causal": True}
    layer = jax.checkpoint(lambda *x: attention(*x, max_seqlen_q=11, deterministic=True, **options))
    out, pull_back = jax.vjp(layer, *inputs)
    expected, _, *gradients = through_pointers(*inputs, inputs[0], max_seqlen_q=11, **options)
    assert_same((out, pull_back(inputs[0])), (expected, gradients))
    assert not out[18:].any()


def test_a_split_call_over_fp8_pages():
    (q,), (pages,) = normal((1, 2, 2, 64)), normal((12, 16, 1, 64), dtype=jnp.float8_e4m3fn)
    options = {"page_table": np.int32([range(11, -1, -1)]), "seqlens_k": np.int32([190]), "num_splits": 2}
    arguments = {"q": q, "k": pages, "v": pages, "k_descale": 0.5, **options}
    expected = fmha.attention(**{name: on_device(value) for name, value in arguments.items()})
    assert_same(attention(**arguments), expected.numpy())


def loss(q, k, v, sinks=None):
    return attention(q, k, v, sinks=sinks, causal=True, deterministic=True).astype(jnp.float32).sum()


@pytest.mark.parametrize(
    ("axes", "loops"),
    [((0, 0, 0, None), 1), ((0, 0, 0), 0), ((0, None, None), 2)],
    ids=["shared sinks", "one batch", "shared keys"],
)
def test_vmap_of_grad(axes, loops):
    stacks = [*qkv(2, 1), *normal((2, 2), dtype=np.float32)][: len(axes)]
    step = jax.value_and_grad(loss, range(len(axes)))
    mapped = jax.jit(jax.vmap(step, axes))

    def inputs(index):
        return [stack[0] if axis is None else stack[index] for stack, axis in zip(stacks, axes, strict=True)]

    one_by_one = jax.tree.map(lambda *each: np.stack(each), *(step(*inputs(index)) for index in range(2)))
    assert_close(mapped(*inputs(slice(None))), one_by_one)
    assert str(mapped.trace(*inputs(slice(None))).jaxpr).count("scan[") == loops


def test_grad_of_nested_vmap():
    q, k, v = qkv(2, 1, 1)
    got = jax.grad(lambda q: jax.vmap(jax.vmap(loss))(q, k, v).sum())(q)
    assert_close(got[:, 0, 0], jax.grad(loss)(q[:, 0, 0], k[:, 0, 0], v[:, 0, 0]))


@pytest.mark.parametrize("split", ["batch", "heads"])
def test_shard_map(split):
    """What is not split is on every device, and gets the sum of their gradients."""
    inputs = [*qkv(2), *normal((2,), dtype=np.float32)]
    mesh, whole = Mesh(jax.devices()[:2], ("x",)), PartitionSpec()
    rows, heads = PartitionSpec("x"), PartitionSpec(None, None, "x")
    specs = (rows, rows, rows, whole) if split == "batch" else (heads, whole, whole, rows)
    sharded = jax.shard_map(lambda *x: jax.lax.psum(loss(*x), "x"), mesh=mesh, in_specs=specs, out_specs=whole)
    assert_close(*(jax.jit(jax.value_and_grad(function, range(4)))(*inputs) for function in (sharded, loss)))


@pytest.mark.gpu
def test_a_step_that_xla_replays_follows_its_inputs():
    """Enough work in a row for XLA to record it in a CUDA graph."""

    def layers(x, lengths):
        q = x
        for splits in (None, 2) * 4:
            q = attention(q, x, -x, seqlens_k=lengths, causal=True, num_splits=splits, deterministic=True)
        return q

    def step(x, lengths):
        out, pull_back = jax.vjp(partial(layers, lengths=lengths), x)
        return out, pull_back(x)

    compiled, (stack,) = jax.jit(step), normal((6, 2, 300, 2, 64))
    inputs = [(jnp.asarray(x), jnp.int32([300 - 9 * i, 40 * i])) for i, x in enumerate(stack)]
    results = [compiled(*each) for each in inputs * 2]
    assert_same(results[:6], results[6:])
    for each, (out, _) in zip(inputs, results, strict=False):
        assert_same(out, layers(*each))


def test_a_repeated_eager_call_is_traced_once(monkeypatch):
    inputs = qkv(1)
    first = attention(*inputs, window=[3, 1])
    monkeypatch.delattr(adapter, "buffer_callback")
    assert_same(attention(*inputs, window=(3, 1)), first)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"q": np.ones((1, 20, 2, 64), np.float32)}, "q has dtype float32"),
        ({"q": np.ones((1, 20, 2, 64), np.complex64)}, "q has dtype complex64"),
        ({"q": np.ones((20, 64), np.float16)}, "k has dtype bfloat16"),
        ({"k": None}, "k is a NoneType"),
        ({"seqlens_k": [3]}, "seqlens_k is a list"),
        ({"out": None}, "no option out"),
        ({"window": 3}, "window is 3"),
    ],
)
def test_refusal(options, message):
    with pytest.raises(fmha.FmhaError, match=message):
        attention(**dict(zip("qkv", qkv(1), strict=True)) | options)


def test_what_cannot_be_traced_or_differentiated_is_refused():
    q, k, v = qkv(1)
    with pytest.raises(TypeError, match="scale is a JAX array"):
        jax.jit(lambda scale: attention(q, k, v, scale=scale))(0.5)
    with pytest.raises(ValueError, match="alibi_slopes needs a gradient"):
        jax.grad(lambda slopes: attention(q, k, v, alibi_slopes=slopes).sum())(jnp.ones(2))
    paging = {"page_table": np.int32([[0]]), "seqlens_k": np.int32([9])}
    with pytest.raises(ValueError, match="page_table has no backward"):
        jax.jit(jax.grad(lambda q: attention(q, k[:, :16], v[:, :16], **paging).sum()))(q)


def test_a_bias_gets_its_gradient_and_dropout_follows_its_key():
    (q, k, v), (dout, bias), key = qkv(1), normal((1, 20, 2, 64), (2, 20, 33)), jax.random.key(3)
    options = {"mask": np.arange(33) % 5 > 0, "dropout": 0.3}

    @jax.jit
    def step(key, *primals):
        def layer(q, k, v, bias):
            return attention(q, k, v, bias=bias, dropout_key=key, deterministic=True, **options)

        out, pull = jax.vjp(layer, *primals)
        return out, *pull(dout)

    seed = np.asarray(jax.random.bits(key, (2,), jnp.uint32))
    given = {name: on_device(x) for name, x in {"q": q, "k": k, "v": v, "bias": bias, "dropout_seed": seed}.items()}
    given |= {name: on_device(value) for name, value in options.items()}
    out, lse = fmha.attention(**given, return_lse=True)
    found = fmha.attention_backward(on_device(dout), **given, out=out, lse=lse, deterministic=True, return_dbias=True)
    assert_same(step(key, q, k, v, bias), [x.numpy() for x in (out, found.dq, found.dk, found.dv, found.dbias)])
    assert not np.array_equal(step(jax.random.key(4), q, k, v, bias)[0], out.numpy())
    with pytest.raises(fmha.ArgumentError, match="without dropout_key"):
        attention(q, k, v, dropout=0.1)
