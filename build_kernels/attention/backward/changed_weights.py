"""P and dS of scores that are changed on their way to the softmax."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache

from cutlass import Boolean, Float32, Int32, Int64

from build_kernels.attention.backward.arguments import PassArguments
from build_kernels.attention.backward.schedule import Step, Work
from build_kernels.attention.backward.weights import Emit, Share, Weights
from build_kernels.attention.backward.workspace import BASE, DELTA, END, FIRST, OFFSET, STRIP, statistics_of
from build_kernels.attention.bias import write_gradient
from build_kernels.attention.changes import Changes, Custom
from build_kernels.attention.scores import Held, Patch
from build_kernels.attention.softmax import Scores
from build_kernels.attention.variant_scores import points
from build_kernels.attention.variants import Evaluation
from build_kernels.device.arithmetic import LOG2_E, absolute, fma, fold, log2, product
from build_kernels.device.fragments import ROW_LANES, Rows
from build_kernels.device.memory import load, load_words, store
from build_kernels.device.threads import across, any_lane
from build_kernels.device.tracing import Registers, afresh, either, when, where
from fmha_runtime.packs.manifest import Spec


class ChangedWeights(Weights):
    """There is no room to keep a score's derivative beside it. So all waits for dP, which takes the derivatives in."""

    def __init__(
        self, share: Share, arguments: PassArguments, spec: Spec, custom: Custom, staging: Int32 | None
    ) -> None:
        super().__init__(share, arguments, custom, early=0)
        self._spec, self._staging = spec, staging
        self._has_extremes = Boolean(custom.has_extremes and any_lane(load(arguments.shape.workspace.extremes) != 0))

    def request(self, held: Held, work: Callable[[], Work], step: Step) -> None:
        super().request(held, work, step)
        self._changes = Changes(held, self._spec, self._arguments.scoring, self._custom, self._staging)
        self._changes.request(self._patch)

    def fetch(self, statistics: Int32) -> None:
        self.locate(statistics)
        self._changes.begin(self._patch())
        self._changes.fetch(self._patch)

    def weigh(self) -> None:
        pass

    def finish(self, emit: Emit) -> None:
        held, general = self._held, self._custom.general
        if held.gradient:
            self._subtract_deltas(held.gradient)
        self._changes.apply(self._patch)
        if self._custom.defines("first"):
            self._hide_out_of_range()
        pending = self._changes.pending(self._arguments.scoring.scale)
        with when(self._has_extremes, rare=True):
            self._subtract_bases(pending)
        self._exponentiate(where(self._has_extremes, 1.0, pending) * LOG2_E)
        if held.gradient:
            held.gradient.write(held.each(self._dscore, held.scores.read(), held.gradient.read()))
        if general and self._spec.kind == "backward":
            with when(general.dbias.is_given & self._share.owns_rows):
                write_gradient(general.dbias, held, self._patch(), self._spec.dtype)
        emit(held.scores.read(), held.gradient.read() if held.gradient else None)

    def drop(self, weights: Registers) -> None:
        self._changes.drop(weights, self._patch)

    def renormalise(self, work: Work, sums: Sequence[Float32]) -> None:
        """Makes the weights of the extreme rows, among held queries, sum to one.

        A sum further from that than the LSE's rounding explains is of only some of a row's keys, and is left alone.
        """
        workspace, share = self._arguments.shape.workspace, self._share
        for row, base, total in zip(share.rows, self._held_statistic(BASE, work), sums, strict=True):
            is_rounding = absolute(error := log2(total)) < absolute(base) * (2.0**-22 * LOG2_E)
            address = workspace.statistic(OFFSET, work.slot, work.position + row)
            store(address, [-error], only_if=is_rounding & (share.columns.first == 0) & share.owns_rows)

    def _patch(self) -> Patch:
        work, step, rows = self._work(), self._step, self._share.rows
        head, surplus = work.held_head, work.diagonal - work.position
        if self._held.holds_keys:
            head, surplus = work.passing_head + step.head, -surplus
        positions = [work.position + afresh(rows[0]) + 8 * r for r in range(len(rows))]
        return Patch(
            work.sequence, surplus, [head] * len(rows), positions, step.position, self._arguments.scoring.scale
        )

    def _subtract_deltas(self, gradient: Scores) -> None:
        def subtract(dweight: Callable[[int, int, Float32], Float32] = lambda r, i, x: x, gain: float = 1.0) -> None:
            self._of_columns.pop(DELTA, None)  # what another branch has read is not at hand

            def less(r: int, i: int, value: Float32) -> Float32:
                return fma(dweight(r, i, value), gain, -self._of_query(DELTA, r, i))

            gradient.write(self._held.each(less, gradient.read()))

        if not (dropper := self._changes.dropper):
            return subtract()

        def subtract_from_kept() -> None:
            clear = dropper.clearer(self._patch())
            subtract(lambda r, i, value: clear(r, i, value, 0), dropper.dropout.gain)

        either(dropper.dropout.is_on, subtract_from_kept, subtract)

    def _subtract_bases(self, scale: Float32) -> None:
        """An extreme row is rare enough for its base to be read from global memory."""
        held, work, step = self._held, self._work(), self._step
        if held.holds_keys:
            slot, workspace = work.slot + step.head * work.head_slots, self._arguments.shape.workspace
            first = workspace.statistic(BASE, slot, step.position) + Int64(afresh(self._place))
            strip = cache(lambda index: load_words(first + 4 * STRIP * index, 4, Float32))
            held.map(lambda r, i, score: product(score, scale) - strip(i // 4)[i % 4])
        else:
            bases = self._held_statistic(BASE, work)
            held.map(lambda r, i, score: product(score, scale) - bases[r])

    def _hide_out_of_range(self) -> None:
        assert self._custom.variant
        at, evaluation = points(self._held, self._patch()), Evaluation(self._custom.variant)

        def hidden(r: int, i: int, score: Float32) -> Float32:
            point = at(r, i)
            if FIRST in statistics_of(self._custom):
                first, end = self._of_query(FIRST, r, i), self._of_query(END, r, i)
            else:
                first, end = evaluation.result("first", point), evaluation.result("end", point)
            return where((point["key"] >= first) & (point["key"] < end), score, -math.inf)

        self._held.map(hidden)

    def _dscore(self, r: int, i: int, weight: Float32, gradient: Float32) -> Float32:
        """Where its score is -inf, a variant's derivative may be anything."""
        return where(weight == 0.0, 0.0, weight * gradient) if self._custom.defines("score") else weight * gradient


class RowSums(Registers):
    """This thread's part of the sum of each held query's weights."""

    def __init__(self, share: Share) -> None:
        super().__init__(len(share.rows))
        self.clear()

    def clear(self) -> None:
        self.assign([0.0] * len(self))

    def add(self, weights: Rows, _dscores: Rows | None) -> None:
        self.assign(total + fold(operator.add, row) for total, row in zip(self, weights, strict=True))

    def totals(self) -> list[Float32]:
        return [across(ROW_LANES, operator.add, total) for total in self]
