"""Small models with random weights. Ours in bfloat16 is as near to eager attention in float32 as eager is."""

import copy
from functools import cache

import pytest

pytest.importorskip("torch")

import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from transformers import masking_utils

import fmha_runtime as fmha
import fmha_runtime.transformers
from tests.adapters.plain import assert_accurate, normal

fmha_runtime.transformers.register()

SIZES = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODER = {**SIZES, "num_key_value_heads": 1, "head_dim": 64}
CONFIGS = {
    "llama": {**DECODER, "num_hidden_layers": 1},
    "gemma2": {**DECODER, "sliding_window": 6, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    # Every token goes to every expert, so that rounding flips no choice. Eight heads give the sinks' errors a sample.
    "gpt_oss": DECODER
    | {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 2, "num_attention_heads": 8},
    "modernbert": {**SIZES, "local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
}
DECODERS = pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
PADDINGS = {
    "left": [[1] * 18, [0] * 7 + [1] * 11],
    "right": [[1] * 18, [1] * 11 + [0] * 7],
    "both": [[0] * 3 + [1] * 15, [0] * 2 + [1] * 9 + [0] * 7],
}


@cache
def models(family, device):
    """Ours, the exact one and the plain one, all with the same weights."""
    torch.manual_seed(0)
    auto = transformers.AutoModelForMaskedLM if family == "modernbert" else transformers.AutoModelForCausalLM
    built = []
    for implementation, dtype in (("fmha_aot", torch.bfloat16), ("eager", torch.float32), ("eager", torch.bfloat16)):
        config = transformers.AutoConfig.for_model(family, **copy.deepcopy(CONFIGS[family]))
        model = auto.from_config(
            config, attn_implementation=implementation, experts_implementation="eager", dtype=dtype
        )
        if built:
            model.load_state_dict(built[0].state_dict())
        for name, parameter in model.named_parameters():
            if name.endswith("sinks"):
                parameter.data.copy_(torch.linspace(0, 4, 8))
        built.append(model.to(device).eval())
    return built


def tokens(device, batch=2, length=18):
    return torch.randint(2, 50, (batch, length), generator=torch.Generator().manual_seed(0)).to(device)


def compare(family, device, run, factor=2):
    """`run` gives a model's results by name."""
    ours, exact, plain = map(run, models(family, device))
    assert ours.keys() == exact.keys() and ours
    for name in ours:
        assert_accurate(ours[name], exact[name], plain[name], name, factor)


@DECODERS
@pytest.mark.parametrize("padding", ["left", "right"])
@torch.no_grad()
def test_logits_of_a_padded_batch(torch_device, family, padding):
    ids, mask = tokens(torch_device), torch.tensor(PADDINGS[padding], device=torch_device)
    compare(family, torch_device, lambda model: {"logits": model(ids, attention_mask=mask).logits[mask == 1]})


@torch.no_grad()
def test_an_encoder_with_a_window_on_both_sides(torch_device):
    ids, mask = tokens(torch_device), torch.tensor(PADDINGS["both"], device=torch_device)
    compare("modernbert", torch_device, lambda model: {"logits": model(ids, attention_mask=mask).logits[mask == 1]})


def generate(model, ids, mask, forced, **options):
    """The logits of each step, with the next tokens forced so that all models see the same ones."""
    output = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=forced.shape[1],
        prefix_allowed_tokens_fn=lambda row, so_far: [int(forced[row, len(so_far) - ids.shape[1]])],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return {f"step {step}": logits.to(model.dtype) for step, logits in enumerate(output.logits)}


@DECODERS
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_cached_generation_step_by_step(torch_device, family, kind):
    """The prompt is shorter than the window, which the steps then outgrow."""
    ids, forced = tokens(torch_device, length=8 if torch_device == "cpu" else 20).tensor_split([4], 1)
    mask = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]], device=torch_device)
    options = {"cache_implementation": kind, "disable_compile": True}
    compare(family, torch_device, lambda model: generate(model, ids, mask, forced, **options))


@pytest.mark.parametrize("kind", [transformers.DynamicCache, transformers.StaticCache])
@pytest.mark.parametrize("holes", [False, True])
@torch.no_grad()
def test_several_tokens_after_a_cache(torch_device, kind, holes):
    ids, mask = tokens(torch_device), torch.ones(2, 18, dtype=torch.int64, device=torch_device)
    mask[1, 7:12], mask[0, 16:] = not holes, not holes

    def run(model):
        cached = kind(config=model.config, **({"max_cache_len": 32} if kind is transformers.StaticCache else {}))
        model(ids[:, :12], attention_mask=mask[:, :12] if holes else None, past_key_values=cached)
        logits = model(ids[:, 12:], attention_mask=mask if holes else None, past_key_values=cached).logits
        return {"logits": logits[mask[:, 12:] == 1]}

    compare("llama", torch_device, run)


def training_step(model, **inputs):
    loss = model(**inputs, use_cache=False).loss
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))
    # The largest error of a few numbers is mostly luck, so they are judged together.
    few = [gradients.pop(name) for name in names if gradients[name].numel() <= 8]
    return gradients | ({"sinks and routers' biases": torch.cat(few)} if few else {})


@pytest.mark.parametrize(
    ("family", "padding"),
    [
        ("llama", "left"),
        ("gemma2", "both"),
        ("gpt_oss", "right"),
        *(pytest.param(family, "left", marks=pytest.mark.gpu) for family in ("gemma2", "gpt_oss")),
    ],
)
def test_gradients_of_a_training_step(torch_device, family, padding):
    ids, mask = tokens(torch_device), torch.tensor(PADDINGS[padding], device=torch_device)
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    compare(family, torch_device, lambda model: training_step(model, **inputs), factor=3)


@pytest.mark.gpu
@DECODERS
def test_a_long_packed_training_step(torch_device, family):
    ids = tokens(torch_device, length=700)
    positions = torch.stack([torch.arange(700) % period for period in (300, 611)]).to(torch_device)

    def run(model):
        masks = None
        if model.config._attn_implementation == "eager":  # gpt-oss makes its own masks with no regard to positions
            embeddings = model.get_input_embeddings()(ids)
            masks = masking_utils.create_masks_for_generate(model.config, embeddings, None, None, positions)
        return training_step(model, input_ids=ids, position_ids=positions, attention_mask=masks, labels=ids)

    compare(family, torch_device, run, factor=3)


@pytest.mark.parametrize("told_by", ["the mask", "positions", "bounds"])
@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(torch_device, told_by):
    ids, positions = (
        tokens(torch_device, batch=1),
        torch.cat((torch.arange(10), torch.arange(8)))[None].to(torch_device),
    )
    inputs = {"position_ids": positions, "use_cache": told_by != "the mask"}
    if told_by == "bounds":
        bounds = torch.tensor([0, 10, 18], device=torch_device)
        inputs = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 10, "max_length_k": 10}
    ours, *others = models("gemma2", torch_device)
    apart = (torch.cat([model(part).logits for part in ids.split(10, 1)], 1) for model in others)
    assert_accurate(ours(ids, **inputs).logits, *apart, "logits")


MAKERS = [
    masking_utils.create_causal_mask,
    masking_utils.create_sliding_window_causal_mask,
    masking_utils.create_chunked_causal_mask,
    masking_utils.create_bidirectional_mask,
    masking_utils.create_bidirectional_sliding_window_mask,
]


@pytest.mark.parametrize("make", MAKERS)
@settings(max_examples=6)
@given(length=st.integers(1, 20), reach=st.integers(1, 8), pads=st.lists(st.integers(0, 7), min_size=4, max_size=4))
def test_each_kind_of_mask_means_what_it_does_to_sdpa(torch_device, make, length, reach, pads):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(attention_chunk_size=reach, sliding_window=reach)
    q, k, v = normal(torch_device, 3, 2, 1, length, 64)
    slots, (left, right) = torch.arange(length, device=torch_device), q.new_tensor(pads).view(2, 2, 1)
    is_token, masks = (slots >= left) & (slots < length - right), []
    for config._attn_implementation in ("fmha_aot", "sdpa"):
        masks.append(make(config, q[:, 0], is_token, None))
    out, _ = fmha_runtime.transformers.attention(torch.nn.Module(), q, k, v, masks[0])
    is_causal = masks[1] is None and "causal" in make.__name__
    expected = scaled_dot_product_attention(q.float(), k.float(), v.float(), masks[1], is_causal=is_causal)
    assert out.isfinite().all()
    torch.testing.assert_close(out[is_token].float(), expected.transpose(1, 2)[is_token], rtol=1e-2, atol=1e-2)


def test_a_layer_with_no_mask_and_widened_inputs(torch_device):
    layer = torch.nn.Linear(1, 1, dtype=torch.float16)
    q, k, v = torch.randn(3, 1, 2, 18, 64, device=torch_device)
    out, weights = fmha_runtime.transformers.attention(layer, q, k, v, None, is_causal=False, sliding_window=4)
    assert weights is None
    assert torch.equal(out, fmha.attention(*(x.half().transpose(1, 2) for x in (q, k, v)), window=(3, 3)))


@torch.no_grad()
def test_a_compiled_decode_step_is_one_graph(torch_device):
    ours = models("llama", torch_device)[0]
    ids, mask = tokens(torch_device), torch.tensor(PADDINGS["left"], device=torch_device)
    logits = []
    for forward in (ours, torch.compile(ours, fullgraph=True, backend="eager")):
        cached = transformers.StaticCache(config=ours.config, max_cache_len=32)
        ours(ids[:, :17], attention_mask=mask[:, :17], past_key_values=cached)
        made = masking_utils.create_masks_for_generate(ours.config, ids.new_empty(2, 1, 0), mask, cached)
        logits.append(forward(ids[:, 17:], attention_mask=made, past_key_values=cached).logits)
    torch.testing.assert_close(*logits)


def test_what_cannot_be_honoured_is_refused(torch_device):
    ours, ids = models("llama", torch_device)[0], tokens(torch_device)
    x, embeddings = torch.ones(1, 1, 4, 64, dtype=torch.bfloat16, device=torch_device), ours.model.embed_tokens(ids)
    bounds = {f"cu_seq_lens_{side}": torch.tensor([0, 36]) for side in "qk"}

    def causal_mask(**overlay):
        return masking_utils.create_causal_mask(ours.config, embeddings, None, None, **overlay)

    refusals = {
        "takes no custom mask": lambda: ours(ids, attention_mask=embeddings.new_zeros(2, 1, 18, 18)),
        "output_attentions": lambda: ours(ids, output_attentions=True),
        "given with padding": lambda: ours(ids, attention_mask=ids.new_tensor(PADDINGS["left"]), **bounds),
        "dropout": lambda: fmha_runtime.transformers.attention(ours, x, x, x, None, dropout=0.1),
        "position_bias": lambda: fmha_runtime.transformers.attention(ours, x, x, x, None, position_bias=x),
        "or_mask_function": lambda: causal_mask(or_mask_function=lambda batch, head, query, key: key < 3),
        "see later ones": lambda: causal_mask(block_sequence_ids=torch.zeros_like(ids)),
    }
    for message, attempt in refusals.items():
        with pytest.raises(fmha.FmhaError, match=message):
            attempt()
