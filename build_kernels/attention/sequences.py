"""Where each sequence's queries and keys lie: dense, packed, or in a cache with lengths of its own."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from cutlass import Boolean, Float32, Int32

from build_kernels.device.memory import element, load_if, racing
from build_kernels.device.threads import (
    WARP,
    any_lane,
    count_lanes,
    follow_previous_launch,
    from_lane,
    lane_index,
    running,
)
from build_kernels.device.tracing import (
    Pointer,
    Registers,
    Variable,
    clamp,
    loop,
    maximum,
    minimum,
    repeat,
    when,
    where,
)
from fmha_runtime.packs.convention import MOST_OFFSET


@dataclass(frozen=True)
class Span:
    """Consecutive rows of one batch entry of an array."""

    batch: Int32
    start: Int32
    length: Int32


@dataclass(frozen=True)
class Sequence:
    index: Int32
    """Its row in tables with one for each sequence."""
    shift: Int32
    """The diagonal of its first query."""
    is_corrupt: Int32
    queries: Span
    keys: Span

    @classmethod
    def of(cls, index: Int32, shift: Int32, is_corrupt: Int32, *spans: Int32) -> Sequence:
        return cls(index, shift, is_corrupt, Span(*spans[:3]), Span(*spans[3:]))

    def words(self) -> list[Int32]:
        return [self.index, self.shift, self.is_corrupt, *vars(self.queries).values(), *vars(self.keys).values()]


@dataclass(frozen=True)
class Side:
    """The queries or the keys of a batch. `small.bounds` has put the bounds in order, but a guess may read any."""

    cu_seqlens: Pointer
    """Null unless packed."""
    rows: Int32

    def span(self, index: Int32, batch: Int32) -> Span:
        """Two more spans follow a packed batch's own: the rows after its last sequence, and those before its first."""
        start, end = Variable(0), Variable(self.rows)
        with when(self.cu_seqlens != 0):
            first = load_if(index <= batch, element(self.cu_seqlens, index), 0)
            last = load_if(index != batch, element(self.cu_seqlens, where(index < batch, index + 1, 0)), self.rows)
            start.value = clamp(first, 0, self.rows)
            end.value = clamp(last, start.value, self.rows)
        return Span(where(self.cu_seqlens != 0, 0, index), start.value, end.value - start.value)


@dataclass(frozen=True)
class Sequences:
    queries: Side
    keys: Side
    seqlens_k: Pointer
    batch: Int32
    count: Int32
    """`batch`, or two more to take in the packed rows that no sequence owns, as sequences with no keys."""
    q_offsets: Pointer
    poison: Float32
    """NaN: what the results of a corrupt sequence get."""
    seqlens_q: Pointer
    top_left: Int32
    """Whether the first query's diagonal is the first key."""

    def __getitem__(self, index: Int32) -> Sequence:
        room = self.keys.span(where(index < self.batch, index, 0), self.batch)
        return self.within(index, self.queries.span(index, self.batch), room)

    def within(self, index: Int32, queries: Span, room: Span) -> Sequence:
        """Reads how many queries and keys are used, and where the diagonal is. Each is clamped, if corrupt."""
        real = index < self.batch
        stated = load_if(real & (self.seqlens_k != 0), element(self.seqlens_k, index), where(real, room.length, 0))
        used = clamp(stated, 0, room.length)
        asking = load_if(real & (self.seqlens_q != 0), element(self.seqlens_q, index), queries.length)
        rows = where(asking < 0, queries.length, minimum(asking, queries.length))
        has_offset = real & (self.q_offsets != 0)
        offset = load_if(has_offset, element(self.q_offsets, index), 0)
        shift = clamp(offset, -MOST_OFFSET, MOST_OFFSET)
        return Sequence(
            index=where(real, index, 0),
            shift=where(has_offset | (self.top_left != 0), shift, used - rows),
            is_corrupt=(stated ^ used) | (offset ^ shift) | (asking ^ rows),
            queries=Span(queries.batch, queries.start, rows),
            keys=Span(room.batch, room.start, used),
        )

    def blank(self, sequence: Sequence) -> Float32:
        """What to add to a sequence's results: zero, unless it is corrupt."""
        return where(sequence.is_corrupt != 0, self.poison, 0.0)


class Snapshot:
    """Stands in for `Sequences` while the launch before may still be writing their lengths.

    If there are at most 32, each lane reads one, once, and can then index only that one.
    """

    def __init__(self, sequences: Sequences) -> None:
        self.count, self._sequences = sequences.count, sequences
        self._held, self._is_checked, self._holds = self._read(), Variable(False), Variable(False)

    def __getitem__(self, index: Int32) -> Sequence:
        return self._look_up(index, lambda word: word)

    def shared(self, index: Int32) -> Sequence:
        """Any one sequence, for the whole warp."""
        return self._look_up(index, lambda word: from_lane(word, index))

    def holds(self) -> Boolean:
        """Waits for the launch before, and says whether it left the lengths as they were read."""
        with when(~self._is_checked.value):
            follow_previous_launch()
            self._holds.value = ~any_lane(reduce(operator.or_, map(operator.ne, self._held, self._read())))
            self._is_checked.value = True
        return self._holds.value

    def _look_up(self, index: Int32, pick: Callable[[Int32], Int32]) -> Sequence:
        words = Registers(len(self._held), Int32)
        words.assign(map(pick, self._held))
        with when(self.count > WARP):
            words.assign(self._sequences[index].words())
        return Sequence.of(*words)

    def _read(self) -> list[Int32]:
        with racing():
            return self._sequences[where(lane_index() < self.count, lane_index(), 0)].words()


class Walk:
    """Lays `count` stretches end to end, and finds positions in them. A warp asks `size` about 32 at a time."""

    def __init__(self, count: Int32, size: Callable[[Int32], Int32]) -> None:
        self._count, self._size, self._run = count, size, (count + (WARP - 1)) >> 5
        self._first = Variable(-WARP)
        self._end = Variable(0)  # of this lane's stretch

    def total(self) -> Int32:
        """Each lane adds up a run of stretches, from which `skip_to` can then pick."""
        sizes = Variable(0)
        for step in loop(0, self._run):
            sizes.value += self._size_at(lane_index() * self._run + step)
        self._run_end = running(operator.add, sizes.value)
        return from_lane(self._run_end, WARP - 1)

    def skip_to(self, position: Int32) -> None:
        """After `total`, spares the first `find` most of its way."""
        passed, is_known = count_lanes(self._run_end <= position), self._count <= WARP
        before = where(passed > 0, from_lane(self._run_end, maximum(passed - 1, 0)), 0)
        self._first.value = where(is_known, 0, passed * self._run - WARP)
        self._end.value = where(is_known, self._run_end, before)

    def find(self, position: Int32) -> tuple[Int32, Int32]:
        """The stretch at `position`, `count` or more past the end, and where it ends. Positions never go back."""
        first, count = self._first, self._count
        with repeat(lambda: (position >= from_lane(self._end.value, WARP - 1)) & (first.value + WARP < count)):
            first.value += WARP
            size = self._size_at(first.value + lane_index())
            self._end.value = from_lane(self._end.value, WARP - 1) + running(operator.add, size)
        lane = count_lanes(self._end.value <= position)
        return first.value + lane, from_lane(self._end.value, lane)

    def _size_at(self, index: Int32) -> Int32:
        size = Variable(0)
        with when(index < self._count):
            size.value = self._size(index)
        return size.value
