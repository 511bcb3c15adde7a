"""Short sequences get smaller tiles, and tiny ones the blocks of a warp or two."""

from dataclasses import replace

import numpy as np
import pytest

import fmha_runtime as fmha
from tests.cards import changed
from tests.kernels import gradients, test_corrupt
from tests.kernels.case import Case
from tests.kernels.checker import cases, check, memcheck, run, verify
from tests.kernels.test_specializations import launched, many_heads  # noqa: F401 (a fixture)

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("device")]

TINY = [
    memcheck(Case((16, 16), 16, heads=1)),
    memcheck(Case((32, 0, 17, 1), (17, 5, 32, 0), heads=1, dim=72, value_dim=40, causal=True, unowned=(2, 3))),
    Case((5, 5), 31, heads=6, kv_heads=2, dim=128, dtype="float16", sinks=(1.0, -2.0), storage="by_head"),
    Case(32, 32, heads=1, dim=8, window=(3, 2), storage="sliced"),
    Case((20, 3), (9, 30), heads=1, capacity=32, unused=2, chunk=7),
    Case(1, (30, 2), heads=20, capacity=32),
]


@pytest.mark.parametrize(
    ("tokens", "dim", "tile"),
    [(77, 64, (128, 112)), (128, 64, (128, 128)), (128, 32, (128, 128)), (197, 64, (128, 112)), (150, 64, (192, 80))],
)
def test_the_smallest_tiles_of_which_it_takes_no_more(launched, tokens, dim, tile):  # noqa: F811
    with changed(preferred_family=None):
        check(Case(tokens, tokens, heads=1, dim=dim))
    assert [(kernel.tile_q, kernel.tile_k) for kernel in launched] == [tile]


@cases(*TINY, Case(9, 9, dtype="float16"), Case(9, 9, dim=128))
def test_tiny_sequences_in_both_passes(launched, case):  # noqa: F811
    check(many_heads(case))
    problem = gradients.Problem.of(many_heads(case), dlse=True)
    problem.verify(problem.run(), with_slack=True)
    assert {"tiny", "backward_tiny"} <= {kernel.spec.kind for kernel in launched}


def test_a_tiny_sequences_nan_stays_in_it():
    case = many_heads(Case((16, 16, 16), 16, heads=1))
    sequences = case.sequences()
    sequences[1].v[:] = np.nan
    answers = run(case, sequences)
    assert np.isnan(answers[1].out.astype(np.float32)).all()
    verify(case, sequences[::2], answers[::2])


def test_a_corrupt_length_among_tiny_sequences():
    test_corrupt.expect(many_heads(Case(9, (20, 7), capacity=20)), test_corrupt.setting("seqlens_k", 0, 21), {0})


def test_hints_that_call_long_sequences_tiny_change_no_result(launched):  # noqa: F811
    case = many_heads(Case((50, 3), (70, 3), heads=1, causal=True, hints=(4, 4)))
    check(case)
    gradients.check(case)
    assert {"tiny", "backward_tiny"} <= {kernel.spec.kind for kernel in launched}


def test_tiny_gradients_are_reproducible():
    problem = gradients.Problem.of(many_heads(Case(32, 32, heads=1)))
    assert gradients.same_bits(problem.run(deterministic=True), problem.run(deterministic=True))


@pytest.mark.parametrize("change", [{"batch_invariant": True}, {"page_size": 64}, {"softcap": 3.0}], ids=str)
def test_what_the_tiny_kernels_leave_to_others(launched, change):  # noqa: F811
    check(replace(many_heads(Case(9, 9, heads=4)), **change))
    assert "tiny" not in {kernel.spec.kind for kernel in launched}


def test_the_workspace_shrinks_with_the_sequences():
    q = fmha.DeviceArray.empty((256, 16, 8, 64), "bfloat16")
    lse = fmha.DeviceArray.empty((256, 8, 16), "float32")
    assert fmha.plan_backward(q, q, q, q, q, lse).workspace_bytes < 2.2 * (2 * np.prod(q.shape))
