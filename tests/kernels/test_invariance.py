"""With `batch_invariant`, a token's bits depend on its own query, keys and values alone."""

from dataclasses import replace

import numpy as np
import pytest

from fmha_runtime.api import cache
from fmha_runtime.recipes import dealing
from tests.kernels.arrays import lay_out
from tests.kernels.case import FP8, Case
from tests.kernels.checker import Answer, call, cases, check, gpu, hopper, memcheck, run, split
from tests.kernels.test_mla import mla

pytestmark = pytest.mark.usefixtures("device")

SKEWED = (9000, *range(3, 403, 10))


@pytest.fixture
def short_stretches(monkeypatch):
    """So that a few hundred keys have several."""
    monkeypatch.setattr(dealing, "STRETCH_KEYS", 128)
    cache.forget()
    yield
    cache.forget()


@cases(
    Case(1, (700, 5, 130, 260), heads=4, capacity=700),
    Case((1, 70, 3), (520, 90, 300), causal=True, page_size=16),
    gpu(Case((70, 1, 1), (140, 1, 1), causal=True, gain=4)),
    gpu(Case(1, (32768, *[1] * 63), heads=32, kv_heads=8, dim=128, page_size=16)),
    gpu(Case(1, (5000,) * 140, heads=8, kv_heads=2, page_size=16)),
    gpu(Case((5000, *[1] * 63), (5000, *[1] * 63), heads=32, kv_heads=8, dim=128, causal=True)),
    gpu(Case((1, 700, *[2] * 39), SKEWED, heads=8, kv_heads=2, dim=128, causal=True, page_size=16, gain=4)),
)
def test_batch_mates_change_no_bit(case):
    case = replace(case, batch_invariant=True)
    sequences = case.sequences()
    together = check(case, sequences)
    assert run(case, sequences[:1]) == together[:1]
    assert run(case, sequences[::-1]) == together[::-1]


def expect_the_same_in_chunks(case, ways):
    """Each way is a range of the queries, and a change to the call that computes just those."""
    case = replace(case, causal=True, batch_invariant=True)
    (whole,) = sequences = case.sequences()
    (expected,) = check(case, sequences)
    for start, end, change in ways:
        keys = len(whole.k) - len(whole.q) + end
        picks = None if whole.picks is None else np.where(whole.picks < keys, whole.picks, -1)[start:end]
        chunk = replace(whole, q=whole.q[start:end], k=whole.k[:keys], v=whole.v[:keys], picks=picks)
        found = run(replace(case, **change), [chunk])
        assert found == [Answer(expected.out[start:end], expected.lse[:, start:end])], (start, end, change)


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.any_card
@cases(
    memcheck(Case(70, 290, heads=1, gain=4)),
    Case(40, 410, heads=3, dim=72, window=(140, 0), sinks=(1.0, 5.0), alibi=True),
    hopper(Case(9, 260, heads=1, dim=128, kv_dtype=FP8)),
    hopper(mla(4, 130, 16, sinks=(2.0,))),
    pytest.param(mla(6, 900, 16, picks=300), marks=[pytest.mark.hopper, pytest.mark.gpu]),
)
def test_chunks_and_pages_change_no_bit(case):
    last = case.len_q
    ways = [(0, 1, {"page_size": 16}), (2, last - 1, {"page_size": 3})]
    expect_the_same_in_chunks(case, [*ways, (last - 1, last, {"capacity": 1000, "num_splits": 3})])


@pytest.mark.gpu
@pytest.mark.any_card
@cases(
    *(Case(7000, 7000, heads=8, kv_heads=2, dim=dim, gain=4) for dim in (64, 96, 128, 256)),
    Case(7000, 9000, heads=7, dim=128, window=(2500, 0), sinks=(1.0, 9.0), softcap=30.0, dtype="float16"),
    Case(7000, 7000, heads=4, dim=128, dtype=FP8, alibi=True),
    hopper(Case(7000, 7000, heads=4, dim=128, kv_dtype=FP8)),
    hopper(mla(7000, 7000, 16)),
)
def test_a_long_prompt_has_the_same_bits_in_chunks_and_in_decode(case):
    chunks = [(0, 2047), (2047, 2050), (2050, 6500), (6500, 7000), (2048, 2049), (4095, 4096), (6999, 7000)]
    changes = [{"page_size": 1}, {"page_size": 16, "packed": True}, {"page_size": 256, "hints": (1, 1)}]
    expect_the_same_in_chunks(case, [(*chunk, change) for chunk in chunks for change in changes])


@pytest.mark.usefixtures("short_stretches")
@cases(
    memcheck(Case(1, 900, heads=4, capacity=900, gain=4)),
    Case(2, 1100, heads=2, page_size=16, window=(800, 0), sinks=(1.0, 5.0), hints=(None, 10**6)),
    mla(1, 420, 16, page_size=64),
)
def test_a_long_decode_is_spread_over_blocks_and_keeps_its_bits(case):
    case = replace(case, batch_invariant=True)
    arguments, places = lay_out(case, case.sequences())
    workspace = np.zeros(1 << 21, np.float32)
    spread = split(*call(arguments | {"workspace": workspace}), places)
    assert np.count_nonzero(workspace) >= 4 * spread[0].out.size
    assert spread == run(case) == check(replace(case, num_splits=1))


@pytest.mark.any_card
@pytest.mark.parametrize("page_size", [2, 16])
def test_freed_pages_in_a_windows_first_tile_are_not_read(page_size):
    case = Case(1, 200, window=(39, 0), page_size=page_size, batch_invariant=True)
    arguments, places = lay_out(case, case.sequences())
    arguments["page_table"][0, : 160 // page_size] = -1
    assert split(*call(arguments), places) == check(case)
