"""Joins the pieces of split attention. A warp takes 128 columns of one row of one cut.

Each lane finds one piece's share of all that has come so far, and then the whole warp mixes the pieces in, in turn.
The kernel is kept small: in the instruction cache and in an SM's registers, it has to fit beside a decode kernel.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import partial

from cutlass import Float32, Int32, Int64

from build_kernels.attention.joins import Mass, mix
from build_kernels.attention.results import Cut, Results
from build_kernels.attention.softmax import LOWEST
from build_kernels.device.arithmetic import LN_2, divide, exp, fma, fmax, log2, pack, reciprocal
from build_kernels.device.memory import element, load_if, load_words, store
from build_kernels.device.shared import Tile
from build_kernels.device.threads import (
    WARP,
    across,
    admit_next_launch,
    block_index,
    follow_previous_launch,
    from_lane,
    lane_index,
    running,
    thread_index,
)
from build_kernels.device.tracing import Registers, Variable, ceil_div, either, loop, minimum, when, where
from build_kernels.limits import NoTuning
from fmha_runtime.packs.convention import CUT_BYTES
from fmha_runtime.packs.manifest import Spec

WARPS = 4
LANE_COLUMNS = 4
BATCH = 16
"""Pieces whose loads are in flight together."""


class Shares:
    """Takes a batch of pieces, one in each lane, and leaves each lane its piece's share."""

    def __init__(self) -> None:
        self.own, self.lse = Variable(0.0), Variable(-math.inf)
        self._reference, self._sum = Variable(-math.inf), Variable(0.0)

    def all_at_once(self, piece: Mass) -> None:
        top = fmax(fmax(across(WARP, fmax, piece.lse), self._reference.value), LOWEST)
        weight = exp(piece.lse - top) * piece.excess
        so_far = fma(exp(self._reference.value - top), self._sum.value, running(operator.add, weight))
        self.own.value = where(so_far == 0.0, 0.0, weight * reciprocal(so_far))
        self._reference.value, self._sum.value = top, from_lane(so_far, WARP - 1)
        self.lse.value = fma(log2(self._sum.value), LN_2, top)

    def in_order(self, piece: Mass, count: Int32) -> None:
        """To the bit as a block that carries its results does."""
        self.own.value = 0.0
        for lane in loop(0, count):
            later = Mass(from_lane(piece.lse, lane), from_lane(piece.excess, lane))
            mass, share = Mass(self.lse.value, self._sum.value).join(later)
            self.lse.value, self._sum.value = mass.lse, mass.excess
            self.own.value = where(lane_index() == lane, share, self.own.value)


@dataclass(frozen=True)
class CombineArguments:
    results: Results
    heads: Int32
    """In a tile's token."""
    blocks_per_cut: Int32
    in_order: Int32
    """Whether the pieces are fixed stretches of keys. They then have excesses."""


class Kernel:
    Arguments = CombineArguments
    threads, cluster, shared_bytes = WARPS * WARP, 1, 0
    tile_q, tile_k = WARPS, WARP * LANE_COLUMNS

    def __init__(self, spec: Spec, tuning: NoTuning) -> None:
        self.dtype = spec.dtype
        self.tiles: dict[str, Tile] = {}

    def run(self, arguments: CombineArguments) -> None:
        results, per_cut = arguments.results, arguments.blocks_per_cut
        spans, (index, block) = ceil_div(results.value_dim, self.tile_k), divide(block_index(), per_cut)
        admit_next_launch()  # the launch before is ours, and has waited for all that came earlier
        follow_previous_launch()
        cut = Cut.read(element(results.partials.cuts, index, CUT_BYTES))
        warps = where(cut.pieces > 0, cut.tokens * arguments.heads * spans, 0)
        for warp in loop(block * WARPS + (thread_index() >> 5), warps, per_cut * WARPS):
            row, span = divide(warp, spans)
            token, head = divide(row, arguments.heads)
            with when(head >= cut.skipped_heads):
                self._combine(arguments, cut, token, head, span * self.tile_k + lane_index() * LANE_COLUMNS)

    def _combine(self, arguments: CombineArguments, cut: Cut, token: Int32, head: Int32, column: Int32) -> None:
        results, partials, shares = arguments.results, arguments.results.partials, Shares()
        values, has_column = Registers(LANE_COLUMNS), column < results.value_dim
        values.assign([0.0] * LANE_COLUMNS)
        for first in loop(0, cut.pieces, BATCH):
            count, piece = minimum(cut.pieces - first, BATCH), first + lane_index()
            row = where(piece == 0, cut.first, cut.second + (piece - 1) * partials.piece_rows)
            row, is_real = row + token * partials.token_rows + head, lane_index() < count
            lse = load_if(is_real, element(partials.lses, row), -math.inf)
            mass = Mass(lse, load_if(is_real & (partials.excesses != 0), element(partials.excesses, row), 1.0))
            parts = [Registers(LANE_COLUMNS) for _ in range(BATCH)]
            for lane, part in enumerate(parts):
                address = element(partials.values + Int64(4 * column), from_lane(row, lane), 4 * results.value_dim)
                part.assign([0.0] * LANE_COLUMNS)
                with when(has_column & (lane < count)):
                    part.assign(load_words(address, LANE_COLUMNS, Float32))
            either(arguments.in_order == 0, partial(shares.all_at_once, mass), partial(shares.in_order, mass, count))
            for lane, part in enumerate(parts):
                share = from_lane(shares.own.value, lane)
                values.assign(mix(*pair, share) for pair in zip(values, part, strict=True))
        place = cut.batch, cut.row + token, cut.head + head
        store(results.out.at(*place) + Int64(2 * column), pack(list(values), self.dtype), only_if=has_column)
        store(results.lse.at(*place), [shares.lse.value], only_if=(results.lse.address != 0) & (column == 0))
