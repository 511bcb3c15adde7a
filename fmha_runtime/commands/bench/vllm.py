"""The `vllm` suite: whole requests to two engines, one on our back end and one on FlashAttention-3."""

from __future__ import annotations

import importlib.util
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from fmha_runtime.commands.bench.report import OURS, Result, Row
from fmha_runtime.commands.bench.supervisor import BUILD_PATIENCE_SECONDS, Job, Watch
from fmha_runtime.commands.bench.vllm_engine import Engine

BACK_ENDS: dict[str, dict[str, Any]] = {
    "FA3": {"attention_backend": "FLASH_ATTN"},
    OURS: {"attention_backend": "CUSTOM"},
}
_TOKEN_IDS = range(1000, 100000)


@dataclass(frozen=True)
class Load:
    """Prompts that arrive together. With one new token, the figure is the time to it; else all tokens a second."""

    name: str
    lengths: tuple[int, ...]
    new_tokens: int
    repeats: int = 1
    """In each round."""

    def prompts(self, turn: int) -> list[list[int]]:
        """The same for every engine, and new at each turn, so that the prefix cache has none of them."""
        generator = random.Random(f"{self.name} {turn}")
        return [generator.choices(_TOKEN_IDS, k=length) for length in self.lengths]

    @property
    def blank(self) -> Row:
        if self.new_tokens == 1:
            return Row("vllm", self.name, "ms")
        return Row("vllm", self.name, "tokens/s", sum(self.lengths) + self.new_tokens * len(self.lengths))


LOADS = (
    Load("chat first token", (512,), 1, repeats=10),
    Load("chat 1 request", (512,), 64),
    Load("chat 64 requests", tuple(128 + i * 331 % 897 for i in range(64)), 128),
    Load("32k first token", (32768,), 1),
    Load("32k 2 requests", (32768,) * 2, 32),
)


@cache
def _engines(names: tuple[str, ...]) -> dict[str, Engine]:
    if importlib.util.find_spec("vllm") is None:
        raise RuntimeError("this suite needs vLLM: pip install vllm")
    return {name: Engine(BACK_ENDS[name]) for name in names}


def _measure(load: Load, names: tuple[str, ...], rounds: int, watch: Watch) -> Row:
    """The engines take turns. The first turn, in which they may still be compiling, does not count."""
    engines = _engines(tuple(name for name in names if name not in watch.lost))
    samples: dict[str, list[float]] = {name: [] for name in engines}
    for turn in range(1 + rounds * load.repeats):
        prompts = load.prompts(turn)
        for name in list(engines)[:: -1 if turn % 2 else 1]:
            watch.announce(name, BUILD_PATIENCE_SECONDS)
            samples[name].append(engines[name].seconds(prompts, load.new_tokens))
    medians = {name: statistics.median(seconds[1:]) for name, seconds in samples.items()}
    results = (Result(name, name != OURS, medians.get(name), note=watch.lost.get(name, "")) for name in names)
    return replace(load.blank, results=tuple(results))


def jobs(suite: str, peers: Sequence[str], rounds: int) -> list[Job]:
    names = tuple(name for name in BACK_ENDS if name != "FA3" or "fa3" in peers)
    return [Job(load.blank, suite, partial(_measure, load, names, rounds)) for load in LOADS]
