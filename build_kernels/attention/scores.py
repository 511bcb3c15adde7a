"""The built-in changes to scores between the product and the softmax: scale, softcap, ALiBi, mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass import Float32, Int32

from build_kernels.attention.masks import Window
from build_kernels.attention.softmax import Scores
from build_kernels.attention.work import Packing, Place, Work
from build_kernels.device.arithmetic import absolute, fma, reciprocal, tanh
from build_kernels.device.fragments import Columns
from build_kernels.device.memory import Table
from build_kernels.device.threads import uniform
from build_kernels.device.tracing import Registers, Value, Variable, either, pinned, when, where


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

    def map(self, change: Callable[[Float32, int, int], Float32]) -> None:
        """`change` takes a score, its row, and its index in that row."""
        rows = self.scores.read()
        self.scores.write([[change(score, r, i) for i, score in enumerate(row)] for r, row in enumerate(rows)])

    def keep(self, ranges: Sequence[tuple[Int32, Int32]]) -> None:
        """Hides all but one range of columns in each row."""
        self.scores.write([self.columns.keep(row, *kept) for row, kept in zip(self.scores.read(), ranges, strict=True)])


class Change:
    """`start` counts keys from the work's first to the tile's. Reading the work is put off until it is needed."""

    def begin(self, work: Work) -> None:
        """Prepares for new work."""

    def decide(self, start: Value) -> None:
        """Settles branches before the product starts, so that no time passes over them once the scores are ready."""

    def fetch(self, work: Callable[[], Work], start: Value) -> None:
        """Starts loads, before the scores are ready."""

    def apply(self, work: Callable[[], Work], start: Value) -> None:
        raise NotImplementedError


class Scale(Change):
    def __init__(self, held: Held) -> None:
        self._held = held

    def apply(self, work: Callable[[], Work], start: Value) -> None:
        scale = work().scale
        self._held.map(lambda score, row, i: score * scale)


class ScaleCapAndSlope(Change):
    def __init__(self, held: Held, scoring: Scoring) -> None:
        self._held, self._scoring = held, scoring
        self._slopes = Registers(len(held.places))

    def begin(self, work: Work) -> None:
        table = self._scoring.slopes
        self._slopes.assign(-table.get(work.sequence, work.head + place.head, 0.0) for place in self._held.places)

    def apply(self, work: Callable[[], Work], start: Value) -> None:
        held, cap, now = self._held, self._scoring.softcap, work()

        def capped() -> None:
            inner = now.scale * reciprocal(cap)
            held.map(lambda score, row, i: cap * tanh(score * inner))

        either(cap > 0.0, capped, lambda: held.map(lambda score, row, i: score * now.scale))
        with when(self._scoring.slopes.address != 0):
            first_key, slopes = now.first_key + start + held.columns.first, list(self._slopes)
            ahead = [Float32(now.diagonal + place.token - first_key) for place in held.places]
            held.map(lambda score, r, i: fma(absolute(ahead[r] - float(held.columns.offset(i))), slopes[r], score))


class Mask(Change):
    """Hides keys, in just those tiles where some of a group's rows do not see them all."""

    def __init__(self, held: Held, window: Window, packing: Packing, group: Value, tile_k: int) -> None:
        self._held, self._window, self._tile_k = held, window, tile_k
        self._first_token = group * packing.group_tokens
        self._last_token = self._first_token + packing.group_tokens - 1
        self._open_from, self._open_to = Variable(0), Variable(0)
        self._decided: list[Value] = []

    def begin(self, work: Work) -> None:
        first = self._window.first(work.diagonal + self._last_token)
        end = self._window.end(work.diagonal + self._first_token, work.length)
        self._open_from.value = uniform(first - work.first_key)
        self._open_to.value = uniform(end - work.first_key - self._tile_k)

    def decide(self, start: Value) -> None:
        self._decided = pinned([self._is_needed(start)])

    def apply(self, work: Callable[[], Work], start: Value) -> None:
        with when(self._decided.pop() if self._decided else self._is_needed(start)):
            self._hide(work(), start)

    def _is_needed(self, start: Value) -> Value:
        return (self._open_from.value > start) | (self._open_to.value < start)

    def _hide(self, work: Work, start: Value) -> None:
        diagonals, first_key = [work.diagonal + place.token for place in self._held.places], work.first_key + start
        ranges = [(self._window.first(d), self._window.end(d, work.length)) for d in diagonals]
        self._held.keep([(first - first_key, end - first_key) for first, end in ranges])


class SignAndMask(Mask):
    """Also gives scores the sign of a negative descale. Then no tile counts as open, so others pay nothing for it."""

    def begin(self, work: Work) -> None:
        super().begin(work)
        self._open_to.value = uniform(where(work.scale < 0.0, -1, self._open_to.value))

    def _hide(self, work: Work, start: Value) -> None:
        with when(work.scale < 0.0, rare=True):
            self._held.map(lambda score, row, i: -score)
        super()._hide(work, start)
