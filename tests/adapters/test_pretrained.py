"""Trained models, which are downloaded, give sdpa's results on a few tokens."""

import pytest

pytest.importorskip("torch")

import torch
import transformers

from tests.adapters.architectures import assert_agree

pytestmark = pytest.mark.pretrained

TEXTS = ["The capital of France is Paris.", "It rains."]


def text(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


def translation(name):
    inputs = text(name)
    return inputs | {"decoder_input_ids": inputs["input_ids"][:, :3].contiguous()}


def picture(name):
    """Of nine patches."""
    pixels = torch.linspace(0, 20, 3 * 48 * 48).sin().view(1, 3, 48, 48)
    return {"pixel_values": pixels, "interpolate_pos_encoding": True}


MODELS = {
    "google-bert/bert-base-uncased": text,
    "openai-community/gpt2": text,
    "google-t5/t5-small": translation,
    "google/vit-base-patch16-224": picture,
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_real_weights(torch_device, handovers, name):
    inputs = {key: x.to(torch_device) if torch.is_tensor(x) else x for key, x in MODELS[name](name).items()}

    def run(implementation, dtype):
        model = transformers.AutoModel.from_pretrained(name, attn_implementation=implementation, dtype=dtype)
        return model.to(torch_device)(**inputs).last_hidden_state

    assert_agree(run("fmha_aot", torch.bfloat16), run("sdpa", torch.float32), run("sdpa", torch.bfloat16))
    assert not handovers()
