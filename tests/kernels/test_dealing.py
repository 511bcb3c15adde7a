"""Lopsided work: it is cut and shared out by the real lengths, and the results are right."""

from dataclasses import replace

import numpy as np
import pytest

from tests.kernels import gradients
from tests.kernels.arrays import lay_out
from tests.kernels.case import FP8, Case
from tests.kernels.checker import call, cases, check, gpu, memcheck

pytestmark = [pytest.mark.any_card, pytest.mark.usefixtures("device")]

CHUNK = Case((1, 200, 1), (9, 1500, 70), causal=True, page_size=16)


@cases(
    memcheck(CHUNK),
    replace(CHUNK, page_size=None, sinks=(2.0,), unowned=(3, 2)),
    Case(200, (1500, 210), heads=1, capacity=1500, window=(900, 0), alibi=True),
    gpu(Case(200, 1600, heads=1)),
    gpu(Case((33, *[1] * 31), (40000, *[500] * 31), heads=8, kv_heads=2, dim=128, causal=True, page_size=16)),
    gpu(Case((2000, 48, 1, 700), (2000, 30000, 4000, 9000), heads=14, kv_heads=2, dim=128, causal=True)),
    gpu(Case((300,) * 40, tuple(range(2000, 22000, 500)), heads=2, causal=True, capacity=22000)),
    gpu(Case((260, 3), (20000, 70), heads=4, dim=256, causal=True, page_size=64, hints=(130, 900))),
    gpu(Case((260, 3), (20000, 70), heads=4, dim=128, dtype=FP8, causal=True)),
)
def test_a_short_chunk_on_a_long_context(case):
    check(case)


def test_the_chunk_is_cut_along_its_keys():
    arguments, _ = lay_out(CHUNK, CHUNK.sequences())
    workspace = np.zeros(1 << 25, np.float32)
    call(arguments | {"workspace": workspace})
    assert np.count_nonzero(workspace) >= 2 * 200 * CHUNK.heads * CHUNK.dim


@cases(
    memcheck(Case(1, (400, 70), heads=71, capacity=400, sinks=(1.0, 2.0, 3.0))),
    Case(1, 300, heads=134, kv_heads=2, num_splits=2, alibi=True),
    Case(9, 200, heads=13, causal=True),
    Case((3, 0, 20), (200, 9, 900), heads=22, kv_heads=2, causal=True, page_size=16),
    gpu(Case((1,) * 32, 8192, heads=71, page_size=16)),
    gpu(Case(333, 2000, heads=71, dim=128, causal=True)),
)
def test_heads_that_no_slab_divides(case):
    check(case)


@pytest.mark.gpu
def test_one_long_decode_among_thousands():
    check(Case(1, (30000, *[3, 70] * 1100), heads=4, kv_heads=2, page_size=16))


@cases(
    memcheck(Case(200, 420, heads=1, alibi=True, causal=True)),
    Case(70, 600, heads=1, alibi=True, offsets=(300,), capacity=700),
    gpu(Case(3000, 3000, heads=8, dim=128, alibi=True)),
    gpu(Case((1, 900), (9000, 5000), heads=8, dim=256, alibi=True, causal=True, page_size=16, dtype="float16")),
)
def test_alibi_starts_at_the_diagonal(case):
    sequences = case.sequences()
    for sequence in sequences:
        sequence.slopes[:] = 2.0 ** -np.arange(1, case.heads + 1)
    check(case, sequences, exact_scores=True)


@pytest.mark.ampere
@cases(
    memcheck(Case(9, 2200, heads=1)),
    gpu(Case(128, 65536, heads=2, kv_heads=2, dim=128)),
    gpu(Case((70, 200, 0), (30000, 129, 300), heads=2, dim=128, causal=True)),
    gpu(Case(300, 20000, heads=4, window=(9000, 0))),
)
def test_few_queries_add_to_dq_in_several_chains(case):
    problem = gradients.Problem.of(case)
    assert gradients.same_bits(problem.check(deterministic=True), problem.run(deterministic=True))
