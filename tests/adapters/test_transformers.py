"""Whole models. Ours in bfloat16 is as near to eager attention in float32 as eager is."""

import pytest

pytest.importorskip("torch")

import torch
import transformers
from transformers import masking_utils

import fmha_runtime as fmha
import fmha_runtime.transformers
from tests.adapters import architectures
from tests.adapters.plain import assert_accurate
from tests.adapters.small_models import (
    CACHE,
    PADDINGS,
    compare,
    generate,
    logits_apart,
    models,
    positions_of,
    tokens,
    training_step,
)

DECODERS = pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])


def sees_a_key(mask, left, right):
    """Eager and sdpa disagree at the other positions."""
    slots = torch.arange(mask.shape[1], device=mask.device)
    ahead = slots - slots[:, None]
    return (mask.bool()[:, None] & (ahead >= -left) & (ahead <= right)).any(-1)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(
    ("family", "window"), [("llama", (18, 0)), ("gemma2", (5, 0)), ("gpt_oss", (5, 0)), ("modernbert", (3, 3))]
)
@torch.no_grad()
def test_logits_of_a_padded_batch_at_padded_positions_too(torch_device, family, window, padding):
    ids, mask = tokens(torch_device), torch.tensor(PADDINGS[padding], device=torch_device)

    def run(model):
        logits = model(ids, attention_mask=mask).logits
        assert logits.isfinite().all()
        return {"logits": logits[sees_a_key(mask, *window)]}

    compare(family, torch_device, run)


@pytest.mark.parametrize(("family", "mask"), [("llama", [1, 0]), ("mistral", [1, 0, 1])])
@torch.no_grad()
def test_a_padded_token_sees_the_past_and_a_window_counts_holes(torch_device, family, mask):
    ids, mask = tokens(torch_device, 1, len(mask)), torch.tensor([mask], device=torch_device)
    compare(family, torch_device, lambda model: {"last": model(ids, attention_mask=mask).logits[:, -1]})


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
        model(ids[:, :12], attention_mask=mask[:, :12] if holes else None, **{CACHE: cached})
        return {"logits": model(ids[:, 12:], attention_mask=mask if holes else None, **{CACHE: cached}).logits}

    compare("llama", torch_device, run)


@pytest.mark.parametrize(
    ("family", "padding"),
    [
        ("llama", "left"),
        ("llama", "holes"),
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


@pytest.mark.parametrize(
    ("family", "told_by"),
    [
        *(("gemma2", told_by) for told_by in ("positions", "positions with no cache", "bounds", "both with no cache")),
        ("gpt_oss", "positions with no cache"),
        ("bert", "positions"),
        ("roberta", "positions"),
        ("modernbert", "bounds"),
    ],
)
@torch.no_grad()
def test_documents_do_not_see_each_other(torch_device, family, told_by):
    ids, bounds = tokens(torch_device, batch=1), torch.tensor([0, 10, 11, 18], device=torch_device)
    positions = positions_of(torch_device, 10, 1, 7, start=2 if family == "roberta" else 0)
    inputs = {"use_cache": False} if "no cache" in told_by else {}
    if not told_by.startswith("positions"):
        inputs |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 10, "max_length_k": 10}
    ours, *others = models(family, torch_device)
    apart = (logits_apart(model, ids, positions, [10, 1, 7]) for model in others)
    assert_accurate(ours(ids, position_ids=positions, **inputs).logits, *apart, "logits")


@pytest.mark.parametrize("kind", [transformers.DynamicCache, transformers.StaticCache])
@torch.no_grad()
def test_documents_among_padding_and_after_a_cache(torch_device, kind):
    """The cache holds two slots of padding and the start of the first document, and padding follows the second."""
    ids, positions = tokens(torch_device, batch=1), positions_of(torch_device, 1, 1, 8, 6, 1, 1)
    mask = torch.tensor([[0] * 2 + [1] * 14 + [0] * 2], device=torch_device)
    ours, *others = models("llama", torch_device)
    cached = kind(config=ours.config, **({"max_cache_len": 32} if kind is transformers.StaticCache else {}))
    logits = [
        ours(ids[:, a:b], attention_mask=mask[:, :b], position_ids=positions[:, a:b], **{CACHE: cached}).logits
        for a, b in ((0, 6), (6, 18))
    ]
    apart = (logits_apart(model, ids[:, 2:16], positions[:, 2:16], [8, 6]) for model in others)
    assert_accurate(torch.cat(logits, 1)[:, 2:16], *apart, "logits")


@pytest.mark.parametrize(
    ("family", "padding", "filler", "is_masked"),
    [
        ("llama", "left", 0, True),
        ("llama", "holes", 0, True),
        ("llama", "both", 1, True),
        ("roberta", "both", 1, True),
        ("roberta", "both", 1, False),
    ],
)
@torch.no_grad()
def test_the_positions_of_padding_mark_no_document(torch_device, family, padding, filler, is_masked):
    ids, mask = tokens(torch_device), torch.tensor(PADDINGS[padding], device=torch_device)
    positions = (mask.cumsum(1) + (1 if family == "roberta" else -1)).masked_fill(mask == 0, filler)
    inputs = {"position_ids": positions, "attention_mask": mask if is_masked else torch.ones_like(mask)}
    compare(family, torch_device, lambda model: {"logits": model(ids, **inputs).logits[mask.cumsum(1) > 0]})


def test_what_cannot_be_honoured_is_refused(torch_device):
    ours, ids = models("llama", torch_device)[0], tokens(torch_device)
    bounds = {f"cu_seq_lens_{side}": torch.tensor([0, 36]) for side in "qk"}
    too_long = (torch.arange(20, device=torch_device) > 0).expand(2, -1)
    refusals = {
        "given with padding": lambda: ours(ids, attention_mask=ids.new_tensor(PADDINGS["left"]), **bounds),
        "without cu_seq_lens_k": lambda: ours(ids, cu_seq_lens_q=bounds["cu_seq_lens_q"]),
        "need a .batch, seq. padding mask": lambda: ours(ids, attention_mask=ids.new_ones(2, 18, 18)),
        "18 keys, and attention_mask has 20": lambda: ours(ids, attention_mask=too_long, use_cache=False),
    }
    for message, attempt in refusals.items():
        with pytest.raises(fmha.FmhaError, match=message):
            attempt()


def test_a_model_with_attention_of_its_own_says_so():
    with pytest.raises(fmha.ArgumentError, match=r"Bloom.* cannot use an attention interface"):
        transformers.AutoModel.from_config(transformers.BloomConfig(vocab_size=8), attn_implementation="fmha_aot")


def test_image_tokens_see_each_other(torch_device, handovers):
    def run(model):
        ids = tokens(torch_device, length=9) + 60
        ids[:, 2:6] = model.config.image_token_index
        pixels = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(torch_device, model.dtype)
        return model(ids, pixel_values=pixels, token_type_ids=(ids < 60).long()).logits

    with torch.no_grad():
        architectures.assert_agree(*map(run, architectures.models("gemma3", torch_device, mm_tokens_per_image=4)))
    assert not handovers()
