"""The shipped forward kernel with one mistake planted in its PTX. The ordinary numerical check must notice each."""

import functools
import re
from dataclasses import replace

import pytest

from tests.interpreter import tensor_map
from tests.interpreter.checks.faults import WRONG_ANSWER, plant
from tests.interpreter.driver import Driver
from tests.interpreter.errors import Deadlock, Fault
from tests.kernels.case import Case
from tests.kernels.checker import check

CASE = Case((150, 70), (300, 170), dim=128, causal=True)
TAKES_TURNS = replace(CASE, dim=256)
SWIZZLE_128, SWIZZLE_64 = 0x4000_0040, 0x8000_0040  # a matrix descriptor's high word

# A pattern, what replaces it, and the error that must follow.
FAULTS = {
    "an mbarrier counts one too many": (
        r"(mbarrier\.init\S* \[[^]]*\]), ([^;]*);",
        r"{ .reg .b32 count; add.s32 count, \2, 1; \1, count; }",
        (Deadlock, r"warp \d+, PTX line \d+ .* waits for the mbarrier at .* lacks 1 of"),
    ),
    "a named barrier counts one warp too many": (
        r"(bar\.(?:sync|arrive) [^,;]*), 256;",
        r"\1, 288;",
        (Deadlock, r"waits for barrier \d+, which has \d+ of 288 threads"),
    ),
    "Q K is computed with the wrong swizzle": (
        rf"\b{SWIZZLE_128}\b(?=.*wgmma\.mma.*, 0;)",
        str(SWIZZLE_64),
        (WRONG_ANSWER, "sequence 0"),
    ),
    "no wait for the first keys": (
        r"(?s)\A((?:(?!wgmma\.mma).)*)mbarrier\.try_wait\S* (\w+),[^;]*;",
        r"\1 mov.pred \2, 1;",
        (Fault, "is read while a copy into it is in flight"),
    ),
    "no wait for products": (r"wgmma\.wait_group[^;]*;", "", (Fault, "the wgmma of PTX line")),
    "a wait for one product too few": (
        r"(wgmma\.wait_group\S*) 1;",
        r"\1 2;",
        (Fault, "the wgmma of PTX line"),
    ),
    "no proxy fence after clearing values": (
        r"(@%p\d+ )?fence\.proxy\.async[^;]*;",
        "",
        (Fault, "no fence.proxy.async"),
    ),
    "the mask is off by one": (r"(shl\.b32 %r\d+), -1,", r"\1, -2,", (WRONG_ANSWER, "sequence 0")),
    "rows are stored past a sequence's end": (
        r"@%p\d+ (st\.global\.v4)",
        r"\1",
        ((Fault, *WRONG_ANSWER), "st.global.* outside|stray bytes"),
    ),
}


@pytest.mark.parametrize("seed", range(3))
def test_the_kernel_is_right_as_shipped(seed):
    with Driver(seed=seed).installed() as driver:
        check(CASE)
    assert [launch.kernel.spec.kind for launch in driver.launches][:2] == ["bounds", "forward"]


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, monkeypatch):
    pattern, replacement, (error, message) = FAULTS[name]
    plant(monkeypatch, functools.partial(re.sub, pattern, replacement))
    with Driver().installed(), pytest.raises(error, match=message):
        check(TAKES_TURNS if "named barrier" in name else CASE)


def test_tensor_maps_with_the_wrong_swizzle_are_caught(monkeypatch):
    encode = tensor_map.encode
    monkeypatch.setattr(tensor_map, "encode", lambda *arguments: encode(*arguments[:-1], 0))
    with Driver().installed(), pytest.raises(WRONG_ANSWER, match="sequence 0"):
        check(CASE)


def test_a_guess_at_the_lengths_that_is_never_checked_is_caught(monkeypatch):
    comparison = r"(?s)(no_allocate(?:(?!no_allocate|vote).)*)vote\.sync\.any\.pred (%p\d+),[^;]*;"
    plant(monkeypatch, lambda text: re.sub(comparison, r"\1 mov.pred \2, 0;", text))
    with Driver().installed(), pytest.raises(WRONG_ANSWER, match="sequence"):
        check(Case(1, (900, 130), dim=128, capacity=1000))
