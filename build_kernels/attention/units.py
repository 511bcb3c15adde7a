"""Tiles of queries, the keys that they see, and the records of work that are made of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from cutlass import Boolean, Int32

from build_kernels.attention.arguments import ForwardArguments
from build_kernels.attention.changes import Custom
from build_kernels.attention.lists import Lists
from build_kernels.attention.masks import tiles_in
from build_kernels.attention.picks import Picks
from build_kernels.attention.results import Cut
from build_kernels.attention.sequences import Sequence
from build_kernels.attention.variants import Point
from build_kernels.attention.work import Work
from build_kernels.device.arithmetic import divide, divide_up, spread_nan
from build_kernels.device.memory import element
from build_kernels.device.outlet import Outlet
from build_kernels.device.threads import WARP, across, block_count, block_index, follow_previous_launch, lane_index
from build_kernels.device.tracing import Value, Variable, ceil_div, clamp, loop, maximum, minimum, when, where
from fmha_runtime.packs.convention import CUT_BYTES

START_COST = 1
"""What beginning a tile of queries costs, in tiles of keys."""


@dataclass(frozen=True)
class Keys:
    first: Int32
    tiles: Int32
    """At least one: queries that see nothing go through one hidden tile."""
    length: Int32
    listed: Value = None
    """With lists, the index of the first."""
    is_bad: Value = None


@dataclass(frozen=True)
class Unit:
    """A tile of queries."""

    sequence: Sequence
    kv_head: Int32
    head: Int32
    skipped_heads: Int32
    position: Int32
    tokens: Int32

    def cut(self, pieces: Int32, first: Int32, second: Int32) -> Cut:
        queries = self.sequence.queries
        return Cut(
            pieces=pieces,
            first=first,
            second=second,
            tokens=self.tokens,
            batch=queries.batch,
            row=queries.start + self.position,
            head=self.head,
            skipped_heads=self.skipped_heads,
        )


@dataclass(frozen=True)
class Shape:
    """What the scheduler knows of its kernel."""

    groups: int
    tile_q: int
    tile_k: int
    is_biased: bool
    cluster: int = 1
    """Its blocks count as one."""
    takes_shares: bool = True
    weight_gain: float = 1.0
    """Of its softmax, which the values' scale undoes."""


class Units:
    """Other warps touch global memory only for work that has been `put`. The first work may be prefetched before."""

    def __init__(
        self,
        arguments: ForwardArguments,
        shape: Shape,
        outlet: Outlet,
        custom: Custom,
        prefetch: Callable[[Work], None] | None,
        picks: Picks | None,
    ) -> None:
        self.arguments, self.shape, self.outlet = arguments, shape, outlet
        self.block, self.blocks = block_index() // shape.cluster, block_count() // shape.cluster
        self.tile_tokens = shape.groups * arguments.packing.group_tokens
        self._custom, self._prefetch, self._picks, self._is_first = custom, prefetch, picks, Variable(True)

    def takes(self, sequence: Sequence) -> Boolean:
        length, order = sequence.queries.length, self.arguments.order
        return (length >= order.shortest) & (length <= order.longest)

    def count(self, sequence: Sequence) -> Int32:
        """Of the tiles of queries that this launch takes from each of a sequence's slabs."""
        return where(self.takes(sequence), divide_up(sequence.queries.length, self.tile_tokens), 0)

    def unit(self, sequence: Sequence, slab: Int32, tile: Int32) -> Unit:
        """Groups of rows that a sequence leaves idle are in its first tile, which a causal mask makes cheap."""
        length, group = sequence.queries.length, self.arguments.packing.group_tokens
        spare = divide_up(length, self.tile_tokens) * self.tile_tokens - length
        movable = range(1, 1 if self._custom.lists else self.shape.groups)  # a tile keeps to its list's block
        idle = sum(where(spare >= count * group, group, 0) for count in movable)
        position, end = maximum(tile * self.tile_tokens - idle, 0), (tile + 1) * self.tile_tokens - idle
        packing = self.arguments.packing
        kv_head, own_slab = divide(slab, packing.slabs_per_kv_head)
        own_head = own_slab * packing.heads
        skipped = maximum(own_head + packing.heads - packing.heads_per_kv_head, 0)
        head = kv_head * packing.heads_per_kv_head + own_head - skipped
        return Unit(sequence, kv_head, head, skipped, position, minimum(end, length) - position)

    def keys_of(self, unit: Unit) -> Keys:
        """Only those that a list, a mask or a variant's `key_range` lets any of the unit's rows see."""
        sequence, heads = unit.sequence, self.arguments.packing.heads
        if self._custom.lists:
            return self._listed_keys(unit, self._custom.lists)
        if self._custom.has_ranges is False:
            return self.keys(sequence, unit.position, unit.tokens)
        first, end = Variable(0), Variable(sequence.keys.length)
        with when(self._custom.has_ranges):
            first.value, end.value = end.value, 0
            shared: Point = {"batch": sequence.index, "shift": sequence.shift}
            for row in loop(lane_index(), unit.tokens * heads, WARP):
                point = {**shared, "head": unit.head + row % heads, "query": unit.position + row // heads}
                low, high = self._custom.key_range(point, sequence.keys.length)
                first.value, end.value = minimum(first.value, low), maximum(end.value, high)
            first.value, end.value = across(WARP, minimum, first.value) & -2, across(WARP, maximum, end.value)
        return self.keys(sequence, unit.position, unit.tokens, first.value, end.value)

    def _listed_keys(self, unit: Unit, lists: Lists) -> Keys:
        sequence, shape = unit.sequence, self.shape
        view = self.arguments.window.of_any(unit.position + sequence.shift, unit.tokens, sequence.keys.length)
        row = lists.row(sequence.index, unit.head, unit.position // shape.tile_q)
        listed, count = lists.between(row, *tiles_in(view, unit.tokens, shape.tile_k))
        length = where(count > 0, sequence.keys.length, 0)
        return Keys(Int32(0), maximum(count, 1), length, listed, lists.is_bad(row))

    def keys(self, sequence: Sequence, position: Value, tokens: Int32, first_key: Value = 0, end: Value = None) -> Keys:
        """The tiles of keys that any of these queries sees, among those from `first_key` to `end`."""
        window, length = self.arguments.window, sequence.keys.length
        first_seen, end = window.of_any(position + sequence.shift, tokens, length if end is None else end)
        first = Variable(maximum(first_seen, first_key))
        with when(first.value > 0):
            is_fixed = (self.arguments.order.stretch_tiles != 0) | bool(self._custom.general)
            first.value -= divide(first.value, where(is_fixed, self.shape.tile_k, self.arguments.cache.copy_rows))[1]
        count = end - first.value
        if self._picks:
            first.value = where(self._picks.are_given, 0, first.value)
            count = where(self._picks.are_given, self._picks.count, count)
        return Keys(first.value, maximum(ceil_div(count, self.shape.tile_k), 1), where(count > 0, length, 0))

    def look_ahead(self, unit: Unit, keys: Keys, begin: Int32) -> None:
        if self._prefetch:
            with when(self._is_first.value):
                self._prefetch(self._work(unit, keys, begin, begin + 1, -1))
            self._is_first.value = False

    def put(self, unit: Unit, keys: Keys, begin: Int32, end: Int32, partial: Int32, carried: Value = -1) -> None:
        """Queues a unit with its tiles of keys from `begin` to `end`."""
        scoring = self.arguments.scoring
        follow_previous_launch()
        q_descale, k_descale, v_descale = (
            table.get(unit.sequence.index, unit.kv_head, 1.0)
            for table in (scoring.q_descale, scoring.k_descale, scoring.v_descale)
        )
        work = self._work(unit, keys, begin, end, partial)
        scale = work.scale * q_descale * k_descale
        if self.shape.weight_gain != 1.0:
            v_descale *= 1 / self.shape.weight_gain
        if self._custom.general:
            v_descale *= self._custom.general.dropout.gain
        if self._custom.lists:
            work, v_descale = replace(work, pivot=keys.listed), where(keys.is_bad, math.nan, v_descale)
        value_scale = spread_nan(scale, v_descale + self.arguments.sequences.blank(unit.sequence))
        self.outlet.put(replace(work, carried=carried, scale=scale, value_scale=value_scale))

    def _work(self, unit: Unit, keys: Keys, begin: Int32, end: Int32, partial: Value) -> Work:
        """Without its descales."""
        sequence, tile_k = unit.sequence, self.shape.tile_k
        first_key, diagonal = keys.first + begin * tile_k, unit.position + sequence.shift
        nearest = clamp((diagonal - first_key) // tile_k, 0, end - begin - 1)
        return Work(
            tiles=end - begin,
            first_key=first_key,
            pivot=where(self.arguments.order.starts_at_diagonal != 0, nearest, 0) if self.shape.is_biased else 0,
            length=keys.length,
            diagonal=diagonal,
            sequence=sequence.index,
            position=unit.position,
            tokens=unit.tokens,
            head=unit.head,
            skipped_heads=unit.skipped_heads,
            q_batch=sequence.queries.batch,
            q_row=sequence.queries.start + unit.position,
            k_batch=sequence.keys.batch,
            k_row=sequence.keys.start,
            kv_head=unit.kv_head,
            partial=partial,
            has_sink=where(begin == 0, 1, 0),
            carried=-1,
            scale=self.arguments.scoring.scale,
            value_scale=1.0,
        )

    def record(self, index: Int32, cut: Cut) -> None:
        cut.write(element(self.arguments.results.partials.cuts, index, CUT_BYTES))
