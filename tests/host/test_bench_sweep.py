"""The tuning sweep: which kernels a candidate launches, and what is printed."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import fmha_runtime as fmha
from fmha_runtime.commands.bench.cells import SUITES
from fmha_runtime.commands.bench.report import Result, Row
from tests.interpreter.driver import Driver
from tools import sweep

SWEEP = """
[[kernels]]
head_dim = 128
candidates."../up" = {}
grid = { tile_k = [64, 1000] }

[[kernels]]
kind = "fp8_weights"
dtype = "fp8"
head_dim = 256
candidates.twin = { tile_k = 64 }
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    pytest.importorskip("cutlass")
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "sweep.toml").write_text(SWEEP)
    outcome = CliRunner().invoke(sweep.main, ["build", str(folder / "sweep.toml"), str(folder)])
    assert outcome.exit_code == 0, outcome.output
    return SimpleNamespace(folder=folder, output=outcome.output, index=json.loads((folder / sweep.INDEX).read_text()))


def test_impossible_candidates_are_reported_and_left_out(built):
    assert [entry["name"] for entry in built.index] == ["tile_k=64", "twin"]
    assert built.output.count("LEFT OUT") == 2


def test_candidates_take_turns_with_their_own_kernels(built):
    pytest.importorskip("torch")
    candidate = sweep.Candidate("narrow", built.folder / built.index[0]["folder"])
    assert [cell.head_dim for cell in SUITES["forward"] + SUITES["decode"] if candidate.serves(cell)] == [128] * 6
    with Driver(executes=False).installed() as cu:
        q = fmha.DeviceArray.empty((1, 300, 2, 128), "bfloat16")
        inputs = SimpleNamespace(q=q, k=q, v=q, dout=None, options={"num_splits": 1})
        turns = [each.contender("ours").prepare(inputs) for each in (candidate, sweep.Candidate("ours", None))]
        cu.launches.clear()
        for turn in turns * 2:
            turn()
        assert [launch.kernel in candidate.kernels for launch in cu.launches] == [True, False, True, False]


def test_a_twin_is_timed_only_where_the_planner_chooses_it(built):
    pytest.importorskip("torch")
    candidate = sweep.Candidate("twin", built.folder / built.index[1]["folder"])
    assert [cell.head_dim for cell in SUITES["fp8"] if candidate.serves(cell)] == [256] * 6
    with Driver(executes=False).installed() as cu:
        q = fmha.DeviceArray.empty((1, 300, 2, 256), "float8_e4m3fn")
        inputs = SimpleNamespace(q=q, k=q, v=q, dout=None, options={"num_splits": 1})
        candidate.contender("fp8_weights").prepare(inputs)
        assert [(launch.kernel.spec.kind, launch.kernel.tile_k) for launch in cu.launches] == [("fp8_weights", 64)]
        with pytest.raises(RuntimeError, match="chose none"):
            candidate.contender("ours").prepare(inputs)


def test_the_table_puts_the_best_first():
    results = (Result("FA3", True, 2.0), Result("ours", False, 4.0), Result("fast", False, 1.0, error=0.002))
    row = Row("forward", "d128 causal 1k", "TFLOP/s", 400e12, (*results, Result("bad", False, note="WRONG")))
    lines = sweep.table([row, replace(row, cell="d128 full 4k")]).splitlines()
    assert lines[0].split()[:3] == ["d128", "c1k", "f4k"]
    assert lines[1].split() == ["fast", "400", "400", "2.000", "4.000", "0.0020", "-"]
    assert lines[-1] == "bad: WRONG"
