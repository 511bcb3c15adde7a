"""`q_offsets`: a diagonal of the caller's choice."""

import pytest

from tests.kernels import gradients
from tests.kernels.case import Case
from tests.kernels.checker import cases, check, gpu, memcheck

pytestmark = [pytest.mark.any_card, pytest.mark.usefixtures("device")]

BOTH_PASSES = [
    memcheck(Case(70, (70, 33), heads=1, capacity=70, causal=True, offsets=(0,))),
    Case((70, 9, 20), (140, 30, 5), heads=1, window=(20, 3), offsets=(-10, 25, 400)),
    Case(40, (150, 150), heads=1, dim=256, alibi=True, causal=True, offsets=(200, -38)),
    Case(9, (20, 20), offsets=(-(2**28), 2**28)),
    gpu(Case(700, (900, 333), heads=4, dim=128, capacity=900, window=(200, 0), sinks=(1.0,), offsets=(0, 100))),
]


@cases(*BOTH_PASSES, Case(2, (600, 300), page_size=16, causal=True, offsets=(400, 1000)))
def test_forward(case):
    check(case)


@pytest.mark.ampere
@cases(*BOTH_PASSES)
def test_backward(case):
    gradients.check(case)
