"""Where a thread is, and how the lanes of a warp, the warps of a block and successive launches work together."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cutlass import Boolean, Int32, Int64, cute

from build_kernels.device.target import predates_hopper
from build_kernels.device.tracing import Value, ptx, traced, where

WARP = 32
WARPGROUP = 128


def thread_index() -> Int32:
    return cute.arch.thread_idx()[0]


def block_index() -> Int32:
    return cute.arch.block_idx()[0]


def block_count() -> Int32:
    return cute.arch.grid_dim()[0]


def lane_index() -> Int32:
    return thread_index() & (WARP - 1)


def warp_index() -> Int32:
    return uniform(thread_index() >> 5)


def _shuffle(mode: str, value: Value, lane: Value, bound: int) -> Value:
    value = traced(value)
    return ptx(f"shfl.sync.{mode}.b32 $0, $1, $2, {bound}, -1;", value, lane, out=type(value))


def from_lane(value: Value, lane: Value) -> Value:
    return _shuffle("idx", value, lane, WARP - 1)


def address_from_lane(address: Int64, lane: Value) -> Int64:
    halves = ptx("mov.b64 {$0, $1}, $2;", address, out=[Int32] * 2, pure=True)
    return ptx("mov.b64 $0, {$1, $2};", *(from_lane(half, lane) for half in halves), out=Int64, pure=True)


def from_partner(value: Value, distance: int) -> Value:
    """The value in the lane whose index differs by the bits of `distance`."""
    return _shuffle("bfly", value, distance, WARP - 1)


def uniform(value: Value) -> Value:
    """Tells the assembler that all lanes hold this value, so that what depends on it uses uniform registers."""
    return from_lane(value, 0)


def across(lanes: int, combine: Callable[[Value, Value], Value], value: Value) -> Value:
    """Reduces over each run of `lanes` lanes, and gives all of them the result."""
    for step in range(lanes.bit_length() - 1):
        value = combine(value, from_partner(value, 1 << step))
    return value


def running(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    """Reduces over this lane and those before it."""
    for distance in (1, 2, 4, 8, 16):
        value = where(lane_index() >= distance, combine(value, _shuffle("up", value, distance, 0)), value)
    return value


def transpose(words: Sequence[Int32]) -> list[Int32]:
    """Within each run of `len(words)` lanes, lane `i` gets word `i` of every lane."""
    words = list(words)
    for distance in (1 << step for step in range(len(words).bit_length() - 1)):
        upper = (thread_index() & distance) != 0
        for low in (i for i in range(len(words)) if not i & distance):
            high = low + distance
            received = from_partner(where(upper, words[low], words[high]), distance)
            words[low], words[high] = where(upper, received, words[low]), where(upper, words[high], received)
    return words


def any_lane(condition: Boolean) -> Boolean:
    return ptx("vote.sync.any.pred $0, $1, -1;", condition, out=Boolean)


def votes(condition: Boolean) -> Int32:
    """A bit for each lane."""
    return ptx("vote.sync.ballot.b32 $0, $1, -1;", condition, out=Int32)


def count_lanes(condition: Boolean) -> Int32:
    return ptx("{ .reg .b32 votes; vote.sync.ballot.b32 votes, $1, -1; popc.b32 $0, votes; }", condition, out=Int32)


def elected() -> Boolean:
    """True in one lane of the warp."""
    return lane_index() == 0 if predates_hopper() else ptx("elect.sync _|$0, -1;", out=Boolean)


def sync_warp() -> None:
    ptx("bar.warp.sync -1;")


def sync_block() -> None:
    ptx("bar.sync 0;")


def admit_next_launch() -> None:
    """Lets the stream's next launch begin its set-up, as soon as an SM has room for it."""
    if not predates_hopper():
        ptx("griddepcontrol.launch_dependents;")


def follow_previous_launch() -> None:
    """Waits for the stream's earlier work, then admits the next launch. Before Hopper, launches never overlap."""
    if not predates_hopper():
        ptx("griddepcontrol.wait;")
    admit_next_launch()
