"""The scratch memory of the backward pass: a slot for each tile of queries of each head.

A slot has a few statistics of each row. If blocks add up dQ, it also has their float32 sums, and a `Ledger` that counts
the additions.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64

from build_kernels.attention.changes import Custom
from build_kernels.attention.sequences import Sequence, Sequences, Side, Span
from build_kernels.device.memory import Record, element, load
from build_kernels.device.tracing import Pointer, Value, Variable, ceil_div, clamp, maximum, repeat, when, where
from fmha_runtime.packs.convention import LEDGER_BYTES

STRIP = 16
"""Rows whose statistics are shuffled together, and that have one term of the sink's gradient."""


@dataclass(frozen=True, eq=False)
class Statistic:
    """A number for each query, and its value in rows past the end."""

    plane: int
    absent: float


OFFSET = Statistic(0, -math.inf)
"""Turns a score into the logarithm of its weight."""
DELTA = Statistic(1, 0.0)
"""dO . O - dLSE"""
FIRST, END = Statistic(2, 0), Statistic(3, 0)
"""A variant's `key_range`, unless there are bases too."""
BASE = Statistic(2, 0.0)
"""Comes off a score that may be extreme. It is the LSE of an extreme row, and zero for the others."""

EXTREME = 2.0**10
"""A larger LSE, such as a bias of -1e9 gives, has too few bits left for the row's sum. A pass adds that up again."""


def statistics_of(custom: Custom) -> tuple[Statistic, ...]:
    """Those that every step reads."""
    return (OFFSET, DELTA, FIRST, END) if custom.defines("first") and not custom.has_extremes else (OFFSET, DELTA)


@dataclass(frozen=True)
class Entry(Sequence):
    """A sequence, or a stretch of packed rows that none owns. All its rows get a gradient, if only of zero."""

    number: Int32
    query_rows: Int32
    key_rows: Int32
    """Used or not."""


@dataclass(frozen=True)
class Batch(Sequences):
    def __getitem__(self, number: Int32) -> Entry:
        def span(side: Side) -> Span:
            rows = side.span(number, self.batch)
            return Span(rows.batch, rows.start, where((number < self.batch) | (side.cu_seqlens != 0), rows.length, 0))

        queries, keys = span(self.queries), span(self.keys)
        sequence = self.within(number, queries, keys)
        return Entry(**vars(sequence), number=number, query_rows=queries.length, key_rows=keys.length)

    def first_tile(self, entry: Entry, tile: Value) -> Int32:
        """Where its queries' tiles start among all. A packed entry may end in an unused one."""
        place = where(entry.number > self.batch, 0, entry.number + 1)
        dense = entry.number * ceil_div(self.queries.rows, tile)
        return where(self._packed, entry.queries.start // tile + place, dense)

    def owner(self, position: Int32, tile: Value) -> Entry:
        """The entry that has the tile at `position`."""
        number = Variable(position // maximum(ceil_div(self.queries.rows, tile), 1))
        with when(self._packed):
            low, high = Variable(0), Variable(self.batch + 1)
            with repeat(lambda: low.value < high.value):
                place = (low.value + high.value + 1) >> 1
                start = clamp(load(element(self.queries.cu_seqlens, place - 1)), 0, self.queries.rows)
                reached = start // tile + place <= position
                low.value, high.value = where(reached, place, low.value), where(reached, high.value, place - 1)
            number.value = where(low.value == 0, self.batch + 1, low.value - 1)
        return self[number.value]

    @property
    def _packed(self) -> Boolean:
        return self.queries.cu_seqlens != 0


@dataclass(frozen=True)
class Ledger(Record):
    """What has been added to a slot's sums, and where they go once all has."""

    added: Int32
    added_to_second: Int32
    """The sums are in two parts, each with a count of its own."""
    first: Int32
    expected: Int32
    """The first tile of keys that meets these queries, and how many do. If none does, -1 says that they are corrupt."""
    rows: Int32
    batch: Int32
    row: Int32
    head: Int32

    def expects(self, tile: Int32) -> Boolean:
        return (tile >= self.first) & (tile < self.first + self.expected)


@dataclass(frozen=True)
class Workspace:
    counters: Pointer
    statistics: Pointer
    plane_bytes: Int64
    sink_terms: Pointer
    """For each head, one for each strip."""
    ledgers: Pointer
    """Null unless blocks add up dQ, or the kernel is custom."""
    sums: Pointer
    tiles: Int32
    """Of queries, for each head."""
    tile_q: Int32
    tile_k: Int32
    extremes: Pointer
    """For a custom kernel: a word that starts as zero, and that `prepare` sets if any row is extreme."""

    def slots(self, batch: Batch, entry: Entry, heads: Int32) -> tuple[Int32, Int32]:
        """An entry's first slot, and how many each of its heads has."""
        return batch.first_tile(entry, self.tile_q) * heads, ceil_div(entry.query_rows, self.tile_q)

    def in_chain(self, slot: Int32, chain: Int32, heads: Int32) -> Int32:
        """Each further chain of additions has a copy of all the sums, and of all the ledgers' counts."""
        return slot + chain * self.tiles * heads

    def ledger(self, slot: Int32) -> Pointer:
        return element(self.ledgers, slot, LEDGER_BYTES)

    def statistic(self, statistic: Statistic, slot: Int32, row: Value) -> Pointer:
        """Of a row counted from `slot`. In a strip, the four columns that one thread has of the scores lie together."""
        shuffled = (row & ~14) | (row << 1 & 12) | (row >> 2 & 2)
        plane = element(self.statistics, statistic.plane, self.plane_bytes)
        return element(element(plane, slot, 4 * self.tile_q), shuffled)
