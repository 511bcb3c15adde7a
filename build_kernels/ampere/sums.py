"""dQ as float32 sums, which start as zeros. Warps add to them from their registers, and `finish` rounds them.

A slot's sums are squares of eight rows by eight columns, row after row of them. A square has its even columns and then
its odd ones, so that each addition of a warp covers one line.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cutlass import Int32, Int64

from build_kernels.attention.backward.arguments import PassArguments
from build_kernels.attention.backward.schedule import Geometry, Step, Work
from build_kernels.attention.backward.turns import slot_of, turn, wait_for
from build_kernels.attention.backward.workspace import Workspace
from build_kernels.attention.changes import Custom
from build_kernels.device.fragments import Rows
from build_kernels.device.memory import element
from build_kernels.device.shared import LINE
from build_kernels.device.threads import lane_index, sync_warp
from build_kernels.device.tracing import Pointer, Value, Variable, afresh, ptx, when

SQUARE = 8


def square_at(workspace: Workspace, columns: Int32, slot: Int32, row: Value, column: Value) -> Pointer:
    start = element(workspace.sums, slot, 4 * workspace.tile_q * columns)
    return start + Int64(4 * (row * columns + column * SQUARE))


class Sender:
    def __init__(self, arguments: PassArguments, geometry: Geometry, columns: Int32, warps: int) -> None:
        self._arguments, self._geometry, self._columns, self._warps = arguments, geometry, columns, warps

    @contextmanager
    def in_turn(self, work: Callable[[], Work], step: Step, custom: Custom) -> Iterator[None]:
        """Around a step's additions. If they must be reproducible, the ledger counts the warps that are done."""
        workspace = self._arguments.shape.workspace
        self._slot, earlier = Variable(slot_of(work(), step, self._geometry)), Variable(-1)
        with when(self._arguments.order.most_awaited > 1):
            self._slot.value, earlier.value = turn(self._arguments, self._geometry, work(), step, custom)
            wait_for(workspace.ledger(self._slot.value), earlier.value * self._warps, nap=32)
        yield
        with when(earlier.value >= 0):
            sync_warp()  # one lane then releases the additions of all
            count = workspace.ledger(self._slot.value)
            ptx("red.release.gpu.global.add.s32 [$0], 1;", count, only_if=lane_index() == 0)

    def add(self, rows: Rows, first_row: Int32, first_column: Int32) -> None:
        workspace, lane = self._arguments.shape.workspace, afresh(lane_index())
        first = square_at(workspace, self._columns, self._slot.value, first_row, first_column) + Int64(4 * lane)
        for r, row in enumerate(rows):
            start = first + Int64(4 * SQUARE * r * self._columns)
            for i, value in enumerate(row):
                ptx(f"red.relaxed.gpu.global.add.f32 [$0+{i * LINE}], $1;", start, value)
