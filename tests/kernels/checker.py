"""Runs a case through `attention` and holds the results to the accuracy rule."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pytest

import fmha_runtime as fmha
from fmha_runtime.commands.reference import Precision, Reference, allowed_error
from tests.kernels.arrays import allocate, lay_out, numbers_at
from tests.kernels.case import FP8
from tests.kernels.mirror import Mirror, same_bytes

MAX_SCORES = 2**19
"""A sequence with more has its rows sampled."""
ROWS_PER_VERDICT = 64
"""The rule is applied to so many rows at a time, so that large early outputs hide no error in small late ones."""


@dataclass(frozen=True, eq=False)
class Answer:
    """One sequence's output (row, head, dim) and LSE (head, row). Equal means the same bits."""

    out: np.ndarray
    lse: np.ndarray

    def __eq__(self, other):
        return same_bytes(self.out, other.out) and same_bytes(self.lse, other.lse)


def cases(*listed):
    def name(case):
        return re.sub(r"((?:\d+,){4})[\d,]+", r"\1..", repr(case).removeprefix("Case").replace(" ", "")[1:-1])

    return pytest.mark.parametrize("case", listed, ids=name)


def gpu(case):
    return pytest.param(case, marks=pytest.mark.gpu)


def hopper(case):
    return pytest.param(case, marks=pytest.mark.hopper)


def memcheck(case):
    return pytest.param(case, marks=pytest.mark.memcheck)


def plan(arguments):
    return fmha.plan(**Mirror().place_all(arguments))


def call(arguments):
    """`attention` on NumPy arguments, with a workspace of the least size, full of junk. Returns (out, lse)."""
    mirror = Mirror()
    placed = mirror.place_all(arguments)
    if "workspace" not in placed and (size := fmha.plan(**placed).workspace_bytes):
        placed["workspace"] = mirror.place(allocate((size,), np.uint8, 0xFF), "workspace", writable=True)
    results = fmha.attention(**placed)
    mirror.settle()
    results = results if arguments["return_lse"] else (results, None)
    return [
        result.numpy() if arguments.get(name) is None and result is not None else arguments.get(name)
        for name, result in zip(("out", "lse"), results, strict=True)
    ]


def split(out, lse, places):
    return [Answer(out[rows], lse[numbers_at(rows)]) for rows in places]


def run(case, sequences=None, **overrides):
    """An answer for each sequence. `overrides` replace arguments of the call."""
    arguments, places = lay_out(case, sequences or case.sequences())
    return split(*call(arguments | overrides), places)


def check(case, sequences=None, *, exact_scores=False, **overrides):
    """Runs and verifies. With huge scores the plain implementation is no yardstick, unless it keeps `exact_scores`."""
    sequences = sequences or case.sequences()
    answers = run(case, sequences, **overrides)
    verify(case, sequences, answers, exact_scores=exact_scores)
    return answers


def verify(case, sequences, answers, *, exact_scores=False, references=None):
    plain = replace(Precision.plain(case.dtype), **({"scores": "float32"} if exact_scores else {}))
    for index, (sequence, answer) in enumerate(zip(sequences, answers, strict=True)):
        reference = case.reference(sequence, references[index] if references else Reference)
        _verify_sequence(case, sequence, answer, reference, plain, f"sequence {index} of {case}")


def _sampled_rows(case, sequence):
    """Both ends, and random rows between."""
    rows, count = len(sequence.q), max(8, MAX_SCORES // (case.heads * max(len(sequence.k), 1)))
    if rows <= count:
        return np.arange(rows)
    return np.unique([0, rows - 1, *np.random.default_rng(rows).integers(rows, size=count)])


def _lse_tolerance(case, exact):
    """The hardware's tanh has 11 bits, and its fp8 accumulator not many more."""
    coarse = case.softcap or case.dtype == FP8
    return 2**-10 * np.maximum(np.abs(exact), 8) if coarse else 5e-4 + 4e-6 * np.abs(exact)


def _verify_sequence(case, sequence, answer, reference, plain_precision, where):
    out = answer.out.astype(np.float32)
    unwritten = np.argwhere(~np.isfinite(out).all(-1))
    assert not len(unwritten), f"{where}: NaN or Inf at {len(unwritten)} (row, head), from {unwritten[:8].tolist()}"

    rows, operands = _sampled_rows(case, sequence), [sequence.real(name) for name in "qkv"]
    exact, exact_lse = reference.attend(*operands, rows)
    plain, _ = reference.attend(*operands, rows, plain_precision)

    lse, keyless = answer.lse[:, rows], np.isneginf(exact_lse)
    lse_error = np.abs(lse - np.where(keyless, 0, exact_lse))
    right = np.where(keyless, np.isneginf(lse), lse_error <= _lse_tolerance(case, exact_lse))
    head, row = np.argwhere(~right)[0] if not right.all() else (0, 0)
    assert right.all(), (
        f"{where}: LSE of head {head}, row {rows[row]} is {lse[head, row]}, not {exact_lse[head, row]}; "
        f"{np.sum(~right)} of {right.size} are wrong"
    )
    assert not out[rows][keyless.T].any(), f"{where}: a row with no keys is not zero"

    for part in np.array_split(np.arange(len(rows)), max(len(rows) // ROWS_PER_VERDICT, 1)):
        errors, allowed = np.abs(out[rows[part]] - exact[part]), allowed_error(exact[part], plain[part], case.out_dtype)
        if errors.max(initial=0) > allowed:
            row, head, dim = np.unravel_index(errors.argmax(), errors.shape)
            pytest.fail(
                f"{where}: error {errors.max():.3g} at row {rows[part][row]}, head {head}, dim {dim}, where "
                f"{allowed:.3g} is allowed; {np.mean(errors > allowed):.1%} of the rows nearby are as bad"
            )
