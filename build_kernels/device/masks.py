"""Which keys a query sees. A query's `diagonal` is its position counted so that the last query meets the last key."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Int32

from build_kernels.device.tracing import Value, maximum, minimum, ptx, where


@dataclass(frozen=True)
class Window:
    """An unbounded side is given as a reach longer than any sequence."""

    left: Int32
    right: Int32

    def first(self, diagonal: Int32) -> Int32:
        """The first key in view; it may be negative."""
        return diagonal - self.left

    def end(self, diagonal: Int32, length: Int32) -> Int32:
        """One past the last key in view."""
        return minimum(diagonal + self.right + 1, length)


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
