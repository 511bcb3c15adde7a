"""Users' score and mask functions in the backward pass, against the same functions in NumPy."""

from dataclasses import dataclass

import numpy as np
import pytest

from tests.kernels import variants
from tests.kernels.case import Case
from tests.kernels.checker import cases, gpu, memcheck
from tests.kernels.gradients import Problem, same_bits
from tests.kernels.test_variants import draw, reference

pytestmark = pytest.mark.usefixtures("variant_pack", "device")


def differentiable(changed):
    @dataclass(frozen=True)
    class Differentiable(changed):
        def _derivative(self, scores, ahead):
            slopes = (self._biased(scores + 1e-7, ahead) - self._biased(scores - 1e-7, ahead)) / 2e-7
            return np.nan_to_num(slopes, nan=0.0)

    return Differentiable


def problem_of(variant, case):
    sequences = case.sequences()
    aux, change = draw(variant, case, sequences)
    kinds = [differentiable(reference(change, *each)) for each in enumerate(sequences)]
    problem = Problem.of(case, sequences, dlse=True, kinds=kinds)
    problem.arguments |= {"variant": variant.__name__, "aux": aux}
    return problem


def check(variant, case, **options):
    with np.errstate(invalid="ignore"):
        return problem_of(variant, case).check(**options)


@cases(
    memcheck(Case((70, 3), (141, 130), dim=128, causal=True, sinks=(1.0,))),
    gpu(Case((1024,) * 2, 1100, heads=4, kv_heads=2, dim=128)),
)
def test_bias(case):
    check(variants.bias, case)


@cases(
    memcheck(Case(450, 450, heads=1, dim=128)),
    Case((200, 200), 200, dim=64, causal=True),
    gpu(Case((2099,) * 2, 2099, heads=2, kv_heads=2, dim=128, causal=True)),
)
def test_documents(case):
    check(variants.document, case, deterministic=True)


@cases(
    memcheck(Case((200, 7), (330, 5), heads=1, dim=256)),
    gpu(Case(1500, 1700, heads=4, kv_heads=2, dim=256, window=(100, None))),
)
def test_chunks_in_three_passes(case):
    check(variants.chunked, case)


@cases(
    memcheck(Case((70, 5), (256, 31), dtype="float16", dim=80)),
    Case(290, 333, heads=2, dtype="float16", softcap=3.0, alibi=True),
)
def test_every_operation(case):
    check(variants.everything, case)


def test_hidden_tiles_are_never_read():
    """A weight of zero times NaN would be NaN."""
    problem = problem_of(variants.chunked, Case(64, 1050, heads=1, dim=256))
    expected = problem.run(deterministic=True)
    problem.arguments["k"][:, :896] = np.nan
    assert same_bits(problem.run(deterministic=True), expected)


def test_ranges_in_any_order():
    """Tiles of queries that a tile of keys skips lie between others that it meets."""
    case, starts = Case(320, 384, heads=1, dim=128), np.int32([[0, 100, 300, 384]])
    documents = np.int32([np.repeat([2, 0, 2, 1, 0], 64)])

    def scrambled(*sizes):
        def change(scores, at):
            mine = documents[0, at.query]
            return np.where((at.key >= starts[0, mine]) & (at.key < starts[0, mine + 1]), scores, -np.inf)

        return (documents, starts), change

    scrambled.__name__ = "document"
    check(scrambled, case, deterministic=True)
