"""A bias, a mask and dropout, in both passes."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import fmha_runtime as fmha
from fmha_runtime.problem import dropout
from tests.kernels import gradients
from tests.kernels.case import Case
from tests.kernels.checker import cases, check, gpu, memcheck, run

pytestmark = pytest.mark.ampere

CASES = [
    memcheck(Case((70, 70), 136, bias="bhqk")),
    memcheck(Case((33, 33), 197, heads=3, bias="hqk", dim=128, dtype="float16")),
    Case((20, 20), 131, bias="bk", storage="sliced", causal=True),
    Case(40, 49, heads=4, kv_heads=2, bias="hqk", storage="by_head", alibi=True),
    memcheck(Case(37, 45, bias="hqk", bias_dtype="float32", sinks=(1.0,))),
    Case(37, 45, bias="q", dim=256, scale=-0.1),
    Case(40, 72, bias="qk", softcap=3.0, dropout=0.2, mask="k"),
    memcheck(Case((70, 70, 70), 300, mask="bk", mask_kind="ranges", heads=1)),
    memcheck(Case(150, 261, mask="hqk", dim=128, storage="by_head")),
    Case(200, 400, heads=1, mask="qk", mask_kind="ranges", window=(150, 30)),
    Case((9, 9), (30, 7), capacity=40, mask="bq", dim=256),
    memcheck(Case((70, 70), 140, heads=3, dropout=0.3, causal=True)),
    Case((5, 40), (70, 33), heads=4, kv_heads=2, dropout=0.1, dim=128, alibi=True, dtype="float16"),
    Case(40, 70, dropout=0.5, dim=256, softcap=2.0),
    Case(40, 70, heads=1, dim=512, bias="qk", mask="k", dropout=0.1),
    Case(5, 0, bias="q", mask="q"),
    gpu(Case((1000,) * 3, 1500, heads=4, bias="hqk", mask="bk", mask_kind="ranges", dropout=0.1)),
    gpu(
        Case((1100,) * 2, 1100, heads=4, kv_heads=2, dim=128, bias="bhqk", mask="bqk", mask_kind="ranges", causal=True)
    ),
]


@cases(
    *CASES,
    Case((1, 1), 1300, heads=4, bias="bhk", mask="bk", mask_kind="ranges"),
    Case((2, 2), (300, 70), page_size=16, bias="hqk", mask="bk", num_splits=2, window=(50, 0)),
)
def test_forward(device, case):
    check(case)


@cases(*CASES)
def test_backward(device, case):
    gradients.check(case, dlse=True)


def test_a_deterministic_gradient_of_a_broadcast_bias_has_the_same_bits(device):
    problem = gradients.Problem.of(Case((40,) * 3, 50, bias="hk"))
    assert gradients.same_bits(problem.check(deterministic=True), problem.run(deterministic=True))


@pytest.mark.parametrize("value", [-1e9, float(ml_dtypes.finfo(ml_dtypes.bfloat16).min), -np.inf])
@pytest.mark.parametrize("dim", [64, 256])
def test_a_hidden_row_is_as_in_torch(device, value, dim):
    """A finite bias that swamps its scores leaves equal weights. Under -inf the row is zero."""
    case = Case(20, 140, heads=1, dim=dim, bias="qk")
    (sequence,) = case.sequences()
    sequence.bias[..., 3, :], sequence.bias[..., 5, :130] = value, value
    (answer,), (share, hidden) = run(case, [sequence]), (np.isfinite(value) / 140, np.float32(value))
    np.testing.assert_allclose(np.float32(answer.out[3]), share * np.float32(sequence.v).sum(0), atol=0.004)

    problem = gradients.Problem.of(case, [sequence])
    problem.arguments["out"][0], problem.arguments["lse"][0] = answer.out, answer.lse
    dout, found = np.float64(problem.incoming[0][0][:, 0]), problem.run()
    scores = np.float32(
        np.float64(sequence.q[:, 0]) @ np.float64(sequence.k[:, 0]).T * dim**-0.5 + np.float64(sequence.bias[0, 0])
    )
    weights = np.exp(scores - np.maximum(scores.max(1, keepdims=True), hidden if share else 0))
    weights /= np.maximum(weights.sum(1, keepdims=True), 1e-30)
    np.testing.assert_allclose(np.float32(found["dv"][0, :, 0]), weights.T @ dout, atol=0.03, rtol=0.01)
    assert all(np.isfinite(np.float32(gradient)).all() for gradient in found.values())


def test_tiles_that_a_mask_hides_are_not_read(device):
    case = Case(40, 400, heads=1, mask="k", num_splits=1)
    (sequence,) = case.sequences()
    sequence.mask[..., :128] = sequence.mask[..., 256:] = False
    poisoned = replace(
        sequence,
        v=np.where(np.isin(np.arange(400) // 128, 1)[:, None, None], sequence.v, np.nan).astype(sequence.v.dtype),
    )
    assert run(case, [poisoned]) == check(case, [sequence])


def test_dropout_keeps_its_share_and_ties_no_two_weights():
    kept = np.concatenate([dropout.kept(0.25, *dropout.words(7, b, 4, range(512), range(512))) for b in range(2)])
    signs, deviation = (kept - 0.75) / np.sqrt(0.75 * 0.25), kept.size**-0.5
    assert abs(signs.mean()) < 4 * deviation
    for axis in range(3):
        for distance in (1, 2, 3, 7):
            assert abs((signs * np.roll(signs, distance, axis)).mean()) < 4 * deviation
    across = signs * np.roll(signs, 1, 1)
    assert abs((across * np.roll(across, 1, 2)).mean()) < 4 * deviation
    for sums in (signs.sum(1), signs.sum(2)):
        assert 0.95 < sums.std() / np.sqrt(512) < 1.05
    other = dropout.kept(0.25, *dropout.words(8, 0, 4, range(512), range(512)))
    assert abs((signs[:4] * (other - 0.75)).mean()) < 4 * deviation


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"bias": np.zeros((3, 5), np.float32)},
            r"bias has shape \(3, 5\); need one that broadcasts to \(1, 2, 4, 5\)",
        ),
        ({"bias": np.zeros(5, np.float16)}, "bias has dtype float16; need bfloat16 or float32"),
        ({"mask": np.zeros(5, np.uint8)}, "mask has dtype uint8; need bool"),
        ({"dropout": 0.5}, "without dropout_seed"),
        ({"dropout": 1.0}, "dropout is 1.0; need 0 to"),
        ({"dropout": 0.5, "dropout_seed": np.zeros(1, np.int32)}, "64 bits"),
        ({"top_left": True, "q_offsets": np.zeros(1, np.int32)}, "one or the other"),
        ({"chunk": -1}, "chunk is -1"),
    ],
)
def test_bad_arguments_are_refused(device, change, message):
    with pytest.raises(fmha.FmhaError, match=message):
        run(Case(4, 5), **change)
