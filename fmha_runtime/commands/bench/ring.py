"""The `ring` suite: one rank's launches in a ring of eight, with no transfers, beside an eighth of the single call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import fmha_runtime as fmha
from fmha_runtime.commands.bench import measure, timing
from fmha_runtime.commands.bench.race import Call, Entrant, race
from fmha_runtime.commands.bench.report import OURS, Row
from fmha_runtime.commands.bench.supervisor import Job, Watch
from fmha_runtime.torch.parallel.order import Order
from fmha_runtime.torch.parallel.ranks import Arrival, Ranks
from fmha_runtime.torch.parallel.ring import Ring

RANKS, TOKENS, HEADS, KV_HEADS, DIM = 8, 256 << 10, 16, 4, 128
_EIGHTH = "an eighth"


class _Replay(Ranks):
    """What it sends is what arrives."""

    def pass_on(self, tensors: Sequence[Tensor], distance: int = 1) -> Arrival:
        return lambda: list(tensors)


def _inputs(tokens: int) -> list[Tensor]:
    """q, k, v and dout."""
    shapes = [(1, tokens, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]
    return [torch.randn(shape, dtype=torch.bfloat16, device=measure.DEVICE) for shape in shapes]


def _single(is_backward: bool) -> Call:
    *operands, dout = _inputs(TOKENS)
    forward = partial(fmha.attention, *operands, causal=True, return_lse=True)
    return partial(fmha.attention_backward, dout, *operands, *forward(), causal=True) if is_backward else forward


def _replayed(rank: int, is_backward: bool) -> Call:
    """Eight times over, so that it heats the card as the single call does."""
    q, k, v, dout = _inputs(TOKENS // RANKS)
    ring = Ring(_Replay(None, rank, RANKS), Order.of("balanced", RANKS, TOKENS), {"window": (None, 0)})
    call: Call = partial(ring.forward, q, k, v)
    if is_backward:
        out, lse = call()
        call = partial(ring.backward, dout, q, k, v, out, lse, deterministic=False)

    def repeated() -> None:
        for _ in range(RANKS):
            call()

    return repeated


def _measure(blank: Row, rank: int, is_backward: bool, rounds: int, watch: Watch) -> Row:
    entrants = [
        Entrant(_EIGHTH, partial(_single, is_backward), peer=True),
        Entrant(OURS, partial(_replayed, rank, is_backward)),
    ]
    row = race(blank, entrants, watch, timing.device_seconds, min(rounds, 3))
    return replace(row, results=tuple(replace(x, seconds=x.seconds and x.seconds / RANKS) for x in row.results))


def jobs(suite: str, peers: Sequence[str], rounds: int) -> list[Job]:
    def job(rank: int, is_backward: bool) -> Job:
        blank = Row(suite, f"rank {rank} {'backward' if is_backward else 'forward'}", "ms")
        return Job(blank, suite, partial(_measure, blank, rank, is_backward, rounds))

    return [job(rank, is_backward) for is_backward in (False, True) for rank in (0, RANKS - 1)]
