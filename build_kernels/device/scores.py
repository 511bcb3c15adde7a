"""What happens to scores between the product and the softmax: scale, softcap, ALiBi, mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from cutlass import Float32, Int32

from build_kernels.device.arithmetic import LOG2_E, absolute, fma, fmax, reciprocal, tanh
from build_kernels.device.masks import Columns, Window
from build_kernels.device.memory import Table
from build_kernels.device.softmax import Rows, Scores
from build_kernels.device.threads import uniform
from build_kernels.device.tracing import Registers, Value, Variable, either, when
from build_kernels.device.work import Packing, Place, Work

SMALLEST_SCALE = 1e-30
"""Stands in for a descale of zero, which would turn a masked score into NaN."""


@dataclass(frozen=True)
class Scoring:
    scale: Float32
    softcap: Float32
    """Zero for none."""
    slopes: Table
    q_descale: Table
    k_descale: Table
    v_descale: Table


@dataclass(frozen=True)
class Held:
    """The part of a tile of scores that one thread holds."""

    scores: Scores
    places: Sequence[Place]
    columns: Columns


class Bias(Protocol):
    def begin(self, work: Work) -> Float32:
        """Prepares for new work, and returns the factor that turns a biased score into an exponent of two."""

    def apply(self, work: Work, first_key: Int32) -> None: ...


class NoBias:
    """Leaves even the scale to the softmax, where it costs nothing."""

    def __init__(self, held: Held, scoring: Scoring) -> None:
        pass

    def begin(self, work: Work) -> Float32:
        return fmax(work.scale * LOG2_E, SMALLEST_SCALE)

    def apply(self, work: Work, first_key: Int32) -> None:
        pass


class CapAndSlope:
    def __init__(self, held: Held, scoring: Scoring) -> None:
        self._held, self._scoring = held, scoring
        self._slopes = Registers(len(held.places))

    def begin(self, work: Work) -> Float32:
        table = self._scoring.slopes
        self._slopes.assign(-table.get(work.sequence, work.head + place.head, 0.0) for place in self._held.places)
        return Float32(LOG2_E)

    def apply(self, work: Work, first_key: Int32) -> None:
        cap, columns = self._scoring.softcap, self._held.columns

        def capped() -> None:
            inner = work.scale * reciprocal(cap)
            self._map(lambda score, row, i: cap * tanh(score * inner))

        either(cap > 0.0, capped, lambda: self._map(lambda score, row, i: score * work.scale))
        with when(self._scoring.slopes.address != 0):
            ahead = [Float32(work.diagonal + place.token - first_key - columns.first) for place in self._held.places]
            slopes = list(self._slopes)
            self._map(lambda score, row, i: fma(absolute(ahead[row] - float(columns.offset(i))), slopes[row], score))

    def _map(self, change: Callable[[Float32, int, int], Float32]) -> None:
        scores = self._held.scores
        scores.write([[change(score, r, i) for i, score in enumerate(row)] for r, row in enumerate(scores.read())])


class Mask:
    """Hides keys, in just those tiles where some of a group's rows do not see them all."""

    def __init__(self, held: Held, window: Window, packing: Packing, group: Value, tile_k: int) -> None:
        self._held, self._window, self._tile_k = held, window, tile_k
        self._first_token = group * packing.group_tokens
        self._last_token = self._first_token + packing.group_tokens - 1
        self._open_from, self._open_to = Variable(0), Variable(0)

    def begin(self, work: Work) -> None:
        first = self._window.first(work.diagonal + self._last_token)
        end = self._window.end(work.diagonal + self._first_token, work.length)
        self._open_from.value = uniform(first - work.first_key)
        self._open_to.value = uniform(end - work.first_key - self._tile_k)

    def apply(self, work: Callable[[], Work], tile: Value) -> None:
        start = tile * self._tile_k
        with when((self._open_from.value > start) | (self._open_to.value < start)):
            self._held.scores.write(self._masked(work(), start))

    def _masked(self, work: Work, start: Value) -> Rows:
        first_key, rows = work.first_key + start, []
        for row, place in zip(self._held.scores.read(), self._held.places, strict=True):
            diagonal = work.diagonal + place.token
            first, end = self._window.first(diagonal), self._window.end(diagonal, work.length)
            rows.append(self._held.columns.keep(row, first - first_key, end - first_key))
        return rows
