"""The warps that send parts of dQ to their sums, by bulk copies."""

from __future__ import annotations

from cutlass import Int32, Int64

from build_kernels.attention.backward.arguments import PassArguments
from build_kernels.attention.backward.schedule import Geometry, Step, Work, each_work
from build_kernels.attention.backward.turns import turn, wait_for
from build_kernels.attention.changes import Custom
from build_kernels.device.memory import element
from build_kernels.device.pipeline import Cursor, Ring
from build_kernels.device.queue import Queue
from build_kernels.device.shared import publish_to_async_units
from build_kernels.device.threads import lane_index, sync_warp, uniform
from build_kernels.device.tracing import Variable, minimum, ptx, when, where
from build_kernels.hopper.backward_sums import PART_BYTES, PARTS

UNSIGNED = 8
"""The most copies that wait for one fence."""


class Sender:
    """A fence takes a good part of a step. So copies are signed in the ledger several at a time.

    Those that other blocks wait for are signed sooner: the first to each sum in pairs, and reproducible ones at once.
    """

    def __init__(self, arguments: PassArguments, geometry: Geometry, ring: Ring, part: Int32, custom: Custom) -> None:
        self._arguments, self._geometry, self._part, self._custom = arguments, geometry, part, custom
        self._cursor, self._leads = Cursor(ring, part), lane_index() == 0
        self._unsigned = Variable(Int64(0))
        """In each of the first lanes, the count that a copy has yet to raise."""
        self._is_due = Variable(False)

    def run(self, queue: Queue) -> None:
        for work in each_work(queue):
            for step in work().steps(self._geometry.passing, self._custom.lists):
                self._send(work(), step)
            with when(work().count > 0):
                self._settle()

    def _send(self, work: Work, step: Step) -> None:
        shape, most_awaited = self._arguments.shape, self._arguments.order.most_awaited
        slot, earlier = turn(self._arguments, self._geometry, work, step, self._custom)
        count, awaited = shape.workspace.ledger(slot) + Int64(4 * self._part), minimum(earlier, most_awaited)
        seen = ptx("ld.acquire.gpu.global.b32 $0, [$1];", count, out=Int32)  # while the last copy is under way
        with when(step.index > 0):
            self._settle()
        with when(uniform(seen) < awaited):
            wait_for(count, awaited, nap=32)
        ptx("fence.proxy.async.global;")
        ends = element(shape.workspace.sums, PARTS * slot + self._part, PART_BYTES), self._cursor.next_full().address
        publish_to_async_units()
        copy = f"bulk.global.shared::cta.bulk_group{{}} [$0], [$1], {PART_BYTES};"
        if self._custom.sparse:  # the first to come could be anywhere in its own list
            ptx("cp.reduce.async." + copy.format(".add.f32"), *ends, only_if=self._leads)
        else:
            ptx("cp.async." + copy.format(""), *ends, only_if=self._leads & (earlier == 0))
            ptx("cp.reduce.async." + copy.format(".add.f32"), *ends, only_if=self._leads & (earlier > 0))
        ptx("cp.async.bulk.commit_group;")
        place = step.index & (UNSIGNED - 1)
        self._unsigned.value = where((lane_index() == place) & (earlier >= 0), count, self._unsigned.value)
        is_awaited = (most_awaited > 1) | ((earlier == 0) & (place & 1 == 0))
        self._is_due.value = is_awaited | (place == UNSIGNED - 1) | step.is_last

    def _settle(self) -> None:
        """Follows each copy."""
        ptx("cp.async.bulk.wait_group.read 0;")
        sync_warp()
        self._cursor.latest.free.arrive()
        with when(self._is_due.value):
            self._sign()

    def _sign(self) -> None:
        """The fence releases the copies, which are not in L2 just because they are complete."""
        ptx("cp.async.bulk.wait_group 0;")
        ptx("fence.proxy.async.global;")
        sync_warp()
        ptx("fence.acq_rel.gpu;")
        count = self._unsigned.value
        ptx("red.relaxed.gpu.global.add.s32 [$0], 1;", count, only_if=count != 0)
        self._unsigned.value = 0
