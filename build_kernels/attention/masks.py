"""Which keys a query sees. A query's `diagonal` is its position among the keys: by default the last meets the last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Int32

from build_kernels.device.arithmetic import Divisor
from build_kernels.device.tracing import Registers, Value, ceil_div, maximum, minimum, when, where

View = tuple[Int32, Int32]
"""The first key in view, which may be negative, and one past the last."""


@dataclass(frozen=True)
class Window:
    """An unbounded side is given as a reach longer than any sequence."""

    left: Int32
    right: Int32
    chunk: Divisor
    """Unless it is zero, a query sees only the chunk of so many keys in which its diagonal lies."""

    def views(self, diagonals: Sequence[Int32], length: Int32, origin: Value = 0) -> list[View]:
        """From each diagonal. Chunks are counted from `origin`."""
        firsts, ends = (Registers(len(diagonals), Int32) for _ in range(2))
        firsts.assign(diagonal - self.left for diagonal in diagonals)
        ends.assign(minimum(diagonal + self.right + 1, length) for diagonal in diagonals)
        with when(self.chunk.value != 0, rare=True):
            for i, diagonal in enumerate(diagonals):
                start = origin + self.chunk.quotient(maximum(diagonal - origin, 0)) * self.chunk.value
                firsts[i] = maximum(firsts[i], start)
                ends[i] = minimum(ends[i], start + where(diagonal < origin, 0, self.chunk.value))
        return list(zip(firsts, ends, strict=True))

    def of_any(self, diagonal: Int32, rows: Value, length: Int32, origin: Value = 0) -> View:
        """The keys that any of so many consecutive rows sees."""
        (first, _), (_, end) = self.views([diagonal, diagonal + rows - 1], length, origin)
        return first, end

    def of_all(self, diagonal: Int32, rows: Value, length: Int32, origin: Value = 0) -> View:
        """Those that they all see."""
        (_, end), (first, _) = self.views([diagonal, diagonal + rows - 1], length, origin)
        return first, end


def tiles_in(view: View, rows: Int32, tile: Value) -> tuple[Int32, Int32]:
    """The first tile of the other side that so many `rows` have in view, and one past the last."""
    first, end = maximum(view[0], 0), view[1]
    return first // tile, where((rows > 0) & (first < end), ceil_div(end, tile), 0)
