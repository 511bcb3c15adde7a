"""The order in which tiles of keys add to a slot's sums of dQ."""

from __future__ import annotations

from cutlass import Int32

from build_kernels.attention.backward.arguments import PassArguments
from build_kernels.attention.backward.schedule import Geometry, Step, Work
from build_kernels.attention.backward.workspace import Ledger
from build_kernels.attention.changes import Custom
from build_kernels.device.tracing import Pointer, Variable, maximum, ptx, repeat, when, where


def slot_of(work: Work, step: Step, geometry: Geometry) -> Int32:
    return work.slot + step.head * work.head_slots + step.position // geometry.passing


def turn(arguments: PassArguments, geometry: Geometry, work: Work, step: Step, custom: Custom) -> tuple[Int32, Int32]:
    """The slot in its chain that a step adds to, and how many additions come earlier there.

    That is negative for a tile which the ledger does not expect. Such a one is all zeros.
    """
    shape, slot = arguments.shape, slot_of(work, step, geometry)
    ((first_key, _),) = shape.window.views([step.position + work.position - work.diagonal], Int32(0))
    tile = work.position // geometry.held
    first = maximum(first_key, 0) // geometry.held
    rank = Variable(0 if custom.sparse else tile - first)
    if custom.sparse:  # its sums start as zeros, so only reproducible ones have an order
        with when(arguments.order.most_awaited > 1):
            lists = custom.sparse.sum_lists
            row = lists.row(work.sequence, work.passing_head, step.position // geometry.passing)
            rank.value = lists.between(row, first, tile)[1]
    with when(custom.has_ranges):
        ledger = Ledger.read(shape.workspace.ledger(slot))
        rank.value = where(ledger.expects(tile), tile - ledger.first, -1)
    earlier, bits = rank.value, arguments.order.chain_bits
    return shape.workspace.in_chain(slot, earlier & ((1 << bits) - 1), shape.heads), earlier >> bits


def wait_for(count: Pointer, least: Int32, nap: int) -> None:
    with repeat(lambda: ptx("ld.acquire.gpu.global.b32 $0, [$1];", count, out=Int32) < least):
        ptx(f"nanosleep.u32 {nap};")
