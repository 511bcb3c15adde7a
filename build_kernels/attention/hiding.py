"""How a forward kernel hides the keys that lie outside a range."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from cutlass import Int32

from build_kernels.attention.masks import Window
from build_kernels.attention.scores import Held
from build_kernels.attention.variants import Applied, Point
from build_kernels.attention.work import Packing, Place, Work
from build_kernels.device.threads import any_lane, uniform
from build_kernels.device.tracing import Registers, Value, Variable, clamp, pinned, when, where


class Hider:
    """`start` counts keys from the work's first to the tile's. Reading the work is put off until it is needed."""

    def begin(self, work: Work) -> None:
        """Prepares for new work."""

    def decide(self, start: Value) -> None:
        """Settles branches before the product starts, so that no time passes over them once the scores are ready."""

    def fetch(self, work: Callable[[], Work], start: Value) -> None:
        """Starts loads, before the scores are ready."""

    def apply(self, work: Callable[[], Work], start: Value) -> None:
        raise NotImplementedError


class Mask(Hider):
    """Applies the window, in just those tiles where some of a group's rows do not see every key."""

    def __init__(self, held: Held, places: Sequence[Place], window: Window, packing: Packing, group: Value) -> None:
        self._held, self._places, self._window = held, places, window
        self._first_token, self._tokens = group * packing.group_tokens, packing.group_tokens
        self._open_from, self._open_to = Variable(0), Variable(0)
        self._decided: list[Value] = []

    def begin(self, work: Work) -> None:
        first, end = self._window.of_all(work.diagonal + self._first_token, self._tokens, work.length)
        self._open_from.value = uniform(first - work.first_key)
        self._open_to.value = uniform(end - work.first_key - self._held.tile)

    def decide(self, start: Value) -> None:
        self._decided = pinned([self._is_needed(start)])

    def apply(self, work: Callable[[], Work], start: Value) -> None:
        with when(self._decided.pop() if self._decided else self._is_needed(start)):
            self._hide(work(), start)

    def _is_needed(self, start: Value) -> Value:
        return (self._open_from.value > start) | (self._open_to.value < start)

    def _hide(self, work: Work, start: Value) -> None:
        views = self._window.views([work.diagonal + place.token for place in self._places], work.length)
        first_key = work.first_key + start
        self._held.keep([(first - first_key, end - first_key) for first, end in views])


class SignAndMask(Mask):
    """Also gives scores the sign of a negative descale. Then no tile counts as open, so others pay nothing for it."""

    def begin(self, work: Work) -> None:
        super().begin(work)
        self._open_to.value = uniform(where(work.scale < 0.0, -1, self._open_to.value))

    def _hide(self, work: Work, start: Value) -> None:
        with when(work.scale < 0.0, rare=True):
            self._held.map(lambda r, i, score: -score)
        super()._hide(work, start)


class KeyRange(Hider):
    """Applies a variant's `key_range`, in just those tiles where some of a warp's rows do not see every key."""

    def __init__(self, held: Held, places: Sequence[Place], variant: Applied) -> None:
        self._held, self._places, self._variant = held, places, variant
        self._firsts, self._ends = (Registers(held.rows, Int32) for _ in range(2))

    def begin(self, work: Work) -> None:
        shared: Point = {"batch": work.sequence, "shift": work.diagonal - work.position}
        for r, place in enumerate(self._places):
            view = self._variant.key_range(
                {**shared, "head": work.head + place.head, "query": work.position + place.token}
            )
            self._firsts[r], self._ends[r] = (clamp(key, 0, work.length) - work.first_key for key in view)

    def apply(self, work: Callable[[], Work], start: Value) -> None:
        ranges = [(first - start, end - start) for first, end in zip(self._firsts, self._ends, strict=True)]
        with when(any_lane(reduce(operator.or_, ((first > 0) | (end < self._held.tile) for first, end in ranges)))):
            self._held.keep(ranges)
