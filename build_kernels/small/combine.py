"""Joins the pieces of split attention. A warp takes 128 columns of one row of one cut."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from cutlass import Float32, Int32, Int64

from build_kernels.attention.joins import Mass, mix
from build_kernels.attention.results import Cut, Results
from build_kernels.attention.softmax import LOWEST
from build_kernels.device.arithmetic import LN_2, exp, fma, fmax, fold, log2, pack, reciprocal
from build_kernels.device.memory import element, load, load_words, store
from build_kernels.device.shared import Tile
from build_kernels.device.threads import (
    WARP,
    admit_next_launch,
    block_index,
    follow_previous_launch,
    lane_index,
    thread_index,
)
from build_kernels.device.tracing import Registers, Value, Variable, ceil_div, either, loop, minimum, when, where
from build_kernels.limits import NoTuning
from fmha_runtime.packs.convention import CUT_BYTES
from fmha_runtime.packs.manifest import Spec

WARPS = 4
LANE_COLUMNS = 4
BATCH = 16
"""Pieces whose loads are in flight together."""


@dataclass(frozen=True)
class Part:
    """A row's attention over some of its keys."""

    lse: Float32
    values: Sequence[Float32]
    excess: Value = 1.0


class Merger:
    """A running softmax over partial results, whose scores are their log-sum-exps."""

    def __init__(self, columns: int) -> None:
        self._top, self._total, self._values = Variable(LOWEST), Variable(0.0), Registers(columns)
        self._values.assign([0.0] * columns)

    def add(self, parts: Sequence[Part]) -> None:
        """A part with no keys counts for nothing, whatever its values."""
        top = fold(fmax, [self._top.value, *(part.lse for part in parts)])
        kept = exp(self._top.value - top)
        total, values = self._total.value * kept, [value * kept for value in self._values]
        for part in parts:
            weight, is_empty = exp(part.lse - top) * part.excess, part.lse == -math.inf
            total += weight
            values = [where(is_empty, a, fma(b, weight, a)) for a, b in zip(values, part.values, strict=True)]
        self._top.value, self._total.value = top, total
        self._values.assign(values)

    def finish(self) -> tuple[list[Float32], Float32]:
        total = self._total.value
        factor = where(total == 0.0, 0.0, reciprocal(total))
        return [value * factor for value in self._values], fma(log2(total), LN_2, self._top.value)


class InOrder:
    """Joins parts one at a time, to the bit as a block that carries its results does."""

    def __init__(self, columns: int) -> None:
        self._lse, self._excess, self._values = Variable(-math.inf), Variable(0.0), Registers(columns)
        self._values.assign([0.0] * columns)

    def add(self, parts: Sequence[Part]) -> None:
        for part in parts:
            mass, share = Mass(self._lse.value, self._excess.value).join(Mass(part.lse, part.excess))
            self._lse.value, self._excess.value = mass.lse, mass.excess
            self._values.assign(mix(a, b, share) for a, b in zip(self._values, part.values, strict=True))

    def finish(self) -> tuple[list[Float32], Float32]:
        return list(self._values), self._lse.value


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
    blocks_per_sm = 4
    """Leaves a block so few registers that it can start beside one of decode's, and so admit the launch after."""
    tile_q, tile_k = WARPS, WARP * LANE_COLUMNS

    def __init__(self, spec: Spec, tuning: NoTuning) -> None:
        self.dtype = spec.dtype
        self.tiles: dict[str, Tile] = {}

    def run(self, arguments: CombineArguments) -> None:
        results, per_cut = arguments.results, arguments.blocks_per_cut
        spans = ceil_div(results.value_dim, self.tile_k)
        admit_next_launch()  # the launch before is ours, and has waited for all that came earlier
        follow_previous_launch()
        cut = Cut.read(element(results.partials.cuts, block_index() // per_cut, CUT_BYTES))
        warps = where(cut.pieces > 0, cut.tokens * arguments.heads * spans, 0)
        for warp in loop(block_index() % per_cut * WARPS + (thread_index() >> 5), warps, per_cut * WARPS):
            row, column = warp // spans, warp % spans * self.tile_k + lane_index() * LANE_COLUMNS
            with when((column < results.value_dim) & (row % arguments.heads >= cut.skipped_heads)):
                combine = partial(self._combine, results, cut, row // arguments.heads, row % arguments.heads, column)
                exactly, roughly = (partial(combine, Merger, has_excesses=each) for each in (True, False))
                with_excesses = partial(
                    either, arguments.in_order == 0, exactly, partial(combine, InOrder, has_excesses=True)
                )
                either((results.partials.excesses == 0) & (arguments.in_order == 0), roughly, with_excesses)

    def _combine(
        self,
        results: Results,
        cut: Cut,
        token: Int32,
        head: Int32,
        column: Int32,
        kind: type[Merger | InOrder],
        *,
        has_excesses: bool,
    ) -> None:
        partials, merger = results.partials, kind(LANE_COLUMNS)
        for first in loop(0, cut.pieces, BATCH):
            parts = []
            for i in range(BATCH):
                piece = minimum(first + i, cut.pieces - 1)
                row = where(piece == 0, cut.first, cut.second + (piece - 1) * partials.piece_rows)
                row += token * partials.token_rows + head
                lse = where(first + i < cut.pieces, load(element(partials.lses, row), Float32), -math.inf)
                excess = load(element(partials.excesses, row), Float32) if has_excesses else 1.0
                address = element(partials.values, row, 4 * results.value_dim) + Int64(4 * column)
                parts.append(Part(lse, load_words(address, LANE_COLUMNS, Float32), excess))
            merger.add(parts)
        values, lse = merger.finish()
        place = cut.batch, cut.row + token, cut.head + head
        store(results.out.at(*place) + Int64(2 * column), pack(values, self.dtype))
        store(results.lse.at(*place), [lse], only_if=(results.lse.address != 0) & (column == 0))
