"""Dropout, from a generator that is a function of the seed and of a weight's place alone.

Each query of each head of each sequence, and each key, hashes to an odd word. A weight is kept if the product of its
two words reaches a threshold. Along any row or column those products are independent and uniform, and each takes one
instruction whichever side a thread holds. `fmha_runtime.problem.dropout` has the same in NumPy.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from cutlass import Boolean, Float32, Int32, Int64

from build_kernels.attention.scores import Held, Locate, Patch
from build_kernels.device.memory import load
from build_kernels.device.tracing import Pointer, Registers, Value, ptx, when
from fmha_runtime.packs.convention import DROPOUT_MIXERS, DROPOUT_STEP

Stream = list[Int32]
"""Where its counter starts, and its salt."""


@dataclass(frozen=True)
class Dropout:
    seed: Pointer
    """Of eight bytes."""
    threshold: Int32
    """The share that is dropped, times 2^31. Zero for none."""
    gain: Float32
    """What the kept weights are multiplied by."""

    @property
    def is_on(self) -> Boolean:
        return self.threshold != 0


def _joined(low: Value, high: Value) -> Int64:
    return ptx("mov.b64 $0, {$1, $2};", low, high, out=Int64, pure=True)


def _halves(number: Int64) -> Stream:
    return list(ptx("mov.b64 {$0, $1}, $2;", number, out=[Int32] * 2, pure=True))


def _mixed(number: Int64) -> Int64:
    """SplitMix64's step."""
    for operation, constant, shift in DROPOUT_MIXERS:
        number = ptx(f"{operation}.u64 $0, $1, {constant};", number, out=Int64, pure=True)
        number ^= ptx(f"shr.u64 $0, $1, {shift};", number, out=Int64, pure=True)
    return number


def _word(stream: Stream, position: Int32, offset: int = 0) -> Int32:
    """Of `position + offset`. Words at constant offsets from one position take four instructions each."""
    start, salt = stream
    counter = ptx(f"mad.lo.u32 $0, $1, {DROPOUT_STEP}, $2;", position, start, out=Int32, pure=True)
    counter = ptx(f"add.u32 $0, $1, {offset * DROPOUT_STEP % 2**32};", counter, out=Int32, pure=True)
    low, high = _halves(ptx("mul.wide.u32 $0, $1, $2;", counter, counter ^ salt, out=Int64, pure=True))
    return (low ^ high) | 1


class Dropper:
    def __init__(self, held: Held, dropout: Dropout) -> None:
        self._held, self.dropout = held, dropout
        self._row_words, self._column_stream = Registers(held.rows, Int32), Registers(2, Int32)

    def begin(self, patch: Patch) -> None:
        for registers in (self._row_words, self._column_stream):
            registers.assign([0] * len(registers))
        with when(self.dropout.is_on):
            seed = _mixed(_joined(load(self.dropout.seed), load(self.dropout.seed + Int64(4))))
            keys, queries = _halves(seed), [_halves(_mixed(seed + _joined(h, patch.sequence))) for h in patch.heads]
            rows, columns = ([keys] * len(queries), queries[0]) if self._held.holds_keys else (queries, keys)
            self._row_words.assign(map(_word, rows, patch.rows))
            self._column_stream.assign(columns)

    def clearer(self, patch: Patch) -> Callable[[int, int, Value, int], Value]:
        """A function of a row, an index in it, a value, and the bits that are left of it if that weight is dropped."""
        columns, stream, rows = self._held.columns, list(self._column_stream), list(self._row_words)
        column = cache(lambda i: _word(stream, patch.first_column + columns.first, columns.offset(i)))
        least = self.dropout.threshold << 1

        def clear(r: int, i: int, value: Value, left: int) -> Value:
            text = f"{{ .reg .pred drops; setp.lt.u32 drops, $2, $3; @drops and.b32 $0, $1, {left}; }}"
            return ptx(text, value, rows[r] * column(i), least, out=type(value), tied=1)

        return clear

    def drop(self, weights: Registers, locate: Locate) -> None:
        """Of 16-bit weights, two to a word, with the rows taking turns."""
        with when(self.dropout.is_on):
            clear = self.clearer(locate())
            for index in range(len(weights)):
                pair, r = divmod(index, self._held.rows)
                weights[index] = clear(r, 2 * pair + 1, clear(r, 2 * pair, weights[index], 0xFFFF0000), 0xFFFF)
