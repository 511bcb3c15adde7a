"""The launch before the backward passes, which fills the workspace. A warp takes one strip of one head."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass

from cutlass import Boolean, Float32, Int32, Int64

from build_kernels.device.arithmetic import LOG2_E, exp2, fma, pack, unpack
from build_kernels.device.backward.arguments import Shape
from build_kernels.device.backward.schedule import tiles_in_view
from build_kernels.device.backward.workspace import STRIP, Ledger
from build_kernels.device.memory import Array, Table, element, load, load_if, load_words, store
from build_kernels.device.shared import Tile
from build_kernels.device.threads import WARP, across, block_count, block_index, follow_previous_launch, lane_index, thread_index
from build_kernels.device.tracing import Registers, Variable, clamp, loop, maximum, ptx, when, where
from fmha_runtime.manifest import Spec

WARPS = 4
ROW_LANES = 8
LANE_ROWS = STRIP * ROW_LANES // WARP


@dataclass(frozen=True)
class PrepareArguments:
    shape: Shape
    out: Array
    dout: Array
    lse: Array
    dlse: Array


class Kernel:
    Arguments = PrepareArguments
    threads, cluster, shared_bytes = WARPS * WARP, 1, 0
    tile_q, tile_k = STRIP, 8 * ROW_LANES

    def __init__(self, spec: Spec, tuning: object) -> None:
        self.dtype = spec.dtype
        self.tiles: dict[str, Tile] = {}

    def run(self, arguments: PrepareArguments) -> None:
        shape, workspace = arguments.shape, arguments.shape.workspace
        follow_previous_launch()
        with when((block_index() == 0) & (thread_index() == 0)):
            store(workspace.counters, [0] * 4)
        slots = workspace.tiles * shape.heads
        with when((workspace.ledgers != 0) & (block_index() <= slots // self.threads)):
            slot = block_index() * self.threads + thread_index()
            with when(slot < slots):
                _open_ledger(shape, slot)
        warp = block_index() * WARPS + (thread_index() >> 5)
        with when(warp < slots * (workspace.tile_q // STRIP)):
            self._strip(arguments, warp // shape.heads, warp % shape.heads)

    def _strip(self, arguments: PrepareArguments, strip: Int32, head: Int32) -> None:
        shape, workspace = arguments.shape, arguments.shape.workspace
        strips = workspace.tile_q // STRIP
        entry = shape.batch.owner(strip // strips, workspace.tile_q)
        slot, head_slots = workspace.slots(shape.batch, entry, shape.heads)
        first = (strip - shape.batch.first_tile(entry, workspace.tile_q) * strips) * STRIP
        length = where((entry.number < shape.batch.batch) & (first >= 0), entry.queries.length, 0)
        row, lane = first + (lane_index() >> 3), lane_index() & (ROW_LANES - 1)

        mine, leads = row + WARP // ROW_LANES * lane, lane < LANE_ROWS
        place, real = (entry.queries.batch, entry.queries.start + mine, head), leads & (mine < length) & (first >= 0)
        lse = load_if(real, arguments.lse.at(*place), -math.inf)
        dlse = load_if(real & (arguments.dlse.address != 0), arguments.dlse.at(*place), 0.0)
        starts = [a.at(entry.queries.batch, entry.queries.start + row, head) for a in (arguments.out, arguments.dout)]
        dots = self._dots(arguments, starts, where(first >= 0, length - row, 0))
        delta = dots[0]
        for i in range(1, LANE_ROWS):
            delta = where(lane == i, dots[i], delta)
        sees = lse > -math.inf
        delta = where(sees, delta - dlse, 0.0)

        with when(leads & (first >= 0) & (first < head_slots * workspace.tile_q)):
            slot += head * head_slots
            store(workspace.statistic(workspace.offsets, slot, mine), [where(sees, lse * -LOG2_E, -math.inf)])
            store(workspace.statistic(workspace.deltas, slot, mine), [delta])
        with when(shape.sinks.logits.address != 0):
            sink = shape.sinks.get(head, Boolean(True), self.dtype)
            term = across(WARP, operator.add, where(sees, -exp2((sink - lse) * LOG2_E) * delta, 0.0))
            store(element(workspace.sink_terms, head * workspace.tiles * strips + strip), [term], lane_index() == 0)

    def _dots(self, arguments: PrepareArguments, starts: list[Int64], rows: Int32) -> list[Float32]:
        """dO . O of every fourth row from `starts`, as far as `rows` go."""
        dots, step = Registers(LANE_ROWS), WARP // ROW_LANES
        dots.assign([0.0] * LANE_ROWS)
        for column in loop(8 * (lane_index() & (ROW_LANES - 1)), arguments.shape.value_dim, 8 * ROW_LANES):
            words = [[Registers(4, Int32) for _ in starts] for _ in dots]
            for i, pair in enumerate(words):
                for registers in pair:
                    registers.assign([0] * 4)
                with when(i * step < rows):
                    for registers, start, array in zip(pair, starts, (arguments.out, arguments.dout), strict=True):
                        registers.assign(load_words(element(start, i * step, array.row_stride) + Int64(2 * column), 4))
            for i, pair in enumerate(words):
                for a, b in zip(*(unpack(list(registers), self.dtype) for registers in pair), strict=True):
                    dots[i] = fma(a, b, dots[i])
        return [across(ROW_LANES, operator.add, dot) for dot in dots]


def _open_ledger(shape: Shape, slot: Int32) -> None:
    workspace = shape.workspace
    entry = shape.batch.owner(slot // shape.heads, workspace.tile_q)
    first, head_slots = workspace.slots(shape.batch, entry, shape.heads)
    head, tile = (slot - first) // maximum(head_slots, 1), (slot - first) % maximum(head_slots, 1)
    queries, keys, position = entry.queries, entry.keys.length, tile * workspace.tile_q
    rows = where((slot >= first) & (head < shape.heads), clamp(queries.length - position, 0, workspace.tile_q), 0)
    _, expected = tiles_in_view(shape.window, position + keys - queries.length, rows, keys, workspace.tile_k)
    words = [*vars(Ledger(0, 0, expected, rows, queries.batch, queries.start + position, head)).values(), 0]
    for i in (0, 4):
        store(workspace.ledger(slot) + 4 * i, words[i : i + 4])


def sum_sink_terms(shape: Shape, dsinks: Table, dtype: str) -> None:
    """One warp of each block of a later launch calls this. The terms are added in a fixed order."""
    workspace = shape.workspace
    count = workspace.tiles * (workspace.tile_q // STRIP)
    for head in loop(block_index(), where(dsinks.address != 0, shape.heads, 0), block_count()):
        total = Variable(0.0)
        for strip in loop(lane_index(), count, WARP):
            total.value += load(element(workspace.sink_terms, head * count + strip), Float32)
        gradient, address = across(WARP, operator.add, total.value), dsinks.at(0, head)
        with when(lane_index() == 0):
            with when(shape.sinks.item_bytes == 4):
                store(address, [gradient])
            with when(shape.sinks.item_bytes == 2):
                ptx("st.global.u16 [$0], $1;", address, *pack([gradient, gradient], dtype))
