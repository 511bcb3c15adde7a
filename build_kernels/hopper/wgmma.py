"""Warpgroup matrix products: 64 rows, accumulated in float32 registers."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Boolean, Float32, Int32

from build_kernels.device.arithmetic import PTX_TYPES, add_halves, fold, pack, unpack
from build_kernels.device.masks import Columns
from build_kernels.device.shared import LINE, Tile
from build_kernels.device.softmax import Rows
from build_kernels.device.threads import lane_index, thread_index
from build_kernels.device.tracing import Registers, Value, operands, ptx
from fmha_runtime.problem import ITEM_BYTES

ROWS = 64
ROW_LANES = 4
"""Lanes that share a row of an accumulator."""

STEP_BYTES = 32
"""What one instruction consumes along the reduction."""

_DESCRIPTOR_HIGH = (1 << 30) | (8 * LINE >> 4)  # the 128-byte swizzle, and the distance between groups of eight rows


def thread_rows() -> list[Int32]:
    """The two rows of an accumulator in which this thread holds values."""
    first = (thread_index() >> 5 & 3) * 16 + (lane_index() >> 2)
    return [first, first + 8]


def thread_columns() -> Columns:
    return Columns((thread_index() & 3) * 2, 8)


def _interleave(rows: Rows) -> list[Float32]:
    return [row[i + j] for i in range(0, len(rows[0]), 2) for row in rows for j in (0, 1)]


class Accumulator(Registers):
    """One instruction fills at most `widest` columns: its operands must fit the registers that a block starts with."""

    def __init__(self, columns: int, widest: int = 256) -> None:
        super().__init__(columns // 2)
        self.columns = columns
        self.spans = [range(first, min(first + widest, columns)) for first in range(0, columns, widest)]

    @classmethod
    def blank(cls, columns: int) -> Accumulator:
        """For a product that overwrites it. Nothing that these registers held before stays alive."""
        blank = cls(columns)
        blank.assign(ptx("", out=[Float32] * len(blank)))
        return blank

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
        """Rounds values that lie as in an accumulator."""
        self.assign(pack(_interleave(rows), self.dtype))

    def row_sums(self) -> list[Float32]:
        """This thread's part of each row's sum, added two at a time in float16."""
        pairs = [fold(add_halves, words, len(words)) for words in (list(self)[0::2], list(self)[1::2])]
        return [fold(operator.add, unpack([pair], self.dtype)) for pair in pairs]

    @staticmethod
    def place(first_row: Value) -> Int32:
        """Where this thread stores its first step, in a tile whose rows from `first_row` on are the fragment's."""
        row = first_row + (thread_index() >> 5 & 3) * 16 + (lane_index() & 15)
        return row * LINE + ((lane_index() >> 4 ^ row & 7) << 4)

    def store(self, tile: Tile, place: Int32) -> None:
        for step in range(self.steps):
            chunk = (place ^ step % 4 * STEP_BYTES) + tile.line(0, step // 4)
            words = (self[4 * step + i] for i in range(4))
            ptx(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operands(1, 4)};", chunk, *words)


@dataclass(frozen=True)
class Operand:
    """An operand in shared memory. The product sums along the tile's rows or, if `down`, down its columns."""

    tile: Tile
    down: bool = False

    @property
    def steps(self) -> int:
        return (self.tile.rows if self.down else self.tile.columns) * ITEM_BYTES[self.tile.dtype] // STEP_BYTES

    def descriptor(self, step: int, first: int = 0) -> Int32:
        """The low word: where this step starts for the result's columns from `first`, and the panels' distance."""
        panel, within = divmod(step * STEP_BYTES, LINE)
        offset = step * 16 * LINE if self.down else panel * self.tile.panel_bytes + within
        offset += first // self.tile.panel_columns * self.tile.panel_bytes if self.down else first * LINE
        return ((self.tile.address & 0x3FFFF) >> 4) + ((offset >> 4) + (self.tile.panel_bytes >> 4 << 16))


def multiply(result: Accumulator, left: Fragment | Operand, right: Operand, accumulate: Value = False) -> None:
    """Starts `result (+)= left @ right` as one group, which `wait` later waits for."""
    _pin(result)
    if isinstance(left, Fragment):
        _pin(left)
    ptx("wgmma.fence.sync.aligned;")
    for step in range(right.steps):
        for span in result.spans:
            _step(result, span, left, right, step, Boolean(True if step else accumulate))
    ptx("wgmma.commit_group.sync.aligned;")


def wait(result: Accumulator, *, later: int = 0) -> None:
    """Waits for the product into `result`, after which `later` others were started."""
    ptx(f"wgmma.wait_group.sync.aligned {later};")
    _pin(result)


def _pin(registers: Registers) -> None:
    """Stops the compiler from moving work on these registers across this point."""
    registers.assign(ptx("", *registers, out=[registers.kind] * len(registers), tied=len(registers)))


def _step(result: Accumulator, span: range, left: Fragment | Operand, right: Operand, step: int, add: Boolean) -> None:
    cells, dtype = range(span.start // 2, span.stop // 2), right.tile.dtype
    first = 2 * len(cells)
    setup = f".reg .b64 a, b; mov.b64 b, {{${first + 1}, {_DESCRIPTOR_HIGH}}};"
    if isinstance(left, Fragment):
        source, inputs, transposed = operands(first + 2, 4), [left[4 * step + i] for i in range(4)], [right.down]
    else:
        setup += f" mov.b64 a, {{${first + 2}, {_DESCRIPTOR_HIGH}}};"
        source, inputs, transposed = "a", [left.descriptor(step)], [left.down, right.down]
    flags = "".join(f", {flag:d}" for flag in transposed) if ITEM_BYTES[dtype] == 2 else ""
    shape = f"m{ROWS}n{len(span)}k{STEP_BYTES // ITEM_BYTES[dtype]}.f32.{PTX_TYPES[dtype]}.{PTX_TYPES[dtype]}"
    text = f"wgmma.mma_async.sync.aligned.{shape} {operands(0, len(cells))}, {source}, b, ${first}, 1, 1{flags};"
    inputs = [*(result[i] for i in cells), add, right.descriptor(step, span.start), *inputs]
    sums = ptx(f"{{ {setup} {text} }}", *inputs, out=[Float32] * len(cells), tied=len(cells))
    for i, value in zip(cells, sums, strict=True):
        result[i] = value
