"""Multi-head latent attention in decode: head dims 576/512, one KV head, V a view of K."""

from dataclasses import replace

import pytest

from tests.kernels.case import Case
from tests.kernels.checker import cases, check, gpu, memcheck, run

pytestmark = pytest.mark.usefixtures("device")


def mla(len_q, len_k, heads, **options):
    return Case(len_q, len_k, heads, dim=576, value_dim=512, values_in_keys=True, scale=192**-0.5, **options)


@cases(
    memcheck(mla(1, (200, 0, 7), 16, page_size=16)),
    mla(2, (130, 1), 16, page_size=64, causal=True),
    mla((1, 3), (70, 40), 5, page_size=1, causal=True),
    mla(1, 70, 128, page_size=64),
    mla(1, 300, 16, capacity=300, num_splits=3, sinks=(6.0,)),
    gpu(mla(1, (8191, 1, 300, 2048), 16, page_size=64)),
    gpu(mla(2, (3001, 515), 128, page_size=16, causal=True)),
    gpu(mla(1, tuple(range(0, 400, 2)), 16, page_size=32)),
)
def test_mla(case):
    check(case)


def test_nan_in_unused_slots_changes_no_bit():
    case = mla(1, 107, 16, page_size=256)
    assert run(case) == check(replace(case, junk=0.0))
