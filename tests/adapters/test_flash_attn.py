"""FlashAttention-2's and -3's functions. Options are passed by position wherever their order is the point."""

import pytest

pytest.importorskip("torch")

import numpy as np
import torch

import fmha_runtime as fmha
from fmha_runtime import flash_attn as fa2
from fmha_runtime import flash_attn_interface as fa3
from fmha_runtime.flash_attn import bert_padding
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


def varlen(module, q, k, v, **options):
    bounds = integers(q.device, 0, q.shape[1])
    return module.flash_attn_varlen_func(q[0], k[0], v[0], bounds, bounds, q.shape[1], np.int64(24), **options)[None]


@pytest.mark.parametrize(
    ("given", "meaning"),
    [
        ({"window_size": torch.tensor([6, 2])}, {"window": (6, 2)}),
        ({"window_size": np.array([-1, 2])}, {"window": (None, 2)}),
        ({"window_size": (torch.tensor(6), np.int32(-1))}, {"window": (6, None)}),
        ({"softmax_scale": torch.tensor(0.25), "softcap": np.float32(4)}, {"scale": 0.25, "softcap": 4.0}),
        ({"causal": None, "softcap": -1.0}, {}),
        ({"causal": torch.tensor(True), "softmax_scale": np.array(0.25)}, {"causal": True, "scale": 0.25}),
    ],
)
def test_an_option_in_another_form(qkv, given, meaning):
    q, k, v = qkv.unbind(2)
    expected = fmha.attention(q, k, v, **meaning)
    for module in (fa2, fa3):
        assert_same(module.flash_attn_func(q, k, v, **given), expected)
        assert_same(varlen(module, q, k, v, **given), expected)
        assert_same(module.flash_attn_with_kvcache(q, k, v, **given), expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"window_size": torch.tensor([6.0, 2.0])}, "a side of window_size is a float"),
        ({"window_size": torch.tensor(6)}, "window_size is 6"),
        ({"softmax_scale": torch.ones(2)}, "softmax_scale is a Tensor"),
        ({"softmax_scale": torch.ones((), requires_grad=True)}, "softmax_scale needs a gradient"),
        ({"softcap": float("nan")}, "softcap is nan"),
        ({"causal": "no"}, "causal is 'no'"),
    ],
)
def test_an_option_with_no_meaning(qkv, given, message):
    with pytest.raises(fmha.FmhaError, match=message):
        fa2.flash_attn_qkvpacked_func(qkv, **given)


def strided(tensor):
    return torch.stack((tensor, tensor - 1000), -1)[..., 0]


def test_lengths_and_tables_with_strides(torch_device, qkv):
    (q, k, v), pages = qkv[0].unbind(1), normal(torch_device, 2, 3, 16, 1, 64)
    bounds, used = integers(torch_device, *BOUNDS), integers(torch_device, 7, 7)
    table = integers(torch_device, [2, 0], [1, 0])
    assert_same(
        fa3.flash_attn_varlen_func(q, k, v, strided(bounds), strided(bounds), 15, 15, seqused_k=used[:1].expand(2)),
        fa3.flash_attn_varlen_func(q, k, v, bounds, bounds, 15, 15, seqused_k=used),
    )
    assert_same(
        fa2.flash_attn_with_kvcache(q[:2, None], *pages, cache_seqlens=strided(used), block_table=strided(table)),
        fa2.flash_attn_with_kvcache(q[:2, None], *pages, cache_seqlens=used, block_table=table),
    )


def lse_by_key_position(q, k, slopes, left):
    """Causal ALiBi as slope * j, for one sequence."""
    scores = torch.einsum("qhd,khd->hqk", q.double(), k.double()) / 8
    rows, keys = (torch.arange(len(x), device=q.device) for x in (q, k))
    behind = rows[:, None] + len(k) - len(q) - keys
    scores = (scores + slopes[:, None, None] * keys).masked_fill((behind < 0) | (behind > left), -torch.inf)
    return scores.logsumexp(-1).float()


def assert_near(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=5e-3)


@pytest.mark.parametrize(
    "mask", [{"causal": True}, {"window_size": (-1, 0)}, {"causal": True, "window_size": (11, 3)}], ids=str
)
def test_version_2s_lse_under_causal_alibi(torch_device, mask):
    q, (k, v) = normal(torch_device, 2, 5, 2, 64), normal(torch_device, 2, 2, 11, 2, 64)
    slopes = torch.tensor([[0.5, 0.25], [0.125, 1.0]], device=torch_device)
    options = {**mask, "alibi_slopes": slopes}

    def expected(sequence, queries=5, keys=slice(None)):
        return lse_by_key_position(q[sequence, :queries], k[sequence, keys], slopes[sequence], 11)

    lse = fa2.flash_attn_func(q, k, v, **options, return_attn_probs=True)[1]
    assert_near(lse, torch.stack((expected(0), expected(1))))

    bounds = integers(torch_device, 0, 5, 9), integers(torch_device, 0, 11, 14)
    packed = (x.flatten(0, 1) for x in (q, k, v))
    lse = fa2.flash_attn_varlen_func(*packed, *bounds, 5, 11, **options, return_attn_probs=True)[1]
    unowned = torch.full_like(lse[:, :1], -torch.inf)
    assert_near(lse, torch.cat((expected(0), expected(1, 4, slice(3)), unowned), 1))

    new = normal(torch_device, 2, 2, 1, 2, 64)
    places = {"cache_seqlens": integers(torch_device, 10, 7), "cache_leftpad": integers(torch_device, 0, 2)}
    lse = fa2.flash_attn_with_kvcache(q, k, v, *new, **places, **options, return_softmax_lse=True)[1]
    assert_near(lse, torch.stack((expected(0), expected(1, keys=slice(2, 8)))))


def test_a_causal_window_keeps_the_lse_of_distances(torch_device, qkv):
    slopes = torch.full((1,), 0.5, device=torch_device)
    options = {"causal": True, "alibi_slopes": slopes}
    lse = fa2.flash_attn_qkvpacked_func(qkv, window_size=(23, -1), **options, return_attn_probs=True)[1]
    assert_near(lse, plain.attention(*qkv.double().unbind(2), **options)[1].float())


def test_one_compiled_graph_serves_every_length(torch_device):
    def layer(qkv, bounds, slopes):
        options = {"causal": True, "softmax_scale": 0.3, "alibi_slopes": slopes, "return_attn_probs": True}
        return fa2.flash_attn_varlen_qkvpacked_func(qkv, bounds, len(qkv), **options)[:2]

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, tokens in (("default", 19), ("fail_on_recompile", 30)):
        qkv, bounds = normal(torch_device, tokens, 3, 1, 64), integers(torch_device, 0, 5, 8, tokens)
        slopes = torch.ones(1, device=torch_device)
        with torch.compiler.set_stance(stance):
            assert_same(compiled(qkv, bounds, slopes), layer(qkv, bounds, slopes))


@pytest.mark.parametrize("dim", [64, 59, 12])
def test_combine(torch_device, dim):
    outs = normal(torch_device, 3, 2, 2, 5, dim, dtype=torch.float32).transpose(2, 3)
    lses = normal(torch_device, 3, 2, 5, 2, dtype=torch.float32)
    expected = (outs * lses.softmax(0)[..., None]).sum(0)
    torch.testing.assert_close(fa3.flash_attn_combine(outs, lses), (expected, lses.logsumexp(0)))
    torch.testing.assert_close(fa3.flash_attn_combine(outs, lses, out_dtype=torch.float16)[0], expected.half())
    given = torch.empty_like(expected)
    assert fa3.flash_attn_combine(outs, lses, given)[0] is given
    torch.testing.assert_close(given, expected)
    with pytest.raises(fmha.ArgumentError, match="out has shape"):
        fa3.flash_attn_combine(outs, lses, given[..., :8])


def test_dropout_shows_the_weights_that_it_dropped(qkv):
    def ours(qkv):
        out, _, shown["weights"] = fa2.flash_attn_qkvpacked_func(qkv, 0.25, return_attn_probs=True)
        return out

    def reference(qkv):
        q, k, v = qkv[0, :, :, 0].unbind(1)
        return ((q @ k.T / 8).softmax(1) * (shown["weights"][0, 0, :24, :24] > 0) / 0.75 @ v)[None, :, None]

    shown = {}
    check(ours, reference, qkv)
    assert 0.15 < (shown["weights"] < 0).sum() / 24**2 < 0.35


@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (64, 512)])
def test_qv_adds_its_product_with_the_values(torch_device, dim, value_dim):
    q, qv = (normal(torch_device, 1, 3, 2, each) for each in (dim, value_dim))
    v, k = normal(torch_device, 1, 20, 1, value_dim + dim).split((value_dim, dim), 3)

    def reference(q, k, v, qv):
        return plain.attention(torch.cat((q, qv), 3), torch.cat((k, v), 3), v)[0]

    for function in (fa3.flash_attn_func, fa3.flash_attn_with_kvcache):
        check(lambda *x, function=function: function(*x[:3], qv=x[3]), reference, q, k, v, qv, gradients=False)


def test_chunks_and_used_queries(torch_device, qkv):
    bounds, used = integers(torch_device, *BOUNDS), integers(torch_device, 9, 4)
    check(
        lambda qkv: fa3.flash_attn_qkvpacked_func(qkv, attention_chunk=12)[0],
        lambda qkv: plain.packed(*qkv[0].unbind(1), (0, 12, 24), (0, 12, 24))[0],
        qkv,
    )
    check(
        lambda qkv: fa3.flash_attn_varlen_func(*qkv.unbind(1), bounds, bounds, 15, 15, used, causal=True)[:13],
        lambda qkv: plain.packed(*qkv.unbind(1), (0, 9, 13), BOUNDS, causal=True)[0],
        qkv[0],
    )


def test_hints_for_the_planner_change_nothing(torch_device, qkv):
    lengths = integers(torch_device, 24)
    hints = {"scheduler_metadata": fa3.get_scheduler_metadata(1, 24, 24, 1, 1, 64, lengths), "sm_margin": 4}
    out = fa3.flash_attn_with_kvcache(*qkv.unbind(2), cache_seqlens=lengths, pack_gqa=False, **hints)
    assert_same(out, fa3.flash_attn_with_kvcache(*qkv.unbind(2), cache_seqlens=lengths))


def test_padding_is_taken_out_and_put_back():
    rows, mask = torch.arange(6.0).view(2, 3, 1).requires_grad_(), torch.tensor([[0, 1, 1], [1, 0, 0]])
    tokens, indices, bounds, longest, used = bert_padding.unpad_input(rows, mask, torch.tensor([[0] * 3, [0, 1, 0]]))
    assert [x.flatten().tolist() for x in (tokens, bounds, used)] == [[1, 2, 3, 4], [0, 2, 4], [2, 1]]
    assert (longest, bounds.dtype) == (2, torch.int32)
    restored = bert_padding.pad_input(tokens, indices, 2, 3)
    assert restored.flatten().tolist() == [0, 1, 2, 3, 4, 0]
    assert torch.autograd.grad(restored.sum(), rows)[0].flatten().tolist() == [0, 1, 1, 1, 1, 0]
    tokens, _, bounds, longest = bert_padding.unpad_input_for_concatenated_sequences(rows, mask.flip(1))
    assert (tokens.flatten().tolist(), bounds.tolist(), longest) == ([0, 1, 3], [0, 1, 2, 3], 1)
