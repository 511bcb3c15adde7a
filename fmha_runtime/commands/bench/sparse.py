"""The `sparse` suite: the same `BlockMask` of random blocks, to FlexAttention and to us."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import fmha_runtime.torch
from fmha_runtime.commands.bench import measure, timing
from fmha_runtime.commands.bench.race import Call, Entrant, race
from fmha_runtime.commands.bench.report import OURS, Row
from fmha_runtime.commands.bench.supervisor import BUILD_PATIENCE_SECONDS, Job, Watch
from fmha_runtime.packs.convention import LEAST_BLOCK

TOKENS, HEADS, DIM = 32 << 10, 16, 128


def _block_mask(percent: int) -> BlockMask:
    """Each head has its own. Its blocks are all full ones, on which FlexAttention evaluates no mask."""
    blocks = TOKENS // LEAST_BLOCK
    is_kept = torch.rand(1, HEADS, blocks, blocks, device=measure.DEVICE).argsort() < _kept(percent)
    counts, indices = is_kept.sum(-1, dtype=torch.int32), is_kept.argsort(descending=True, stable=True).int()
    return BlockMask.from_kv_blocks(torch.zeros_like(counts), torch.zeros_like(indices), counts, indices, LEAST_BLOCK)


def _kept(percent: int) -> int:
    return round(TOKENS // LEAST_BLOCK * percent / 100)


def _flex(q: Tensor, k: Tensor, v: Tensor, block_mask: BlockMask) -> Any:
    compiled: Any = torch.compile(flex_attention, dynamic=False, mode="max-autotune-no-cudagraphs")
    return compiled(*(x.transpose(1, 2) for x in (q, k, v)), block_mask=block_mask).transpose(1, 2)


def _ours(q: Tensor, k: Tensor, v: Tensor, block_mask: BlockMask) -> Any:
    return fmha_runtime.torch.attention(q, k, v, **fmha_runtime.torch.block_lists(block_mask))


def _call(attend: Any, percent: int, is_backward: bool) -> Call:
    torch.manual_seed(0)
    *operands, dout = torch.randn(4, 1, TOKENS, HEADS, DIM, dtype=torch.bfloat16, device=measure.DEVICE)
    operands, block_mask = [x.clone().requires_grad_(is_backward) for x in operands], _block_mask(percent)
    if not is_backward:
        return lambda: [attend(*operands, block_mask)]
    return partial(torch.autograd.grad, attend(*operands, block_mask), operands, dout, retain_graph=True)


def _measure(blank: Row, percent: int, is_backward: bool, peers: Sequence[str], rounds: int, watch: Watch) -> Row:
    flex, ours = (partial(_call, attend, percent, is_backward) for attend in (_flex, _ours))
    entrants = [Entrant("Flex", flex, peer=True, arrange=list, patience=BUILD_PATIENCE_SECONDS)] * ("flex" in peers)
    with torch._functorch.config.patch(donated_buffer=False):  # or a compiled backward pass runs only once
        return race(blank, [*entrants, Entrant(OURS, ours, arrange=list)], watch, timing.device_seconds, rounds)


def jobs(suite: str, peers: Sequence[str], rounds: int) -> list[Job]:
    def job(percent: int, is_backward: bool) -> Job:
        work = 4 * TOKENS * _kept(percent) * LEAST_BLOCK * HEADS * DIM * (2.5 if is_backward else 1)
        blank = Row(suite, f"{percent}% {'backward' if is_backward else 'forward'}", "TFLOP/s", work)
        return Job(blank, suite, partial(_measure, blank, percent, is_backward, peers, rounds))

    return [job(percent, is_backward) for is_backward in (False, True) for percent in (10, 25)]
