"""P V in fp8, on request."""

from dataclasses import replace

import numpy as np
import pytest

import fmha_runtime as fmha
from fmha_runtime.recipes import dealing
from tests.cards import changed
from tests.kernels.case import FP8, Case
from tests.kernels.checker import cases, check, gpu, memcheck, run
from tests.kernels.test_specializations import launched  # noqa: F401 (a fixture)

pytestmark = [pytest.mark.hopper, pytest.mark.fp8, pytest.mark.usefixtures("device")]


def coarse(len_q, len_k, **fields):
    return Case(len_q, len_k, **{"heads": 1, "dim": 256, "dtype": FP8, "fp8_weights": True, **fields})


def relative_error(case, sequence):
    (answer,) = run(case, [sequence])
    exact, _ = case.reference(sequence).attend(*map(sequence.real, "qkv"))
    return np.linalg.norm(answer.out.astype(np.float64) - exact) / np.linalg.norm(exact)


@cases(
    memcheck(coarse((70, 0, 90), (141, 5, 0), causal=True)),
    memcheck(coarse(70, 270, dim=144, value_dim=208, page_size=16, causal=True)),
    coarse(70, 270, page_size=1),
    coarse(70, 107, capacity=300),
    coarse(40, 400, heads=4, kv_heads=2, window=(150, 5), sinks=(0.0, 9.0)),
    coarse(70, 400, num_splits=2, sinks=(6.0,)),
    coarse(130, 300, gain=8),
    gpu(coarse((1021, 300), (2053, 300), heads=4, kv_heads=2, causal=True)),
    gpu(coarse(130, 40000, causal=True)),
)
def test_layouts_and_options(launched, case):  # noqa: F811
    check(case)
    assert "fp8_weights" in {kernel.spec.kind for kernel in launched}


def test_its_error_is_below_that_of_one_reference_for_a_row():
    """Weights that lie anywhere between powers of two lose 0.026."""
    case = coarse(70, 1024)
    (sequence,) = case.sequences()
    assert relative_error(replace(case, fp8_weights=False), sequence) < 0.002 < relative_error(case, sequence) < 0.0235


@pytest.mark.parametrize("slope", [-3000, -40, -4, 4, 40, 3000])
def test_scores_that_rise_or_fall_from_tile_to_tile(slope):
    case = coarse(70, 768, scale=1.0)
    (sequence,) = case.sequences()
    sequence.q[:], sequence.descales["q"][:], sequence.descales["k"][:] = 0, slope / 64, 1
    sequence.q[:, 0, 0], sequence.k[:, 0, 0] = np.geomspace(1, 64, 70), np.arange(768) // 128 - 3
    check(case, [sequence], exact_scores=True)


def test_a_first_key_that_takes_most_of_the_weight_leaves_later_ones_their_bits():
    case = coarse(70, 1024, scale=1.0)
    (sequence,) = case.sequences()
    sequence.q[:], sequence.descales["q"][:], sequence.descales["k"][:] = 0, 1, 1
    sequence.q[:, 0, 0], sequence.k[:, 0, 0], sequence.k[0, 0, 0], sequence.v[:128] = 1, 0, 14, 0
    assert relative_error(case, sequence) < 0.003


@pytest.mark.parametrize("splits", [None, 1])
def test_long_rows_are_joined_in_float32(monkeypatch, splits):
    monkeypatch.setattr(dealing, "COARSE_KEYS", 256)
    with changed():
        check(coarse(70, 700, causal=True, sinks=(3.0,), num_splits=splits))


@pytest.mark.gpu
def test_drift_over_128k_values_with_a_mean_is_that_of_16k():
    errors = []
    for keys in (16384, 131072):
        case = coarse(70, keys, num_splits=1)
        (sequence,) = case.sequences()
        sequence.v.view(np.uint8)[:] &= 0x7F
        errors.append(relative_error(case, sequence))
    assert errors[1] < 1.1 * errors[0]


@cases(coarse(70, 140, dim=128), coarse(1, 140), coarse(70, 140, softcap=3.0), coarse(70, 140, batch_invariant=True))
def test_where_it_would_not_be_faster_nothing_changes(case):
    assert run(case) == check(replace(case, fp8_weights=False))


def test_it_is_refused_for_16_bit_queries():
    with pytest.raises(fmha.ArgumentError, match="fp8_weights was given, but q is bfloat16"):
        run(coarse(70, 70, dtype="bfloat16"))
