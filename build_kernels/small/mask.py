"""The launch before attention with a boolean mask, which packs it as `attention.mask_bits` reads it.

A block takes a strip of 32 queries, and each of its warps every 16th square of 32 keys. There a lane reads a key's
column, which is that key's word, and a vote gives each query's.
"""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Int32, Int64

from build_kernels.attention.bias import Matrix
from build_kernels.attention.mask_bits import MaskBits
from build_kernels.device.memory import element, load, store
from build_kernels.device.shared import SharedMemory, Tile
from build_kernels.device.threads import (
    WARP,
    across,
    block_index,
    follow_previous_launch,
    lane_index,
    sync_block,
    thread_index,
    votes,
)
from build_kernels.device.tracing import Variable, loop, maximum, minimum, ptx, when, where
from build_kernels.limits import NoTuning
from fmha_runtime.packs.convention import MASK_STRIP
from fmha_runtime.packs.manifest import Spec

WARPS = 16


@dataclass(frozen=True)
class MaskArguments:
    given: Matrix
    mask: MaskBits
    """The words of `by_key` are null unless a backward pass wants them."""
    heads: Int32
    strips: Int32


class Kernel:
    Arguments = MaskArguments
    threads, cluster = WARPS * WARP, 1
    tile_q, tile_k = MASK_STRIP, threads

    def __init__(self, spec: Spec, tuning: NoTuning) -> None:
        self._memory = SharedMemory()
        self._views = self._memory.reserve(8 * WARPS)
        self.shared_bytes = self._memory.bytes
        self.tiles: dict[str, Tile] = {}

    def run(self, arguments: MaskArguments) -> None:
        given, mask = arguments.given, arguments.mask
        slab, strip = block_index() // arguments.strips, block_index() % arguments.strips
        batch, head, first_query = slab // arguments.heads, slab % arguments.heads, strip * MASK_STRIP
        first, end = Variable(given.keys), Variable(0)
        follow_previous_launch()
        for square in loop(thread_index() >> 5, mask.by_query.columns // WARP, WARPS):
            key, of_key, of_query = square * WARP + lane_index(), Int32(0), Int32(0)
            column = Int64(minimum(key, given.keys - 1)) * given.key_stride
            rows = (given.rows.at(batch, minimum(first_query + i, given.queries - 1), head) for i in range(MASK_STRIP))
            for i, byte in enumerate([ptx("ld.global.u8 $0, [$1];", row + column, out=Int32) for row in rows]):
                is_seen = (byte != 0) & (key < given.keys)
                of_key |= where(is_seen, Int32(1) << i, 0)
                of_query = where(lane_index() == i, votes(is_seen), of_query)
            store(element(mask.by_query.words.at(batch, first_query + lane_index(), head), square), [of_query])
            store(element(mask.by_key.words.at(batch, key, head), strip), [of_key], mask.by_key.words.address != 0)
            first.value = where(of_key != 0, minimum(first.value, key), first.value)
            end.value = where(of_key != 0, key + 1, end.value)

        views, view = (
            self._memory.address(self._views),
            [across(WARP, minimum, first.value), across(WARP, maximum, end.value)],
        )
        store(views + 8 * (thread_index() >> 5), view, only_if=lane_index() == 0)
        sync_block()
        with when(thread_index() < WARP):
            own = views + 8 * (lane_index() % WARPS)
            view = [across(WARPS, minimum, load(own)), across(WARPS, maximum, load(own + 4))]
            store(mask.ranges.at(batch, strip, head), view, only_if=lane_index() == 0)
