"""The `shapes` and `eager` suites: models' own shapes, against each back end of torch's SDPA."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fmha_runtime.commands.bench import measure, timing
from fmha_runtime.commands.bench.race import Call, Entrant, race
from fmha_runtime.commands.bench.report import OURS, Row
from fmha_runtime.commands.bench.supervisor import Job, Watch
from fmha_runtime.torch import attention

BACK_ENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FA2": SDPBackend.FLASH_ATTENTION}
BACK_ENDS["efficient"] = SDPBackend.EFFICIENT_ATTENTION

DEVICE_BURST_SECONDS = 0.002
"""So short that a host seldom uses up its head start, and every contender's burst is as long."""
EAGER_ROUNDS_PER_ROUND = 3


@dataclass(frozen=True)
class Shape:
    name: str
    batch: int
    queries: int
    heads: int
    dim: int
    causal: bool = False
    keys: int | None = None
    kv_heads: int | None = None

    def tensors(self) -> list[Tensor]:
        """q, k, v and dout, as (batch, seq, heads, dim). Each time they hold the same numbers."""
        torch.manual_seed(0)
        queries = self.batch, self.queries, self.heads, self.dim
        keys = self.batch, self.keys or self.queries, self.kv_heads or self.heads, self.dim
        return [torch.randn(x, dtype=torch.bfloat16, device=measure.DEVICE) for x in (queries, keys, keys, queries)]


SHAPES = (
    Shape("ViT-B", 256, 197, 12, 64),
    Shape("SigLIP", 32, 729, 16, 72),
    Shape("Qwen-VL", 1, 4096, 16, 80),
    Shape("SD d40", 8, 4096, 8, 40),
    Shape("SD d160", 8, 256, 8, 160),
    Shape("SD cross", 8, 4096, 8, 80, keys=77),
    Shape("video cross", 1, 32768, 12, 128, keys=512),
    Shape("Flux", 1, 4608, 24, 128),
    Shape("BERT", 64, 128, 12, 64),
    Shape("MiniLM", 256, 128, 12, 32),
    Shape("tiny", 4096, 16, 8, 64),
    Shape("CLIP text", 256, 77, 12, 64, causal=True),
    Shape("Llama", 1, 8192, 32, 128, causal=True, kv_heads=8),
    Shape("Phi-3", 2, 4096, 32, 96, causal=True),
    Shape("Falcon", 1, 2048, 71, 64, causal=True, kv_heads=1),
)


def timed_call(forward: Callable[..., Tensor], tensors: Sequence[Tensor], trains: bool) -> Call:
    *inputs, dout = tensors
    if not trains:
        return lambda: [forward(*inputs)]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return lambda: torch.autograd.grad(forward(*leaves), leaves, dout)


def by_head(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def entrants(shape: Shape, peers: Sequence[str], trains: bool, **options: Any) -> list[Entrant]:
    """Each side gets the same memory, in the order of axes that it asks for."""
    tensors = shape.tensors()
    sdpa = partial(scaled_dot_product_attention, is_causal=shape.causal, enable_gqa=shape.kv_heads is not None)
    theirs = back_ends(partial(timed_call, sdpa, by_head(tensors), trains), peers, by_head)
    ours = partial(attention, causal=shape.causal, **options)
    return [*theirs, Entrant(OURS, partial(timed_call, ours, tensors, trains), arrange=list)]


def back_ends(make: Callable[[], Call], peers: Sequence[str], arrange: Any) -> list[Entrant]:
    return [
        Entrant(name, make, peer=True, setting=partial(sdpa_kernel, back_end), arrange=arrange)
        for name, back_end in BACK_ENDS.items()
        if name.lower() in peers
    ]


def jobs(suite: str, peers: Sequence[str], rounds: int) -> list[Job]:
    def job(shape: Shape, trains: bool) -> Job:
        blank = Row(suite, f"{shape.name} {'training' if trains else 'forward'}", "us")

        def run(watch: Watch) -> Row:
            lineup = entrants(shape, peers, trains)
            if suite == "eager":
                return race(blank, lineup, watch, timing.wall_seconds, EAGER_ROUNDS_PER_ROUND * rounds)
            return race(blank, lineup, watch, timing.device_seconds, rounds, DEVICE_BURST_SECONDS)

        return Job(blank, blank.cell, run)

    return [job(shape, trains) for trains in ((True,) if suite == "eager" else (False, True)) for shape in SHAPES]
