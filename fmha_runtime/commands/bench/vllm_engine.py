"""One vLLM engine in a process of its own, which times the batches that it is sent. The weights are random."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}
"""Llama 3.1 8B's shape."""

SETTINGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_model_len": 33 << 10,
    "kv_cache_memory_bytes": 10 << 30,
    "gpu_memory_utilization": 0.1,  # with the cache's size given, only what must be free at the start
}
"""The rest are vLLM's defaults. Two such engines share a card of 80 GB."""


class Engine:
    """Starts at once, in the background. The process ends when this object does."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-m", __name__, str(theirs.fileno())]
        environment = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        environment.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        with theirs:
            self._process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()], stdout=sys.stderr)
        self._pipe = Connection(ours.detach())
        self._pipe.send({**SETTINGS, **settings})

    def seconds(self, prompts: Sequence[list[int]], new_tokens: int) -> float:
        """Until every prompt has been answered."""
        try:
            self._pipe.send((prompts, new_tokens))
            return float(self._pipe.recv())
        except (EOFError, OSError):
            raise RuntimeError(f"vLLM ended with status {self._process.wait()}") from None


def _give_unit_gain(model: Any) -> None:
    """vLLM's own random weights are so small that every key would get the same score."""
    import torch

    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data.normal_(std=weight.shape[1] ** -0.5)
        else:
            weight.data.fill_(1)


def _serve(pipe: Connection) -> None:
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        engine = LLM(folder, **pipe.recv())
    engine.apply_model(_give_unit_gain)
    while True:
        try:
            prompts, new_tokens = pipe.recv()
        except EOFError:
            return
        sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        pipe.send(time.perf_counter() - start)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
