"""The online softmax, without a running maximum.

Any reference near a row's maximum serves as well as the maximum itself. So a row keeps the maximum of its first tile,
and later tiles go straight to the exponentials. Only if their sum shows that a score stood far above the reference
does the row find its new maximum, rescale what it has, and redo the tile. Each row decides for itself, so that its
bits never depend on another's.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

from cutlass import Boolean, Float32

from build_kernels.device.arithmetic import (
    LN_2,
    absolute,
    exp,
    exp2,
    fma,
    fmax,
    fold,
    log2,
    product,
    reciprocal,
)
from build_kernels.device.fragments import Rows
from build_kernels.device.threads import across, any_lane
from build_kernels.device.tracing import Registers, Value, Variable, when, where

LOWEST = -(2.0**128 - 2.0**104)
"""The least float32: the reference of a row that has seen no key. Subtracting it from -inf gives no NaN."""

HEADROOM = 2.0**14
"""The most that one thread's weights in a tile may sum to. It keeps each within float16."""

HUGE = 2.0**12
"""Past this exponent, `score * scale - reference * scale` loses too much to rounding, and rows subtract first."""


class Scores(Protocol):
    def read(self) -> Rows: ...

    def write(self, rows: Rows) -> None: ...


@dataclass(frozen=True)
class Norm:
    factor: Float32
    """Normalises a row's output."""
    lse: Float32
    excess: Float32
    """The row's sum over `exp(lse)`. It is 1, unless the scores are so large that `lse` has lost the sum."""


@dataclass(frozen=True)
class Total:
    """A row's weights sum to `value * exp(reference)`. In natural units, no finite score overflows."""

    value: Float32
    reference: Float32

    def inverse(self) -> Float32:
        """The factor of `finish`, where there is no sink."""
        return where(self.value == 0.0, 0.0, reciprocal(self.value))

    def finish(self, sink: Value) -> Norm:
        """An absent sink is -inf."""
        top = fmax(fmax(self.reference, sink), LOWEST)
        share = exp(self.reference - top)
        total = fma(self.value, share, exp(sink - top))
        lse, is_empty = fma(log2(total), LN_2, top), total == 0.0
        return Norm(where(is_empty, 0.0, share * reciprocal(total)), lse, where(is_empty, 0.0, total * exp(top - lse)))


class Softmax:
    """The state of one thread's `rows`, each spread over `lanes` lanes.

    `emit` takes a tile's unnormalised weights. If it has a cheaper way to each row's sum, it returns the sums.
    """

    GAIN = 1.0
    """The weight of a score that equals its reference."""

    def __init__(self, scores: Scores, rows: int, lanes: int, emit: Callable[[Rows], Sequence[Float32] | None]) -> None:
        self._scores, self._rows, self._lanes, self._emit = scores, range(rows), lanes, emit
        self._scale = Variable(0.0)
        self._reference, self._offset, self._limit, self._total, self._sum = (Registers(rows) for _ in range(5))

    def begin(self, scale: Float32) -> None:
        """Takes the first tile. A weight is `2 ** (scale * score)`, and `scale` is positive."""
        self._scale.value = scale
        self._reference.assign(fmax(peak, LOWEST) for peak in self._peaks())
        self._weigh_exactly()
        self._total.assign(self._sum)

    def update(self, rescale: Callable[[Sequence[Float32]], None]) -> None:
        """Takes a later tile. If a reference moves, `rescale` gets each row's factor for what has been summed."""
        self._weigh()
        moving = [self._sum[r] > self._limit[r] for r in self._rows]
        with when(any_lane(reduce(operator.or_, moving)), rare=True):
            rescale(self._move(moving))
            self._weigh_exactly()
        self._total.assign(map(operator.add, self._total, self._sum))

    def follow(self, rescale: Callable[[Sequence[Float32]], None], slack: float) -> None:
        """As `update`, for threads that cannot keep their scores beside their weights: it finds the maximum first.

        A reference moves when a weight would pass `2**slack`. `rescale` is always called, before the weights are made.
        """
        gaps = [(peak - self._reference[r]) * self._scale.value for r, peak in enumerate(self._peaks())]
        rescale(self._move([gap > slack for gap in gaps]))
        self._weigh_exactly()
        self._total.assign(map(operator.add, self._total, self._sum))

    def totals(self) -> list[Total]:
        sums = [across(self._lanes, operator.add, total) for total in self._total]
        natural = product(self._scale.value, LN_2)  # exactly 1 for scores that are already scaled
        return [
            Total(sums[r], where(sums[r] == 0.0, -math.inf, product(self._reference[r], natural))) for r in self._rows
        ]

    def _peaks(self) -> list[Float32]:
        return [across(self._lanes, fmax, fold(fmax, row)) for row in self._scores.read()]

    def _move(self, moving: Sequence[Boolean]) -> list[Float32]:
        factors = []
        for r, peak in enumerate(self._peaks()):
            old = self._reference[r]
            moves = across(self._lanes, operator.or_, where(moving[r], 1, 0)) != 0
            self._reference[r] = where(moves, fmax(old, peak), old)
            factors.append(exp2((old - self._reference[r]) * self._scale.value))
            self._total[r] = product(self._total[r], factors[r])
        return factors

    def _weigh_exactly(self) -> None:
        """Weighs the tile against new references. A huge one also sends the row's next tile this way."""
        exponents = [product(reference, self._scale.value) for reference in self._reference]
        huge = [absolute(e) > HUGE for e in exponents]
        offsets = [where(huge[r], 0.0, -exponents[r]) for r in self._rows]
        self._offset.assign(offsets if self.GAIN == 1.0 else [offset + math.log2(self.GAIN) for offset in offsets])
        self._limit.assign(where(huge[r], -1.0, HEADROOM) for r in self._rows)
        with when(any_lane(reduce(operator.or_, huge)), rare=True):
            shifts = [where(huge[r], self._reference[r], 0.0) for r in self._rows]
            self._scores.write([[score - shifts[r] for score in row] for r, row in enumerate(self._scores.read())])
        self._weigh()

    def _weigh(self) -> None:
        scale, offsets = self._scale.value, list(self._offset)
        weights = [[exp2(fma(score, scale, offsets[r])) for score in row] for r, row in enumerate(self._scores.read())]
        sums = [fold(operator.add, row) for row in weights]
        self._sum.assign(self._emit(weights) or sums)


class CoarseSoftmax(Softmax):
    """For weights in fp8, which has little range and few bits.

    Each tile's own maximum is the reference. So its largest weight is exact, and a tile far below an earlier one is
    not flushed to zero. That costs a rescale at every step.
    """

    GAIN = 256.0
    DEPTH = 32.0
    """A reference sinks no further than makes the row's sum two to this power."""

    def update(self, rescale: Callable[[Sequence[Float32]], None]) -> None:
        factors, scale = [], self._scale.value
        for r, row in enumerate(self._scores.read()):
            old = self._reference[r]
            floor = fmax(fma(log2(self._total[r]) - self.DEPTH, reciprocal(scale), old), LOWEST)
            self._reference[r] = across(self._lanes, fmax, fold(fmax, [*row, floor]))
            factors.append(exp2((old - self._reference[r]) * scale))
        self._weigh_exactly()
        self._total.assign(map(fma, self._total, factors, self._sum))
        rescale(factors)

    def totals(self) -> list[Total]:
        return [Total(total.value * (1 / self.GAIN), total.reference) for total in super().totals()]
