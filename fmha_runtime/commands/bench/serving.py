"""The `serving` suite: an inference server's steps in CUDA graphs, against each back end of FlashInfer."""

from __future__ import annotations

import gc
import importlib.util
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fmha_runtime as fmha
from fmha_runtime.commands.bench import measure, timing
from fmha_runtime.commands.bench.accuracy import TOLERANCE, Sample
from fmha_runtime.commands.bench.inputs import bounds
from fmha_runtime.commands.bench.race import Call, Entrant, race
from fmha_runtime.commands.bench.report import OURS, Row
from fmha_runtime.commands.bench.serving_cells import CELLS, FP8, ServingCell
from fmha_runtime.commands.bench.serving_inputs import Attend, Layer, Step
from fmha_runtime.commands.bench.serving_peers import BACK_ENDS, BackEnd
from fmha_runtime.commands.bench.supervisor import Build, Job, Watch

CALLS_PER_GRAPH = {"TB/s": measure.CALLS_PER_GRAPH, "TFLOP/s": 4}
"""At least. Cells that the tensor cores bound have long calls, and a graph should not outlast a burst."""


def _plan_ours(step: Step) -> Attend:
    """As an engine calls it: with dense queries in decode, and otherwise packed ones."""
    cell = step.cell
    options: dict[str, Any] = {
        "causal": True,
        "page_table": step.page_table(),
        "seqlens_k": step.key_lengths(),
        "max_seqlen_k": max(cell.keys),
        "batch_invariant": cell.batch_invariant,
    }
    if not cell.is_decode:
        options.update(cu_seqlens_q=bounds(cell.queries, step.device), max_seqlen_q=max(cell.queries))
    if cell.cache_dtype == FP8:
        options["k_descale"] = torch.full((1, 1), step.k_descale, device=step.device)
        options["v_descale"] = torch.full((1, 1), step.v_descale, device=step.device)

    def attend(layer: Layer, out: Tensor) -> object:
        q, out = (x.unflatten(0, (len(cell.sequences), -1)) if cell.is_decode else x for x in (layer.q, out))
        q, rope = q[..., : out.shape[-1]], q[..., out.shape[-1] :]  # only MLA's queries are wider than the output
        return fmha.attention(q, layer.k, layer.v, q_rope=rope if rope.numel() else None, out=out, **options)

    return attend


def _graph(step: Step, attend: Attend, laps: int) -> Call:
    """Goes through the layers so many times, and returns the first layer's output."""

    def call(layer: Layer, out: Tensor) -> list[Tensor]:
        attend(layer, out)
        return [out]

    calls = [partial(call, layer, step.new_output()) for layer in step.layers]
    calls[0]()[0].fill_(math.nan)  # Loads the kernels. What is checked later must come from the graph.
    return timing.captured(calls * laps)


def _ours(step: Step, laps: int) -> Entrant:
    """The peers are checked against it, so it is first checked against float64."""
    sample = Sample.of(step.first_sequence())

    def make() -> Call:
        replay = _graph(step, _plan_ours(step), laps)
        (out,) = replay()
        if not (error := sample.error(out[: step.cell.queries[0]])) <= TOLERANCE["bfloat16"]:
            raise ArithmeticError(f"WRONG: error {error:.2g}")
        return replay

    return Entrant(OURS, make, arrange=list, patience=measure.OUR_PATIENCE_SECONDS)


def _peer(back_end: BackEnd, step: Step, laps: int) -> Entrant:
    """Over an fp8 cache it may round queries and weights to fp8 too, as XQA does on Hopper."""

    def make() -> Call:
        if reason := back_end.refusal(step.cell):
            raise NotImplementedError(reason)
        return _graph(step, back_end.plan(step), laps)

    return Entrant(back_end.name, make, peer=True, arrange=list, tolerance=TOLERANCE[step.cell.cache_dtype])


def _measure(blank: Row, cell: ServingCell, back_ends: Sequence[BackEnd], rounds: int, watch: Watch) -> Row:
    gc.collect()  # Freeing the last cell's graphs and wrappers calls CUDA, which must not happen during a capture.
    step = Step.random(cell, measure.copies_past_l2(cell.cache_bytes), measure.DEVICE)
    laps = math.ceil(CALLS_PER_GRAPH[cell.unit] / len(step.layers))
    calls = laps * len(step.layers)

    def clock(replay: Call, repeats: int) -> float:
        return timing.device_seconds(replay, repeats) / calls

    blank = replace(blank, ceiling=timing.read_bandwidth() if cell.unit == "TB/s" else None)
    lineup = [_ours(step, laps), *(_peer(back_end, step, laps) for back_end in back_ends)]
    return race(blank, lineup, watch, clock, rounds, timing.BURST_SECONDS / calls)


def _compile(back_end: BackEnd, cell: ServingCell) -> None:
    """FlashInfer compiles a module on its first use, for which one sequence will do."""
    step = Step.random(replace(cell, sequences=cell.sequences[:1]), 1, measure.DEVICE)
    back_end.plan(step)(step.layers[0], step.new_output())


def jobs(suite: str, peers: Sequence[str], rounds: int) -> list[Job]:
    back_ends = [back_end for back_end in BACK_ENDS if back_end.name.lower() in peers]
    has_flashinfer = importlib.util.find_spec("flashinfer") is not None

    def job(cell: ServingCell) -> Job:
        blank = Row(suite, cell.name, cell.unit, cell.work)
        builds = {
            back_end.name: Build(f"{back_end.name} {back_end.module(cell)}", partial(_compile, back_end, cell))
            for back_end in back_ends
            if has_flashinfer and not back_end.refusal(cell)
        }
        return Job(blank, f"{suite} {cell.name}", partial(_measure, blank, cell, back_ends, rounds), builds)

    return [job(cell) for cell in CELLS]
