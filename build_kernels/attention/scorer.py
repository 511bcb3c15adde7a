"""All that happens to a forward kernel's scores before the softmax, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from cutlass import Float32, Int32

from build_kernels.attention.arguments import ForwardArguments
from build_kernels.attention.changes import Changes, Custom
from build_kernels.attention.hiding import Hider, KeyRange, Mask, SignAndMask
from build_kernels.attention.picks import Picks, PicksOrMask
from build_kernels.attention.scores import Held, Patch
from build_kernels.attention.work import Place, Work, tile_at
from build_kernels.device.arithmetic import LOG2_E, absolute, fmax
from build_kernels.device.threads import uniform
from build_kernels.device.tracing import Registers, Value, Variable
from fmha_runtime.dtypes import FP8
from fmha_runtime.packs.manifest import Spec

SMALLEST_SCALE = 1e-30
"""Stands in for a descale of zero, which would turn a masked score into NaN."""


class Scorer:
    """If scores are only masked, the size of their scale is left to the softmax, where it costs nothing."""

    def __init__(
        self,
        held: Held,
        places: Sequence[Place],
        spec: Spec,
        arguments: ForwardArguments,
        custom: Custom,
        group: Value,
        picks: Picks | None = None,
        staging: Int32 | None = None,
    ) -> None:
        self._tile_k, self._places, self._pivots = held.tile, places, spec.biased
        self._pivot, self._tiles = Variable(0), Variable(0)
        self._lists, self._listed = custom.lists, Variable(0)
        has_descales = spec.kv_dtype == FP8
        must_scale = has_descales and bool(custom.variant or picks)
        self._changes = Changes(held, spec, arguments.scoring, custom, staging, must_scale=must_scale)
        kind = SignAndMask if has_descales and not self._changes.scales else Mask
        mask = kind(held, places, arguments.window, arguments.packing, group)
        self._hiders: list[Hider] = [PicksOrMask(held, picks, mask) if picks else mask]
        if custom.variant and custom.variant.defines("first"):
            self._hiders.insert(0, KeyRange(held, places, custom.variant))

    def request(self, work: Callable[[], Work], step: Value) -> None:
        """Call before the product, and for new work even before `begin`."""

        def start() -> Int32:
            return tile_at(step, work().pivot, work().tiles, self._lists) * self._tile_k

        if self._lists:
            self._listed.value = uniform(start())
        self._changes.request(lambda: self._patch(work, start()))

    def begin(self, work: Work) -> Float32:
        """Prepares for new work, and returns the factor that turns a score into an exponent of two."""
        if self._pivots:
            self._pivot.value, self._tiles.value = uniform(work.pivot), uniform(work.tiles)
        self._changes.begin(self._patch(lambda: work, 0))
        for hider in self._hiders:
            hider.begin(work)
        return fmax(absolute(self._changes.pending(work.scale)) * LOG2_E, SMALLEST_SCALE)

    def decide(self, step: Value) -> None:
        """May be called before the product."""
        for hider in self._hiders:
            hider.decide(self._start(step))

    def fetch(self, work: Callable[[], Work], step: Value) -> None:
        """Call before waiting for the scores."""
        self._changes.fetch(partial(self._patch, work, self._start(step)))
        for hider in self._hiders:
            hider.fetch(work, self._start(step))

    def apply(self, work: Callable[[], Work], step: Value) -> None:
        self._changes.apply(partial(self._patch, work, self._start(step)))
        for hider in self._hiders:
            hider.apply(work, self._start(step))

    def drop(self, weights: Registers, work: Callable[[], Work], step: Value) -> None:
        """Call with the rounded weights, once the softmax has summed them."""
        self._changes.drop(weights, partial(self._patch, work, self._start(step)))

    def _start(self, step: Value) -> Value:
        if self._lists:
            return self._listed.value
        return (tile_at(step, self._pivot.value, self._tiles.value) if self._pivots else step) * self._tile_k

    def _patch(self, work: Callable[[], Work], start: Value) -> Patch:
        now = work()
        return Patch(
            sequence=now.sequence,
            shift=now.diagonal - now.position,
            heads=[now.head + place.head for place in self._places],
            rows=[now.position + place.token for place in self._places],
            first_column=now.first_key + start,
            scale=now.scale,
        )
