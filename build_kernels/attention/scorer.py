"""All that happens to a forward kernel's scores before the softmax, in order."""

from __future__ import annotations

from collections.abc import Callable

from cutlass import Float32

from build_kernels.attention.arguments import ForwardArguments
from build_kernels.attention.picks import Picks, PicksOrMask
from build_kernels.attention.scores import Change, Held, Mask, Scale, ScaleCapAndSlope, SignAndMask
from build_kernels.attention.variant_scores import Functions, KeyRange
from build_kernels.attention.variants import Custom
from build_kernels.attention.work import Work, tile_at
from build_kernels.device.arithmetic import LOG2_E, absolute, fmax
from build_kernels.device.threads import uniform
from build_kernels.device.tracing import Value, Variable
from fmha_runtime.dtypes import FP8
from fmha_runtime.packs.manifest import Spec

SMALLEST_SCALE = 1e-30
"""Stands in for a descale of zero, which would turn a masked score into NaN."""


class Scorer:
    """If scores are only masked, the size of their scale is left to the softmax, where it costs nothing."""

    def __init__(
        self,
        held: Held,
        spec: Spec,
        arguments: ForwardArguments,
        custom: Custom | None,
        group: Value,
        tile_k: int,
        picks: Picks | None = None,
    ) -> None:
        self._tile_k, self._pivots = tile_k, spec.biased
        self._pivot, self._tiles = Variable(0), Variable(0)
        self._changes: list[Change] = []
        has_descales = spec.kv_dtype == FP8
        if spec.biased:
            self._changes.append(ScaleCapAndSlope(held, arguments.scoring))
        elif (custom and custom.defines("score")) or (has_descales and (custom or picks)):
            self._changes.append(Scale(held))
        self._scales = bool(self._changes)
        if custom:
            self._changes.append(Functions(held, custom, tile_k))
        if custom and custom.defines("first"):
            self._changes.append(KeyRange(held, custom, tile_k))
        kind = SignAndMask if has_descales and not self._scales else Mask
        mask = kind(held, arguments.window, arguments.packing, group, tile_k)
        self._changes.append(PicksOrMask(held, picks, mask, tile_k) if picks else mask)

    def begin(self, work: Work) -> Float32:
        """Prepares for new work, and returns the factor that turns a score into an exponent of two."""
        if self._pivots:
            self._pivot.value, self._tiles.value = uniform(work.pivot), uniform(work.tiles)
        for change in self._changes:
            change.begin(work)
        return Float32(LOG2_E) if self._scales else fmax(absolute(work.scale) * LOG2_E, SMALLEST_SCALE)

    def decide(self, step: Value) -> None:
        """May be called before the product."""
        for change in self._changes:
            change.decide(self._start(step))

    def fetch(self, work: Callable[[], Work], step: Value) -> None:
        """Call before waiting for the scores."""
        for change in self._changes:
            change.fetch(work, self._start(step))

    def apply(self, work: Callable[[], Work], step: Value) -> None:
        for change in self._changes:
            change.apply(work, self._start(step))

    def _start(self, step: Value) -> Value:
        return (tile_at(step, self._pivot.value, self._tiles.value) if self._pivots else step) * self._tile_k
