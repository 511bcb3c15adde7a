"""The launch before the backward passes, which fills the workspace. A warp takes one strip of one head."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass

from cutlass import Float32, Int32, Int64

from build_kernels.attention.backward.arguments import Shape
from build_kernels.attention.backward.workspace import (
    BASE,
    DELTA,
    END,
    EXTREME,
    FIRST,
    OFFSET,
    STRIP,
    Entry,
    Ledger,
    statistics_of,
)
from build_kernels.attention.changes import Custom
from build_kernels.attention.masks import View, tiles_in
from build_kernels.device.arithmetic import LOG2_E, absolute, exp, fma, unpack
from build_kernels.device.memory import Array, Table, element, load, load_if, load_words, store, store_half
from build_kernels.device.shared import Tile
from build_kernels.device.threads import (
    WARP,
    across,
    block_count,
    block_index,
    follow_previous_launch,
    lane_index,
    thread_index,
)
from build_kernels.device.tracing import Registers, Variable, ceil_div, clamp, loop, maximum, minimum, when, where
from fmha_runtime.packs.manifest import Spec

WARPS = 4
ROW_LANES = 8
"""Lanes that share a row, eight columns each."""
WARP_ROWS = WARP // ROW_LANES
LANE_ROWS = STRIP // WARP_ROWS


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

    def run(self, arguments: PrepareArguments, custom: Custom) -> None:
        shape, workspace = arguments.shape, arguments.shape.workspace
        slots = workspace.tiles * shape.heads
        follow_previous_launch()
        with when((block_index() == 0) & (thread_index() == 0)):
            store(workspace.counters, [0] * 4)
        slot = minimum(block_index(), ceil_div(slots, self.threads)) * self.threads + thread_index()
        with when((workspace.ledgers != 0) & (slot < slots)):
            _open_ledger(shape, custom, slot)
        warp = block_index() * WARPS + (thread_index() >> 5)
        with when(warp < slots * (workspace.tile_q // STRIP)):
            self._strip(arguments, custom, warp // shape.heads, warp % shape.heads)

    def _strip(self, arguments: PrepareArguments, custom: Custom, strip: Int32, head: Int32) -> None:
        shape, workspace = arguments.shape, arguments.shape.workspace
        strips = workspace.tile_q // STRIP
        entry = shape.batch.owner(strip // strips, workspace.tile_q)
        slot, head_slots = workspace.slots(shape.batch, entry, shape.heads)
        queries, first = entry.queries, (strip - shape.batch.first_tile(entry, workspace.tile_q) * strips) * STRIP
        has_slot = (first >= 0) & (first < head_slots * workspace.tile_q)
        length = where(has_slot & (entry.number < shape.batch.batch), queries.length, 0)
        row, lane = first + lane_index() // ROW_LANES, lane_index() % ROW_LANES

        mine, leads = row + WARP_ROWS * lane, lane < LANE_ROWS
        place, real = (queries.batch, queries.start + mine, head), has_slot & leads & (mine < length)
        lse = load_if(real, arguments.lse.at(*place), -math.inf)
        dlse = load_if(real & (arguments.dlse.address != 0), arguments.dlse.at(*place), 0.0)
        dot, *dots = self._dots(arguments, (queries.batch, queries.start + row, head), where(has_slot, length - row, 0))
        for i, other in enumerate(dots, 1):
            dot = where(lane == i, other, dot)
        blank = where(real, shape.batch.blank(entry), 0.0)
        is_empty = lse + blank == -math.inf  # not so for a NaN, which must reach the gradients
        delta = where(is_empty, 0.0, dot - dlse + blank)
        numbers = {OFFSET: where(is_empty, -math.inf, lse * -LOG2_E + blank), DELTA: delta}
        if FIRST in statistics_of(custom):
            numbers[FIRST], numbers[END] = _key_range(custom, entry, head, mine)
        if custom.has_extremes:
            is_extreme = ~is_empty & (absolute(lse + blank) > EXTREME)
            numbers[BASE], numbers[OFFSET] = where(is_extreme, lse, 0.0), where(is_extreme, 0.0, numbers[OFFSET])
            store(workspace.extremes, [1], only_if=is_extreme)

        with when(has_slot & leads):
            for statistic, number in numbers.items():
                store(workspace.statistic(statistic, slot + head * head_slots, mine), [number])
        with when(shape.sinks.logits.address != 0):
            (sink,) = shape.sinks.get([head], True, self.dtype)
            term = across(WARP, operator.add, where(is_empty, 0.0, -exp(sink - lse) * delta))
            store(element(workspace.sink_terms, head * workspace.tiles * strips + strip), [term], lane_index() == 0)

    def _dots(self, arguments: PrepareArguments, place: tuple[Int32, Int32, Int32], rows: Int32) -> list[Float32]:
        """dO . O of a lane's rows from `place` on, as far as `rows` go. All loads come before their first use."""
        arrays, dots = (arguments.out, arguments.dout), Registers(LANE_ROWS)
        starts = [array.at(*place) for array in arrays]
        dots.assign([0.0] * LANE_ROWS)
        for column in loop(8 * (lane_index() % ROW_LANES), arguments.shape.value_dim, self.tile_k):
            pairs = [[Registers(4, Int32) for _ in arrays] for _ in range(LANE_ROWS)]
            for i, pair in enumerate(pairs):
                for words in pair:
                    words.assign([0] * 4)
                with when(i * WARP_ROWS < rows):
                    for words, start, array in zip(pair, starts, arrays, strict=True):
                        words.assign(load_words(element(start, i * WARP_ROWS, array.row_stride) + Int64(2 * column), 4))
            for i, pair in enumerate(pairs):
                for a, b in zip(*(unpack(list(words), self.dtype) for words in pair), strict=True):
                    dots[i] = fma(a, b, dots[i])
        return [across(ROW_LANES, operator.add, dot) for dot in dots]


def _key_range(custom: Custom, entry: Entry, head: Int32, query: Int32) -> View:
    return custom.key_range(
        {"batch": entry.index, "head": head, "query": query, "shift": entry.shift}, entry.keys.length
    )


def _open_ledger(shape: Shape, custom: Custom, slot: Int32) -> None:
    workspace, tile_k = shape.workspace, shape.workspace.tile_k
    entry = shape.batch.owner(slot // shape.heads, workspace.tile_q)
    start, head_slots = workspace.slots(shape.batch, entry, shape.heads)
    head, tile = (slot - start) // maximum(head_slots, 1), (slot - start) % maximum(head_slots, 1)
    queries, keys, position = entry.queries, entry.keys.length, tile * workspace.tile_q
    rows = where((slot >= start) & (head < shape.heads), clamp(entry.query_rows - position, 0, workspace.tile_q), 0)
    used = minimum(queries.length - position, rows)
    view = Registers(2, Int32)
    view.assign(shape.window.of_any(position + entry.shift, used, keys))
    with when(custom.has_ranges):
        lowest, highest = Variable(keys), Variable(0)
        for query in loop(position, position + used, custom.range_step, unroll=8):
            low, high = _key_range(custom, entry, head, query)
            lowest.value = minimum(lowest.value, where(low < high, low, keys))
            highest.value = maximum(highest.value, where(low < high, high, 0))
        view.assign([maximum(view[0], lowest.value), minimum(view[1], highest.value)])
    first, end = tiles_in((view[0], view[1]), used, tile_k)
    is_corrupt = entry.is_corrupt != 0
    if custom.sparse:
        row = custom.sparse.sum_lists.row(entry.index, head, tile)
        end = first + custom.sparse.sum_lists.between(row, first, end)[1]
        is_corrupt |= custom.sparse.sum_lists.is_bad(row)
    ledger = Ledger(
        added=0,
        added_to_second=0,
        first=where(is_corrupt & (end <= first), -1, first),
        expected=maximum(end - first, 0),
        rows=rows,
        batch=queries.batch,
        row=queries.start + position,
        head=head,
    )
    words = list(vars(ledger).values())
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
        wide, leads = shape.sinks.item_bytes == 4, lane_index() == 0
        store(address, [gradient], only_if=leads & wide)
        store_half(address, gradient, dtype, only_if=leads & ~wide)
