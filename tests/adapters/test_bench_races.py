"""Small cells of the suites that race whole calls, with our real kernels. The clocks are stood in for."""

import sys
from dataclasses import replace

import pytest

pytest.importorskip("torch")

import torch

from fmha_runtime.commands.bench import (
    PEERS,
    llama,
    lopsided,
    masks,
    measure,
    serving,
    shapes,
    supervisor,
    timing,
    vllm,
)
from fmha_runtime.commands.bench.race import Entrant, race
from fmha_runtime.commands.bench.report import Row
from fmha_runtime.commands.bench.serving_cells import FP8, ServingCell
from fmha_runtime.commands.bench.serving_peers import BackEnd

WATCH = supervisor.Watch(lambda message: None, {})


@pytest.fixture(autouse=True)
def no_clock(torch_device, monkeypatch):
    monkeypatch.setattr(measure, "DEVICE", torch.device(torch_device))
    monkeypatch.setattr(timing, "interleave", lambda calls, *others: dict.fromkeys(calls, 1.0))
    if torch_device == "cpu":
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
        monkeypatch.setattr(timing, "captured", lambda calls: calls[0])


def notes(jobs):
    return [{result.name: result.note for result in job.run(WATCH).results} for job in jobs]


def test_a_wrong_or_refusing_entrant_gets_no_time():
    def entrant(name, value):
        return Entrant(name, lambda: lambda: [torch.ones(2, 1, 8) * (1 / value)], arrange=list)

    row = race(Row("suite", "cell", "us"), [entrant("a", 1), entrant("b", 2), entrant("c", 0)], WATCH, None, 1)
    assert [(x.seconds, x.note) for x in row.results] == [
        (1, ""),
        (None, "WRONG: difference 0.5"),
        (None, "division by zero"),
    ]


def test_shapes_agree_with_sdpa(monkeypatch):
    monkeypatch.setattr(shapes, "SHAPES", [shapes.Shape("small", 1, 20, 2, 64, causal=True, kv_heads=1)])
    assert notes(shapes.jobs("shapes", ["fa2"], 1)) == [{"FA2": "", "ours": ""}] * 2


@pytest.mark.parametrize("index", [0, 4, 7])
def test_masks_agree_with_sdpa(monkeypatch, index):
    cell = masks.CELLS[index]
    small = replace(cell.shape, batch=2, queries=20, heads=1)
    monkeypatch.setattr(masks, "CELLS", [replace(cell, shape=small)])
    monkeypatch.setattr(shapes, "BACK_ENDS", {"math": shapes.SDPBackend.MATH})
    assert notes(masks.jobs("masks", ["math"], 1)) == [{"math": "", "ours": ""}] * 2


@pytest.mark.parametrize("is_paged", [True, False])
def test_work_cut_by_hand_is_the_same_work(monkeypatch, is_paged):
    monkeypatch.setattr(
        lopsided, "BATCHES", [lopsided.Batch("small", [(1, 20), (3, 40), (1, 9)], (65, 1, 64), is_paged)]
    )
    (found,) = notes(lopsided.jobs("lopsided", [], 1)[:1])
    assert found == dict.fromkeys(["in two", "by kind", "by kind and heads", "ours"], "")


def test_a_llamas_steps_agree_with_sdpa(monkeypatch):
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 50}
    monkeypatch.setattr(llama, "CONFIG", small | {"num_attention_heads": 1, "num_key_value_heads": 1})
    monkeypatch.setattr(
        llama, "CELLS", {"decode": lambda: llama._decode(2, 8, True), "train": lambda: llama._train(2, 8, True)}
    )
    llama._model.cache_clear()
    assert notes(llama.jobs("end-to-end", ["fa2"], 1)) == [{"sdpa": "", "ours": ""}] * 2
    llama._model.cache_clear()


def test_both_engines_get_the_same_new_prompts_and_the_first_turn_does_not_count(monkeypatch):
    class Engine:
        def __init__(self, *times):
            self.times, self.prompts = list(times), []

        def seconds(self, prompts, new_tokens):
            self.prompts.append(str(prompts))
            return self.times.pop(0)

    engines = {"FA3": Engine(1, 4, 4), "ours": Engine(99, 2, 2)}
    monkeypatch.setattr(vllm, "_engines", lambda names: engines)
    monkeypatch.setattr(vllm, "LOADS", [vllm.Load("small", (5, 3), 4)])
    row = vllm.jobs("vllm", ["fa3"], 2)[0].run(WATCH)
    assert (row.speedup("ours"), row.figure(2)) == (2, 8)
    assert engines["ours"].prompts == engines["FA3"].prompts
    assert len(set(engines["ours"].prompts)) == 3


DECODE = ServingCell("decode", "TB/s", ((2, 20), (2, 35)), heads=2, kv_heads=1)
SERVING_CELLS = [
    replace(DECODE, name="mixed", unit="TFLOP/s", sequences=((9, 20), (1, 7)), page_size=1, batch_invariant=True),
    replace(DECODE, name="fp8", cache_dtype=FP8),
    replace(DECODE, name="mla", sequences=((2, 70),), head_dim=576, value_dim=512, page_size=64, is_mla=True),
]


def plain_attention(step, gain=1.0):
    """A peer that finds each sequence's pages as FlashInfer does, with no table."""
    cell = step.cell

    def attend(layer, out):
        parts = layer.q.split(cell.queries), out.split(cell.queries), step.pages.split(cell.pages), cell.keys
        for q, rows, pages, keys in zip(*parts, strict=True):
            k, v = (pool.float()[pages].flatten(0, 2)[:keys] for pool in (layer.k, layer.v))
            scores = q.float().transpose(0, 1) @ k.T * step.k_descale * cell.head_dim**-0.5
            is_hidden = torch.ones_like(scores, dtype=torch.bool).triu(keys - len(q) + 1)
            weights = scores.masked_fill(is_hidden, -torch.inf).softmax(-1)
            rows.copy_((weights @ v).transpose(0, 1) * step.v_descale * gain)

    return attend


def serve(monkeypatch, cell, **plans):
    """The notes of one cell's race: against FlashInfer, which is hidden, and against `plans`."""
    others = [BackEnd(name, plan, lambda cell: "", str) for name, plan in plans.items()]
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    monkeypatch.setattr(serving, "BACK_ENDS", [*serving.BACK_ENDS, *others])
    monkeypatch.setattr(serving, "CELLS", [cell])
    monkeypatch.setattr(serving.gc, "collect", lambda: 0)  # Slow in a process that has run many tests.
    monkeypatch.setattr(measure, "copies_past_l2", lambda cache_bytes: 2)
    monkeypatch.setattr(timing, "read_bandwidth", lambda: 1e9)
    (found,) = notes(serving.jobs("serving", [*PEERS, *plans], 1))
    return found


@pytest.mark.parametrize("cell", SERVING_CELLS, ids=lambda cell: cell.name)
def test_serving_steps_agree_with_plain_attention(monkeypatch, cell):
    found = serve(monkeypatch, cell, right=plain_attention, wrong=lambda step: plain_attention(step, gain=1.2))
    assert (found.pop("ours"), found.pop("right")) == ("", "")
    assert found.pop("wrong").startswith("WRONG: difference")
    assert "flashinfer" in found["FI-fa2"]
    assert [name for name, note in found.items() if note] == ["FI-fa2", "FI-fa3", "FI-xqa", "FI-batch"]


def test_a_wrong_serving_step_of_ours_is_not_held_against_the_peers(monkeypatch):
    monkeypatch.setattr(serving, "_plan_ours", lambda step: plain_attention(step, gain=1.2))
    found = serve(monkeypatch, DECODE, right=plain_attention)
    assert (found["ours"], found["right"]) == ("WRONG: error 0.2", "")
