"""Each real engine generates through our back end, and is as close to its default as another of its own is.

All the engines that the chosen tests need start side by side. The answers of an engine's own back ends are kept in
build/engines/answers; delete that after changing the prompts, the models or the engine.
"""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.engines.generate import LENGTHS

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
ANSWERS = ROOT / "build" / "engines" / "answers"
OURS = {"vllm": "CUSTOM", "sglang": "fmha_aot"}
THEIRS = {"vllm": ("FLASH_ATTN", "TRITON_ATTN"), "sglang": ("fa3", "triton")}
PATIENCE_SECONDS = 600
CHANCE = 1.05
"""The mean gaps of equally exact back ends differ by so much."""
KINSHIP = 1.25
"""Two that round alike share an error, as FlashAttention-3 and Triton do over an fp8 cache."""


@dataclass(frozen=True)
class Case:
    engine: str
    name: str
    model: str = "llama"
    settings: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)
    theirs: tuple = ()
    """The default, and others."""
    modes: tuple = ("eager", "graphs")

    def runs(self, mode):
        """Graphs change no number, so those of the engine's own back ends are not run."""
        own = [(backend, "eager" if mode == "graphs" else mode) for backend in self.theirs or THEIRS[self.engine]]
        return [(OURS[self.engine], mode), *own]


VLLM_DRAFT = {
    "speculative_config": {
        "method": "draft_model",
        "model": "{model}",
        "num_speculative_tokens": 3,
        "attention_backend": "{backend}",
    }
}
SGLANG_DRAFT = {
    "speculative_algorithm": "STANDALONE",
    "speculative_draft_model_path": "{model}",
    "speculative_draft_attention_backend": "triton",
    "speculative_num_steps": 3,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 4,
}
CASES = [
    Case("vllm", "plain", modes=("eager", "graphs", "compiled")),
    Case("vllm", "speculation", settings=VLLM_DRAFT),
    Case("vllm", "window-softcap", "gemma"),
    Case("vllm", "sinks", "mimo"),
    Case("vllm", "alibi", "bloom", theirs=("transformers", "TRITON_ATTN")),
    Case(
        "vllm",
        "fp8",
        settings={"kv_cache_dtype": "fp8"},
        environment={"VLLM_HAS_FLASHINFER_CUBIN": "1"},  # Hopper needs none, and this spares a probe of the network
        theirs=(*THEIRS["vllm"], "FLASHINFER"),
    ),
    Case("vllm", "encoder", "bert", theirs=(*THEIRS["vllm"], "FLEX_ATTENTION"), modes=("eager", "compiled")),
    Case("vllm", "invariant", environment={"VLLM_BATCH_INVARIANT": "1"}),
    Case("vllm", "mla", "deepseek", theirs=("FLASH_ATTN_MLA", "FLASHMLA", "TRITON_MLA")),
    Case("vllm", "mla-fp8", "deepseek", {"kv_cache_dtype": "fp8"}, theirs=("FLASHMLA", "TRITON_MLA")),
    Case("sglang", "plain"),
    Case("sglang", "pages", settings={"page_size": 16}, modes=("graphs",)),
    Case("sglang", "speculation", settings=SGLANG_DRAFT),
    Case("sglang", "window-softcap", "gemma"),
    Case("sglang", "sinks", "mimo"),
    Case("sglang", "fp8", settings={"kv_cache_dtype": "fp8_e4m3"}),
    Case("sglang", "encoder", "bert"),
    Case(
        "sglang",
        "invariant",
        settings={"enable_deterministic_inference": True},
        environment={"SGLANG_TRITON_PREFILL_TRUNCATION_ALIGN_SIZE": "128"},  # if over a chunk, no prompt ever starts
    ),
    Case(
        "sglang",
        "mla",
        "deepseek",
        environment={"SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD": "512", "SGLANG_MAX_KV_CHUNK_CAPACITY": "768"},
    ),
]


def generate(case, backend, mode, model, scratch):
    name = f"{case.engine}-{case.name}-{backend}-{mode}"
    out, log = (scratch if backend in OURS.values() else ANSWERS) / f"{name}.json", scratch / f"{name}.log"
    if not out.exists():
        settings = {
            "model": "{model}",
            "backend": backend,
            "mode": mode,
            "embeds": case.model == "bert",
            **case.settings,
        }
        request = json.dumps({"engine": case.engine, "out": str(out), "settings": settings})
        request = request.replace('"{model}"', json.dumps(str(model))).replace("{backend}", backend)
        command = ["timeout", "-k", "5", str(PATIENCE_SECONDS), sys.executable, "-m", "tests.engines.generate", request]
        with log.open("w") as file:  # a failing SGLang kills its whole group of processes
            subprocess.run(
                command, cwd=ROOT, env=os.environ | case.environment, stdout=file, stderr=file, start_new_session=True
            )
    assert out.exists(), f"{name} failed:\n{log.read_text()[-6000:]}"
    return json.loads(out.read_text())


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    from tests.engines import models

    chosen = [item.callspec.params for item in request.session.items if item.module is request.module]
    chosen = [(each["case"], each["mode"]) for each in chosen if importlib.util.find_spec(each["case"].engine)]
    scratch, runs = tmp_path_factory.mktemp("engines"), {}
    saved = {name: models.save(name, scratch / name) for name in {case.model for case, _ in chosen}}
    ANSWERS.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(min(os.cpu_count(), 16)) as pool:
        for case, mode in chosen:
            for run in case.runs(mode):
                if (key := (case.engine, case.name, *run)) not in runs:
                    runs[key] = pool.submit(generate, case, *run, saved[case.model], scratch)
        yield runs


def gap(one, other):
    """The mean difference of the best log-probabilities, until an answer's tokens part; or of the embeddings."""
    pairs = []
    for first, second in zip(one["answers"], other["answers"], strict=True):
        if isinstance(first[0], float):
            pairs += zip(first, second, strict=True)
            continue
        for (token, best), (other_token, other_best) in zip(first, second, strict=True):
            pairs += zip(best, other_best, strict=True)
            if token != other_token:
                break
    return statistics.fmean(abs(a - b) for a, b in pairs)


@pytest.mark.parametrize(
    ("case", "mode"),
    [pytest.param(case, mode, id=f"{case.engine}-{case.name}-{mode}") for case in CASES for mode in case.modes],
)
def test_an_engine_says_what_it_does_on_its_default(started, case, mode):
    if importlib.util.find_spec(case.engine) is None:
        pytest.skip(f"{case.engine} is not installed")
    ours, default, *others = (started[(case.engine, case.name, *run)].result() for run in case.runs(mode))
    our_gap, *gaps = (gap(each, default) for each in (ours, *others))
    print(f"{case.engine} {case.name} {mode}: ours {our_gap:.3g}, its others", *(f"{each:.3g}" for each in gaps))
    assert our_gap <= CHANCE * max(gaps) and our_gap <= KINSHIP * min(gaps)
    assert ours["cached"] or case.name == "encoder"
    assert ours["accepted"] or case.name != "speculation"
    if case.name == "invariant":
        assert ours["alone"] == ours["answers"][: len(LENGTHS) : 3]
