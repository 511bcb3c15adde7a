"""Tiny models of many of transformers' architectures, against sdpa: forward, backward, generating and training."""

import pytest

pytest.importorskip("torch")

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import CONFIG_MAPPING

from tests.adapters.architectures import assert_agree, generated, gradients, is_decoder, models, result

NAMES = """
    afmoe albert altclip apertus apertus1p5_text arcee aria_text audioflamingo3 axk1 axk2 bart beam beit bert
    bert-generation bigbird_pegasus biogpt bitnet blenderbot blenderbot-small camembert chinese_clip clip clipseg cohere
    cohere2 cohere2_moe ctrl cwm data2vec-audio data2vec-text deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 deit
    diffllama dinov2 dinov2_with_registers distilbert doge electra emu3 ergo ernie ernie4_5 ernie4_5_moe esm esmc
    eurobert exaone exaone4 exaone_moe flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text
    gemma4_unified gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa glmasr gpt-sw3 gpt2 gpt_bigcode
    gpt_neox gpt_oss granite granite_swa granitemoe granitemoe_swa granitemoeshared gte helium hrm_text hubert
    hunyuan_v1_dense hy_v3 hy_v4 hyperclovax idefics3 ijepa inkling_text internlm3 iquestcoder jais2 jamba jetmoe
    jina_embeddings_v3 kolibri1 laguna lara_mini layoutlm lfm2 llama llama4 llama4_text llava longt5 m2m_100 marian
    mbart mellum metaclip_2 minicpm3 minicpm5_moe minimax minimax_m2 ministral3 mistral mistral3 mixtral mllama
    mobilebert modernbert modernbert-decoder modernvbert moshi moss_transcribe_diarize mt5 musicflamingo nanochat neomme
    nllb-moe nomic_bert olmo olmo2 olmo3 olmo_hybrid olmoe omniasr opt paligemma param2moe pegasus pegasus_x persimmon
    phi phi3 phi4_multimodal phimoe plbart qwen2 qwen2_audio qwen2_moe qwen3 qwen3_5_text qwen3_asr qwen3_moe qwen3_next
    qwen3_vl roberta roberta-prelayernorm roc_bert sarvam_mla sarvam_moe seed_oss sew siglip smollm3 solar_open stablelm
    starcoder2 switch_transformers t5 t5gemma t5gemma2 ultrabert ultravbert umt5 unispeech unispeech-sat
    vaultgemma vit vit_mae vit_msn voxtral wav2vec2 wav2vec2-conformer whisper xlm-roberta xlm-roberta-xl youtu
"""
"""Those of text, pictures and sound whose default configurations run once they are shrunk. Old releases lack some."""
WITHOUT_A_GPU = ("t5", "doge", "vit")
PRESENT = [name for name in NAMES.split() if name in CONFIG_MAPPING]


@pytest.fixture(autouse=True)
def without_cudnn():
    """In a process that has run many models, the gradients of sdpa through cuDNN have been NaN."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def test_there_are_over_a_hundred():
    assert len(PRESENT) > 100


@pytest.mark.parametrize("name", [x if x in WITHOUT_A_GPU else pytest.param(x, marks=pytest.mark.gpu) for x in PRESENT])
def test_an_architecture(torch_device, handovers, name):
    three = models(name, torch_device)
    with torch.no_grad():
        assert_agree(*map(result, three))
    if torch_device == "cuda":
        assert_agree(*map(gradients, three))
    if is_decoder(name):
        assert_agree(*map(generated, three))
    assert gradients(three[0].train()).isfinite().all()
    assert not handovers()
