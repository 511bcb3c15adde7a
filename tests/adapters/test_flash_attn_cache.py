"""`flash_attn_with_kvcache` on sound data, and the calls of it that are refused."""

import pytest

pytest.importorskip("torch")

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import fmha_runtime as fmha
from fmha_runtime import flash_attn as fa2
from fmha_runtime import flash_attn_interface as fa3
from fmha_runtime.packs.catalog import Catalog
from tests.adapters.cache_steps import LAYOUTS, Step, bits, rotated
from tests.adapters.plain import integers, normal

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)]


@pytest.fixture
def qkv(torch_device):
    torch.manual_seed(0)
    return normal(torch_device, 1, 24, 3, 1, 64)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_append_and_rotary_in_each_layout(torch_device, layout):
    step = Step(torch_device, layout, rows=3, interleaved=layout != "dense")
    step.check(step.run(version=2))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_attending_again_without_the_append(torch_device, layout):
    step = Step(torch_device, layout, lengths=(28, 0, 15))
    out = step.run()
    step.options.update(k=None, v=None, cache_seqlens=step.options["cache_seqlens"] + 1)
    assert_same(step.run(), out)
    step.check(out)


@settings(max_examples=12)
@given(
    layout=st.sampled_from(LAYOUTS),
    lengths=st.tuples(*[st.integers(0, 25)] * 3),
    rows=st.tuples(st.integers(1, 4), st.integers(0, 4), st.integers(0, 4)),
    causal=st.booleans(),
    interleaved=st.sampled_from([True, False, None]),
)
def test_a_packed_step_of_version_3(torch_device, layout, lengths, rows, causal, interleaved):
    step = Step(torch_device, layout, lengths, rows, causal=causal, interleaved=interleaved)
    step.check(step.run())


@pytest.mark.parametrize("layout", ["dense", "paged leftpad"])
def test_a_cache_that_is_copied_has_the_new_keys(torch_device, layout):
    step = Step(torch_device, layout, rows=2, causal=False, interleaved=False, dim=44)
    step.check(step.run())


def test_pages_that_are_not_used_may_hold_anything(torch_device):
    step = Step(torch_device, "paged leftpad", lengths=(12, 0, 20))
    step.pads = (3, 0, 16)
    step.options["cache_leftpad"][2] = 16
    table = step.options["page_table"]
    table[0, 1], table[1, 1], table[2, 0] = -1, 2**31 - 1, -1
    step.check(step.run())


@pytest.mark.parametrize("spare_rows", [0, 2])
def test_bounds_that_hold_no_new_key(torch_device, qkv, spare_rows):
    q, k, v = qkv.unbind(2)
    before, new = qkv.clone(), normal(torch_device, 2, spare_rows, 1, 64)
    bounds = integers(torch_device, 0, 0)
    out = fa3.flash_attn_with_kvcache(q, k, v, *new, cache_seqlens=17, cu_seqlens_k_new=bounds)
    assert_same((out, qkv), (fmha.attention(q, k[:, :17], v[:, :17]), before))


def test_a_batch_of_no_sequences(torch_device):
    step, bounds = Step(torch_device, "paged", rows=(1, 1, 1)), integers(torch_device, 0)
    step.options.update(cu_seqlens_q=bounds, cu_seqlens_k_new=bounds, cache_seqlens=bounds[:0])
    assert_same(step.run(), torch.zeros_like(step.q))
    step.assert_untouched()


def test_a_cache_with_nothing_to_append(torch_device, qkv):
    q, k, v = qkv.unbind(2)
    out, lse = fmha.attention(q, k[:, :17], v[:, :17], return_lse=True)
    assert_same(fa2.flash_attn_with_kvcache(q, k[:, :17], v[:, :17]), out)
    assert_same(fa2.flash_attn_with_kvcache(q, k, v, cache_seqlens=17, return_softmax_lse=True), (out, lse))
    bounds = integers(torch_device, 0, 24)
    got = fa3.flash_attn_with_kvcache(q, k, v, cache_seqlens=17, cu_seqlens_k_new=bounds, return_softmax_lse=True)
    assert_same(got, (out, lse, None, None))


def test_rotary_seqlens_moves_the_positions_and_not_the_slots(torch_device, qkv):
    (q, k, v), angles = qkv[:, :2].unbind(2), normal(torch_device, 16, 32, dtype=torch.float64)
    cache = torch.zeros(2, 1, 8, 1, 64, dtype=q.dtype, device=torch_device)
    tables = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_seqlens": integers(torch_device, 11)}
    fa3.flash_attn_with_kvcache(q, *cache, k, v, cache_seqlens=3, **tables)
    torch.testing.assert_close(cache[0, 0, 3:5], rotated(k[0], [11, 12], angles, interleaved=True))


def test_rotary_in_fp8(torch_device):
    q, k, v = normal(torch_device, 3, 1, 3, 1, 64, dtype=torch.float32)
    k[0, 0, 0, :2] = 448
    angles = normal(torch_device, 16, 16, dtype=torch.float32)
    angles[2, 0] = torch.pi / 4  # which turns that pair past the largest fp8
    q, k, v, cos, sin = (x.to(torch.float8_e4m3fn) for x in (q, k, v, angles.cos(), angles.sin()))
    cache = torch.zeros(2, 2, 16, 1, 64, device=torch_device).to(q.dtype)

    def turned(rows):
        pairs = torch.view_as_complex(rows[..., :32].float().unflatten(-1, (16, 2)))
        product = torch.view_as_real(pairs * torch.complex(cos.float(), sin.float())[2:5, None]).flatten(-2)
        return torch.cat((product.clamp(-448, 448), rows[..., 32:].float()), -1).to(rows.dtype)

    places = {"cache_seqlens": 2, "cache_batch_idx": integers(torch_device, 1)}
    out = fa3.flash_attn_with_kvcache(q, *cache, k, v, rotary_cos=cos, rotary_sin=sin, **places, causal=True)
    assert_same(cache[:, 1, 2:5].float(), torch.cat((turned(k).float(), v.float())))
    assert cache[0, 1, 2, 0, 1].float() == 448
    torch.testing.assert_close(out, fmha.attention(turned(q), *cache[:, 1:, :5], causal=True))


@pytest.mark.parametrize("compiles", [False, True])
def test_under_autocast_q_follows_the_cache(torch_device, compiles):
    step = Step(torch_device, "dense")
    step.q = step.q.float()
    torch.compiler.reset()
    compiled = torch.compile(fa3.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    with torch.autocast(torch_device, torch.float16):
        out = step.run(function=compiled if compiles else None)
    step.check(out)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("layout", "rows"), [("leftpad", 2), ("paged indexed", (2, 0, 1))])
def test_a_compiled_step(torch_device, backend, layout, rows):
    step = Step(torch_device, layout, rows=rows, interleaved=True)

    def layer(q, cache, options):
        return fa3.flash_attn_with_kvcache(q, cache[0], cache[1], **options, softmax_scale=0.125)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    step.check(compiled(step.q, step.cache, step.options))
    reading = {name: x for name, x in step.options.items() if name not in ("k", "v", "rotary_cos", "rotary_sin")}
    assert_same(compiled(step.q, step.cache, reading), layer(step.q, step.cache, reading))


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_compiled_step_serves_every_int_length(torch_device, backend):
    def layer(q, k_cache, v_cache, length):
        return fa2.flash_attn_with_kvcache(q, k_cache, v_cache, q, -q, cache_seqlens=length, window_size=(4, 0))

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    cache = [normal(torch_device, 2, 16, 1, 64) for _ in "kv"]
    twin = [x.clone() for x in cache]
    for stance, length in (("default", 5), ("fail_on_recompile", 9)):
        q = normal(torch_device, 2, 1, 1, 64)
        with torch.compiler.set_stance(stance):
            assert_same((compiled(q, *cache, length), cache), (layer(q, *twin, length), twin))


def test_fake_tensors_get_the_shapes():
    with FakeTensorMode():
        q, cache = (torch.empty(shape, dtype=torch.float16) for shape in ((2, 3, 1, 64), (2, 2, 16, 1, 64)))
        out, lse = fa2.flash_attn_with_kvcache(q, *cache, q, q, cache_seqlens=1, return_softmax_lse=True)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (q.shape, q.dtype, (2, 1, 3), torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [1, (2, 0, 1)], ids=["dense", "packed"])
def test_a_step_replays_in_a_cuda_graph_until_a_sequence_is_full(torch_device, layout, rows):
    step, twin = (Step(torch_device, layout, (26, 3, 9), rows, interleaved=True) for _ in range(2))
    step.cache.nan_to_num_()
    twin.cache.nan_to_num_()
    twin.options, graph = step.options, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step.run()
    for _ in range(16):
        graph.replay()
        assert_same((out, step.cache), (twin.run(), twin.cache))
        step.options["cache_seqlens"] += 1
        step.options["k"].normal_()
    assert out[0].isnan().all() and out[2].isfinite().all()


def misaligned(tensor):
    return torch.cat((tensor.new_zeros(1), tensor.flatten()))[1:].view(tensor.shape)


def in_dtype(call, dtype):
    return {name: call[name].to(dtype) for name in ("q", "k", "v", "k_cache", "v_cache")}


def widened(call, **dims):
    return {name: call[name].repeat(1, 1, 1, dim // 64) for name, dim in dims.items()}


REFUSED_BY_THE_ADAPTER = {
    "k and v come together": lambda call: {"v": None},
    "without cache_seqlens": lambda call: {"cache_seqlens": None},
    "cache_seqlens is 23; need 0 to 22": lambda call: {"cache_seqlens": 23},
    "cache_seqlens is -1; need 0 to 22": lambda call: {"cache_seqlens": -1},
    "cache_seqlens is torch.int64": lambda call: {"cache_seqlens": call["cache_seqlens"].long()},
    "cache_seqlens is on meta": lambda call: {"cache_seqlens": call["cache_seqlens"].to("meta")},
    r"cache_leftpad has shape \(2,\)": lambda call: {"cache_leftpad": call["cache_seqlens"].repeat(2)},
    "the page table has shape": lambda call: {"page_table": call["cache_seqlens"]},
    r"cu_seqlens_k_new has shape \(0,\)": lambda call: {"cu_seqlens_k_new": call["cache_seqlens"][:0]},
    r"cu_seqlens_q has shape \(0,\)": lambda call: {"q": call["q"][0], "cu_seqlens_q": call["cache_seqlens"][:0]},
    "k has dtype torch.float16": lambda call: {"k": call["k"].half()},
    "v has shape": lambda call: {"v": call["v"][:, :1]},
    "v_cache has strides": lambda call: {"v_cache": call["v_cache"][:, :1].expand(1, 24, 1, 64)},
    "rotary_cos and rotary_sin have shapes": lambda call: dict.fromkeys(("rotary_cos", "rotary_sin"), call["k"][0, 0]),
    "without new k and v": lambda call: {"k": None, "v": None, "rotary_cos": call["k"], "rotary_sin": call["k"]},
    "attention_chunk is a float": lambda call: {"attention_chunk": 0.5},
}
REFUSED_BY_THE_CORE = {
    "scale is inf": lambda call: {"softmax_scale": float("inf")},
    "num_splits is 1000": lambda call: {"num_splits": 1000},
    "k has dtype bfloat16": lambda call: {"q": call["q"].half()},
    "q has dtype float32": lambda call: in_dtype(call, torch.float32),
    "q has head dim 640": lambda call: widened(call, q=640, k=640, k_cache=640),
    "multiple of 16": lambda call: {"v_cache": misaligned(call["v_cache"])},
    "must be (the|a) view": lambda call: {
        **widened(call, q=576, k=576, k_cache=576, v=512),
        "v_cache": widened(call, v_cache=576)["v_cache"][..., :512],
    },
}


@pytest.fixture
def call(torch_device, qkv):
    (k, v), (q, k_cache, v_cache) = normal(torch_device, 2, 1, 2, 1, 64), (x.clone() for x in qkv.unbind(2))
    return {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "cache_seqlens": integers(torch_device, 4)}


def assert_refused(call, error, message, function=fa3.flash_attn_with_kvcache):
    caches = call["k_cache"], call["v_cache"]
    before = [x.clone() for x in caches]
    with pytest.raises(error, match=message):
        function(**call)
    assert all(torch.equal(bits(x), bits(y)) for x, y in zip(caches, before, strict=True))


@pytest.mark.parametrize("message", REFUSED_BY_THE_ADAPTER | REFUSED_BY_THE_CORE)
def test_a_refused_call_writes_nothing(call, message):
    call |= (REFUSED_BY_THE_ADAPTER | REFUSED_BY_THE_CORE)[message](call)
    assert_refused(call, fmha.FmhaError, message)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_compiled_call_that_is_refused_writes_nothing(call, backend):
    torch.compiler.reset()
    compiled = torch.compile(fa3.flash_attn_with_kvcache, fullgraph=True, backend=backend)
    assert_refused(call | {"num_splits": 1000}, fmha.ArgumentError, "num_splits is 1000", compiled)


def test_a_call_with_no_kernel_writes_nothing(call, monkeypatch):
    def find(*_, **__):
        raise fmha.MissingKernelError("none is installed")

    monkeypatch.setattr(Catalog, "find", find)
    assert_refused(call | widened(call, q=192, k=192, k_cache=192), fmha.MissingKernelError, "none is installed")


def test_a_call_with_a_tangent_writes_nothing(call):
    with forward_ad.dual_level():
        assert_refused(call | {"q": forward_ad.make_dual(call["q"], call["q"])}, fmha.ArgumentError, "q has a tangent")
