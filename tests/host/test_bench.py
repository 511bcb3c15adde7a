"""The benchmark's arithmetic, reports and supervision, none of which needs torch."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import pytest

from fmha_runtime.commands.bench import report, serving_cells, supervisor
from fmha_runtime.commands.bench.cells import SUITES
from fmha_runtime.commands.bench.report import Result, Row
from fmha_runtime.commands.bench.supervisor import Build, Job, SetupError, supervise


def cell(suite, name):
    return next(cell for cell in SUITES[suite] if cell.name == name)


def row(name, ours, **peers):
    results = [Result(peer, True, seconds, note="" if seconds else "refused") for peer, seconds in peers.items()]
    return Row("forward", name, "TFLOP/s", 1e12, (*results, Result("ours", False, ours)))


def test_work():
    assert cell("forward", "d128 full 4k").work == 4 * 8 * 16 * 4096**2 * 128
    assert cell("forward", "d128 causal 4k").work == cell("forward", "d128 full 4k").work / 2
    assert cell("backward", "d64 full 1k").work == 2.5 * cell("forward", "d64 full 1k").work
    assert cell("models", "64/8 d64 window sinks").work == pytest.approx(4 * 32768 * 64 * 128 * 64, rel=0.01)
    assert cell("decode", "decode 1x8k").work == 32 * 2**20
    assert cell("mla", "mla 128x4k").work == 128 * 4096 * 576 * 2


def test_serving_cells_and_their_work():
    token, pair, mla_pair = 8 * 256 * 2, 32 * 4 * 128, 128 * 2 * (576 + 512)
    chunk = sum(range(8192 - 2047, 8193))
    assert len(serving_cells.CELLS) == 19
    assert {cell.name: (cell.unit, cell.work, cell.page_size) for cell in serving_cells.CELLS} == {
        "decode 1x8k": ("TB/s", 32 * 2**20, 16),
        "decode 16x4k": ("TB/s", 256 * 2**20, 16),
        "decode 64x8k": ("TB/s", 2 * 2**30, 16),
        "decode 256x1k": ("TB/s", 2**30, 16),
        "decode 32x4k 8/1": ("TB/s", 64 * 2**20, 16),
        "decode 64x4k page1": ("TB/s", 2**30, 1),
        "decode 64x4k q4": ("TB/s", 2**30, 16),
        "prefill 8x2k": ("TFLOP/s", 8 * 1024 * 2049 * pair, 16),
        "prefill 8x2k page1": ("TFLOP/s", 8 * 1024 * 2049 * pair, 1),
        "prefill 64x200": ("TFLOP/s", 64 * 100 * 201 * pair, 16),
        "prefill 128 on 64k": ("TFLOP/s", sum(range(65536 - 127, 65537)) * pair, 16),
        "prefill mixed": ("TFLOP/s", (chunk + 63 * 4096) * pair, 16),
        "fp8 decode 64x8k": ("TB/s", 2**30, 16),
        "fp8 chunks 4x8k": ("TFLOP/s", 4 * chunk * pair, 16),
        "invariant 1x32k": ("TB/s", 32768 * token, 16),
        "invariant 8x8k": ("TB/s", 8 * 8192 * token, 16),
        "mla h16": ("TB/s", 64 * 8192 * 576 * 2, 64),
        "mla h128": ("TFLOP/s", 64 * 8192 * mla_pair, 64),
        "mla h128 q2": ("TFLOP/s", 64 * (8191 + 8192) * mla_pair, 64),
    }
    for cell in serving_cells.CELLS:
        assert cell.batch_invariant == cell.name.startswith("invariant")
        assert (cell.cache_dtype == "float8_e4m3fn") == cell.name.startswith("fp8")
        assert cell.is_decode != cell.name.startswith(("prefill", "fp8 chunks"))


def test_ratios_are_to_the_fastest_peer_that_ran():
    rows = [row("a", 1.0, x=2.0, y=4.0), row("b", 2.0, x=None, y=0.25), row("c", 1.0, x=None), row("d", None, x=1.0)]
    assert [each.speedup("ours") for each in rows] == [2.0, 0.125, None, None]
    assert report.summary(rows) == "ours / fastest peer: 0.500 over 2 of 4 cells, worst 0.125 (b)"
    assert report.format_row(rows[1]).endswith("x -  y 4.00  ours 0.500 (0.125x)")
    assert report.format_notes(rows[1]) == ["x: refused"]


def test_json_keeps_everything(tmp_path):
    rows = [row("a", 1.0, x=2.0, y=None), Row("host", "import", "ms", note="failed")]
    report.write_json(rows, tmp_path / "bench.json")
    saved = json.loads((tmp_path / "bench.json").read_text())
    assert [each.pop("speedup") for each in saved] == [2.0, None]
    assert [Row(**each | {"results": tuple(Result(**x) for x in each["results"])}) for each in saved] == rows


def test_help_imports_no_torch():
    script = "import sys; from fmha_runtime.commands.bench import command; command(['--help'], standalone_mode=False)"
    subprocess.run([sys.executable, "-c", f"{script}; sys.exit('torch' in sys.modules)"], check=True)


def fail(_=None):
    raise RuntimeError("out of luck\nand more lines")


def contest(blank, trouble, watch):
    results = []
    for name in ("steady", "shaky"):
        watch.announce(name, 0.3 if name == "shaky" and trouble and name not in watch.lost else 60)
        if name == "shaky" and trouble and name not in watch.lost:
            trouble()
        results.append(Result(name, False, note=watch.lost.get(name, "")))
    return replace(blank, results=tuple(results))


def job(name, family, trouble=None):
    blank = Row("suite", name, "us")
    return Job(blank, family, partial(contest, blank, trouble))


@pytest.mark.parametrize(
    "trouble", [fail, partial(os._exit, 1), partial(time.sleep, 60)], ids=["error", "death", "hang"]
)
def test_a_lost_contender_costs_only_its_own_family(trouble):
    jobs = [job("before", "x"), job("during", "x", trouble), job("after", "x"), job("elsewhere", "y")]
    rows = list(supervise(jobs, lambda: "a card"))
    assert [(row.cell, row.setup) for row in rows] == [(job.blank.cell, "a card") for job in jobs]
    assert not any(row.results[0].note for row in rows)
    assert [row.results[1].note.startswith("LOST in during") for row in rows] == [False, True, True, False]


def test_an_error_that_is_no_contenders_is_reported_in_its_row():
    rows = list(supervise([replace(job("first", "x"), run=fail), job("second", "x")], lambda: "a card"))
    assert [row.note for row in rows] == ["failed: out of luck", ""]


def test_builds_run_side_by_side_and_once_for_each_name():
    meeting = multiprocessing.get_context("fork").Barrier(2)
    meet = partial(meeting.wait, 20)
    builds = [Build("a", meet), Build("b", meet), Build("a", fail)]
    jobs = [replace(job(str(i), str(i)), builds={"shaky": build}) for i, build in enumerate(builds)]
    assert [row.results[1].note for row in supervise(jobs, lambda: "a card")] == ["", "", ""]


@pytest.mark.parametrize(
    ("trouble", "note"), [(fail, "out of luck"), (partial(os._exit, 1), "died"), (partial(time.sleep, 60), "hung")]
)
def test_a_failed_build_costs_only_the_contender_that_needs_it(monkeypatch, trouble, note):
    monkeypatch.setattr(supervisor, "BUILD_PATIENCE_SECONDS", 0.1 if note == "hung" else 60)
    jobs = [replace(job("needs it", "x"), builds={"shaky": Build("module", trouble)}), job("does not", "y")]
    (steady, shaky), others = ([result.note for result in row.results] for row in supervise(jobs, lambda: "a card"))
    assert shaky.startswith("LOST in building module: ")
    assert note in shaky
    assert [steady, *others] == ["", "", ""]


def test_a_failed_setup_ends_the_run():
    with pytest.raises(SetupError, match="out of luck"):
        list(supervise([job("first", "x")], fail))
