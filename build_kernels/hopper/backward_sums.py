"""dQ as a sum over tiles of keys, with no launch to clear it before or to round it after.

Each of two warpgroups leaves its part of a step's dQ, 64 by 64, in shared memory. A sender warp copies it to the slot's
sums if its tile of keys is the first to meet these queries, and else adds it, after the first or after all earlier
ones. A finisher warp waits until a ledger shows every addition, and writes the part out while it is still in L2.

A part is eight chunks of 16 rows by 32 columns. A chunk is four runs, in which a finisher's lane finds all of eight
columns of two rows; a swizzle keeps the warpgroup's stores off each other's banks.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from build_kernels.attention.backward.turns import wait_for
from build_kernels.attention.backward.workspace import Ledger
from build_kernels.device.arithmetic import pack
from build_kernels.device.memory import element, load_words, store
from build_kernels.device.shared import SharedMemory
from build_kernels.device.threads import (
    WARP,
    block_count,
    block_index,
    from_lane,
    lane_index,
    sync_warp,
    thread_index,
)
from build_kernels.device.tracing import Pointer, Registers, Variable, loop, minimum, ptx, repeat, when, where
from fmha_runtime.packs.convention import SUMS_BYTES

PARTS = 2
SIDE = 64
RUN_BYTES = 16 * WARP
CHUNK_BYTES = 4 * RUN_BYTES
PART_BYTES = SUMS_BYTES // PARTS


def place_in_part() -> Int32:
    """For `stage_part`."""
    return (thread_index() >> 5 & 3) * 2 * CHUNK_BYTES + (lane_index() & 3) * RUN_BYTES + 16 * lane_index()


def stage_part(address: Int32, place: Int32, values: Sequence[Float32]) -> None:
    """Stores a warpgroup's accumulator."""
    for i in range(len(values) // 4):
        store((place ^ i % 4 * 16) + address + i // 4 * CHUNK_BYTES, values[4 * i : 4 * i + 4])


def _await_sums(arguments: Any, number: Int32, expected: Int32) -> None:
    """Waits for all additions to a part, and leaves their sum in its first chain."""
    shape, bits = arguments.shape, arguments.order.chain_bits
    workspace, chains = shape.workspace, minimum(1 << bits, expected)
    for chain in loop(0, chains):
        counts = workspace.ledger(workspace.in_chain(number >> 1, chain, shape.heads))
        wait_for(counts + Int64(4 * (number & 1)), ((expected - chain - 1) >> bits) + 1, nap=1000)
    with when(chains > 1, rare=True):
        stride = Int64(workspace.tiles * shape.heads) * SUMS_BYTES
        _join_chains(element(workspace.sums, number, PART_BYTES), stride, chains)


def _join_chains(sums: Pointer, stride: Int64, chains: Int32) -> None:
    """Adds a part's later chains to its first, in order."""
    for offset in loop(16 * lane_index(), PART_BYTES, RUN_BYTES):
        total = Registers(4)
        total.assign([0.0] * 4)
        for chain in loop(0, chains, unroll=4):
            total.assign(map(operator.add, total, load_words(element(sums + Int64(offset), chain, stride), 4, Float32)))
        store(sums + Int64(offset), list(total))
    sync_warp()


class Finisher:
    """A block finishes every `block_count`-th part. Its other warps join in when their own work is done."""

    def __init__(self, memory: SharedMemory, tile_q: int, dtype: str) -> None:
        self._taken = partial(memory.address, memory.reserve(4))
        self._stacked, self._dtype = tile_q > SIDE, dtype

    def initialise(self) -> None:
        with when(thread_index() == 0):
            store(self._taken(), [0])

    def run(self, arguments: Any) -> None:
        number = Variable(0)

        def more() -> Boolean:
            with when(lane_index() == 0):
                number.value = ptx("atom.shared.add.s32 $0, [$1], 1;", self._taken(), out=Int32)
            number.value = from_lane(number.value, 0) * block_count() + block_index()
            return number.value < PARTS * arguments.shape.workspace.tiles * arguments.shape.heads

        with repeat(more):
            self._finish(arguments, number.value)

    def _finish(self, arguments: Any, number: Int32) -> None:
        workspace, dq, lane = arguments.shape.workspace, arguments.dq, lane_index()
        address, part = workspace.ledger(number >> 1), number & 1
        sums = element(workspace.sums, number, PART_BYTES)
        _await_sums(arguments, number, Ledger.read(address).expected)
        ledger = Ledger.read(address)
        ptx(f"cp.async.bulk.prefetch.L2.global [$0], {PART_BYTES};", sums, only_if=(lane == 0) & (ledger.expected > 0))
        row, column = (lane >> 2) + SIDE * part * self._stacked, 8 * (lane & 3) + SIDE * part * (not self._stacked)
        target = dq.at(ledger.batch, ledger.row + row, ledger.head) + Int64(2 * column)
        rows, columns = ledger.rows - row, arguments.shape.head_dim - column
        for chunk in loop(0, PART_BYTES // CHUNK_BYTES):
            down, across, values = (chunk >> 1) * 16, (chunk & 1) * 32, Registers(16)
            values.assign([where(ledger.first < 0, arguments.shape.batch.poison, 0.0)] * 16)
            with when((ledger.expected > 0) & (down < rows) & (across < columns)):
                runs = [sums + Int64(chunk * CHUNK_BYTES + run * RUN_BYTES + 16 * (lane ^ run)) for run in range(4)]
                found = [value for run in runs for value in load_words(run, 4, Float32)]
                values.assign(value * arguments.scoring.scale for value in found)
            for half in (0, 1):
                words = pack([values[4 * run + 2 * half + i] for run in range(4) for i in (0, 1)], self._dtype)
                place = element(target, down + 8 * half, dq.row_stride) + Int64(2 * across)
                store(place, words, only_if=(down + 8 * half < rows) & (across < columns))
