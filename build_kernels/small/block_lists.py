"""Turns the table of `block_marks` into the `Lists` of one kernel's tiles. A warp takes one held tile."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64

from build_kernels.device.memory import element
from build_kernels.device.threads import (
    WARP,
    block_index,
    follow_previous_launch,
    lane_index,
    sync_warp,
    thread_index,
    votes,
)
from build_kernels.device.tracing import Pointer, Value, Variable, loop, ptx, when, where
from fmha_runtime.packs.manifest import Spec

WARPS = 4


@dataclass(frozen=True)
class Side:
    tiles: Int32
    block_tiles: Int32
    """In one block."""
    stride: Int32
    """Between its blocks' marks."""

    def offset(self, tile: Int32) -> Int64:
        return Int64(tile // self.block_tiles) * Int64(self.stride)


@dataclass(frozen=True)
class ListArguments:
    marks: Pointer
    slab_bytes: Int64
    held: Side
    passing: Side
    fault: Int32
    """Where, in a row of marks, the byte of a bad list lies. Negative if keys are held."""
    rows: Int32
    words: Pointer


class Kernel:
    Arguments = ListArguments
    threads, cluster, shared_bytes = WARPS * WARP, 1, 0
    tile_q, tile_k = WARPS, WARP

    def __init__(self, spec: Spec, tuning: object) -> None:
        pass

    def run(self, arguments: ListArguments) -> None:
        held, passing, lane = arguments.held, arguments.passing, lane_index()
        row = block_index() * WARPS + (thread_index() >> 5)
        marks = element(arguments.marks, row // held.tiles, arguments.slab_bytes) + held.offset(row % held.tiles)
        words = element(arguments.words, row, 4 * (passing.tiles + 1))

        def put(index: Value, half: int, value: Value, only_if: Boolean) -> None:
            ptx("st.global.u16 [$0], $1;", element(words, index) + 2 * half, value, only_if=only_if)

        follow_previous_launch()
        with when(row < arguments.rows):
            count = Variable(where(_is_set(marks + Int64(arguments.fault), arguments.fault >= 0), 1, 0))
            put(0, 1, 0, lane == 0)  # work that has no tile takes the first word's
            sync_warp()
            for first in loop(0, passing.tiles + 1, WARP):
                tile = first + lane
                is_listed = _is_set(marks + passing.offset(tile), tile < passing.tiles)
                listed = votes(is_listed)
                rank = count.value + _ones(listed & ((Int32(1) << lane) - 1))
                put(tile, 0, rank, tile <= passing.tiles)
                put(rank, 1, tile, is_listed)
                count.value += _ones(listed)


def _is_set(address: Pointer, exists: Boolean) -> Boolean:
    byte = Variable(0)
    with when(exists):
        byte.value = ptx("ld.global.u8 $0, [$1];", address, out=Int32)
    return byte.value != 0


def _ones(word: Int32) -> Int32:
    return ptx("popc.b32 $0, $1;", word, out=Int32, pure=True)
