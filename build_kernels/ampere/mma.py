"""Matrix products of one warp, in strips of 16 rows, accumulated in float32 registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass import Float32, Int32

from build_kernels.device.arithmetic import PTX_TYPES
from build_kernels.device.fragments import STEP_BYTES, WARP_ROWS, Accumulator, Fragment, Rows, load_matrices
from build_kernels.device.memory import store
from build_kernels.device.shared import LINE, Tile
from build_kernels.device.threads import lane_index
from build_kernels.device.tracing import Value, afresh, operands, ptx

SIDE = 16
"""Of the squares in which operands are read."""

Squares = Callable[[int, int], Sequence[Int32]]
"""A thread's four words of an operand's square, by its place across the sum and its step along it."""


class Strips:
    """Accumulators, one under another."""

    def __init__(self, rows: int, columns: int) -> None:
        self.each, self.columns = [Accumulator(columns) for _ in range(rows // WARP_ROWS)], columns

    def fill(self, value: Value) -> None:
        for strip in self.each:
            strip.assign([value] * len(strip))

    def read(self) -> list[list[Float32]]:
        return [row for strip in self.each for row in strip.read()]

    def write(self, rows: Rows) -> None:
        for i, strip in enumerate(self.each):
            strip.write(rows[2 * i : 2 * i + 2])


def own_rows(first: Value, rows: int) -> list[Int32]:
    """Those in which this thread holds values, of a warp's `rows`."""
    own = first + (afresh(lane_index()) >> 2)
    return [own + row for row in range(0, rows, 8)]


@dataclass(frozen=True)
class Part:
    """Of a tile in shared memory. It starts with a panel, or at a multiple of a width that lies within one.

    It has eight rows in every `period`.
    """

    tile: Tile
    first_row: Value = 0
    first_column: Value = 0
    period: int = 8

    def as_left(self, *, down: bool = False) -> Squares:
        """The product sums along the tile's rows or, if `down`, down its columns."""
        return self._squares(down, rows_first=not down)

    def as_right(self, *, down: bool = False) -> Squares:
        return self._squares(down, rows_first=down)

    def store(self, fragments: Sequence[Fragment]) -> None:
        lane = afresh(lane_index())
        own = self._offset(lane >> 2, 0) + 4 * (lane & 3)
        for strip, fragment in enumerate(fragments):
            for i, word in enumerate(fragment):
                store(self._address(own ^ (i & 2) * 8, strip, i // 4) + (i & 1) * self.period * LINE, [word])

    def _squares(self, down: bool, *, rows_first: bool) -> Squares:
        lane = afresh(lane_index())
        row_half, column_half = (lane >> 3 & 1, lane >> 4) if rows_first else (lane >> 4, lane >> 3 & 1)
        own = self._offset(lane & 7, column_half) + row_half * (self.period * LINE)

        def square(across: int, step: int) -> Sequence[Int32]:
            address = self._address(own, step, across) if down else self._address(own, across, step)
            return load_matrices(address, transposed=down)

        return square

    def _offset(self, row: Int32, chunk: Value) -> Int32:
        panel, first_chunk = self.first_column >> 6, self.first_column >> 3 & 7
        return panel * self.tile.panel_bytes + (self.first_row + row) * LINE + (((first_chunk + chunk) ^ row) << 4)

    def _address(self, own: Int32, down: int, right: int) -> Int32:
        """So many squares on from a lane's `own` offset."""
        fixed = down * 2 * self.period * LINE + right // 4 * self.tile.panel_bytes
        return self.tile.address + (own ^ right % 4 * STEP_BYTES) + fixed


def in_registers(fragments: Sequence[Fragment]) -> Squares:
    return lambda strip, step: [fragments[strip][4 * step + i] for i in range(4)]


def multiply(result: Strips, left: Squares, right: Squares, depth: int, dtype: str) -> None:
    """`result += left @ right`, over `depth` terms."""
    kind = PTX_TYPES[dtype]
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
    text += f" {operands(0, 4)}, {operands(4, 4)}, {operands(8, 2)}, {operands(10, 4)};"
    for step in range(depth // SIDE):
        lefts = [left(strip, step) for strip in range(len(result.each))]
        for across in range(result.columns // SIDE):
            words = right(across, step)
            for strip, own in zip(result.each, lefts, strict=True):
                for half in (0, 1):
                    cells = range(8 * across + 4 * half, 8 * across + 4 * half + 4)
                    inputs = *own, *words[2 * half : 2 * half + 2], *(strip[i] for i in cells)
                    for i, value in zip(cells, ptx(text, *inputs, out=[Float32] * 4), strict=True):
                        strip[i] = value
