"""Checks and times the contenders of one cell."""

from __future__ import annotations

import importlib.metadata
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fmha_runtime.commands.bench import timing
from fmha_runtime.commands.bench.accuracy import TOLERANCE, Sample, difference
from fmha_runtime.commands.bench.cells import Cell
from fmha_runtime.commands.bench.contenders import Call, Contender, fa3_module
from fmha_runtime.commands.bench.inputs import Inputs, random_inputs
from fmha_runtime.commands.bench.report import Result, Row
from fmha_runtime.commands.bench.supervisor import PATIENCE_SECONDS, Build, Job, Watch, summarize
from fmha_runtime.dtypes import FP8

DEVICE = torch.device("cuda")
ROTATED_L2_SIZES = 8
CALLS_PER_GRAPH = 16
OUR_PATIENCE_SECONDS = 8.0
"""We compile nothing, so a longer silence is a hang. Peers may build a kernel on their first call."""
PEER_PATIENCE_SECONDS = 20.0


def describe_setup() -> str:
    """The card, and the versions of the peers."""
    if not torch.cuda.is_available():
        raise RuntimeError("torch sees no GPU, so nothing was measured")
    try:
        fa3 = fa3_module().__name__
    except ImportError as error:
        fa3 = summarize(error)
    fa4, flashinfer = _version("flash-attn-4"), _version("flashinfer-python")
    peers = f"cuDNN {torch.backends.cudnn.version()}; FA3: {fa3}; FA4: {fa4}; FlashInfer: {flashinfer}"
    return f"{torch.cuda.get_device_name()}; torch {torch.__version__}; {peers}"


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def cell_job(suite: str, cell: Cell, contenders: Sequence[Contender], rounds: int) -> Job:
    """Peers go first in `contenders`: the first that is right is the witness for all after it."""
    blank = Row(suite, cell.name, cell.unit, cell.work)
    kind = f"{cell.phase} d{cell.head_dim}" + " causal" * cell.causal + " ragged" * cell.ragged
    compilers = [each for each in contenders if each.compiles and cell.dtype != FP8]
    builds = {each.name: Build(f"{each.name} {kind}", partial(_warm, each, cell)) for each in compilers}
    return Job(blank, f"{suite} {cell.head_dim}", partial(_measure, blank, cell, contenders, rounds), builds)


def _warm(contender: Contender, cell: Cell) -> None:
    """A refusal is reported when the cell is measured."""
    with suppress(Exception):
        contender.prepare(random_inputs(cell, DEVICE))()


def copies_past_l2(cache_bytes: float) -> int:
    """How many such caches to go through, so that no call finds its own in L2."""
    return math.ceil(ROTATED_L2_SIZES * int(torch.cuda.get_device_properties(DEVICE).L2_cache_size) / cache_bytes)


def _rotation(cell: Cell) -> tuple[list[Inputs], int]:
    """Sets of inputs, and how often a timed call goes through them. Decode must not find its cache in L2."""
    torch.manual_seed(0)
    if cell.phase != "decode":
        return [random_inputs(cell, DEVICE)], 1
    copies = copies_past_l2(cell.work)
    return [random_inputs(cell, DEVICE) for _ in range(copies)], math.ceil(CALLS_PER_GRAPH / copies)


def _enter(contender: Contender, sets: list[Inputs], laps: int) -> Call | str:
    """The call to time, or why the contender refuses."""
    try:
        calls = [contender.prepare(inputs) for inputs in sets]
        calls[0]()
    except Exception as error:
        torch.cuda.synchronize()  # A fault, unlike a refusal, is raised again here, and ends this process.
        return summarize(error)
    if sets[0].cell.spaced:
        calls = [partial(_after_a_kernel, torch.ones(4096, device=DEVICE).neg_(), call) for call in calls]
    return timing.captured(calls * laps) if sets[0].cell.phase == "decode" else calls[0]


def _after_a_kernel(scratch: Tensor, call: Call) -> Sequence[Tensor]:
    scratch.neg_()
    return call()


def _judge(result: Result, outputs: Sequence[Tensor], witness: Sequence[Tensor], sample: Sample) -> Result:
    cell = sample.inputs.cell
    needs_witness = cell.phase == "backward" or cell.variant
    errors = {
        "error": None if needs_witness else sample.error(outputs[0]),
        "difference": difference(outputs, witness) if witness else None,
    }
    limit = math.inf if cell.is_hard else TOLERANCE[cell.dtype]
    if wrong := [f"{kind} {size:.2g}" for kind, size in errors.items() if size is not None and not size < limit]:
        return replace(result, note=f"WRONG: {', '.join(wrong)}")
    if needs_witness and not witness and not result.peer:
        return replace(result, note="no peer to check the results against")
    return replace(result, error=errors["error"], difference=errors["difference"])


def _measure(blank: Row, cell: Cell, contenders: Sequence[Contender], rounds: int, watch: Watch) -> Row:
    sets, laps = _rotation(cell)
    sample = Sample.of(sets[0])
    ceiling = timing.read_bandwidth() if cell.phase == "decode" else None
    results: dict[str, Result] = {}
    calls: dict[str, Call] = {}
    witness: Sequence[Tensor] = ()
    for contender in contenders:
        name, result = contender.name, Result(contender.name, contender.peer)
        patience = PATIENCE_SECONDS if cell.variant or contender.compiles else PEER_PATIENCE_SECONDS
        watch.announce(name, patience if contender.peer else OUR_PATIENCE_SECONDS)
        call = watch.lost.get(name) or _enter(contender, sets, laps)
        if isinstance(call, str):
            results[name] = replace(result, note=call)
            continue
        outputs = call()
        torch.cuda.synchronize()
        watch.announce(None)
        results[name] = _judge(result, outputs, witness, sample)
        if not results[name].note:
            calls[name] = call
            witness = witness or [output.clone() for output in outputs]

    burst, rounds = (cell.sustained_seconds, 1) if cell.sustained_seconds else (timing.BURST_SECONDS, rounds)
    clock = timing.wall_seconds if cell.sustained_seconds else timing.device_seconds
    announce = partial(watch.announce, patience=OUR_PATIENCE_SECONDS + 2 * burst)
    for name, seconds in timing.interleave(calls, clock, rounds, burst, announce).items():
        results[name] = replace(results[name], seconds=seconds / (len(sets) * laps))
    return replace(blank, results=tuple(results.values()), ceiling=ceiling)
