"""Small cells of every kind go through the whole measurement on CPU torch, with stand-ins for the card and for us."""

import importlib
import json
import os
import sys
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner

import fmha_runtime as fmha
from fmha_runtime.commands.bench import command, report, supervisor
from fmha_runtime.commands.bench.cells import SUITES, Cell
from fmha_runtime.commands.reference import Reference

torch = pytest.importorskip("torch")

from fmha_runtime.commands.bench import contenders, host, measure, timing  # noqa: E402
from fmha_runtime.commands.bench.inputs import FP8_DESCALE, random_inputs  # noqa: E402

DENSE = Cell("dense", (32, 32), 4, 2, 16, 16, causal=True, modes=("paged16", "invariant"))
DECODE = replace(DENSE, name="decode", phase="decode", causal=False)
CELLS = [
    DENSE,
    DECODE,
    replace(DENSE, name="packed", lengths=(20, 7), modes=()),
    replace(DENSE, name="window and sinks", window=5, sinks=True),
    replace(DENSE, name="fp8", dtype="float8_e4m3fn", modes=("fp8_weights",)),
    replace(DENSE, name="hard", dtype="float8_e4m3fn", modes=(), is_hard=True, score_offset=45, value_mean=1),
    replace(DECODE, name="skewed", lengths=(64, 3, 17)),
    replace(DECODE, name="spaced", spaced=True),
    replace(DECODE, name="mla", kv_heads=1, value_dim=8, values_in_keys=True),
    replace(DENSE, name="backward", phase="backward", modes=("deterministic",)),
]


def attention(q, k, v, *, causal, window=(None, None), sinks=None, return_lse=False, **options):
    """`fmha.attention` by way of the reference."""
    q, k, v = (x.double() * options.get("q_descale", torch.ones(1, 1))[0, 0] for x in (q, k, v))
    if "page_table" in options:
        k, v = (pool[options["page_table"]].flatten(1, 2) for pool in (k, v))
    if packed := "cu_seqlens_q" in options:
        q, k, v = (x.split(options["cu_seqlens_q"].diff().tolist()) for x in (q, k, v))
    lengths = options.get("seqlens_k", [None] * len(q))
    outs = [Reference(causal, window, sinks=sinks).attend(q[i], k[i][:n], v[i][:n])[0] for i, n in enumerate(lengths)]
    out = torch.from_numpy((np.concatenate if packed else np.stack)(outs)).bfloat16()
    return (out, None) if return_lse else out


def attention_backward(dout, q, k, v, out, lse, *, causal, deterministic=False):
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    by_head = [x.transpose(1, 2) for x in leaves]
    out = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=causal, enable_gqa=True)
    dq, dk, dv = (x.bfloat16() for x in torch.autograd.grad(out.transpose(1, 2), leaves, dout.double()))
    return SimpleNamespace(dq=dq, dk=dk, dv=dv)


class WallClockEvent:
    def __init__(self, enable_timing):
        self.synchronize, self.query = lambda: None, lambda: False

    def record(self):
        self.time = time.perf_counter()

    def elapsed_time(self, later):
        return 1000 * (later.time - self.time)


@pytest.fixture(autouse=True)
def no_card(monkeypatch):
    monkeypatch.setattr(fmha, "attention", attention, raising=False)
    monkeypatch.setattr(fmha, "attention_backward", attention_backward, raising=False)
    monkeypatch.setattr(measure, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "Event", WallClockEvent)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(L2_cache_size=1024))
    monkeypatch.setattr(timing, "BURST_SECONDS", 1e-4)
    monkeypatch.setattr(timing, "captured", lambda calls: lambda: next(iter([call() for call in calls])))
    monkeypatch.setattr(timing, "read_bandwidth", lambda: 1e9)
    monkeypatch.setattr(supervisor, "supervise", lambda jobs, setup: map(run, jobs))


def run(job):
    return job.run(supervisor.Watch(lambda message: None, {}))


def measured(cell):
    lineup = contenders.peers_for(cell, ["cudnn", "fa2", "fa3", "fa4"]) + contenders.modes_for(cell)
    return {result.name: result for result in run(measure.cell_job("suite", cell, lineup, rounds=2)).results}


@pytest.mark.parametrize("cell", CELLS, ids=lambda cell: cell.name)
def test_right_results_are_timed_and_refusals_are_noted(cell):
    results = measured(cell)
    for name in ("ours", *cell.modes):
        assert results[name].seconds > 0, results[name].note
        assert (results[name].difference if cell.phase == "backward" else results[name].error) < 0.01
    assert results["cuDNN"].seconds is None
    assert results["cuDNN"].note


STAND_IN = """
import torch

def flash_attn_func(q, k, v, causal, window_size, learnable_sink, num_splits):
    by_head = (x.transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2), None
"""


@pytest.mark.parametrize("cell", [DENSE, DECODE, CELLS[-1]], ids=lambda cell: cell.name)
def test_flash_attention_4_joins_once_it_can_be_imported(monkeypatch, tmp_path, cell):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "flash_attn").mkdir()
    with mock.patch.dict(sys.modules), mock.patch.dict(os.environ):
        sys.modules.pop("flash_attn", None)
        assert measured(cell)["FA4"].note == "not installed"
        (tmp_path / "flash_attn" / "cute.py").write_text(STAND_IN)
        importlib.invalidate_caches()
        assert measured(cell)["FA4"].seconds > 0
        assert list(measure.cell_job("suite", cell, contenders.peers_for(cell, ["fa2", "fa4"]), 1).builds) == ["FA4"]


def test_a_hard_cell_has_the_offsets_that_it_names():
    for cell in SUITES["fp8-error"]:
        inputs = random_inputs(replace(cell, lengths=(256,)), measure.DEVICE)
        q, k, v = (x[0, :, 0].float() * FP8_DESCALE for x in (inputs.q, inputs.k, inputs.v))
        assert float((q @ k.T).mean()) / 16 == pytest.approx(cell.score_offset, abs=1.6)
        assert float(v.mean()) == pytest.approx(cell.value_mean, abs=0.02)


@pytest.mark.parametrize("junk", [0.0, float("nan")])
def test_one_wrong_token_outside_the_sample_forfeits_the_cell(monkeypatch, junk):
    def faulty(*operands, **options):
        out = attention(*operands, **options)
        out[1, 30, 3] = junk
        return out

    monkeypatch.setattr(fmha, "attention", faulty)
    results = measured(DENSE)
    assert results["FA2"].seconds > 0
    assert results["ours"].seconds is None
    assert results["ours"].note.startswith("WRONG: difference")


@pytest.mark.parametrize(("gain", "is_timed"), [(2.0, True), (float("nan"), False), (float("inf"), False)])
def test_a_hard_cell_shows_any_finite_error(monkeypatch, gain, is_timed):
    monkeypatch.setattr(fmha, "attention", lambda *operands, **options: attention(*operands, **options) * gain)
    ours = measured(replace(DENSE, is_hard=True))["ours"]
    assert (ours.seconds is not None, ours.note.startswith("WRONG")) == (is_timed, not is_timed)
    assert ours.error == (pytest.approx(1, abs=0.01) if is_timed else None)


def test_with_no_peer_the_reference_judges(monkeypatch):
    monkeypatch.setattr(fmha, "attention", lambda q, k, v, **options: attention(q, k, v, causal=True))
    assert measured(replace(DENSE, window=5, sinks=True))["ours"].note.startswith("WRONG: error")


@pytest.mark.parametrize(("cost_on_host", "calls"), [(1, 50), (30, 4), (500, 1)])
def test_a_slow_host_shortens_a_burst_and_leaves_its_figure(monkeypatch, cost_on_host, calls):
    now = SimpleNamespace(host=0, card=100, calls=0)  # in ms; the card's lead is the head start

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.time = now.card

        def query(self):
            return self.time <= now.host

        def elapsed_time(self, later):
            return later.time - self.time

    def call():
        now.card = max(now.card, now.host) + 2
        now.host += cost_on_host
        now.calls += 1

    monkeypatch.setattr(torch.cuda, "Event", Event)
    assert timing.device_seconds(call, 50) == pytest.approx(0.002)
    assert now.calls == calls


def test_the_command_prints_and_saves_the_chosen_cells(monkeypatch, tmp_path):
    monkeypatch.setitem(SUITES, "decode", CELLS)
    outcome = CliRunner().invoke(command, ["decode", "--cells", "dense|decode", "--json", str(tmp_path / "out.json")])
    assert outcome.exit_code == 0, outcome.output
    assert "ours / fastest peer: " in outcome.output
    assert "paged16 / ours: " in outcome.output
    assert [row["cell"] for row in json.loads((tmp_path / "out.json").read_text())] == ["dense", "decode"]


@pytest.mark.parametrize("arguments", [["--cells", "("], ["--cells", "no such"], ["--json", "/no/such/x"], ["fast"]])
def test_a_bad_request_is_refused_before_any_work(arguments):
    assert CliRunner().invoke(command, arguments).exit_code == 2


def test_the_host_suite_reports_each_side_alone(monkeypatch):
    """Here SDPA runs on the CPU, one new process does nothing, and the other dies."""
    idle = host._NEW_PROCESS.format(imports="", allocate="None", settle="", attend="")
    monkeypatch.setattr(host, "_process_source", {"SDPA": "exit('no card')", "ours": idle}.get)
    monkeypatch.setattr(fmha, "attention", lambda q, k, v, **options: q)
    monkeypatch.setattr(host, "NEW_SHAPES", 5)
    monkeypatch.setattr(fmha, "plan", lambda **arguments: SimpleNamespace(run=lambda q, k, v, out, stream: None))
    monkeypatch.setattr(host, "_bare_launch", lambda: 1 / 0)
    rows = {row.cell: row for row in map(run, host.jobs("host", ["cudnn"], rounds=1))}
    assert rows["torch call"].speedup("ours") > 0
    assert [bool(result.seconds) for result in rows["Plan.run"].results] == [False, True, True]
    assert report.format_notes(rows["first result in all"]) == ["SDPA: no card"]
    assert rows["first result in all"].results[1].seconds > 0
