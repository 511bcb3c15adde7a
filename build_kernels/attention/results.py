"""Writes finished rows straight from registers, each row guarded, so that no store can reach a neighbour's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from cutlass import Boolean, Float32, Int32, Int64

from build_kernels.attention.softmax import Total
from build_kernels.attention.work import Place, Work
from build_kernels.device.arithmetic import pack, product, spread_nan
from build_kernels.device.fragments import Columns, Rows
from build_kernels.device.memory import Array, Record, Table, element, load, load_half, store
from build_kernels.device.threads import thread_index, transpose
from build_kernels.device.tracing import Pointer, Registers, Value, either, pinned, when, where

STORE_WORDS = 4


@dataclass(frozen=True)
class Cut(Record):
    """Tokens of a tile whose keys were split. Their pieces' partial rows start at `first`, `second`, and evenly on."""

    pieces: Int32
    """Zero if the record is unused."""
    first: Int32
    second: Int32
    tokens: Int32
    batch: Int32
    row: Int32
    head: Int32
    skipped_heads: Int32

    @classmethod
    def unused(cls) -> Cut:
        return cls(*[0] * len(fields(cls)))


@dataclass(frozen=True)
class Partials:
    """The workspace in which pieces leave normalised float32 rows, and their log-sum-exps, for `combine`."""

    cuts: Pointer
    values: Pointer
    lses: Pointer
    token_rows: Int32
    piece_rows: Int32
    excesses: Pointer
    """Null, or room for each row's `Norm.excess`."""


@dataclass(frozen=True)
class Results:
    out: Array
    lse: Array
    value_dim: Int32
    partials: Partials


@dataclass(frozen=True)
class Sinks:
    logits: Table
    item_bytes: Int32
    """Four, or two for the output's own type."""

    def get(self, heads: Sequence[Int32], wanted: Value, dtype: str) -> list[Float32]:
        """An absent sink is -inf."""
        sinks, addresses = Registers(len(heads)), [self.logits.at(0, head) for head in heads]
        sinks.assign([-math.inf] * len(heads))

        def wide() -> None:
            sinks.assign(load(address, Float32) for address in addresses)

        def narrow() -> None:
            sinks.assign(load_half(address, dtype) for address in addresses)

        with when((self.logits.address != 0) & wanted):
            either(self.item_bytes == 4, wide, narrow)
        return list(sinks)


@dataclass(frozen=True)
class Writer:
    """One thread's share of the output: `columns`, counted from `first_column`, of the rows at `places`."""

    results: Results
    sinks: Sinks
    dtype: str
    places: Sequence[Place]
    columns: Columns
    first_column: Value

    def prepare(self, work: Work, totals: Sequence[Total]) -> list[Float32]:
        """Writes the log-sum-exps, and returns each row's normalising factor. The output need not be ready."""
        norms = [total.finish(sink) for total, sink in zip(totals, self.sinks_of(work), strict=True)]
        self.write_lses(work, [spread_nan(work.value_scale, norm.lse) for norm in norms], [n.excess for n in norms])
        return [norm.factor * work.value_scale for norm in norms]

    def afresh(self) -> Writer:
        """The same, but the compiler works out no address ahead of time, to keep in registers all along."""
        pairs = [(place, pinned([place.token, place.head])) for place in self.places]
        return replace(self, places=[replace(place, token=token, head=head) for place, (token, head) in pairs])

    def sinks_of(self, work: Work) -> list[Float32]:
        return self.sinks.get([work.head + place.head for place in self.places], work.has_sink != 0, self.dtype)

    def write_lses(self, work: Work, lses: Sequence[Float32], excesses: Sequence[Float32]) -> None:
        results, partials = self.results, self.results.partials
        writes = [is_owned(work, place) & (self.columns.first == 0) for place in self.places]

        def whole() -> None:
            with when(results.lse.address != 0):
                for place, lse, is_mine in zip(self.places, lses, writes, strict=True):
                    store(_address(results.lse, work, place), [lse], only_if=is_mine)

        def partial() -> None:
            for place, lse, excess, is_mine in zip(self.places, lses, excesses, writes, strict=True):
                row = self.partial_row(work, place)
                store(element(partials.lses, row), [lse], only_if=is_mine)
                store(element(partials.excesses, row), [excess], only_if=is_mine & (partials.excesses != 0))

        either(work.partial < 0, whole, partial)

    def write(self, work: Work, rows: Rows, factors: Sequence[Float32]) -> None:
        def partial() -> None:
            for place, row, factor in zip(self.places, rows, factors, strict=True):
                with when(is_owned(work, place)):
                    self._write_partial(self.partial_row(work, place), [product(value, factor) for value in row])

        either(work.partial < 0, lambda: self.write_whole(work, rows, factors), partial)

    def write_whole(self, work: Work, rows: Rows, factors: Sequence[Float32]) -> None:
        for place, row, factor in zip(self.places, rows, factors, strict=True):
            address = _address(self.results.out, work, place) + Int64(2 * self.first_column)
            width = where(is_owned(work, place), self.results.value_dim - self.first_column, 0)
            store_row(address, pack([product(value, factor) for value in row], self.dtype), width, self.columns)

    def _write_partial(self, index: Int32, row: Sequence[Float32]) -> None:
        address, width = self.partial_values(index)
        for i in range(0, len(row), 2):
            store(address + 4 * self.columns.offset(i), row[i : i + 2], only_if=width > self.columns.offset(i))

    def partial_values(self, index: Int32) -> tuple[Pointer, Int32]:
        """Where this thread's first column of a partial row lies, and how many columns there are from it on."""
        first, dim = self.first_column + self.columns.first, self.results.value_dim
        return element(self.results.partials.values, index, 4 * dim) + Int64(4 * first), dim - first

    def partial_row(self, work: Work, place: Place) -> Int32:
        return work.partial + place.token * self.results.partials.token_rows + place.head


def store_row(address: Pointer, words: Sequence[Int32], width: Int32, columns: Columns) -> None:
    """Stores a thread's 16-bit values, up to column `width`. The lanes of a row trade words, to store runs of them."""
    n, period = STORE_WORDS, columns.period
    lanes = min(period // 2, n)
    first = columns.first + (thread_index() & (lanes - 1)) * (period - 2)
    address, width = address + Int64(2 * first), width - first
    for i in range(0, len(words), n):
        run = [*words[i : i + n], *words[:n]][:n]
        store(address + 2 * i * period, transpose(run) if lanes > 1 else run, only_if=width > i * period)


def is_owned(work: Work, place: Place) -> Boolean:
    return place.used & (place.token < work.tokens) & (place.head >= work.skipped_heads)


def _address(array: Array, work: Work, place: Place) -> Pointer:
    return array.at(work.q_batch, work.q_row + place.token, work.head + place.head)
