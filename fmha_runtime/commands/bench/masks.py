"""The `masks` suite: the same call with a bias, a padding mask or dropout, to our SDPA and each back end of torch's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import fmha_runtime.torch
from fmha_runtime.commands.bench import measure, timing
from fmha_runtime.commands.bench.race import Call, Entrant, race
from fmha_runtime.commands.bench.report import OURS, Row
from fmha_runtime.commands.bench.shapes import DEVICE_BURST_SECONDS, Shape, back_ends, by_head, timed_call
from fmha_runtime.commands.bench.supervisor import Job, Watch

DROPOUT = 0.1


def _bias(shape: Shape, batch: int = 1) -> Tensor:
    extents = batch, shape.heads, shape.queries, shape.keys or shape.queries
    return torch.randn(extents, dtype=torch.bfloat16, device=measure.DEVICE)


def _bias_of_each_row(shape: Shape) -> Tensor:
    return _bias(shape, shape.batch)


def _padding(shape: Shape) -> Tensor:
    """The rows use from all of their keys down to half. A causal mask is spelt out, as transformers does."""
    keys = torch.arange(shape.keys or shape.queries, device=measure.DEVICE)
    used = torch.linspace(len(keys), len(keys) // 2, shape.batch, device=measure.DEVICE)
    sees = (keys < used[:, None])[:, None, None]
    return sees & (keys <= keys[:, None]) if shape.causal else sees


@dataclass(frozen=True)
class Cell:
    shape: Shape
    mask: Callable[[Shape], Tensor] | None = None
    """Without one there is dropout."""
    is_learnt: bool = False

    def call(self, sdpa: Callable[..., Tensor], trains: bool) -> Call:
        *inputs, dout = by_head(self.shape.tensors())
        if self.mask is None:
            sdpa = partial(sdpa, dropout_p=DROPOUT, is_causal=self.shape.causal)
        elif self.is_learnt:
            inputs.append(self.mask(self.shape))
        else:
            sdpa = partial(sdpa, attn_mask=self.mask(self.shape))
        return timed_call(sdpa, [*inputs, dout], trains)


CELLS = (
    Cell(Shape("bias T5", 32, 512, 12, 64), _bias, is_learnt=True),
    Cell(Shape("bias BEiT", 128, 197, 12, 64), _bias, is_learnt=True),
    Cell(Shape("bias d128", 2, 4096, 16, 128), _bias_of_each_row),
    Cell(Shape("padding BERT", 32, 512, 12, 64), _padding),
    Cell(Shape("padding Llama", 4, 2048, 32, 128, causal=True), _padding),
    Cell(Shape("padding cross", 2, 16384, 12, 128, keys=512), _padding),
    Cell(Shape("dropout BERT", 32, 512, 12, 64)),
    Cell(Shape("dropout GPT-2", 16, 1024, 12, 64, causal=True)),
    Cell(Shape("dropout d128", 2, 4096, 32, 128, causal=True)),
)


def _measure(blank: Row, cell: Cell, trains: bool, peers: Sequence[str], rounds: int, watch: Watch) -> Row:
    """No two libraries drop the same weights, so results under dropout are not compared."""
    arrange = by_head if cell.mask else None
    theirs = back_ends(partial(cell.call, torch.nn.functional.scaled_dot_product_attention, trains), peers, arrange)
    ours = Entrant(OURS, partial(cell.call, fmha_runtime.torch.scaled_dot_product_attention, trains), arrange=arrange)
    return race(blank, [*theirs, ours], watch, timing.device_seconds, rounds, DEVICE_BURST_SECONDS)


def jobs(suite: str, peers: Sequence[str], rounds: int) -> list[Job]:
    def job(cell: Cell, trains: bool) -> Job:
        blank = Row(suite, f"{cell.shape.name} {'training' if trains else 'forward'}", "us")
        return Job(blank, blank.cell, partial(_measure, blank, cell, trains, peers, rounds))

    return [job(cell, trains) for trains in (False, True) for cell in CELLS]
