"""Corrupt lengths, bounds and pages: their own sequence's rows are NaN, and the others are right."""

from dataclasses import replace

import numpy as np
import pytest

import fmha_runtime as fmha
from tests.kernels.arrays import lay_out
from tests.kernels.case import Case
from tests.kernels.checker import call, cases, check, run, split, verify
from tests.kernels.gradients import Problem

pytestmark = [pytest.mark.any_card, pytest.mark.usefixtures("device")]

HUGE = 2**31 - 1


def is_nan(array):
    return np.isnan(array.astype(np.float32)).all()


def expect(case, spoil, corrupt, **overrides):
    """`spoil` edits the arguments. `call` fails if a canary or an input changes."""
    sequences = case.sequences()
    arguments, places = lay_out(case, sequences)
    arguments["out"][...], arguments["lse"][...] = 7, 7
    spoil(arguments)
    answers = split(*call(arguments | overrides), places)
    for index, (sequence, answer) in enumerate(zip(sequences, answers, strict=True)):
        if index in corrupt:
            assert is_nan(answer.out) and is_nan(answer.lse), f"sequence {index} is not NaN"
        else:
            verify(case, [sequence], [answer])


def setting(name, index, value):
    def spoil(arguments):
        arguments[name][index] = value

    return spoil


@pytest.mark.memcheck
@pytest.mark.parametrize("length", [-1, 161, HUGE])
@cases(
    Case(1, (150, 160, 9), capacity=160),
    Case(70, (150, 160, 9), heads=1, capacity=160, page_size=16, sinks=(1.0,)),
    Case((2, 1, 3), (150, 160, 9), capacity=160, num_splits=2),
)
def test_a_length_outside_the_cache(case, length):
    expect(case, setting("seqlens_k", 1, length), {1})


@pytest.mark.memcheck
@pytest.mark.parametrize("page", [-1, "one past", HUGE])
@cases(
    Case(1, (2, 2), page_size=1),
    Case(1, (40, 130), page_size=1),
    Case(2, (40, 600), page_size=16),
    Case(70, (40, 150), heads=1, dim=128, page_size=16, softcap=9.0),
)
def test_a_page_outside_the_pool(case, page):
    def spoil(arguments):
        last = (case.len_k[1] - 3) // case.page_size if case.len_k[1] > 2 else 1
        arguments["page_table"][1, last] = len(arguments["k"]) if page == "one past" else page

    expect(case, spoil, {1})


def test_pages_before_the_window_may_have_been_freed(monkeypatch):
    monkeypatch.setenv("FMHA_AOT_CHECK", "1")
    expect(Case(1, (200, 200), window=(40, 0), page_size=16), setting("page_table", (1, slice(9)), -1), set())


FIVE = Case((9, 70, 5, 20, 3), (30, 9, 140, 4, 50), heads=1)
BOUNDS = [
    (0, -5000, {0}),
    (2, -1, {1, 2}),
    (2, HUGE, {1, 2}),
    (3, 5, {2, 3}),
    (1, "past two more", {0, 1}),
    (5, 5000, {4}),
    (5, 0, {4}),
]


def bound(side, index, value):
    def spoil(arguments):
        bounds = arguments[f"cu_seqlens_{side}"]
        bounds[index] = bounds[index + 2] + 1 if value == "past two more" else value

    return spoil


@pytest.mark.ampere
@pytest.mark.memcheck
@pytest.mark.parametrize("side", "qk")
@pytest.mark.parametrize(("index", "value", "corrupt"), BOUNDS)
def test_one_wrong_bound(side, index, value, corrupt):
    expect(FIVE, bound(side, index, value), corrupt)


@pytest.mark.parametrize("padding", [1, 600])
def test_bounds_padded_with_zeros(padding):
    """The results are allocated, so rows outside every sequence are written too."""
    case = Case((140, 160), (140, 160), heads=1, causal=True)

    def spoil(arguments):
        for name in ("cu_seqlens_q", "cu_seqlens_k"):
            arguments[name] = np.pad(arguments[name], (0, padding))

    expect(case, spoil, set(), out=None, lse=None)


@pytest.mark.gpu
def test_a_wrong_bound_among_thousands():
    lengths = tuple(1 + i % 3 for i in range(1500))
    expect(Case(lengths, lengths, heads=1), bound("q", 1024, 0), {1023, 1024})


@pytest.mark.parametrize("offset", [2**28 + 1, -(2**31)])
def test_an_offset_past_the_limit(offset):
    expect(Case((9, 9), 70, causal=True, offsets=(3,)), setting("q_offsets", 0, offset), {0})


def expect_gradients(case, spoil, corrupt):
    """The gradients of a corrupt sequence are NaN, even given a sound `out` and `lse`."""
    problem = Problem.of(case)
    sound = problem.check(deterministic=True)
    spoil(problem.arguments)
    found = problem.run(deterministic=True)
    for index, (queries, keys) in enumerate(zip(problem.queries, problem.keys, strict=True)):
        for name, place in (("dq", queries), ("dk", keys), ("dv", keys)):
            if index in corrupt:
                assert is_nan(found[name][place]), f"{name} of sequence {index} is not NaN"
            else:
                assert found[name][place].tobytes() == sound[name][place].tobytes(), f"{name} of sequence {index}"


@pytest.mark.ampere
@pytest.mark.memcheck
@pytest.mark.parametrize("length", [-1, 141])
@pytest.mark.parametrize("dim", [64, 256])
def test_gradients_with_a_length_outside_the_cache(dim, length):
    expect_gradients(Case(9, (140, 30), heads=1, dim=dim, capacity=140), setting("seqlens_k", 0, length), {0})


@pytest.mark.ampere
@pytest.mark.memcheck
@pytest.mark.parametrize("side", "qk")
@pytest.mark.parametrize(("index", "value", "corrupt"), BOUNDS[2:])
def test_gradients_with_one_wrong_bound(side, index, value, corrupt):
    expect_gradients(FIVE, bound(side, index, value), corrupt)


@pytest.mark.parametrize(
    ("case", "name", "spoil"),
    [
        (FIVE, "cu_seqlens_q", bound("q", 3, 5)),
        (FIVE, "cu_seqlens_k", bound("k", 5, 5000)),
        (replace(FIVE, capacity=140), "seqlens_k", setting("seqlens_k", 0, 141)),
        (replace(FIVE, page_size=16), "page_table", setting("page_table", (2, 1), 10**6)),
        (replace(FIVE, offsets=(0,)), "q_offsets", setting("q_offsets", 1, HUGE)),
    ],
)
def test_checked_mode_names_what_is_corrupt(monkeypatch, case, name, spoil):
    monkeypatch.setenv("FMHA_AOT_CHECK", "1")
    check(case)
    arguments, _ = lay_out(case, case.sequences())
    spoil(arguments)
    with pytest.raises(fmha.ArgumentError, match=name):
        run(case, **{name: arguments[name]})
