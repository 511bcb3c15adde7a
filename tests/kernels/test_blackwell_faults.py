"""Blackwell's kernels with one mistake planted in their PTX. The fences are here because sentryward ignores them."""

import functools
import re
from dataclasses import replace

import pytest

from tests.interpreter.checks.faults import WRONG_ANSWER, plant
from tests.interpreter.driver import Driver
from tests.interpreter.errors import Deadlock, Fault
from tests.kernels.case import Case
from tests.kernels.checker import check

CASE = Case(130, 300, heads=1, capacity=400, gain=30, num_splits=1)

# A pattern, what replaces it, and the error that must follow.
FAULTS = {
    "no fence before a signal": (r"tcgen05\.fence::before\w+;", "", (Fault, "no tcgen05.fence::before")),
    "no fence after a wait": (r"tcgen05\.fence::after\w+;", "", (Fault, "no tcgen05.fence::after")),
    "no wait for loads": (r"tcgen05\.wait::ld[^;]*;", "", (Fault, "the ld .* has not been waited for")),
    "no wait for stores": (r"tcgen05\.wait::st[^;]*;", "", (Fault, "the st .* has not been waited for")),
    "the allocation's barrier counts a warp too many": (
        r"(bar\.sync 1), (\d+);",
        lambda found: f"{found[1]}, {int(found[2]) + 32};",
        (Deadlock, "waits for barrier 1"),
    ),
    "tensor memory is freed before all have finished": (r"bar\.\w+ 2, \d+;", "", (Fault, "tensor memory")),
    "tensor memory is never freed": (r"tcgen05\.dealloc[^;]*;", "", (Fault, "exits with tensor memory allocated")),
    "the output is never rescaled": (
        r"vote\.sync\.any\.pred (\S+),[^;]*;",
        r"mov.pred \1, 0;",
        (WRONG_ANSWER, "sequence 0"),
    ),
}


def run_with(monkeypatch, change, case):
    plant(monkeypatch, change)
    with Driver(capability=(10, 0)).installed():
        check(case, exact_scores=True)


@pytest.mark.parametrize("dim", [128, 256])
def test_the_kernel_is_right_as_shipped(monkeypatch, dim):
    run_with(monkeypatch, lambda text: text + "\n", replace(CASE, dim=dim))


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(monkeypatch, name, dim):
    pattern, replacement, (error, message) = FAULTS[name]
    with pytest.raises(error, match=message):
        run_with(monkeypatch, functools.partial(re.sub, pattern, replacement), replace(CASE, dim=dim))


@pytest.mark.parametrize(
    "case",
    [Case(9, 70, capacity=128), Case(64, 128), Case(9, 128, dim=256)],
    ids=["cleared values", "staged output", "weights"],
)
def test_each_proxy_fence_is_needed(monkeypatch, case):
    """In each case, threads write just one thing that TMA or the tensor cores then read."""
    with pytest.raises(Fault, match=r"no fence\.proxy\.async"):
        run_with(monkeypatch, functools.partial(re.sub, r"fence\.proxy\.async[^;]*;", ""), case)


def test_a_commit_that_reaches_only_the_leader_is_caught(monkeypatch):
    with pytest.raises(Deadlock):
        run_with(
            monkeypatch, lambda text: text.replace("mov.b16 blocks, 3;", "mov.b16 blocks, 1;"), Case(9, 9, dim=256)
        )
