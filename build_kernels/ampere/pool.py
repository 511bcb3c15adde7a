"""Joins the results of warps that have the same 16 queries and different keys."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cutlass import Float32, Int32

from build_kernels.ampere.mma import Strips
from build_kernels.attention.softmax import LOWEST, Total
from build_kernels.device.arithmetic import exp, fma, fmax, fold
from build_kernels.device.fragments import WARP_ROWS
from build_kernels.device.memory import load_words, store
from build_kernels.device.threads import WARP, lane_index, sync_block, warp_index
from build_kernels.device.tracing import Value, where

RUN_BYTES = 16 * WARP
"""Four words of each lane: a warp's totals, or eight columns of its output."""


def pool(
    address: Int32, warps: int, columns: int, totals: Sequence[Total], output: Strips
) -> tuple[list[Total], Strips]:
    """Gives each warp the totals of all, and its own `columns` of their output. It overwrites what is at `address`."""

    def place(warp: Value, run: Value) -> Int32:
        return address + (run * warps + warp) * RUN_BYTES + 16 * lane_index()

    warp, (strip,) = warp_index(), output.each
    words = [word for total in totals for word in (total.value, total.reference)] + list(strip)
    sync_block()
    for i in range(0, len(words), 4):
        store(place(warp, i // 4), words[i : i + 4])
    sync_block()

    notes = [load_words(place(other, 0), 4, Float32) for other in range(warps)]
    tops = [fold(fmax, [LOWEST, *(note[2 * r + 1] for note in notes)]) for r in (0, 1)]
    sums, own = [0.0, 0.0], Strips(WARP_ROWS, columns)
    own.fill(0.0)
    for other, note in enumerate(notes):
        factors = [exp(note[2 * r + 1] - tops[r]) for r in (0, 1)]
        sums = [fma(note[2 * r], factors[r], sums[r]) for r in (0, 1)]
        runs = (place(other, 1 + warp * (columns // 8) + run) for run in range(columns // 8))
        values = [value for run in runs for value in load_words(run, 4, Float32)]
        own.each[0].assign(fma(value, factors[i // 2 % 2], own.each[0][i]) for i, value in enumerate(values))
    return [Total(total, where(total == 0.0, -math.inf, top)) for total, top in zip(sums, tops, strict=True)], own
