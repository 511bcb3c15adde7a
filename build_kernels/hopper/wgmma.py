"""Warpgroup matrix products: 64 rows, accumulated in float32 registers."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Boolean, Float32, Int32

from build_kernels.device.arithmetic import PTX_TYPES
from build_kernels.device.fragments import STEP_BYTES, Accumulator, Fragment
from build_kernels.device.shared import LINE, Tile
from build_kernels.device.tracing import Registers, Value, operands, pinned, ptx
from fmha_runtime.dtypes import ITEM_BYTES

ROWS = 64


_DESCRIPTOR_HIGH = (1 << 30) | (8 * LINE >> 4)  # the 128-byte swizzle, and the distance between groups of eight rows


@dataclass(frozen=True)
class Operand:
    """An operand in shared memory. The product sums along the tile's rows or, if `down`, down its columns."""

    tile: Tile
    down: bool = False
    kept: Fragment | None = None
    """A left operand's first columns. In registers they spare shared memory, which bounds narrow products."""

    @property
    def steps(self) -> int:
        return (self.tile.rows if self.down else self.tile.columns) * ITEM_BYTES[self.tile.dtype] // STEP_BYTES

    def descriptor(self, step: int, first: int = 0) -> Int32:
        """The low word: where this step starts for the result's columns from `first`, and the panels' distance."""
        panel, within = divmod(step * STEP_BYTES, LINE)
        offset = step * 16 * LINE if self.down else panel * self.tile.panel_bytes + within
        offset += first // self.tile.panel_columns * self.tile.panel_bytes if self.down else first * LINE
        return ((self.tile.address & 0x3FFFF) >> 4) + ((offset >> 4) + (self.tile.panel_bytes >> 4 << 16))


def multiply(
    result: Accumulator, left: Fragment | Operand, right: Operand, accumulate: Value = False, *, lingers: bool = False
) -> None:
    """Starts `result (+)= left @ right`, which `wait` later waits for. One that `lingers` returns in its last step."""
    fragment = left if isinstance(left, Fragment) else left.kept
    _pin(result)
    if fragment:
        _pin(fragment)
    ptx("wgmma.fence.sync.aligned;")
    for step in range(right.steps):
        if lingers and step == right.steps - 1:
            ptx("wgmma.commit_group.sync.aligned;")
        source = fragment if fragment and step < fragment.steps else left
        for span in result.spans:
            _step(result, span, source, right, step, Boolean(True if step else accumulate))
    ptx("wgmma.commit_group.sync.aligned;")
    if lingers:
        ptx("wgmma.wait_group.sync.aligned 1;")


def wait(result: Accumulator, *, later: int = 0) -> None:
    """Waits for the product into `result`, after which `later` others were started."""
    ptx(f"wgmma.wait_group.sync.aligned {later};")
    _pin(result)


def _pin(registers: Registers) -> None:
    registers.assign(pinned(list(registers)))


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
