"""A boolean mask, as `small.mask` has packed it: a bit for each score, and the keys that each strip of queries sees."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import cache, reduce

from cutlass import Boolean, Float32, Int32, Int64

from build_kernels.attention.masks import View
from build_kernels.attention.scores import Change, Held, Locate
from build_kernels.attention.variants import Point
from build_kernels.device.memory import Array, load_words
from build_kernels.device.threads import WARP, any_lane, from_lane, lane_index
from build_kernels.device.tracing import Registers, afresh, minimum, when, where
from fmha_runtime.packs.convention import MASK_STRIP


@dataclass(frozen=True)
class Bits:
    """Each row is whole multiples of 128 columns. Later rows and columns count as the last, which broadcasts them."""

    words: Array
    last_row: Int32
    columns: Int32


@dataclass(frozen=True)
class MaskBits:
    by_query: Bits
    by_key: Bits
    ranges: Array
    """A `View` for each strip."""

    @property
    def is_given(self) -> Boolean:
        return self.ranges.address != 0

    def key_range(self, point: Point, length: Int32) -> View:
        view = Registers(2, Int32)
        view.assign([0, length])
        with when(self.is_given):
            strip = minimum(point["query"], self.by_query.last_row) // MASK_STRIP
            view.assign(load_words(self.ranges.at(point["batch"], strip, point["head"]), 2))
        return view[0], view[1]


class HideMasked(Change):
    """Tiles start at multiples of their size. The lanes that share a row each fetch some of its words."""

    def __init__(self, held: Held, mask: MaskBits) -> None:
        super().__init__(held)
        self._is_given, self._bits = mask.is_given, mask.by_key if held.holds_keys else mask.by_query
        self._lanes = min(held.columns.period // 2, held.tile // WARP)
        self._words = [Registers(held.tile // WARP // self._lanes, Int32) for _ in range(held.rows)]

    def fetch(self, locate: Locate) -> None:
        for words in self._words:
            words.assign([-1] * len(words))
        with when(self._is_given):
            patch, bits = locate(), self._bits
            offset = minimum(patch.first_column, bits.columns - self.held.tile) >> 3
            offset += 4 * len(self._words[0]) * (afresh(lane_index()) & (self._lanes - 1))
            for words, row, head in zip(self._words, patch.rows, patch.heads, strict=True):
                address = bits.words.at(patch.sequence, minimum(row, bits.last_row), head)
                words.assign(load_words(address + Int64(offset), len(words)))

    def apply(self, locate: Locate) -> None:
        columns = self.held.columns

        @cache
        def word(r: int, index: int) -> Int32:
            lane, place = divmod(index, len(self._words[r]))
            return from_lane(self._words[r][place], (afresh(lane_index()) & -self._lanes) + lane) >> columns.first

        def hidden(r: int, i: int, score: Float32) -> Float32:
            index, bit = divmod(columns.offset(i), WARP)
            return where(word(r, index) & (Int32(1) << bit) != 0, score, -math.inf)

        with when(any_lane(reduce(operator.and_, (each for words in self._words for each in words)) != -1)):
            self.held.map(hidden)
