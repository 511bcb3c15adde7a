"""Keys and values in a pool of pages."""

from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.arrays import lay_out
from tests.kernels.case import FP8, Case
from tests.kernels.checker import call, cases, check, gpu, memcheck, run, split, verify

pytestmark = [pytest.mark.any_card, pytest.mark.usefixtures("device")]

PAGE_SIZES = (1, 3, 4, 8, 16, 24, 48, 64, 100, 128, 144, 1024)


@cases(
    *(Case(1, (150, 7), heads=4, kv_heads=2, page_size=size) for size in PAGE_SIZES),
    *(Case(70, 150, heads=1, dim=128, causal=True, page_size=size) for size in PAGE_SIZES),
    *(
        gpu(Case((300, 1, 129), (1031, 2053, 129), heads=4, kv_heads=2, dim=dim, causal=True, page_size=size))
        for dim in (64, 128, 256)
        for size in (1, 3, 8, 16, 48, 128, 528)
    ),
)
def test_page_sizes(case):
    check(case)


@pytest.mark.parametrize("storage", ["by_head", "fused", "sliced"])
@cases(
    Case(1, (150, 16), heads=4, kv_heads=2, page_size=16),
    Case(70, 90, heads=2, kv_heads=2, causal=True, page_size=16),
    Case(2, 37, heads=2, kv_heads=2, page_size=1),
)
def test_memory_orders_of_the_pool(case, storage):
    check(replace(case, storage=storage))


@cases(
    memcheck(Case((70, 1, 0, 3), (141, 64, 9, 0), causal=True, page_size=16)),
    memcheck(Case(1, (33, 0, 130), dim=128, page_size=2)),
    memcheck(Case((70, 1), (400, 140), heads=1, dim=128, dtype=FP8, causal=True, page_size=3)),
    gpu(Case((700, 1), (3000, 5000), heads=8, kv_heads=2, dim=256, dtype=FP8, causal=True, page_size=1)),
    Case(70, 400, heads=1, window=(50, 0), sinks=(1.0,), page_size=16),
    Case(70, 170, heads=1, dim=256, softcap=5.0, alibi=True, dtype="float16", page_size=32),
    Case(70, 170, heads=1, dim=192, value_dim=128, page_size=16),
    Case(3, (170, 20), dim=72, page_size=16),
    memcheck(Case(70, 170, heads=1, dim=136, value_dim=72, window=(50, 0), page_size=1)),
    Case(1, (128, 64), capacity=128, page_size=64),
    Case(70, 128, heads=1, capacity=128, page_size=16),
)
def test_options_over_pages(case):
    check(case)


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@cases(
    Case(1, 107, heads=4, dim=128, page_size=256),
    Case(70, 107, heads=1, page_size=16),
    gpu(Case(1, 107, heads=32, kv_heads=8, dim=128, page_size=256)),
)
def test_junk_in_unused_slots_changes_no_bit(case, junk):
    assert run(replace(case, junk=junk)) == check(replace(case, junk=0.0))


@pytest.mark.parametrize("len_q", [1, 40])
def test_sequences_that_share_their_first_pages(len_q):
    case = Case(len_q, (70, 90), causal=True, page_size=16)
    first, second = sequences = case.sequences()
    second.k[:48], second.v[:48] = first.k[:48], first.v[:48]
    arguments, places = lay_out(case, sequences)
    table = arguments["page_table"]
    arguments["k"][table[1, :3]] = arguments["v"][table[1, :3]] = np.nan
    table[1, :3] = table[0, :3]
    verify(case, sequences, split(*call(arguments), places))
