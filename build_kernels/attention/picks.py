"""Sparse attention, in which each token lists its keys. A tile of queries is then one token, and tiles cut its list."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from cutlass import Boolean, Float32, Int32, Int64

from build_kernels.attention.hiding import Hider
from build_kernels.attention.masks import Window
from build_kernels.attention.scores import Held
from build_kernels.attention.work import Work
from build_kernels.device.memory import element, load_if
from build_kernels.device.threads import WARP, lane_index, votes
from build_kernels.device.tracing import Pointer, Registers, Value, ceil_div, either, when, where

NO_KEY = -1


@dataclass(frozen=True)
class Picks:
    """`count` positions in its sequence for each token. The address is null if tokens see their whole windows."""

    address: Pointer
    batch_stride: Int64
    row_stride: Int64
    count: Int32
    window: Window

    @property
    def are_given(self) -> Boolean:
        return self.address != 0

    def read(self, work: Work, first: Int32, rows: int) -> list[Int32]:
        """A tile of the work's list, dealt round the warp's lanes."""
        own = element(element(self.address, work.q_batch, self.batch_stride), work.q_row, self.row_stride)
        places = [row + lane_index() for row in range(0, rows, WARP)]
        return [load_if((at < rows) & (first + at < self.count), element(own, first + at), NO_KEY) for at in places]

    def shows(self, work: Work, key: Int32) -> Boolean:
        ((first, end),) = self.window.views([work.diagonal], work.length)
        return (key >= 0) & (key >= first) & (key < end)


class PicksOrMask(Hider):
    """Hides the places of a list that show no key. With no lists, it is `mask`."""

    def __init__(self, held: Held, picks: Picks, mask: Hider) -> None:
        self._held, self._picks, self._mask, self._tile_k = held, picks, mask, held.tile
        self._listed = Registers(ceil_div(held.tile, WARP), Int32)

    def begin(self, work: Work) -> None:
        self._mask.begin(work)

    def decide(self, start: Value) -> None:
        self._mask.decide(start)

    def fetch(self, work: Callable[[], Work], start: Value) -> None:
        self._listed.assign([NO_KEY] * len(self._listed))
        with when(self._picks.are_given):
            now = work()
            self._listed.assign(self._picks.read(now, now.first_key + start, self._tile_k))

    def apply(self, work: Callable[[], Work], start: Value) -> None:
        either(self._picks.are_given, lambda: self._hide(work()), lambda: self._mask.apply(work, start))

    def _hide(self, work: Work) -> None:
        columns, shown = self._held.columns, [votes(self._picks.shows(work, key)) for key in self._listed]

        def kept(r: int, i: int, score: Float32) -> Float32:
            word, bit = divmod(columns.offset(i), WARP)
            return where(shown[word] >> columns.first & (1 << bit) != 0, score, -math.inf)

        with when(reduce(operator.and_, shown) != -1):
            self._held.map(kept)
