"""dQ as a sum over tiles of keys, with no launch to clear it before or to round it after.

Each of two warpgroups leaves its part of a step's dQ, 64 by 64, in shared memory. A `Sender` warp copies it to the
slot's sums if its tile of keys is the first to meet these queries, and else adds it, after the first or after all
earlier ones. A `Finisher` warp waits until a ledger shows every addition, and writes the part out while it is in L2.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Float32, Int32, Int64

from build_kernels.device.backward.arguments import PassArguments
from build_kernels.device.backward.rows import store_row
from build_kernels.device.backward.schedule import Geometry, Work, WorkQueue
from build_kernels.device.backward.workspace import STRIP, Ledger
from build_kernels.device.memory import Array, element, load_words, store
from build_kernels.device.pipeline import Cursor, Ring
from build_kernels.device.shared import SharedMemory, shared_address
from build_kernels.device.threads import WARP, block_count, block_index, from_lane, lane_index, sync_warp, thread_index
from build_kernels.device.tracing import Pointer, Value, Variable, loop, maximum, minimum, ptx, repeat, when, where

PARTS = 2
SIDE = 64
PART_BYTES = 4 * SIDE * SIDE
RUN_BYTES = 16 * WARP
"""A part lies as the accumulator does: warp by warp, in runs of four values from each lane."""


def stage_part(address: Int32, values: Sequence[Float32]) -> None:
    mine = address + (thread_index() >> 5 & 3) * (PART_BYTES // 4) + 16 * lane_index()
    for i in range(0, len(values), 4):
        store(mine + i // 4 * RUN_BYTES, values[i : i + 4])


def _wait_for(count: Pointer, least: Int32, nap: int) -> None:
    with repeat(lambda: ptx("ld.acquire.gpu.global.b32 $0, [$1];", count, out=Int32) < least):
        ptx(f"nanosleep.u32 {nap};")


@dataclass(frozen=True)
class Sender:
    ring: Ring
    geometry: Geometry
    lazy: int = 0

    def run(self, arguments: PassArguments, queue: WorkQueue, part: Int32) -> None:
        workspace, cursor, leads = arguments.shape.workspace, Cursor(self.ring, part), lane_index() == 0
        tile_q, tile_k = self.geometry.passing, self.geometry.held
        for address in queue.addresses():
            for step in Work.read(address).steps(tile_q):
                work = Work.read(address)
                slot = work.slot + step.head * work.head_slots + step.position // tile_q
                first_key = maximum(arguments.shape.window.first(step.position + work.position - work.diagonal), 0)
                earlier = work.position // tile_k - first_key // tile_k
                count = workspace.ledger(slot) + Int64(4 * part)
                with when(earlier > 0):
                    _wait_for(count, minimum(earlier, arguments.order.most_awaited), 32)
                    if self.lazy < 2:
                        ptx("fence.proxy.async.global;")
                stage = cursor.next_full()
                ends = element(workspace.sums, PARTS * slot + part, PART_BYTES), stage.address
                copy = f"bulk.global.shared::cta.bulk_group{{}} [$0], [$1], {PART_BYTES};"
                ptx("cp.async." + copy.format(""), *ends, only_if=leads & (earlier == 0))
                ptx("cp.reduce.async." + copy.format(".add.f32"), *ends, only_if=leads & (earlier > 0))
                ptx("cp.async.bulk.commit_group;")
                ptx("cp.async.bulk.wait_group.read 0;")
                sync_warp()
                stage.free.arrive()
                ptx("cp.async.bulk.wait_group 0;")
                if self.lazy < 2:
                    ptx("fence.proxy.async.global;")
                ptx(f"red.{'relaxed' if self.lazy else 'release'}.gpu.global.add.s32 [$0], 1;", count, only_if=leads)


class Finisher:
    """A block finishes every `block_count`-th part. Its other warps join in when their own work is done."""

    def __init__(self, memory: SharedMemory, tile_q: int, dtype: str, discards: bool) -> None:
        self._taken, self._stacked, self._dtype = memory.reserve(4), tile_q > SIDE, dtype
        self._discards = discards

    def initialise(self) -> None:
        with when(thread_index() == 0):
            store(shared_address(self._taken), [0])

    def run(self, arguments: PassArguments, dq: Array) -> None:
        workspace, number = arguments.shape.workspace, Variable(0)

        def more() -> Value:
            with when(lane_index() == 0):
                number.value = ptx("atom.shared.add.s32 $0, [$1], 1;", shared_address(self._taken), out=Int32)
            number.value = from_lane(number.value, 0) * block_count() + block_index()
            return number.value < PARTS * workspace.tiles * arguments.shape.heads

        with repeat(more):
            address, part = workspace.ledger(number.value >> 1), number.value & 1
            ledger = Ledger.read(address)
            _wait_for(address + Int64(4 * part), ledger.expected, 500)
            row, column = (SIDE * part, 0) if self._stacked else (0, SIDE * part)
            target = dq.at(ledger.batch, ledger.row + row + (lane_index() >> 2), ledger.head) + Int64(2 * column)
            sums = element(workspace.sums, number.value, PART_BYTES) + Int64(16 * lane_index())
            rows, width = ledger.rows - row, arguments.shape.head_dim - column
            for chunk in loop(0, 2 * minimum(rows + STRIP - 1 >> 4, SIDE // STRIP)):
                values = [Variable(0.0) for _ in range(16)]
                with when(ledger.expected > 0):
                    source = element(sums, chunk, 4 * RUN_BYTES)
                    loaded = [value for run in range(4) for value in load_words(source + run * RUN_BYTES, 4, Float32)]
                    for value, found in zip(values, loaded, strict=True):
                        value.value = found * arguments.scoring.scale
                for half in (0, 1):
                    down, across = (chunk >> 1) * STRIP + 8 * half, (chunk & 1) * (SIDE // 2)
                    place = element(target, down, dq.row_stride) + Int64(2 * across)
                    mine = [values[i + 2 * half + j].value for i in range(0, 16, 4) for j in (0, 1)]
                    store_row(place, mine, self._dtype, where(down + (lane_index() >> 2) < rows, width - across, 0))
            if self._discards:
                sync_warp()
                for line in range(PART_BYTES // 128 // WARP):
                    ptx("discard.global.L2 [$0], 128;", sums + Int64(112 * lane_index() + line * 128 * WARP))
