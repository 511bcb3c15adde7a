"""A trained model says something sensible through vLLM. FMHA_AOT_TEST_MODEL may name a folder that holds it."""

import os

import pytest

pytestmark = pytest.mark.gpu


def test_a_small_model_answers_questions(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    vllm = pytest.importorskip("vllm")
    model = os.environ.get("FMHA_AOT_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    engine = vllm.LLM(
        model, attention_backend="CUSTOM", max_num_seqs=8, gpu_memory_utilization=0.02, kv_cache_memory_bytes=1 << 28
    )
    story = "The secret word is marmalade. " + "Then it rained for a while, and the children played indoors. " * 40
    questions = {"What is the capital of France?": "paris", f"{story}What is the secret word?": "marmalade"}
    chats = [[{"role": "user", "content": question}] for question in questions]
    results = engine.chat(chats, vllm.SamplingParams(temperature=0, max_tokens=40), use_tqdm=False)
    for result, word in zip(results, questions.values(), strict=True):
        print(result.outputs[0].text)
        assert word in result.outputs[0].text.lower()
