"""Block-sparse attention, in which each held tile meets a list of passing tiles. `small.block_lists` makes those."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Boolean, Int32

from build_kernels.device.memory import element, load
from build_kernels.device.tracing import Pointer, Value, where


@dataclass(frozen=True)
class Lists:
    """A row of words for each held tile of each head. Strides count words.

    The upper halves of a row's words list passing tiles, in order. The lower half of word `i` is the rank of tile `i`:
    how many listed ones come before it. A row that was given a bad list has no tile, and ranks of one.
    """

    address: Pointer
    batch_stride: Int32
    head_stride: Int32
    row_stride: Int32

    def row(self, sequence: Int32, head: Int32, tile: Int32) -> Int32:
        """The index of its first word."""
        return sequence * self.batch_stride + head * self.head_stride + tile * self.row_stride

    def tile(self, index: Int32) -> Int32:
        return load(element(self.address, index)) >> 16 & 0xFFFF

    def rank(self, row: Int32, tile: Value) -> Int32:
        return load(element(self.address, row + tile)) & 0xFFFF

    def is_bad(self, row: Int32) -> Boolean:
        return self.rank(row, 0) != 0

    def between(self, row: Int32, first: Int32, end: Int32) -> tuple[Int32, Int32]:
        """Of the listed tiles from `first` to `end`: the index of the earliest, and how many there are."""
        low = self.rank(row, where(first < end, first, 0))
        count = self.rank(row, where(first < end, end, 0)) - low
        return row + where(count > 0, low, 0), count


@dataclass(frozen=True)
class Sparse:
    """The further parameters of a sparse kernel."""

    lists: Lists
    sum_lists: Lists
    """In the backward pass, the tiles of keys that add to each slot's sums."""
