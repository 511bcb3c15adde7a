"""Results whose bits depend on a token and its keys alone.

Keys are cut into stretches at fixed positions. Each stretch gives a normalised row, and those are joined one at a time,
from the sink on. One block may take all of a tile's stretches, and carry the result from each to the next. Or each goes
to another block, and `combine` joins them. Both do the same arithmetic, in which a stretch that a row does not see
changes no bit. So it does not matter which other tokens share a tile.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from cutlass import Boolean, Float32, Int32

from build_kernels.attention.arguments import ForwardArguments
from build_kernels.attention.results import Writer, is_owned
from build_kernels.attention.softmax import LOWEST, Scores, Total
from build_kernels.attention.work import Place, Work
from build_kernels.device.arithmetic import LN_2, exp, fma, fmax, log2, product, reciprocal, spread_nan
from build_kernels.device.memory import element, load, load_words
from build_kernels.device.threads import sync_warp
from build_kernels.device.tracing import Registers, Value, Variable, either, when, where

COLUMNS_AT_ONCE = 64
"""Of a carry. Each such run is read in a branch of its own, or the assembler would load them all first, and spill."""


class Output(Scores, Protocol):
    columns: int


@dataclass(frozen=True)
class Mass:
    """A row's weights sum to `excess * exp(lse)`."""

    lse: Value
    excess: Value

    def join(self, later: Mass) -> tuple[Mass, Float32]:
        """That of both, and the later one's share of it."""
        top = fmax(fmax(self.lse, later.lse), LOWEST)
        added = product(exp(later.lse - top), later.excess)
        total = fma(exp(self.lse - top), self.excess, added)
        lse = fma(log2(total), LN_2, top)

        def chosen(if_earlier_alone: Value, if_later_alone: Value, otherwise: Float32) -> Float32:
            is_first = self.lse == -math.inf
            return where(later.lse == -math.inf, if_earlier_alone, where(is_first, if_later_alone, otherwise))

        excess = chosen(self.excess, later.excess, product(total, exp(top - lse)))
        return Mass(chosen(self.lse, later.lse, lse), excess), chosen(0.0, 1.0, product(added, reciprocal(total)))


def mix(earlier: Value, later: Float32, share: Float32) -> Float32:
    return fma(later, share, product(earlier, 1.0 - share))


class Joiner:
    """Finishes work as its `writer` would, but joins it to what came before, if the launch has stretches."""

    def __init__(self, writer: Writer, arguments: ForwardArguments) -> None:
        self._writer, self._arguments, self._partials = writer, arguments, arguments.results.partials

    def prepare(self, work: Work, totals: Sequence[Total]) -> list[Float32]:
        """Writes the log-sum-exps. Returns each row's normalising factor, and then each row's share of the result."""
        results, rows = self._writer.results, len(totals)
        factors, shares = Registers(rows), Registers(rows)
        factors.assign(total.inverse() for total in totals)
        shares.assign([1.0] * rows)

        def finish(is_whole: bool) -> None:
            """Of work that is whole, the tracer drops all that only pieces need."""
            writer, joins = self._writer.afresh(), Boolean(False) if is_whole else self._joins(work)
            sinks, lses, excesses = writer.sinks_of(work), Registers(rows), Registers(rows)
            norms = [total.finish(where(joins, -math.inf, sink)) for total, sink in zip(totals, sinks, strict=True)]
            factors.assign(norm.factor for norm in norms)
            lses.assign(spread_nan(work.value_scale, norm.lse) for norm in norms)
            excesses.assign(norm.excess for norm in norms)
            with when(joins, rare=True):
                for r, place in enumerate(writer.places):
                    mass, shares[r] = self._earlier_mass(work, place, sinks[r]).join(Mass(lses[r], excesses[r]))
                    lses[r], excesses[r] = mass.lse, mass.excess
            writer.write_lses(replace(work, partial=Int32(-1)) if is_whole else work, list(lses), list(excesses))

        is_whole = self._is_whole(work)
        with when(~is_whole | ((results.lse.address | self._writer.sinks.logits.address) != 0)):
            either(is_whole, partial(finish, True), partial(finish, False))
        return [factor * work.value_scale for factor in factors] + list(shares)

    def write(self, work: Work, output: Output, prepared: Sequence[Float32]) -> None:
        """Each branch that is taken costs a fetch of instructions, so the common case has its own code, first."""
        writer, rows = self._writer.afresh(), len(self._writer.places)
        factors, shares = Registers(rows), prepared[rows:]
        factors.assign(prepared[:rows])

        def in_general() -> None:
            with when(self._joins(work), rare=True):
                output.write([[fma(x, factors[r], 0.0) for x in row] for r, row in enumerate(output.read())])
                factors.assign(shares)  # mixes them with the sink, which has no values
                with when(work.carried >= 0):
                    for first in range(0, output.columns, COLUMNS_AT_ONCE):
                        with when(writer.first_column + first < writer.results.value_dim):
                            self._mix(writer, work, output, first, shares)
                    factors.assign([1.0] * rows)
            writer.write(work, output.read(), list(factors))

        either(self._is_whole(work), lambda: writer.write_whole(work, output.read(), list(factors)), in_general)

    def _is_whole(self, work: Work) -> Boolean:
        return (work.partial < 0) & ~self._joins(work)

    def _joins(self, work: Work) -> Boolean:
        return (self._arguments.order.stretch_tiles != 0) & ((work.has_sink != 0) | (work.carried >= 0))

    def _carried_row(self, work: Work, place: Place) -> Int32:
        """A row that is not the work's own reads the first."""
        row = self._writer.partial_row(replace(work, partial=work.carried), place)
        return where(is_owned(work, place), row, work.carried)

    def _earlier_mass(self, work: Work, place: Place, sink: Float32) -> Mass:
        lse, excess = Variable(sink), Variable(1.0)
        with when(work.carried >= 0):
            row = self._carried_row(work, place)
            lse.value = load(element(self._partials.lses, row), Float32)
            excess.value = load(element(self._partials.excesses, row), Float32)
        sync_warp()  # one of the row's lanes is about to overwrite them
        return Mass(lse.value, excess.value)

    def _mix(self, writer: Writer, work: Work, output: Output, first: int, shares: Sequence[Float32]) -> None:
        """Columns past the head dim are read too, from the next row or from a margin after the last."""
        rows, offset = [list(row) for row in output.read()], writer.columns.offset
        for place, row, share in zip(writer.places, rows, shares, strict=True):
            address, _ = writer.partial_values(self._carried_row(work, place))
            for i in (i for i in range(0, len(row), 2) if first <= offset(i) < first + COLUMNS_AT_ONCE):
                earlier = load_words(address + 4 * offset(i), 2, Float32)
                row[i : i + 2] = [mix(*pair, share) for pair in zip(earlier, row[i : i + 2], strict=True)]
        output.write(rows)
