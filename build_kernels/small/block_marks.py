"""The first launch of block-sparse attention, which checks a caller's lists and turns them into a table of bytes.

A warp takes one block of queries. Its row has a byte for each block of keys, and then one that says if a list is bad.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64

from build_kernels.device.memory import Array, element, load, load_if
from build_kernels.device.threads import (
    WARP,
    any_lane,
    block_index,
    follow_previous_launch,
    lane_index,
    sync_warp,
    thread_index,
)
from build_kernels.device.tracing import Pointer, Value, Variable, clamp, loop, ptx, when, where
from fmha_runtime.packs.manifest import Spec

WARPS = 4

Place = tuple[Int32, Int32, Int32]
"""Batch, block of queries and head."""


@dataclass(frozen=True)
class Given:
    """Its addresses are null if the call has no such lists."""

    counts: Array
    indices: Array
    index_stride: Int64
    width: Int32

    def count(self, place: Place) -> Int32:
        return load_if(self.counts.address != 0, self.counts.at(*place), 0)

    def blocks(self, place: Place) -> Iterator[Int32]:
        """A loop on the GPU, in which the lanes take turns."""
        for i in loop(lane_index(), clamp(self.count(place), 0, self.width), WARP):
            yield load(element(self.indices.at(*place), i, self.index_stride))


@dataclass(frozen=True)
class MarkArguments:
    first: Given
    second: Given
    marks: Pointer
    rows: Int32
    heads: Int32
    query_blocks: Int32
    key_blocks: Int32


class Kernel:
    Arguments = MarkArguments
    threads, cluster, shared_bytes = WARPS * WARP, 1, 0
    tile_q, tile_k = WARPS, WARP

    def __init__(self, spec: Spec, tuning: object) -> None:
        pass

    def run(self, arguments: MarkArguments) -> None:
        row, blocks = block_index() * WARPS + (thread_index() >> 5), arguments.key_blocks
        slab, marks = row // arguments.query_blocks, element(arguments.marks, row, blocks + 1)
        place = slab // arguments.heads, row % arguments.query_blocks, slab % arguments.heads

        def mark(index: Int32, value: Value) -> None:
            ptx("st.global.u8 [$0], $1;", element(marks, index, 1), value)

        follow_previous_launch()
        with when(row < arguments.rows):
            is_bad = _is_bad(arguments.first, place, blocks) | _is_bad(arguments.second, place, blocks)
            for index in loop(lane_index(), blocks + 1, WARP):
                mark(index, where(is_bad & (index == blocks), 1, 0))
            sync_warp()
            with when(~is_bad):
                for given in (arguments.first, arguments.second):
                    for block in given.blocks(place):
                        mark(block, 1)


def _is_bad(given: Given, place: Place, blocks: Int32) -> Boolean:
    count = given.count(place)
    found = Variable((count < 0) | (count > given.width))
    for block in given.blocks(place):
        found.value |= (block < 0) | (block >= blocks)
    return any_lane(found.value)
