"""The top-left diagonal, chunks, used query lengths and head dims over 256, in both passes."""

import numpy as np
import pytest

from tests.kernels import gradients
from tests.kernels.arrays import lay_out
from tests.kernels.case import FP8, Case
from tests.kernels.checker import call, cases, check, gpu, hopper, memcheck, split

SHARED = [
    Case(150, 40, top_left=True, causal=True),
    Case((3, 70), (200, 90), top_left=True, window=(20, None)),
    memcheck(Case(200, 300, heads=1, chunk=70, causal=True)),
    Case((150, 9), (100, 300), chunk=128, dim=128),
    Case(140, 140, heads=1, chunk=1, dim=256),
    Case((30, 30), (90, 200), capacity=200, chunk=33, window=(10, 5), offsets=(-7, 150), alibi=True),
    memcheck(Case((70, 0, 3), 90, unused=130, heads=1, causal=True)),
    Case((5, 66), (40, 70), unused=2, packed=True, unowned=(1, 2), dim=256, sinks=(1.0,)),
    gpu(Case((3000, 777), (3000, 2000), chunk=512, causal=True, unused=100, dim=128)),
]
WIDE = [
    memcheck(Case(70, 100, dim=512, causal=True)),
    Case((3, 40), (50, 9), dim=320, value_dim=256, dtype="float16", softcap=3.0),
    Case(33, 70, dim=64, value_dim=504, storage="sliced"),
    gpu(Case(1024, 1024, heads=4, kv_heads=2, dim=512)),
]


@pytest.mark.any_card
@cases(
    *SHARED,
    Case((1, 2), (700, 90), page_size=16, chunk=256, causal=True),
    Case((1, 0, 2), (1300, 50, 90), capacity=1300, unused=1),
    hopper(Case(1, 300, page_size=16, chunk=128, causal=True, kv_dtype=FP8)),
    hopper(Case(2, 300, dim=576, value_dim=512, values_in_keys=True, chunk=100, causal=True)),
)
def test_forward(device, case):
    check(case)


@cases(*WIDE, Case((1, 2), (500, 40), dim=512, page_size=16), Case((1, 150), (400, 200), dim=512, page_size=1, heads=1))
def test_wide_heads(device, case):
    check(case)


@pytest.mark.ampere
@cases(*SHARED, *WIDE)
def test_backward(device, case):
    gradients.check(case)


@pytest.mark.any_card
def test_unused_rows_are_blank_in_results_that_we_allocate(device):
    case = Case((5, 2), 9, unused=3)
    out, lse = call(lay_out(case, case.sequences())[0] | {"out": None, "lse": None})
    assert not np.float32(out[0, 5:]).any() and not np.float32(out[1, 2:]).any()
    assert np.isneginf(lse[1, :, 2:]).all() and np.isfinite(lse[1, :, :2]).all()


@pytest.mark.any_card
@pytest.mark.parametrize("length", [-1, 9])
def test_a_corrupt_count_of_queries_spoils_its_own_sequence(device, length):
    case = Case((5, 2), 9, unused=3)
    arguments, places = lay_out(case, case.sequences())
    arguments["seqlens_q"][1] = length
    out, lse = call(arguments)
    assert np.isnan(np.float32(out[1])).all()
    assert split(out, lse, places)[0] == check(case)[0]
