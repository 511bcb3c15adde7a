"""What `attention` refuses, and the problem that it makes of what it accepts."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fmha_runtime as fmha
from fmha_runtime.api.forward import FORWARD
from fmha_runtime.problem.attention import attention_problem
from fmha_runtime.problem.layout import Layout
from tests.host.toy import called, empty, qkv, received, view

FP8 = "float8_e4m3fn"


def ints(*shape):
    return empty(*shape, dtype="int32")


def floats(*shape):
    return empty(*shape, dtype="float32")


def paged(page_size=16, **changes):
    pool = empty(9, page_size, 2, 64)
    return {"k": pool, "v": pool, "page_table": ints(2, 3), "seqlens_k": ints(2), **changes}


def huge(a, *shape):
    return view(a["q"], shape, (0,) * (len(shape) - 1) + (1,))


def with_dims(dim, value_dim, dtype="bfloat16"):
    shapes = {"q": (2, 5, 4, dim), "k": (2, 7, 1, dim), "v": (2, 7, 1, value_dim)}
    return {name: empty(*shape, dtype=dtype) for name, shape in shapes.items()}


def latent(**changes):
    k = empty(2, 7, 1, 576)
    return {"q": empty(2, 5, 4, 576), "k": k, "v": view(k, (2, 7, 1, 512), k.strides), **changes}


# The start of the message, and the changes to a good call that must bring it.
BAD_VALUES = {
    "q is at address .*multiple of 16": lambda a: {"q": view(a["q"], offset=2)},
    "out is at address .*multiple of 16": lambda a: {"q": empty(2, 5, 4, 64), "out": view(a["q"], offset=8)},
    "v has the address 0x0": lambda a: {"v": fmha.DeviceArray.from_pointer(0, a["v"].shape, "bfloat16")},
    "k has strides .*multiples of 8": lambda a: {"k": view(a["k"], strides=(896, 132, 64, 1))},
    "k has strides .*not negative": lambda a: {"k": view(a["k"], strides=(896, -128, 64, 1))},
    "k has strides .*below 2.40": lambda a: {"k": view(a["k"], strides=(1 << 39, 128, 64, 1))},
    "q has strides .*last axis": lambda a: {"q": view(a["q"], strides=(1280, 256, 8, 2))},
    "q has shape .*or cu_seqlens_q": lambda a: {"q": empty(10, 4, 64)},
    "q has shape .*since cu_seqlens_q": lambda a: {"cu_seqlens_q": ints(3)},
    "q has head dim 60": lambda a: with_dims(60, 64),
    "q has head dim 520": lambda a: with_dims(520, 64),
    "q has head dim 72; need a multiple of 16": lambda a: with_dims(72, 64, FP8),
    "v has head dim 520": lambda a: with_dims(256, 520),
    "at head dims 576/512, v must be": lambda a: with_dims(576, 512),
    "k has shape .*q's head dim": lambda a: {"k": empty(2, 7, 2, 128)},
    "v has shape .*k's rows": lambda a: {"v": empty(2, 8, 2, 64)},
    "q has 3 heads and k has 2": lambda a: {"q": empty(2, 5, 3, 64)},
    "q has 0 heads": lambda a: {"q": empty(2, 5, 0, 64)},
    "k has a batch of 2; need 3": lambda a: {"q": empty(3, 5, 4, 64)},
    "q has shape .*below 2.30": lambda a: {"q": huge(a, 2, 1 << 32, 4, 64)},
    "q has 2097152 sequences .*fewer than 2.30": lambda a: dict.fromkeys("qkv", huge(a, 1 << 21, 1, 1 << 10, 64)),
    "cu_seqlens_q has shape": lambda a: {"q": empty(10, 4, 64), "cu_seqlens_q": ints(0)},
    r"seqlens_k has shape \(3,\); need \(2,\)": lambda a: {"seqlens_k": ints(3)},
    "seqlens_k has strides": lambda a: {"seqlens_k": view(a["q"], (2,), (2,), dtype="int32")},
    "seqlens_k is at address .*multiple of 4": lambda a: {"seqlens_k": view(a["q"], (2,), offset=2, dtype="int32")},
    "page_table was given without seqlens_k": lambda a: paged(seqlens_k=None),
    "page_table has shape": lambda a: paged(page_table=ints(6)),
    "page_table has room for": lambda a: paged(page_table=view(a["q"], (2, 1 << 26), (0, 1), dtype="int32")),
    "cu_seqlens_k was given with page_table": lambda a: paged(cu_seqlens_k=ints(3)),
    "q_rope was given, and q and v have head dims 64 and 64": lambda a: {"q_rope": a["q"]},
    "q_rope has shape .*q's rows": lambda a: latent(q=empty(2, 5, 4, 512), q_rope=empty(2, 5, 1, 64)),
    "key_indices was given, and k has head dim 64": lambda a: {"key_indices": ints(2, 5, 9)},
    "key_indices has shape .*q's rows": lambda a: latent(key_indices=ints(2, 9)),
    "key_indices has strides": lambda a: latent(key_indices=view(a["q"], (2, 5, 9), (90, 18, 2), dtype="int32")),
    "key_indices was given with alibi_slopes": lambda a: latent(key_indices=ints(2, 5, 9), alibi_slopes=floats(4)),
    "key_indices was given with variant": lambda a: latent(key_indices=ints(2, 5, 9), variant="bias"),
    "k has pages of 0 rows": lambda a: paged(0),
    "sinks has shape": lambda a: {"sinks": floats(2)},
    "alibi_slopes has shape": lambda a: {"alibi_slopes": floats(3, 4)},
    "k_descale was given, but k is bfloat16": lambda a: {"k_descale": floats()},
    "q_descale was given, but q is bfloat16": lambda a: {**qkv(FP8), "q": a["q"], "q_descale": 2.0},
    "v_descale has shape .*broadcasts": lambda a: {**qkv(FP8), "v_descale": floats(4)},
    "v_descale is nan": lambda a: {**qkv(FP8), "v_descale": math.nan},
    "scale is inf": lambda a: {"scale": 10**400},
    "scale is nan": lambda a: {"scale": math.nan},
    "softcap is -1": lambda a: {"softcap": -1},
    "num_splits is -1": lambda a: {"num_splits": -1},
    "num_splits is 1000": lambda a: {"num_splits": 1000},
    "max_seqlen_k is -1": lambda a: {"max_seqlen_k": -1, "seqlens_k": ints(2)},
    "stream is -1": lambda a: {"stream": -1},
    "out has shape": lambda a: {"out": empty(2, 4, 5, 64)},
    "out has strides .*multiples of 8": lambda a: {"out": view(a["q"], strides=(1360, 272, 68, 1))},
    "out has strides .*overlaps itself": lambda a: {"out": view(a["q"], strides=(0, 256, 64, 1))},
    "lse has strides .*overlaps itself": lambda a: {"lse": view(a["q"], (2, 4, 5), (20, 4, 1), dtype="float32")},
    "out overlaps q": lambda a: {"out": a["q"]},
    "lse overlaps v": lambda a: {"lse": view(a["v"], (2, 4, 5), offset=2048, dtype="float32")},
    "workspace overlaps k": lambda a: {"workspace": a["k"], "num_splits": 2},
    "workspace has 1999 bytes; need 2000": lambda a: {"workspace": empty(1999, dtype="uint8"), "num_splits": 2},
    "workspace has strides": lambda a: {"workspace": view(a["q"], (4000,), (2,)), "num_splits": 2},
}
BAD_TYPES = {
    "q has dtype float32": lambda a: {"q": floats(2, 5, 4, 64)},
    "k has dtype float16; need bfloat16 or float8": lambda a: {"k": empty(2, 7, 2, 64, dtype="float16")},
    "k has dtype bfloat16; need float8_e4m3fn$": lambda a: {"q": empty(2, 5, 4, 64, dtype=FP8)},
    "v has dtype float8": lambda a: {"v": empty(2, 7, 2, 64, dtype=FP8)},
    "out has dtype float8_e4m3fn; need bfloat16": lambda a: {**qkv(FP8), "out": empty(2, 5, 4, 64, dtype=FP8)},
    "lse has dtype bfloat16": lambda a: {"lse": empty(2, 4, 5)},
    "seqlens_k has dtype int64": lambda a: {"seqlens_k": empty(2, dtype="int64")},
    "key_indices has dtype int64": lambda a: latent(key_indices=empty(2, 5, 9, dtype="int64")),
    "q_rope has dtype float32": lambda a: latent(q=empty(2, 5, 4, 512), q_rope=floats(2, 5, 4, 64)),
    "sinks has dtype float16": lambda a: {"sinks": empty(4, dtype="float16")},
    "q must be an array": lambda a: {"q": None},
    "v is None": lambda a: {"v": None},
    "seqlens_k is a list": lambda a: {"seqlens_k": [7, 7]},
    "causal is 'yes'": lambda a: {"causal": "yes"},
    "window is 128": lambda a: {"window": 128},
    "a side of window is a float": lambda a: {"window": (1.5, 0)},
    "a side of window is a list": lambda a: {"window": ([], 0)},
    "scale is a ndarray": lambda a: {"scale": np.ones(2)},
    "max_seqlen_q is a DeviceArray": lambda a: {"max_seqlen_q": ints()},
    "stream is a str": lambda a: {"stream": "0"},
}


@pytest.mark.parametrize("message", [*BAD_VALUES, *BAD_TYPES])
def test_a_bad_argument_is_named_and_the_next_call_works(cu, message):
    good = qkv()
    kind, changes = (ValueError, BAD_VALUES[message]) if message in BAD_VALUES else (TypeError, BAD_TYPES[message])
    with pytest.raises(kind, match=f"^{message}") as raised:
        fmha.attention(**{**good, **changes(good)})
    assert isinstance(raised.value, fmha.FmhaError)
    assert not cu.launches and not called(cu, "cuMemsetD32Async")
    fmha.attention(**good)
    assert len(cu.launches) == 1


def test_addresses_are_checked_again_when_the_plan_is_cached(cu):
    good, out = qkv(), empty(2, 5, 4, 64)
    fmha.attention(**good, out=out)
    with pytest.raises(ValueError, match="multiple of 16"):
        fmha.attention(**{**good, "k": view(good["k"], offset=8)}, out=out)
    with pytest.raises(ValueError, match="out overlaps q"):
        fmha.attention(**good, out=good["q"])
    fmha.attention(**good, out=out)
    assert [received(launch)["k"].address for launch in cu.launches] == [good["k"].address] * 2


def test_out_may_interleave_with_an_input(cu):
    both = empty(2, 5, 2, 4, 64)
    q, out = (view(both, (2, 5, 4, 64), (2560, 512, 64, 1), offset) for offset in (0, 512))
    assert fmha.attention(**{**qkv(), "q": q}, out=out) is out
    with pytest.raises(ValueError, match="out overlaps q"):
        fmha.attention(**{**qkv(), "q": q}, out=view(out, strides=out.strides, offset=16))


def test_mla_values_must_be_the_keys(cu):
    arrays = with_dims(576, 576)
    inside, elsewhere = (view(arrays[name], (2, 7, 1, 512), arrays["k"].strides) for name in "kv")
    assert fmha.attention(arrays["q"], arrays["k"], inside).shape == (2, 5, 4, 512)
    with pytest.raises(ValueError, match="v must be a view that starts where k does"):
        fmha.attention(arrays["q"], arrays["k"], elsewhere)


def problem_of(options=(), **shapes):
    dtypes = {"q": FP8, "k": FP8, "v": FP8, "k_descale": "float32", "alibi_slopes": "float32"}
    shapes = {"q": (2, 5, 4, 64), "k": (2, 7, 2, 64), **shapes}
    arrays = {name: Layout.of(shape, dtypes.get(name, "int32")) for name, shape in {"v": shapes["k"], **shapes}.items()}
    return attention_problem(arrays, dict(options))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"window": (None, None), "scale": 0.125, "softcap": None, "max_len_q": 5, "max_len_k": 7}),
        ({"window": (-1, 0)}, {"window": (None, 0)}),
        ({"window": [3, 9], "causal": np.True_}, {"window": (3, 0)}),
        ({"window": (2**31, 10**30)}, {"window": (None, None)}),
        ({"scale": 0, "softcap": 0.0, "num_splits": 0}, {"scale": 0.0, "softcap": None, "num_splits": None}),
        ({"scale": np.float32(-2), "max_seqlen_k": np.int64(99)}, {"scale": -2.0, "max_len_k": 7}),
    ],
)
def test_options_are_normalised(options, expected):
    problem = problem_of(options)
    assert {name: (vars(problem) | problem.settings)[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("keys", "max_len_k"),
    [
        ({"k": (3, 7, 2, 64)}, 7),
        ({"k": (20, 2, 64), "cu_seqlens_k": (4,)}, 20),
        ({"k": (9, 48, 2, 64), "page_table": (3, 2), "seqlens_k": (3,)}, 96),
    ],
)
def test_packed_queries_take_dense_packed_or_paged_keys(keys, max_len_k):
    problem = problem_of({"return_lse": True, "max_seqlen_q": 6}, q=(10, 4, 64), cu_seqlens_q=(4,), **keys)
    assert (problem.batch, problem.max_len_q, problem.max_len_k) == (3, 6, max_len_k)
    assert problem.operands["out"] == Layout((1, 10, 4, 64), (0, 256, 64, 1), "bfloat16")
    assert [layout.shape for layout in problem.results.values()] == [(10, 4, 64), (4, 10)]


@pytest.mark.parametrize(("shape", "strides"), [((), (0, 0)), ((2,), (0, 1)), ((2, 1), (1, 0)), ((2, 2), (2, 1))])
def test_descales_broadcast(shape, strides):
    assert problem_of(k_descale=shape).operands["k_descale"] == Layout((2, 2), strides, "float32")


JUNK = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2)
JUNK |= st.tuples(JUNK, JUNK) | st.lists(JUNK, max_size=3)
SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 4, 5, 7, 64]), max_size=4)
ARRAYS = st.tuples(SHAPES, st.sampled_from(["bfloat16", "float32", "int32", FP8]))


ARRAY_NAMES = [*(name for name in sorted(FORWARD.arrays) if not name.startswith("aux")), "aux"]


@given(
    st.dictionaries(st.sampled_from(sorted(FORWARD.settings | FORWARD.sizes)), JUNK, max_size=2),
    st.dictionaries(st.sampled_from(ARRAY_NAMES), JUNK | ARRAYS.map(lambda facts: Layout.of(*facts)), max_size=2),
)
def test_any_arguments_are_launched_or_refused(cu, options, changes):
    arrays = {n: empty(*x.shape, dtype=x.dtype) if isinstance(x, Layout) else x for n, x in changes.items()}
    cu.launches.clear()
    try:
        fmha.attention(**{**qkv(), **arrays}, **options)
    except (fmha.ArgumentError, fmha.ArgumentTypeError):
        assert not cu.launches
    except fmha.MissingKernelError:
        assert options.get("variant") and not cu.launches
    else:
        assert cu.launches or 0 in arrays["q"].shape


@given(st.permutations(range(3)), st.lists(st.integers(1, 3), min_size=3, max_size=3), st.integers(0, 2), st.data())
def test_a_tensor_map_addresses_what_the_strides_do(cu, order, extents, padding, data):
    strides, reach = [0, 0, 0, 1], 64
    for axis in order:
        odd = st.integers(-9, 9) if extents[axis] == 1 else st.sampled_from([0, reach + 8 * padding])
        strides[axis] = data.draw(odd)
        reach += (extents[axis] - 1) * strides[axis]
    memory = empty(reach)
    q = view(memory, (*extents, 64), strides)
    fmha.attention(q, q, q)
    encoded = received(cu.launches[-1])["q"]
    batch, row, head = (data.draw(st.integers(0, extent - 1)) for extent in extents)
    assert (encoded.address, encoded.dims) == (q.address, (64, extents[2], extents[1], extents[0]))
    assert np.dot(encoded.strides, (5, head, row, batch)) == 2 * np.dot(strides, (batch, row, head, 5))
