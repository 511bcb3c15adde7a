"""e4m3 operands with descales."""

from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.case import FP8, Case
from tests.kernels.checker import cases, check, gpu, hopper, memcheck, run, verify

pytestmark = [pytest.mark.any_card, pytest.mark.fp8, pytest.mark.usefixtures("device")]


@cases(
    *(Case((70, 70), 270, heads=2, kv_heads=2, dim=dim, causal=dim != 64) for dim in (64, 128, 256)),
    memcheck(Case((70, 0, 9), (141, 5, 0), dim=128, causal=True)),
    Case(70, 270, dim=128, window=(60, 5), sinks=(0.0, 4.0)),
    Case(70, 140, dim=128, softcap=3.0, alibi=True, gain=4),
    Case(70, 140, dim=80, storage="sliced"),
    Case(70, 270, heads=1, dim=128, causal=True, page_size=16),
    Case(70, 400, heads=1, dim=128, num_splits=2, sinks=(6.0,)),
    Case(2, (600, 9), heads=4, kv_heads=2, dim=128, causal=True, page_size=16),
    *(gpu(Case((1021, 300), (2053, 300), 4, 2, dim, causal=mask)) for dim in (64, 128, 256) for mask in (False, True)),
)
def test_all_operands_in_fp8(case):
    check(replace(case, dtype=FP8))


@cases(
    *(Case(1, (300, 17), heads=4, kv_heads=2, dim=dim, capacity=320) for dim in (64, 128, 256)),
    memcheck(Case((1, 4, 0), (300, 70, 5), heads=4, dim=128, causal=True, page_size=16)),
    Case(2, 600, dim=128, capacity=600, window=(400, 0), sinks=(5.0,), num_splits=3),
    Case(2, 200, dim=128, capacity=200, softcap=3.0, alibi=True, gain=4),
    gpu(Case(1, (20011, 1, 515, 4096), heads=16, kv_heads=4, dim=128, page_size=16)),
)
@pytest.mark.hopper
def test_bf16_queries_over_an_fp8_cache(case):
    check(replace(case, kv_dtype=FP8))


@pytest.mark.parametrize("shape", [None, (), (1,), (2,), (2, 1)], ids=str)
def test_descales_that_are_broadcast_or_absent(shape):
    case = Case((40, 40), 70, heads=2, kv_heads=2, dtype=FP8, scale=None if shape is not None else 1e-4)
    given = None if shape is None else np.float32(np.random.default_rng(0).uniform(0.02, 0.04, shape))
    spread = np.broadcast_to(np.float32(1) if given is None else given, (2, 2))
    sequences = [replace(each, descales=dict.fromkeys("qkv", spread[i])) for i, each in enumerate(case.sequences())]
    given = given if given is None else np.asarray(given)
    assert run(case, sequences, q_descale=given, k_descale=given, v_descale=given) == check(case, sequences)


@cases(
    Case(70, 107, dim=128, dtype=FP8, capacity=300),
    Case(1, 107, dim=128, dtype=FP8, page_size=256),
    hopper(Case(1, 107, dim=128, kv_dtype=FP8, page_size=16)),
)
def test_nan_in_unused_slots_changes_no_bit(case):
    assert run(case) == check(replace(case, junk=0.0))


@pytest.mark.parametrize("direction", [1, -1])
def test_scores_that_climb_from_tile_to_tile(direction):
    """Weights scaled up to use e4m3's range must not overflow it while the maximum is stale."""
    case = Case(40, 768, heads=1, dim=128, dtype=FP8, scale=1.0)
    (sequence,) = case.sequences()
    sequence.q[:], sequence.descales["q"][:], sequence.descales["k"][:] = 0, 1, 1
    sequence.q[:, 0, 0] = np.geomspace(0.1, 30, 40)
    sequence.k[:, 0, 0] = direction * (np.arange(768) // 64 / 2 - 3)
    check(case, [sequence], exact_scores=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("len_q", "dim"), [(1, 128), (130, 64), (130, 128), (130, 256)])
def test_no_drift_over_128k_keys(len_q, dim):
    case = Case(len_q, 1, heads=1, dim=dim, dtype=FP8, num_splits=1)
    (sequence,) = case.sequences()
    ones = np.ones((131072, 1, dim), sequence.v.dtype)
    (answer,) = run(case, [replace(sequence, q=np.zeros_like(sequence.q), k=ones, v=ones, descales={})])
    np.testing.assert_allclose(answer.out.astype(np.float32), 1, atol=2**-7)
    np.testing.assert_allclose(answer.lse, 11.7835, atol=1e-3)


@pytest.mark.gpu
def test_random_weights_over_128k_values_with_a_mean():
    case = Case(130, 131072, heads=1, dim=128, dtype=FP8, num_splits=1)
    (sequence,) = case.sequences()
    sequence.v.view(np.uint8)[:] &= 0x7F
    check(case, [sequence])


DESCALED = [
    Case(1, (200, 2), dtype=FP8, capacity=200),
    Case(130, (270, 270), heads=1, dim=128, dtype=FP8, causal=True),
    Case(9, (70, 70), dtype=FP8, softcap=5.0),
    hopper(Case(2, (200, 9), kv_dtype=FP8, capacity=200)),
]


@pytest.mark.parametrize("name", "kv")
@cases(*DESCALED)
def test_a_negative_descale_is_applied(case, name):
    sequences = case.sequences()
    sequences[0].descales[name] *= -1
    check(case, sequences)


@cases(*DESCALED)
def test_a_descale_of_nan_gives_nan(case):
    sequences = case.sequences()
    sequences[0].descales["k"][:] = np.nan
    spoilt, sound = run(case, sequences)
    assert np.isnan(spoilt.out.astype(np.float32)).all() and np.isnan(spoilt.lse).all()
    verify(case, sequences[1:], [sound])


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("name", "column"), [("k", 0), ("k", 1), ("v", 2), ("v", 3)])
def test_a_nan_in_an_fp8_cache_stays_one(dtype, name, column):
    case = Case(1, (70, 70), dtype=dtype, kv_dtype=FP8)
    sequences = case.sequences()
    getattr(sequences[0], name)[5, 0, column] = np.nan
    spoilt, sound = run(case, sequences)
    assert np.isnan(spoilt.out[..., column].astype(np.float32)).all()
    verify(case, sequences[1:], [sound])
