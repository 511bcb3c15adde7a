"""The changes to scores between the product and the softmax. Each is written once, for both passes.

A change works in place on the part of a tile that one thread holds. In the backward pass it also multiplies the
gradient of those scores by its derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from cutlass import Boolean, Float32, Int32

from build_kernels.attention.softmax import Scores
from build_kernels.device.arithmetic import absolute, fma, reciprocal, tanh
from build_kernels.device.fragments import Columns, Rows
from build_kernels.device.memory import Table
from build_kernels.device.tracing import Registers, Value, afresh, clamp, either, when

Function = Callable[..., Value]
"""Takes a row, an index in that row, and the values that tiles have there."""


@dataclass(frozen=True)
class Scoring:
    scale: Float32
    softcap: Float32
    """Zero for none."""
    slopes: Table
    q_descale: Table
    k_descale: Table
    v_descale: Table


@dataclass(frozen=True)
class Patch:
    """Where a thread's part of one tile lies in its sequence."""

    sequence: Int32
    shift: Int32
    """The diagonal of the sequence's first query."""
    heads: Sequence[Int32]
    rows: Sequence[Int32]
    first_column: Int32
    """Of the tile."""
    scale: Float32


Locate = Callable[[], Patch]
"""Working it out is put off until it is needed, which saves registers."""


@dataclass(frozen=True)
class Held:
    """The part of a tile of scores that one thread holds. Its rows are queries, unless it `holds_keys`."""

    scores: Scores
    rows: int
    columns: Columns
    tile: int
    """Columns in the whole tile."""
    is_backward: bool = False
    holds_keys: bool = False
    gradient: Scores | None = None

    @property
    def width(self) -> int:
        return 2 * self.tile // self.columns.period

    def position(self, patch: Patch) -> Callable[[int], Int32]:
        """Of each of its columns. It is worked out when first asked for."""
        first = afresh(patch.first_column + self.columns.first)
        return cache(lambda i: first + self.columns.offset(i))

    def each(self, function: Function, *tiles: Rows) -> list[list[Value]]:
        """Going column by column spares registers."""
        rows = range(self.rows)
        columns = [[function(r, i, *(tile[r][i] for tile in tiles)) for r in rows] for i in range(self.width)]
        return [[column[r] for column in columns] for r in rows]

    def map(self, value: Function) -> None:
        """For a change whose derivative is one. The scale counts as that, and is left to the gradients' last factor."""
        self.scores.write(self.each(value, self.scores.read()))

    def bend(self, change: Function) -> None:
        """`change` returns the value, and a function that gives the derivative."""
        if self.gradient is None:
            return self.map(lambda r, i, score: change(r, i, score)[0])

        def both(r: int, i: int, score: Float32, gradient: Float32) -> tuple[Float32, Float32]:
            value, derivative = change(r, i, score)
            return value, gradient * derivative()

        pairs = self.each(both, self.scores.read(), self.gradient.read())
        for which, tile in enumerate((self.scores, self.gradient)):
            tile.write([[pair[which] for pair in row] for row in pairs])

    def keep(self, ranges: Sequence[tuple[Int32, Int32]]) -> None:
        """Hides all but one range of columns in each row."""
        self.scores.write([self.columns.keep(row, *kept) for row, kept in zip(self.scores.read(), ranges, strict=True)])


class Change:
    def __init__(self, held: Held) -> None:
        self.held = held

    def request(self, locate: Locate) -> None:
        """Starts copies, before the product. It comes even before `begin`."""

    def begin(self, patch: Patch) -> None:
        """Prepares for new rows."""

    def fetch(self, locate: Locate) -> None:
        """Starts loads, while the product runs."""

    def apply(self, locate: Locate) -> None:
        raise NotImplementedError


class Scale(Change):
    def apply(self, locate: Locate) -> None:
        scale = locate().scale
        self.held.map(lambda r, i, score: score * scale)


class ScaleAndCap(Scale):
    """Where the scale `is_put_off`, a later multiplication takes it along."""

    def __init__(self, held: Held, softcap: Float32, is_put_off: Callable[[Float32], Boolean]) -> None:
        super().__init__(held)
        self._softcap, self._is_put_off = softcap, is_put_off

    def apply(self, locate: Locate) -> None:
        cap, scale = self._softcap, locate().scale

        def capped() -> None:
            inner = clamp(scale * reciprocal(cap), -1e30, 1e30)

            def change(r: int, i: int, score: Float32) -> tuple[Float32, Callable[[], Float32]]:
                bent = tanh(score * inner)
                return cap * bent, lambda: fma(-bent, bent, 1.0)

            self.held.bend(change)

        def scaled() -> None:
            with when(~self._is_put_off(scale)):
                Scale.apply(self, locate)

        either(cap > 0.0, capped, scaled)


class Slope(Change):
    """ALiBi."""

    def __init__(self, held: Held, table: Table) -> None:
        super().__init__(held)
        self._table, self._slopes = table, Registers(held.rows)

    def begin(self, patch: Patch) -> None:
        self._slopes.assign(-self._table.get(patch.sequence, head, 0.0) for head in patch.heads)

    def apply(self, locate: Locate) -> None:
        held = self.held
        with when(self._table.address != 0):
            patch, slopes = locate(), list(self._slopes)
            past = (-patch.shift if held.holds_keys else patch.shift) - patch.first_column - held.columns.first
            ahead = [Float32(row + past) for row in patch.rows]
            held.map(lambda r, i, score: fma(absolute(ahead[r] - float(held.columns.offset(i))), slopes[r], score))
