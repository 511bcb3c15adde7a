"""A variant's changes to scores."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

from cutlass import Int32, Int64

from build_kernels.attention.scores import Change, Held, Locate, Patch
from build_kernels.attention.variants import Applied, Aux, Evaluation, Point
from build_kernels.device.fragments import Columns
from build_kernels.device.memory import element, load_words
from build_kernels.device.threads import any_lane
from build_kernels.device.tracing import Pointer, Registers, Value, either, minimum, ptx, where
from fmha_runtime.dtypes import ITEM_BYTES


def points(held: Held, patch: Patch) -> Callable[[int, int], Point]:
    """Of each of a thread's scores."""
    row, column = ("key", "query") if held.holds_keys else ("query", "key")
    shared: Point = {"batch": patch.sequence, "shift": patch.shift}
    position = held.position(patch)
    return lambda r, i: {**shared, "head": patch.heads[r], row: patch.rows[r], column: position(i)}


class Functions(Change):
    """Applies `score` and `mask`. Going forward, loads whose last index is the key are made early, and in pairs."""

    def __init__(self, held: Held, applied: Applied) -> None:
        super().__init__(held)
        self._applied, steps = applied, applied.variant.steps
        self._strips = {
            position: Strip(applied.aux[step.value], held.columns, held.rows, held.tile)
            for position, step in enumerate(steps)
            if step.operation == "load"
            and not held.is_backward
            and steps[step.operands[-1]].value == "key"
            and not any({"key", "score"}.intersection(steps[i].reads) for i in step.operands[:-1])
        }

    def fetch(self, locate: Locate) -> None:
        for position, strip in self._strips.items():
            patch, evaluation = locate(), Evaluation(self._applied)
            indices = self._applied.variant.steps[position].operands
            at = points(self.held, patch)
            rows = [[evaluation.step(i, at(r, 0)) for i in indices[:-1]] for r in range(self.held.rows)]
            strip.fetch(rows, patch.first_column)

    def apply(self, locate: Locate) -> None:
        applied, at = self._applied, points(self.held, locate())
        evaluation = Evaluation(applied)

        def change(r: int, i: int, score: Value) -> tuple[Value, Callable[[], Value]]:
            loaded: Point = {position: strip.value(r, i) for position, strip in self._strips.items()}
            point = {**at(r, i), **loaded, "score": score}
            if applied.defines("score"):
                score = evaluation.result("score", point)
            if applied.defines("mask"):
                score = where(evaluation.result("mask", point), score, -math.inf)
            return score, lambda: evaluation.result("derivative", point) if applied.defines("score") else 1.0

        self.held.bend(change)


class Strip:
    """What one thread needs of an array for one tile of scores."""

    def __init__(self, array: Aux, columns: Columns, rows: int, tile_k: int) -> None:
        self._array, self._columns, self._tile_k = array, columns, tile_k
        self._item_bytes = ITEM_BYTES[array.dtype]
        self._pairs = [columns.offset(2 * pair) for pair in range(tile_k // columns.period)]
        self._words = [Registers(len(self._pairs) * (1 + (self._item_bytes == 4)), Int32) for _ in range(rows)]

    def value(self, row: int, i: int) -> Value:
        word, part = (i, 0) if self._item_bytes == 4 else divmod(i, 2)
        return self._array.decode(self._words[row][word], part)

    def fetch(self, indices: Sequence[Sequence[Int32]], first_key: Int32) -> None:
        axis, size = self._array.axes[-1], self._item_bytes
        rows, mine = [self._array.at(row) for row in indices], first_key + self._columns.first
        starts = [element(row, mine, size) for row in rows]
        misaligned = reduce(operator.or_, starts) & (2 * size - 1) != 0
        awkward = any_lane(misaligned | (axis.stride != size) | (first_key + self._tile_k - 1 > axis.last))

        def singly() -> None:
            for words, row in zip(self._words, rows, strict=True):
                words.assign(word for offset in self._pairs for word in self._gather(row, mine + offset))

        def in_pairs() -> None:
            for words, start in zip(self._words, starts, strict=True):
                words.assign(word for offset in self._pairs for word in self._load_pair(start + Int64(offset * size)))
            ahead = minimum(
                first_key + self._tile_k + self._columns.first * self._tile_k // self._columns.period, axis.last
            )
            for row in rows:
                ptx("prefetch.global.L2 [$0];", element(row, ahead, size))

        either(awkward, singly, in_pairs)

    def _load_pair(self, address: Pointer) -> list[Int32]:
        if self._item_bytes == 1:
            return [ptx("ld.global.u16 $0, [$1];", address, out=Int32)]
        return load_words(address, self._item_bytes // 2)

    def _gather(self, row: Pointer, key: Int32) -> list[Int32]:
        axis = self._array.axes[-1]
        low, high = (self._array.bits(element(row, minimum(key + i, axis.last), axis.stride)) for i in (0, 1))
        return [low, high] if self._item_bytes == 4 else [low | high << (8 * self._item_bytes)]
