"""From scores, and the gradient of the weights, to the weights and the gradient of the scores: P and dS."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass import Float32, Int32

from build_kernels.device.arithmetic import LOG2_E, absolute, exp2, fma, reciprocal, tanh
from build_kernels.device.backward.arguments import PassArguments
from build_kernels.device.backward.schedule import Geometry, Step, Work
from build_kernels.device.backward.workspace import STRIP
from build_kernels.device.masks import Columns
from build_kernels.device.memory import load_if, load_words
from build_kernels.device.softmax import Rows, Scores
from build_kernels.device.threads import uniform
from build_kernels.device.tracing import Registers, Value, Variable, either, when, where

Emit = Callable[[Rows, Rows | None], None]
"""Takes P and dS."""


@dataclass(frozen=True)
class Share:
    """One thread's part of a tile of scores. Its warpgroup has `group_rows` rows, from `first_row`."""

    geometry: Geometry
    first_row: Int32
    group_rows: int
    rows: Sequence[Int32]
    columns: Columns

    @property
    def width(self) -> int:
        return 2 * self.geometry.passing // self.columns.period


class QueryNumbers:
    """The offset and the delta of each score's query."""

    def __init__(self, share: Share, arguments: PassArguments) -> None:
        self._share, self._workspace = share, arguments.shape.workspace
        self._held = [Registers(len(share.rows)) for _ in range(2)]
        self.passing: tuple[Int32, Int32] | None = None
        """Where they lie in shared memory during a step, if queries are the passing side."""

    def begin(self, work: Work) -> None:
        if self._share.geometry.holds_keys:
            return
        workspace = self._workspace
        for held, array, absent in zip(self._held, (workspace.offsets, workspace.deltas), (-math.inf, 0.0), strict=True):
            places = [(row < work.used, workspace.statistic(array, work.slot, work.position + row)) for row in self._share.rows]
            held.assign(load_if(used, address, absent) for used, address in places)

    def offsets(self) -> Rows:
        return self._read(0)

    def deltas(self) -> Rows:
        return self._read(1)

    def _read(self, which: int) -> Rows:
        share = self._share
        if self.passing is None:
            return [[number] * share.width for number in self._held[which]]
        mine = self.passing[which] + 8 * share.columns.first
        row = [n for strip in range(0, share.geometry.passing, STRIP) for n in load_words(mine + 4 * strip, 4, Float32)]
        return [row] * len(share.rows)


class Weights:
    """With no bias. The exponentials need only the scores, so they run under the next product."""

    def __init__(self, share: Share, arguments: PassArguments) -> None:
        self.numbers = QueryNumbers(share, arguments)
        self._share, self._scoring = share, arguments.scoring
        self._window = share.geometry.window(arguments.shape.window)
        self._open_from, self._open_to = Variable(0), Variable(0)

    def begin(self, work: Work) -> None:
        share, end_row = self._share, self._share.first_row + self._share.group_rows
        self.numbers.begin(work)
        end = where(work.used < end_row, 0, self._window.end(work.diagonal + share.first_row, work.length))
        self._open_from.value = uniform(self._window.first(work.diagonal + end_row - 1))
        self._open_to.value = uniform(end - share.geometry.passing)

    def weigh(self, scores: Scores, work: Callable[[], Work], step: Step) -> None:
        """Call once the scores are ready."""
        scale = self._scoring.scale * LOG2_E
        scores.write(_each(lambda score, offset: exp2(fma(score, scale, offset)), scores.read(), self.numbers.offsets()))
        with when((step.position < self._open_from.value) | (step.position > self._open_to.value)):
            scores.write(self._masked(scores.read(), work(), step))

    def finish(self, scores: Scores, dweights: Rows | None, work: Callable[[], Work], step: Step, emit: Emit) -> None:
        """Call once the gradient of the weights is ready too, if it is computed."""
        emit(scores.read(), dweights and self._dscores(scores.read(), dweights))

    def _dscores(self, weights: Rows, dweights: Rows) -> Rows:
        return _each(lambda weight, dweight, delta: weight * (dweight - delta), weights, dweights, self.numbers.deltas())

    def _masked(self, weights: Rows, work: Work, step: Step) -> Rows:
        masked = []
        for values, row in zip(weights, self._share.rows, strict=True):
            first, end = self._window.first(work.diagonal + row), self._window.end(work.diagonal + row, work.length)
            end = where(row < work.used, end - step.position, 0)
            masked.append(self._share.columns.keep(values, first - step.position, end, 0.0))
        return masked


class BiasedWeights(Weights):
    """Softcap and ALiBi. There is no room to keep a score's derivative beside its weight, so all is done at once."""

    def weigh(self, scores: Scores, work: Callable[[], Work], step: Step) -> None:
        now = work()
        head = now.passing_head + step.head if self._share.geometry.holds_keys else now.held_head
        self._slope = -self._scoring.slopes.get(now.sequence, head, 0.0)

    def finish(self, scores: Scores, dweights: Rows | None, work: Callable[[], Work], step: Step, emit: Emit) -> None:
        scale, cap, columns = self._scoring.scale, self._scoring.softcap, self._share.columns
        now, inner = work(), scale * reciprocal(cap)

        def capped(product: Float32) -> tuple[Float32, Value]:
            squashed = tanh(product * inner)
            return cap * squashed, fma(-squashed, squashed, 1.0)

        def through(change: Callable[[Float32], tuple[Float32, Value]]) -> None:
            changed = _each(change, scores.read())
            ahead = [Float32(now.diagonal + row - step.position - columns.first) for row in self._share.rows]
            biased = [
                [fma(absolute(distance - float(columns.offset(i))), self._slope, score) for i, (score, _) in enumerate(row)]
                for distance, row in zip(ahead, changed, strict=True)
            ]
            weights = _each(lambda score, offset: exp2(fma(score, LOG2_E, offset)), biased, self.numbers.offsets())
            weights = self._masked(weights, now, step)
            emit(weights, dweights and _each(lambda a, b: a * b[1], self._dscores(weights, dweights), changed))

        either(cap > 0.0, lambda: through(capped), lambda: through(lambda product: (product * scale, 1.0)))


def _each(function: Callable[..., Value], *tiles: Sequence[Sequence[Value]]) -> list[list[Value]]:
    return [[function(*values) for values in zip(*rows, strict=True)] for rows in zip(*tiles, strict=True)]
