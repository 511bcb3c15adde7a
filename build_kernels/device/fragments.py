"""How a matrix lies in the registers of 128 threads. `mma.sync` and wgmma agree on it."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from cutlass import Float32, Int32

from build_kernels.device.arithmetic import add_halves, fold, pack, unpack
from build_kernels.device.shared import LINE, Tile
from build_kernels.device.threads import lane_index, thread_index
from build_kernels.device.tracing import Registers, Value, maximum, minimum, operands, ptx, where
from fmha_runtime.dtypes import ITEM_BYTES

Rows: TypeAlias = Sequence[Sequence[Float32]]
"""One thread's values in each of its rows."""


@dataclass(frozen=True)
class Columns:
    """The columns of a tile that one thread holds: a pair in every `period`, from `first` on."""

    first: Value
    period: int

    def offset(self, i: int) -> int:
        """How far the thread's value `i` lies past its first."""
        return i // 2 * self.period + i % 2

    def count_below(self, column: Int32) -> Int32:
        past = maximum(column - self.first, 0)
        return (past >> (self.period.bit_length() - 1)) * 2 + minimum(past & (self.period - 1), 2)

    def keep(self, values: Sequence[Value], first: Int32, end: Int32, fill: float = -math.inf) -> list[Value]:
        """Replaces the values outside columns `first` to `end`. As a bit mask, that is about one instruction each."""
        low, high = self.count_below(first), self.count_below(end)
        words = [_bits_from(low - i) & ~_bits_from(high - i) for i in range(0, len(values), 32)]
        return [where(words[i // 32] & (Int32(1) << i % 32) != 0, value, fill) for i, value in enumerate(values)]


def _bits_from(bit: Int32) -> Int32:
    """PTX's shift, unlike the DSL's, is defined past the width of a word."""
    return ptx("shl.b32 $0, -1, $1;", maximum(bit, 0), out=Int32, pure=True)


ROW_LANES = 4
"""Lanes that share a row of an accumulator."""

WARP_ROWS = 16

STEP_BYTES = 32
"""What one instruction consumes along the reduction."""


def thread_rows() -> list[Int32]:
    """The two rows of an accumulator in which this thread holds values."""
    first = (thread_index() >> 5 & 3) * 16 + (lane_index() >> 2)
    return [first, first + 8]


def thread_columns() -> Columns:
    return Columns((thread_index() & 3) * 2, 8)


def load_matrices(row: Int32, *, transposed: bool) -> list[Int32]:
    """A word of each of four 8 x 8 matrices of 16-bit numbers. Each lane gives the shared address of one row."""
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {operands(0, 4)}, [$4];"
    return list(ptx(text, row, out=[Int32] * 4))


def store_matrices(row: Int32, words: Sequence[Int32]) -> None:
    """The reverse of `load_matrices`."""
    ptx(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operands(1, 4)};", row, *words)


def _interleave(rows: Rows, run: int = 2) -> list[Float32]:
    return [row[i + j] for i in range(0, len(rows[0]), run) for row in rows for j in range(run)]


class Accumulator(Registers):
    """One instruction fills at most `widest` columns: its operands must fit the registers that a block starts with."""

    def __init__(self, columns: int, widest: int = 256) -> None:
        super().__init__(columns // 2)
        self.columns = columns
        self.spans = [range(first, min(first + widest, columns)) for first in range(0, columns, widest)]

    def read(self) -> list[list[Float32]]:
        return [[self[i + 2 * row + j] for i in range(0, len(self), 4) for j in (0, 1)] for row in (0, 1)]

    def write(self, rows: Rows) -> None:
        self.assign(_interleave(rows))

    def scale(self, factors: Sequence[Float32]) -> None:
        self.write([[value * factor for value in row] for row, factor in zip(self.read(), factors, strict=True)])


class Fragment(Registers):
    """A left operand held in registers."""

    def __init__(self, columns: int, dtype: str) -> None:
        self.steps = columns * ITEM_BYTES[dtype] // STEP_BYTES
        self.dtype = dtype
        super().__init__(4 * self.steps, Int32)

    def write(self, rows: Rows) -> None:
        """Rounds values that lie as in an accumulator.

        In fp8 a thread's word is four neighbouring columns, so each 16 end up in the order 0, 1, 8, 9, 2, 3, 10, 11...
        """
        self.assign(pack(_interleave(rows, 4 // ITEM_BYTES[self.dtype]), self.dtype))

    def row_sums(self) -> list[Float32]:
        """This thread's part of each row's sum, added two at a time in float16."""
        pairs = [fold(add_halves, words, len(words)) for words in (list(self)[0::2], list(self)[1::2])]
        return [fold(operator.add, unpack([pair], self.dtype)) for pair in pairs]

    @staticmethod
    def place(first_row: Value) -> Int32:
        """Where this thread's first step lies, in a tile whose rows from `first_row` on are the fragment's."""
        row = first_row + (thread_index() >> 5 & 3) * 16 + (lane_index() & 15)
        return row * LINE + ((lane_index() >> 4 ^ row & 7) << 4)

    def load(self, tile: Tile, place: Int32) -> None:
        self.assign(word for chunk in self._chunks(tile, place) for word in load_matrices(chunk, transposed=False))

    def store(self, tile: Tile, place: Int32) -> None:
        for step, chunk in enumerate(self._chunks(tile, place)):
            store_matrices(chunk, [self[4 * step + i] for i in range(4)])

    def _chunks(self, tile: Tile, place: Int32) -> Iterator[Int32]:
        return ((place ^ step % 4 * STEP_BYTES) + tile.line(0, step // 4) for step in range(self.steps))
