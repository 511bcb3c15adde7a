"""Checks that a timed kernel computed the cell, so that a wrong one cannot win."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fmha_runtime.commands.bench.inputs import FP8_DESCALE, Inputs
from fmha_runtime.commands.reference import Floats, Reference

SAMPLED_ROWS, HARD_ROWS = 32, 256
TOLERANCE = {"bfloat16": 0.05, "float16": 0.05, "float8_e4m3fn": 0.15}
"""Relative errors several times what rounding gives. The tests hold the kernels to the accuracy rule."""


@dataclass(frozen=True)
class Sample:
    """The float64 output for some rows of the first sequence, in the first KV head's group."""

    inputs: Inputs
    rows: list[int]
    exact: Floats

    @classmethod
    def of(cls, inputs: Inputs) -> Sample:
        cell, options = inputs.cell, inputs.options
        group = cell.heads // cell.kv_heads
        descale = FP8_DESCALE if "q_descale" in options else 1.0
        q, k, v = (
            inputs.locate(operand, 0)[:, :heads].float().cpu().numpy() * descale
            for operand, heads in ((inputs.q, group), (inputs.k, 1), (inputs.v, 1))
        )
        rows = sorted({int(row) for row in np.linspace(0, len(q) - 1, HARD_ROWS if cell.is_hard else SAMPLED_ROWS)})
        sinks = options["sinks"][:group].cpu().numpy() if cell.sinks else None
        reference = Reference(cell.causal, options.get("window", (None, None)), sinks=sinks)
        return cls(inputs, rows, reference.attend(q, k, v, rows)[0])

    def error(self, out: Tensor) -> float:
        """The root mean square, over the rows, of each row's relative error."""
        sequence = self.inputs.locate(out.reshape(*self.inputs.q.shape[:-1], -1), 0)
        got = sequence[self.rows, : self.exact.shape[1]].float().cpu().numpy()
        return float(np.sqrt(np.mean(np.square(got - self.exact).sum(-1) / np.square(self.exact).sum(-1))))


def difference(results: Sequence[Tensor], witness: Sequence[Tensor]) -> float:
    """The largest relative difference in any token of any result, or NaN. Small tokens count as average ones."""
    worst = []
    for result, other in zip(results, witness, strict=True):
        tokens = other.flatten(-2).flatten(0, -2).float()
        size = tokens.norm(dim=1)
        worst.append(((result.reshape_as(tokens) - tokens).norm(dim=1) / size.clamp(min=size.mean())).max())
    return float(torch.stack(worst).max())
