"""FlashAttention-2's and -3's functions. Options are passed by position wherever their order is the point."""

import inspect

import pytest

pytest.importorskip("torch")

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fmha_runtime as fmha
from fmha_runtime import flash_attn as fa2
from fmha_runtime import flash_attn_interface as fa3
from tests.adapters import plain
from tests.adapters.plain import check, integers, normal

BOUNDS = 0, 9, 24
OPTIONS = {"scale": 0.3, "window": (6, 2), "softcap": 4.0}


@pytest.fixture
def qkv(torch_device):
    torch.manual_seed(0)
    return normal(torch_device, 1, 24, 3, 1, 64)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_version_2_dense(torch_device, qkv):
    slopes = torch.full((1,), 0.2, device=torch_device)
    check(
        lambda qkv: fa2.flash_attn_func(*qkv.unbind(2), 0.0, 0.3, False, (6, 2), 4.0, slopes, True, True)[:2],
        lambda qkv: plain.attention(*qkv.unbind(2), **OPTIONS, alibi_slopes=slopes),
        qkv,
    )


def test_version_2_varlen(torch_device, qkv):
    bounds = integers(torch_device, *BOUNDS)
    check(
        lambda qkv: fa2.flash_attn_varlen_qkvpacked_func(qkv, bounds, bounds.diff().max(), 0.0, 0.3, True),
        lambda qkv: plain.packed(*qkv.unbind(1), BOUNDS, BOUNDS, scale=0.3, causal=True)[0],
        qkv[0],
    )


def test_version_3_dense(qkv):
    absent = [None] * 4
    check(
        lambda qkv: fa3.flash_attn_func(*qkv.unbind(2), 0.3, False, *absent, (6, 2), 0, 4.0, 1, None, True, 0, True),
        lambda qkv: plain.attention(*qkv.unbind(2), **OPTIONS),
        qkv,
    )


def test_version_3_varlen_with_used_lengths(torch_device, qkv):
    bounds, used = integers(torch_device, *BOUNDS), integers(torch_device, 9, 4)
    check(
        lambda qkv: fa3.flash_attn_varlen_func(*qkv.unbind(1), bounds, bounds, 15, 15, None, used, 0.3, True),
        lambda qkv: plain.packed(*qkv.unbind(1), BOUNDS, (0, 9, 13), scale=0.3, causal=True)[0],
        qkv[0],
    )


def test_the_packed_forms_agree(torch_device, qkv):
    q, k, v = qkv.unbind(2)
    out, lse = fmha.attention(q, k, v, causal=True, return_lse=True)
    whole = integers(torch_device, 0, 24)
    assert_same(fa2.flash_attn_qkvpacked_func(qkv, causal=True, return_attn_probs=True), (out, lse, q.new_empty(0)))
    assert_same(fa2.flash_attn_kvpacked_func(q, qkv[:, :, 1:], 0.0, None, True), out)
    assert_same(fa2.flash_attn_varlen_kvpacked_func(q[0], qkv[0, :, 1:], whole, whole, 24, 24, causal=True), out[0])
    assert_same(fa3.flash_attn_qkvpacked_func(qkv, None, True), out)
    assert_same(fa3.flash_attn_qkvpacked_func(qkv[:, :, :, 0], causal=True, num_heads_q=1), out)


def test_odd_head_dims_and_strides_are_copied(qkv):
    check(fa2.flash_attn_qkvpacked_func, lambda qkv: plain.attention(*qkv.unbind(2))[0], qkv[..., :59])
    q, k, v = qkv[..., ::2].unbind(2)
    assert_same(fa2.flash_attn_func(q, k, v), fmha.attention(q.contiguous(), k.contiguous(), v.contiguous()))


def test_descales_apply_to_fp8_alone(torch_device, qkv):
    descales = {f"{name}_descale": torch.full((1, 1), 0.5 + i, device=torch_device) for i, name in enumerate("qkv")}
    narrow = qkv.to(torch.float8_e4m3fn).unbind(2)
    assert_same(fa3.flash_attn_func(*narrow, **descales), fmha.attention(*narrow, **descales))
    assert_same(fa3.flash_attn_func(*qkv.unbind(2), **descales), fmha.attention(*qkv.unbind(2)))


def test_varlen_over_pages(torch_device, qkv):
    q, pages = qkv[0, :, 0], normal(torch_device, 2, 3, 16, 1, 64)
    table, bounds = integers(torch_device, [2, 0], [1, -1]), [integers(torch_device, *x) for x in (BOUNDS, (0, 32, 48))]
    check(
        lambda q, pages: fa2.flash_attn_varlen_func(q, *pages, *bounds, 15, 32, causal=True, block_table=table),
        lambda q, pages: plain.packed(q, *pages[:, [2, 0, 1]].flatten(1, 2), BOUNDS, (0, 32, 48), causal=True)[0],
        q,
        pages,
        gradients=False,
    )


def rotated(rows, positions, angles, interleaved):
    """Rotary embedding as a product of complex numbers."""
    pairs, turned = angles.shape[1], rows.double()
    real = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    product = torch.complex(turned[..., real], turned[..., imaginary]) * torch.exp(1j * angles[positions, None])
    turned[..., real], turned[..., imaginary] = product.real, product.imag
    return turned.to(rows.dtype)


def decode_step(device, module, layout, lengths, rows, causal, interleaved, packed=False):
    """Appends to a cache that is NaN wherever no key is, and checks the output and the cache, sequence by sequence."""
    torch.manual_seed(0)
    slots = 40 if layout == "gathered" else 32
    pads = (3, 0) if layout in ("leftpad", "gathered leftpad") else (0, 0)
    order = [2, 0] if layout in ("indexed", "gathered", "gathered leftpad") else [0, 1]
    lengths = [pad + length for pad, length in zip(pads, lengths, strict=True)]
    cache = torch.full((2, 3, 2, slots, 64), torch.nan, dtype=torch.bfloat16, device=device).transpose(2, 3)
    for entry, pad, length in zip(order, pads, lengths, strict=True):
        cache[:, entry, pad:length] = normal(device, 2, length - pad, 2, 64)
    expected = cache.clone()
    options = {"cache_seqlens": integers(device, *lengths), "causal": causal}
    options |= {"cache_leftpad": integers(device, *pads)} if any(pads) else {}
    options |= {"cache_batch_idx": integers(device, *order)} if order[0] else {}
    if layout == "paged":
        cache = cache.reshape(2, 6, 16, 2, 64).flip(1)
        options["block_table" if module is fa2 else "page_table"] = integers(device, [5, 4], [3, 2])
    angles = normal(device, slots, 16, dtype=torch.float64)
    if interleaved is not None:
        options |= {"rotary_cos": angles.cos().float(), "rotary_sin": angles.sin().float()}
        options["rotary_interleaved"] = interleaved

    new = [normal(device, 3, count, 2, 64) for count in rows]
    if packed:
        bounds = integers(device, 0, rows[0], sum(rows))
        options |= {"cu_seqlens_q": bounds, "cu_seqlens_k_new": bounds, "max_seqlen_q": max(rows)}
    q, k, v = torch.cat([*new, normal(device, 3, 2, 2, 64)], 1) if packed else torch.stack(new, 1)
    outs = module.flash_attn_with_kvcache(q, *cache, k, v, **options)
    outs = outs[: sum(rows)].split(rows) if packed else outs

    for out, (q, k, v), entry, pad, length in zip(outs, new, order, pads, lengths, strict=True):
        positions = torch.arange(length, length + len(q), device=device)
        if interleaved is not None:
            k = rotated(k, positions, angles, interleaved)
            q = rotated(q, positions if causal else torch.full_like(positions, length), angles, interleaved)
        expected[0, entry, positions], expected[1, entry, positions] = k, v
        operands = q[None], *expected[:, None, entry, pad : length + len(q)]
        if len(q):
            check(
                lambda *_, out=out: out, lambda *x: plain.attention(*x, causal=causal)[0][0], *operands, gradients=False
            )
    cache = cache.flip(1).reshape(expected.shape) if layout == "paged" else cache
    torch.testing.assert_close(cache, expected, equal_nan=True)


LAYOUTS = ["dense", "paged", "indexed", "gathered", "leftpad", "gathered leftpad"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_append_and_rotary_in_each_layout(torch_device, layout):
    decode_step(torch_device, fa2, layout, (14, 0), (3, 3), causal=True, interleaved=layout != "dense")


@settings(max_examples=10)
@given(
    layout=st.sampled_from(LAYOUTS),
    lengths=st.tuples(st.integers(0, 25), st.integers(0, 25)),
    rows=st.tuples(st.integers(1, 4), st.integers(0, 4)),
    causal=st.booleans(),
    interleaved=st.sampled_from([True, False, None]),
)
def test_a_packed_step_of_version_3(torch_device, layout, lengths, rows, causal, interleaved):
    decode_step(torch_device, fa3, layout, lengths, rows, causal, interleaved, packed=True)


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


@pytest.mark.gpu
def test_a_decode_step_replays_in_a_cuda_graph(torch_device):
    cache, (q, k, v) = normal(torch_device, 2, 4, 16, 2, 64), normal(torch_device, 3, 2, 1, 2, 64)
    lengths, (cos, sin) = integers(torch_device, 13, 2), normal(torch_device, 2, 32, 16)
    table, twin, graph = integers(torch_device, [3, 1], [0, 2]), cache.clone(), torch.cuda.CUDAGraph()

    def step(cache):
        return fa2.flash_attn_with_kvcache(q, *cache, k, v, cos, sin, lengths, block_table=table)

    with torch.cuda.graph(graph):
        out = step(cache)
    for _ in range(6):
        graph.replay()
        assert_same((out, cache), (step(twin), twin))
        lengths += 1
        k.normal_()


def test_combine(torch_device):
    outs, lses = (normal(torch_device, 3, 2, 5, 2, *dim, dtype=torch.float32) for dim in ((64,), ()))
    expected = (outs * lses.softmax(0)[..., None]).sum(0)
    torch.testing.assert_close(fa3.flash_attn_combine(outs, lses), (expected, lses.logsumexp(0)))
    torch.testing.assert_close(fa3.flash_attn_combine(outs, lses, out_dtype=torch.float16)[0], expected.half())


LACKING = {
    "dropout_p": 0.1,
    "qv": torch.zeros(1),
    "attention_chunk": 8,
    "pack_gqa": False,
    "sm_margin": 4,
    "seqused_q": torch.zeros(1),
    "scheduler_metadata": torch.zeros(1),
}


@pytest.mark.parametrize(
    ("function", "option"),
    [
        (function, option)
        for module in (fa2, fa3)
        for function in map(vars(module).get, module.__all__)
        for option in inspect.signature(function).parameters
        if option in LACKING
    ],
)
def test_an_option_that_we_lack_is_named(function, option):
    required = [None for each in inspect.signature(function).parameters.values() if each.default is each.empty]
    with pytest.raises(fmha.ArgumentError, match=f"^{option} was given"):
        function(*required, **{option: LACKING[option]})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda new, one: {"v": None}, "k and v come together"),
        (lambda new, one: {"cache_seqlens": None}, "without cache_seqlens"),
        (lambda new, one: {"cache_seqlens": 23}, "cache_seqlens is 23; need 0 to 22"),
        (lambda new, one: {"cache_seqlens": one.long()}, "cache_seqlens is torch.int64"),
        (lambda new, one: {"cache_leftpad": one.repeat(2)}, r"cache_leftpad has shape \(2,\)"),
        (lambda new, one: {"cache_batch_idx": one, "block_table": one[None]}, "cache_batch_idx was given with a paged"),
        (lambda new, one: {"k": new.half()}, "k has dtype torch.float16"),
        (lambda new, one: {"v": new[:, :1]}, "v has shape"),
        (lambda new, one: {"rotary_cos": new[0, 0], "rotary_sin": new[0, 0]}, "rotary_cos and rotary_sin have shapes"),
        (lambda new, one: {"k": None, "v": None, "rotary_cos": new, "rotary_sin": new}, "without new k and v"),
    ],
)
def test_a_bad_append_leaves_the_cache_alone(torch_device, qkv, spoil, message):
    new, before = normal(torch_device, 1, 2, 1, 64), qkv.clone()
    options = {"k": new, "v": new, "cache_seqlens": 4} | spoil(new, integers(torch_device, 1))
    with pytest.raises(fmha.FmhaError, match=message):
        fa2.flash_attn_with_kvcache(*qkv.unbind(2), **options)
    assert_same(qkv, before)
