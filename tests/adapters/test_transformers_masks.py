"""One layer, against plain attention under the mask that transformers makes for sdpa from the same arguments."""

import itertools
import warnings

import pytest

pytest.importorskip("torch")

import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils as hf

import fmha_runtime as fmha
import fmha_runtime.transformers
from fmha_runtime.transformers import attention, documents, handover, make_mask, masks
from tests.adapters.plain import check, normal

fmha_runtime.transformers.register()

LAYER = torch.nn.Module()
CAUSAL, BIDIRECTIONAL = hf.causal_mask_function, hf.bidirectional_mask_function
TOO_WIDE = 520
WINDOW = hf.sliding_window_causal_mask_function(3)


def masked_attention(q, k, v, sees, sinks=None, softcap=None, bias=0):
    """A query that sees no key gets zeros."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = (q * q.shape[3] ** -0.5 @ k.mT).to(torch.promote_types(q.dtype, torch.float32))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    sinks = scores.new_full((1,), -1e30) if sinks is None else sinks.to(scores.dtype)
    sinks = (sinks[:, None, None] if sinks.ndim == 1 else sinks).expand(*scores.shape[:3], 1)
    weights = torch.cat(((scores + bias).masked_fill(~sees, -torch.inf), sinks), -1).softmax(-1)[..., :-1]
    return (weights.to(v.dtype) @ v).transpose(1, 2)


def digits(device, *rows):
    return torch.tensor([[int(digit) for digit in row] for row in rows], device=device)


def request(device, function, *rows, queries=None, first=None, **more):
    """The arguments of a mask function. Each row is a string with a 0 for each slot of padding."""
    padding = digits(device, *rows).bool()
    batch, slots = padding.shape
    queries = queries or slots
    return {
        "batch_size": batch,
        "q_length": queries,
        "kv_length": slots,
        "q_offset": slots - queries if first is None else first,
        "mask_function": function,
        "attention_mask": None if padding.all() else padding,
        "device": padding.device,
        **more,
    }


def inputs_for(asked, dim=64):
    torch.manual_seed(0)
    q = normal(asked["device"], asked["batch_size"], 2, asked["q_length"], dim)
    return q, *normal(asked["device"], 2, asked["batch_size"], 1, asked["kv_length"], dim)


def check_layer(asked, *, labels=None, dim=64, gradients=False, module=LAYER, **keywords):
    """With `labels`, which are (batch, slots), a query must see only the keys that have its own."""
    sees = hf.sdpa_mask(**asked, allow_is_causal_skip=False)
    if labels is not None:
        sees = sees & (labels[:, None, -asked["q_length"] :, None] == labels[:, None, None])
    mask, sinks = make_mask(**asked), keywords.get("sinks", keywords.get("s_aux"))
    check(
        lambda q, k, v: attention(module, q, k, v, mask, **keywords)[0],
        lambda q, k, v: masked_attention(q, k, v, sees, sinks, keywords.get("softcap")),
        *inputs_for(asked, dim),
        gradients=gradients,
    )


def chunks(device, size, *left_padding):
    return hf.chunked_causal_mask_function(size, torch.tensor(left_padding, device=device))


def packed(function, labels):
    return hf.and_masks(function, hf.packed_sequence_mask_function(labels))


ON_THE_KERNELS = {
    "right padding": lambda d: request(d, WINDOW, "11111111", "11100000"),
    "padding on both sides": lambda d: request(d, CAUSAL, "01111111", "00111000", "00000000"),
    "a window on both sides": lambda d: request(d, hf.sliding_window_bidirectional_mask_function(2), "00111100"),
    "a static cache": lambda d: request(d, WINDOW, "11111111", queries=2, first=torch.tensor(3, device=d)),
    "a padded static cache": lambda d: request(d, CAUSAL, "0111100", "1111100", queries=2, first=3),
    "a decode step over holes": lambda d: request(d, CAUSAL, "10011011", "01111111", queries=1),
    "a window over holes in a decode step": lambda d: request(d, WINDOW, "11111101", "11011111", queries=1),
    "holes behind the window": lambda d: request(d, WINDOW, "10111111", "11111111", queries=3),
    "a prompt with holes": lambda d: request(d, CAUSAL, "1001101100", "0110011111"),
    "holes in an encoder": lambda d: request(d, BIDIRECTIONAL, "10011010", "01111111"),
    "cross-attention": lambda d: request(d, BIDIRECTIONAL, "11100", "01111", queries=9, first=0),
    "chunks": lambda d: request(d, chunks(d, 3, 0, 2), "11111100", "00111111"),
    "chunks with holes": lambda d: request(d, chunks(d, 4, 0), "10110101"),
    "chunks in a decode step": lambda d: request(d, chunks(d, 3, 0, 2), "11111111", "00111111", queries=1),
    "documents": lambda d: request(d, packed(WINDOW, digits(d, "00000122")), "11111111"),
    "documents in an encoder": lambda d: request(d, packed(BIDIRECTIONAL, digits(d, "000011")), "111111"),
    "a model's own labels": lambda d: request(d, packed(BIDIRECTIONAL, digits(d, "112200")), "111111", use_vmap=True),
    "blocks that hold no query": lambda d: request(
        d, hf.or_masks(CAUSAL, hf.blockwise_overlay(digits(d, "011000") - 1)), "111111", queries=2
    ),
    "a local_size that is only a hint": lambda d: request(d, BIDIRECTIONAL, "01111111", queries=4, local_size=2),
    "a window over holes": lambda d: request(d, WINDOW, "11010001", "01111111"),
    "many runs of padding": lambda d: request(d, CAUSAL, "10" * 10),
    "an overlay": lambda d: request(d, hf.or_masks(WINDOW, lambda b, h, q, k: k < 2), "01111111", use_vmap=True),
    "image tokens": lambda d: request(d, hf.or_masks(CAUSAL, hf.blockwise_overlay(digits(d, "01110") - 1)), "11111"),
    "labels that return": lambda d: request(d, packed(BIDIRECTIONAL, digits(d, "001100")), "111111", use_vmap=True),
}


@pytest.mark.parametrize("case", ON_THE_KERNELS)
def test_a_mask_that_the_kernels_serve(torch_device, handovers, case):
    check_layer(ON_THE_KERNELS[case](torch_device), gradients=True)
    assert not handovers()


@pytest.mark.parametrize("case", ["a window over holes", "chunks", "an overlay"])
@pytest.mark.parametrize("scores", ["plain", "changed", "changed, in blocks"])
def test_a_layer_that_is_handed_over(torch_device, handovers, monkeypatch, case, scores):
    if "blocks" in scores:
        monkeypatch.setattr(handover, "_MOST_SCORES", 40)
    keywords = {} if scores == "plain" else {"softcap": 1.0, "s_aux": torch.tensor([0.0, 2.0], device=torch_device)}
    for _ in range(2):
        check_layer(ON_THE_KERNELS[case](torch_device), dim=TOO_WIDE, gradients=True, **keywords)
    (logged,) = handovers()
    assert f"head dim {TOO_WIDE}" in logged


@pytest.mark.parametrize("case", ["padding on both sides", "documents", "a padded static cache"])
@pytest.mark.parametrize("dim", [64, TOO_WIDE])
def test_a_position_bias_gets_its_gradient(torch_device, case, dim):
    asked = ON_THE_KERNELS[case](torch_device)
    mask, sees = make_mask(**asked), hf.sdpa_mask(**asked, allow_is_causal_skip=False)
    check(
        lambda q, k, v, bias: attention(LAYER, q, k, v, mask, position_bias=bias)[0],
        lambda q, k, v, bias: masked_attention(q, k, v, sees, bias=bias),
        *inputs_for(asked, dim),
        normal(torch_device, 1, 2, asked["q_length"], asked["kv_length"]),
    )


@pytest.mark.parametrize("is_boolean", [True, False])
def test_a_mask_of_four_axes(torch_device, handovers, is_boolean):
    inputs = inputs_for(request(torch_device, None, "1" * 9, "1" * 9))
    sees = (normal(torch_device, 2, 1, 9, 9) > 0) | torch.eye(9, dtype=torch.bool, device=torch_device)
    given = sees if is_boolean else torch.where(sees, 0, torch.finfo(torch.bfloat16).min).bfloat16()
    check(lambda *x: attention(LAYER, *x, given)[0], lambda *x: masked_attention(*x, sees), *inputs)
    assert not handovers()


def test_sparse_indices(torch_device, handovers):
    asked = request(torch_device, CAUSAL, "1111")
    indices = digits(torch_device, "12", "20", "13", "42")[None] - 1
    sees = digits(torch_device, "1000", "0100", "1010", "0101").bool()
    check(
        lambda *x: attention(LAYER, *x, make_mask(**asked), indices=indices)[0],
        lambda *x: masked_attention(*x, sees),
        *inputs_for(asked),
    )
    assert not handovers()


def test_a_model_may_compute_with_its_mask(torch_device):
    asked = ON_THE_KERNELS["chunks"](torch_device)
    mask, sees = make_mask(**asked), hf.sdpa_mask(**asked)
    for use in (lambda x: ~x, lambda x: x[:, :, -1], lambda x: x.float() - 1, lambda x: torch.where(x, 1, 2)):
        assert torch.equal(use(mask), use(sees))
    assert (mask.shape, mask.dtype) == (sees.shape, sees.dtype)


@pytest.mark.parametrize(
    "make",
    [
        hf.create_causal_mask,
        hf.create_sliding_window_causal_mask,
        hf.create_chunked_causal_mask,
        hf.create_bidirectional_mask,
        hf.create_bidirectional_sliding_window_mask,
    ],
)
@settings(max_examples=8)
@given(reach=st.integers(1, 8), row=st.text("0111", min_size=1, max_size=20), period=st.none() | st.integers(1, 9))
def test_each_of_transformers_masks_means_what_it_does_to_sdpa(torch_device, make, reach, row, period):
    """With a period there is no padding, and the positions start again."""
    config = transformers.LlamaConfig(attention_chunk_size=reach, sliding_window=reach)
    padding = None if period else digits(torch_device, row, sorted(row))
    positions = torch.arange(len(row), device=torch_device)[None] % (period or len(row))
    q, k, v = inputs_for(request(torch_device, None, row, row))
    made = {}
    for config._attn_implementation in ("fmha_aot", "eager"):
        made[config._attn_implementation] = make(config, q[:, 0], padding, None, position_ids=positions)
    sees = torch.tensor(True, device=torch_device) if made["eager"] is None else made["eager"] == 0
    assert made["fmha_aot"].pattern.overlay is None
    check(
        lambda q, k, v: attention(LAYER, q, k, v, made["fmha_aot"])[0],
        lambda q, k, v: masked_attention(q, k, v, sees),
        *(q, k, v),
        gradients=False,
    )


@pytest.mark.parametrize(
    ("function", "row"),
    [(CAUSAL, "01111100"), (CAUSAL, "11011101"), (WINDOW, "11011101"), (BIDIRECTIONAL, "11011101")],
)
def test_positions_mark_documents_among_padding(torch_device, function, row):
    positions = (torch.arange(8, device=torch_device) - int(row[0] == "0")) * digits(torch_device, row)
    positions[:, 4:] = digits(torch_device, "0102" if row[-1] == "1" else "0100")
    labels = digits(torch_device, "00001111")
    check_layer(request(torch_device, function, row), labels=labels, position_ids=positions)


def test_bounds_mark_documents_among_chunks(torch_device):
    bounds = torch.tensor([0, 2, 8, 13, 16], device=torch_device)
    asked = request(torch_device, chunks(torch_device, 3, 0, 0), "11111111", "11111111")
    labels = digits(torch_device, "00111111", "00000111")
    check_layer(asked, labels=labels, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)


def test_positions_that_mark_no_document(torch_device):
    class CrossAttention(torch.nn.Module):
        pass

    again, asked = digits(torch_device, "012012"), request(torch_device, BIDIRECTIONAL, "111111")
    check_layer(asked, position_ids=again, module=CrossAttention())
    check_layer(asked, position_ids=torch.stack((again, again), -1))
    check_layer(request(torch_device, CAUSAL, "111111"), position_ids=again.expand(3, 1, -1))
    check_layer(request(torch_device, CAUSAL, "111111"), position_ids=digits(torch_device, "012223"))


def test_a_mask_that_is_used_again_follows_the_positions(torch_device):
    asked, positions = request(torch_device, CAUSAL, "111111"), digits(torch_device, "012345")
    mask, inputs = make_mask(**asked), inputs_for(asked)
    before, _ = attention(LAYER, *inputs, mask, position_ids=positions)
    positions[0, 5] = 0
    after, _ = attention(LAYER, *inputs, mask, position_ids=positions)
    assert torch.equal(after[0, 5, 0], inputs[2][0, 0, 5]) and not torch.equal(after[0, 5], before[0, 5])


@pytest.mark.parametrize("told_by", ["the mask", "positions"])
@pytest.mark.parametrize("is_training", [False, True])
def test_documents_that_cannot_be_read(torch_device, handovers, monkeypatch, told_by, is_training):
    """As while a CUDA graph is captured."""
    for module in (masks, documents):
        monkeypatch.setattr(module, "is_capturing", lambda device: True)
    monkeypatch.delattr(masks, "read")
    labels = digits(torch_device, "001112", "012345")
    keywords = {"position_ids": digits(torch_device, "010120", "000000")} if told_by == "positions" else {}
    asked = request(torch_device, CAUSAL if keywords else packed(CAUSAL, labels), "111111", "111111")
    with torch.set_grad_enabled(is_training):
        check_layer(asked, labels=labels, gradients=is_training, **keywords)
    assert not handovers()


def test_a_compiled_handover_is_one_graph(torch_device):
    q, k, v = normal(torch_device, 3, 1, 2, 5, TOO_WIDE)
    compiled = torch.compile(lambda: attention(LAYER, q, k, v, None)[0], backend="eager", fullgraph=True)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
    torch.testing.assert_close(compiled(), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("keyword", ["s_aux", "sinks"])
def test_sinks_under_either_name(torch_device, handovers, keyword):
    check_layer(request(torch_device, CAUSAL, "01111"), **{keyword: torch.tensor([0.0, 3.0], device=torch_device)})
    assert not handovers()


def test_a_sink_for_each_query(torch_device):
    check_layer(request(torch_device, CAUSAL, "01111"), sinks=2 * normal(torch_device, 1, 2, 5, 1))


@pytest.mark.parametrize(("dim", "is_handed_over"), [(20, False), (512, False), (TOO_WIDE, True)])
def test_an_unusual_head_dim(torch_device, handovers, dim, is_handed_over):
    bounds = torch.tensor([0, 2, 5], device=torch_device)
    asked, labels = request(torch_device, CAUSAL, "11111"), digits(torch_device, "00111")
    check_layer(asked, dim=dim, labels=labels, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)
    assert len(handovers()) == is_handed_over


def test_a_layer_with_no_mask_and_widened_inputs(torch_device):
    """Eager and sdpa take no window from `sliding_window`, and DiffusionGemma passes one that it does not mean."""
    layer = torch.nn.Linear(1, 1, dtype=torch.float16)
    q, k, v = torch.randn(3, 1, 2, 18, 64, device=torch_device)
    out, weights = attention(layer, q, k, v, None, is_causal=False, sliding_window=4)
    assert weights is None
    assert torch.equal(out, fmha.attention(*(x.half().transpose(1, 2) for x in (q, k, v))))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("row", ["111111", "001111", "111100", "011110"])
@pytest.mark.parametrize("queries", [1, 6])
def test_a_later_layer_makes_three_views_and_one_call(torch_device, row, queries):
    asked = request(torch_device, CAUSAL, row, "111111", queries=queries)
    mask, inputs, positions = make_mask(**asked), inputs_for(asked), torch.arange(queries, device=torch_device)[None]
    attention(torch.nn.Module(), *inputs, mask, position_ids=positions)
    with Operations() as operations:
        attention(torch.nn.Module(), *inputs, mask, position_ids=positions)
    *views, call = operations.names
    assert call == "attention" and len(views) == 3 and set(views) <= {"transpose", "as_strided"}


def test_a_long_sequence_makes_no_square_mask(torch_device):
    """One would take a terabyte."""
    slots = torch.arange(1 << 20, device=torch_device)[None]
    functions = (WINDOW, chunks(torch_device, 8192, 5), packed(BIDIRECTIONAL, slots // 1000))
    for function, padding in itertools.product(functions, (None, slots >= 5)):
        mask = make_mask(1, 1 << 20, 1 << 20, mask_function=function, attention_mask=padding, device=slots.device)
        assert not mask.call.has_mask


@pytest.mark.gpu
@pytest.mark.parametrize("case", ON_THE_KERNELS)
def test_a_mask_waits_for_the_gpu_at_most_once(torch_device, case):
    asked = ON_THE_KERNELS[case](torch_device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            make_mask(**asked)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [warning for warning in caught if "called a synchronizing" in str(warning.message)]
    assert len(waits) <= (case != "a static cache")
