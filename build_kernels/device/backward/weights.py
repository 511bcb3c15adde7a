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
from build_kernels.device.memory import load_if
from build_kernels.device.softmax import Rows, Scores
from build_kernels.device.threads import from_lane, lane_index, uniform
from build_kernels.device.tracing import Registers, Value, Variable, either, operands, ptx, when, where

Emit = Callable[[Rows, Rows | None], None]
"""Takes P and dS."""


def kept(value: Int32) -> Int32:
    """Makes the assembler keep this in a register. Reading the thread's index again would wait behind the products."""
    return from_lane(value, lane_index())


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


class HeldNumbers:
    """One statistic of the queries, which are rows."""

    def __init__(self, share: Share, arguments: PassArguments, which: int) -> None:
        self._share, self._workspace, self._which = share, arguments.shape.workspace, which
        self._numbers = Registers(len(share.rows))

    def begin(self, work: Work) -> None:
        array, absent = ((self._workspace.offsets, -math.inf), (self._workspace.deltas, 0.0))[self._which]
        for r, row in enumerate(self._share.rows):
            address = self._workspace.statistic(array, work.slot, work.position + row)
            self._numbers[r] = load_if(row < work.used, address, absent)

    def arrive(self, address: Int32) -> None:
        pass

    def fetch(self, count: int) -> None:
        pass

    def get(self, r: int, i: int) -> Value:
        return self._numbers[r]


class PassingNumbers:
    """One statistic of the queries, which are columns. Each is read from shared memory when first asked for."""

    def __init__(self, share: Share, arguments: PassArguments, which: int) -> None:
        self._offset = 4 * which * share.geometry.passing
        self._numbers: list[Value] = []

    def begin(self, work: Work) -> None:
        pass

    def arrive(self, address: Int32) -> None:
        self._address, self._numbers = address + self._offset, []

    def fetch(self, count: int) -> None:
        while len(self._numbers) < count:
            text = f"ld.volatile.shared.v4.b32 {operands(0, 4)}, [$4];"  # or the assembler would put it off
            self._numbers += ptx(text, self._address + STRIP * len(self._numbers), out=[Float32] * 4)

    def get(self, r: int, i: int) -> Value:
        self.fetch(i + 1)
        return self._numbers[i]


class Weights:
    """With no bias. The exponentials need only the scores, so they run under the next product.

    A read of shared memory waits behind the products issued before it, so the `early` first statistics are read ahead.
    """

    def __init__(self, share: Share, arguments: PassArguments, early: int) -> None:
        numbers = PassingNumbers if share.geometry.holds_keys else HeldNumbers
        self._numbers = self._offsets, self._deltas = [numbers(share, arguments, which) for which in (0, 1)]
        self._share, self._arguments, self._early = share, arguments, min(early, share.width)
        self._window = share.geometry.window(arguments.shape.window)
        self._open_from, self._open_to = Variable(0), Variable(0)
        self._place = kept(8 * share.columns.first)

    def begin(self, work: Work) -> None:
        share, end_row = self._share, self._share.first_row + self._share.group_rows
        for numbers in self._numbers:
            numbers.begin(work)
        end = where(work.used < end_row, 0, self._window.end(work.diagonal + share.first_row, work.length))
        self._open_from.value = uniform(self._window.first(work.diagonal + end_row - 1))
        self._open_to.value = uniform(end - share.geometry.passing)

    def fetch(self, statistics: Value, work: Callable[[], Work], step: Step) -> None:
        """Call once the scores are started. `statistics` is where those of passing queries lie."""
        self._statistics = statistics + self._place
        for numbers in self._numbers:
            numbers.arrive(self._statistics)
        self._offsets.fetch(self._early)
        self._deltas.fetch(self.early_deltas)

    def weigh(self, scores: Scores, work: Callable[[], Work], step: Step) -> None:
        """Call once the scores are ready."""
        scale = self._arguments.exponent_scale
        if self.masks_first:
            with when((step.position < self._open_from.value) | (step.position > self._open_to.value)):
                scores.write(self._masked(scores.read(), work(), step, -math.inf))
        scores.write(self._each(lambda r, i, score: exp2(fma(score, scale, self._offsets.get(r, i))), scores.read()))
        if self.masks_first:
            return
        with when((step.position < self._open_from.value) | (step.position > self._open_to.value)):
            scores.write(self._masked(scores.read(), work(), step))

    def finish(self, scores: Scores, dweights: Rows | None, work: Callable[[], Work], step: Step, emit: Emit) -> None:
        """Call once the gradient of the weights is ready too, if it is computed."""
        emit(scores.read(), dweights and self._each(self._dscore, scores.read(), dweights))

    def _dscore(self, r: int, i: int, weight: Float32, dweight: Float32) -> Float32:
        return weight * (dweight - self._deltas.get(r, i))

    def _masked(self, weights: Rows, work: Work, step: Step, fill: float = 0.0) -> Rows:
        masked = []
        for values, row in zip(weights, self._share.rows, strict=True):
            first, end = self._window.first(work.diagonal + row), self._window.end(work.diagonal + row, work.length)
            end = where(row < work.used, end - step.position, 0)
            masked.append(self._share.columns.keep(values, first - step.position, end, fill))
        return masked

    def _each(self, function: Callable[..., Value], *tiles: Rows) -> list[list[Value]]:
        """`function` takes a row, an index in it, and the tiles' values there. Columns go in order, to spare registers."""
        rows = range(len(self._share.rows))
        columns = [[function(r, i, *(tile[r][i] for tile in tiles)) for r in rows] for i in range(self._share.width)]
        return [[column[r] for column in columns] for r in rows]


class BiasedWeights(Weights):
    """Softcap and ALiBi. There is no room to keep a score's derivative beside its weight, so all is done at once."""

    def fetch(self, statistics: Value, work: Callable[[], Work], step: Step) -> None:
        now, self._statistics = work(), statistics + self._place
        head = now.passing_head + step.head if self._share.geometry.holds_keys else now.held_head
        self._slope = -self._arguments.scoring.slopes.get(now.sequence, head, 0.0)

    def weigh(self, scores: Scores, work: Callable[[], Work], step: Step) -> None:
        pass

    def finish(self, scores: Scores, dweights: Rows | None, work: Callable[[], Work], step: Step, emit: Emit) -> None:
        scale, cap, share = self._arguments.scoring.scale, self._arguments.scoring.softcap, self._share
        now, inner = work(), scale * reciprocal(cap)
        ahead = [Float32(now.diagonal + row - step.position - share.columns.first) for row in share.rows]

        def capped(product: Float32) -> tuple[Float32, Value]:
            squashed = tanh(product * inner)
            return cap * squashed, fma(-squashed, squashed, 1.0)

        def through(change: Callable[[Float32], tuple[Float32, Value]]) -> None:
            def both(r: int, i: int, product: Float32, shown: Float32) -> tuple[Float32, Value]:
                score, derivative = change(product)
                score = fma(absolute(ahead[r] - float(share.columns.offset(i))), self._slope, score)
                weight = where(shown != 0.0, exp2(fma(score, LOG2_E, self._offsets.get(r, i))), 0.0)
                return weight, dweights and self._dscore(r, i, weight, dweights[r][i]) * derivative

            for numbers in self._numbers:
                numbers.arrive(self._statistics)
            pairs = self._each(both, scores.read(), self._masked([[1.0] * share.width] * len(ahead), now, step))
            weights, dscores = ([[pair[which] for pair in row] for row in pairs] for which in (0, 1))
            emit(weights, dweights and dscores)

        either(cap > 0.0, lambda: through(capped), lambda: through(lambda product: (product * scale, 1.0)))
