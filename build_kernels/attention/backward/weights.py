"""From scores, and the gradient of the weights, to the weights and the gradient of the scores: P and dS."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from cutlass import Float32, Int32

from build_kernels.attention.backward.arguments import PassArguments
from build_kernels.attention.backward.schedule import Geometry, Step, Work
from build_kernels.attention.backward.workspace import DELTA, OFFSET, STRIP, Statistic, statistics_of
from build_kernels.attention.changes import Custom
from build_kernels.attention.scores import Held
from build_kernels.attention.softmax import Scores
from build_kernels.device.arithmetic import exp2, fma
from build_kernels.device.fragments import Columns, Rows
from build_kernels.device.memory import load_if
from build_kernels.device.threads import from_lane, lane_index, uniform
from build_kernels.device.tracing import Registers, Value, Variable, operands, ptx, traced, when, where

Emit = Callable[[Rows, Rows | None], None]
"""Takes P and dS."""


def in_register(value: Int32) -> Int32:
    """Makes the assembler keep this in a register. Reading the thread's index again would wait behind the products."""
    return from_lane(value, lane_index())


@dataclass(frozen=True)
class Share:
    """One thread's part of a tile of scores. Its group of warps has `group_rows` rows, from `first_row`."""

    geometry: Geometry
    first_row: Int32
    group_rows: int
    rows: Sequence[Int32]
    columns: Columns
    owns_rows: Value = True
    """False if another warpgroup works out the same scores, and writes what follows from them alone."""

    def held(self, scores: Scores, gradient: Scores | None) -> Held:
        return Held(
            scores, len(self.rows), self.columns, self.geometry.passing, True, self.geometry.holds_keys, gradient
        )


class Weights:
    """Of scores that are only scaled and masked. Their exponentials run under the next product.

    A step calls `request` before its products, `fetch` once the scores are started, `weigh` once they are ready,
    `finish` once dP is too, and `drop` with the rounded weights.
    """

    def __init__(self, share: Share, arguments: PassArguments, custom: Custom, early: int) -> None:
        self._share, self._arguments, self._custom, self._early = share, arguments, custom, early
        self._window = share.geometry.window(arguments.shape.window)
        self._open_from, self._open_to = Variable(0), Variable(0)
        self._place = in_register(8 * share.columns.first)
        held = () if share.geometry.holds_keys else statistics_of(custom)
        self._of_rows = {each: Registers(len(share.rows), type(traced(each.absent))) for each in held}
        self._of_columns: dict[Statistic, list[Value]] = {}

    def begin(self, work: Work) -> None:
        share = self._share
        for statistic, numbers in self._of_rows.items():
            numbers.assign(self._held_statistic(statistic, work))
        origin, diagonal = share.geometry.origin(work), work.diagonal + share.first_row
        first, end = self._window.of_all(diagonal, share.group_rows, work.length, origin)
        self._open_from.value = uniform(first)
        self._open_to.value = uniform(
            where(work.used < share.first_row + share.group_rows, 0, end) - share.geometry.passing
        )

    def request(self, held: Held, work: Callable[[], Work], step: Step) -> None:
        self._held, self._work, self._step = held, work, step

    def fetch(self, statistics: Value) -> None:
        """A read of shared memory waits behind the products issued before it, so the first offsets are read now."""
        self.locate(statistics)
        self._of_query(OFFSET, 0, min(self._early, self._held.width) - 1)

    def locate(self, statistics: Value) -> None:
        """Stands for `fetch` and `weigh` where another warpgroup makes the weights."""
        self._statistics, self._of_columns = statistics + self._place, {}

    def weigh(self) -> None:
        self._exponentiate(self._arguments.exponent_scale)

    def finish(self, emit: Emit) -> None:
        def dscore(r: int, i: int, weight: Float32, dweight: Float32) -> Float32:
            return weight * (dweight - self._of_query(DELTA, r, i))

        scores, gradient = self._held.scores, self._held.gradient
        emit(scores.read(), self._held.each(dscore, scores.read(), gradient.read()) if gradient else None)

    def drop(self, weights: Registers) -> None:
        """Dropout's part."""

    def _exponentiate(self, factor: Float32) -> None:
        held, position = self._held, self._step.position
        held.map(lambda r, i, score: exp2(fma(score, factor, self._of_query(OFFSET, r, i))))
        with when((position < self._open_from.value) | (position > self._open_to.value)):
            work, rows, masked = self._work(), self._share.rows, []
            views = self._window.views(
                [work.diagonal + row for row in rows], work.length, self._share.geometry.origin(work)
            )
            for weights, row, (first, end) in zip(held.scores.read(), rows, views, strict=True):
                masked.append(
                    held.columns.keep(weights, first - position, where(row < work.used, end - position, 0), 0.0)
                )
            held.scores.write(masked)

    def _held_statistic(self, statistic: Statistic, work: Work) -> list[Value]:
        at = partial(self._arguments.shape.workspace.statistic, statistic, work.slot)
        return [load_if(row < work.used, at(work.position + row), statistic.absent) for row in self._share.rows]

    def _of_query(self, statistic: Statistic, r: int, i: int) -> Value:
        """Those of passing queries are read from shared memory when first asked for."""
        if self._of_rows:
            return self._of_rows[statistic][r]
        numbers = self._of_columns.setdefault(statistic, [])
        while len(numbers) <= i:
            offset = 4 * statistic.plane * self._share.geometry.passing + STRIP * len(numbers)
            text = f"ld{'.volatile' * bool(self._early)}.shared.v4.b32 {operands(0, 4)}, [$4];"  # keeps its place
            numbers += ptx(text, self._statistics + offset, out=[type(traced(statistic.absent))] * 4)
        return numbers[i]
