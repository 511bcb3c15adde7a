"""Copies a bias to aligned rows, or its gradient from float32 sums. A warp takes one row of the target.

The source may have more sequences, queries, heads or keys where the target has one. Those are added up, in order.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from cutlass import Float32, Int32

from build_kernels.attention.bias import Matrix
from build_kernels.device.memory import element, load, load_half, store, store_half
from build_kernels.device.shared import Tile
from build_kernels.device.threads import WARP, block_index, follow_previous_launch, lane_index, thread_index
from build_kernels.device.tracing import Pointer, Variable, loop, minimum, when
from build_kernels.limits import NoTuning
from fmha_runtime.packs.manifest import Spec

WARPS, AT_ONCE = 8, 4


@dataclass(frozen=True)
class Terms:
    """How many are added along each axis."""

    batch: Int32
    heads: Int32
    queries: Int32
    keys: Int32


@dataclass(frozen=True)
class BiasArguments:
    source: Matrix
    target: Matrix
    heads: Int32
    rows: Int32
    """Of the target, in all."""
    terms: Terms


class Kernel:
    Arguments = BiasArguments
    threads, cluster, shared_bytes = WARPS * WARP, 1, 0
    tile_q, tile_k = WARPS, AT_ONCE * WARP

    def __init__(self, spec: Spec, tuning: NoTuning) -> None:
        self.dtype = spec.dtype
        self.tiles: dict[str, Tile] = {}

    def run(self, arguments: BiasArguments) -> None:
        source, target = arguments.source, arguments.target
        row = block_index() * WARPS + (thread_index() >> 5)
        slab, query = row // target.queries, row % target.queries
        place = slab // arguments.heads, query, slab % arguments.heads
        follow_previous_launch()
        with when(row < arguments.rows):
            for first in loop(lane_index(), target.keys, self.tile_k):
                keys = [minimum(first + WARP * i, target.keys - 1) for i in range(AT_ONCE)]
                totals = [Variable(-0.0) for _ in keys]
                add = partial(_add_up, arguments, place, keys, totals)
                source.by_width(
                    partial(add, partial(load, kind=Float32)), partial(add, partial(load_half, dtype=self.dtype))
                )
                for i, (key, total) in enumerate(zip(keys, totals, strict=True)):
                    address, is_own = element(target.rows.at(*place), key, target.key_stride), first + WARP * i == key
                    store(address, [total.value], only_if=is_own & (target.item_bytes == 4))
                    store_half(address, total.value, self.dtype, only_if=is_own & (target.item_bytes == 2))


def _add_up(
    arguments: BiasArguments,
    place: tuple[Int32, Int32, Int32],
    keys: list[Int32],
    totals: list[Variable],
    read: Callable[[Pointer], Float32],
) -> None:
    source, terms, (batch, query, head) = arguments.source, arguments.terms, place
    for b in loop(batch, batch + terms.batch):
        for h in loop(head, head + terms.heads):
            for q in loop(query, query + terms.queries):
                for k in loop(0, terms.keys):
                    values = [read(element(source.rows.at(b, q, h), key + k, source.key_stride)) for key in keys]
                    for total, value in zip(totals, values, strict=True):
                        total.value += value
