"""The list of changes to scores that both passes walk, and what a kernel may have beyond the built-in ones."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Boolean, Float32, Int32

from build_kernels.attention.bias import AddBias, Matrix
from build_kernels.attention.dropout import Dropout, Dropper
from build_kernels.attention.lists import Lists, Sparse
from build_kernels.attention.mask_bits import HideMasked, MaskBits
from build_kernels.attention.masks import View
from build_kernels.attention.scores import Change, Held, Locate, Patch, Scale, ScaleAndCap, Scoring, Slope
from build_kernels.attention.variant_scores import Functions
from build_kernels.attention.variants import Applied, Point
from build_kernels.device.tracing import Registers, Value, maximum, minimum, where
from fmha_runtime.packs.convention import MASK_STRIP
from fmha_runtime.packs.manifest import Spec


@dataclass(frozen=True)
class General:
    """The further parameters of a general kernel. What a call lacks has a null address."""

    bias: Matrix
    dbias: Matrix
    mask: MaskBits
    dropout: Dropout


@dataclass(frozen=True)
class Custom:
    variant: Applied | None = None
    general: General | None = None
    sparse: Sparse | None = None

    def __bool__(self) -> bool:
        """Whether it changes scores."""
        return bool(self.variant or self.general)

    @property
    def lists(self) -> Lists | None:
        return self.sparse.lists if self.sparse else None

    def defines(self, result: str) -> bool:
        return self.variant is not None and self.variant.defines(result)

    @property
    def has_extremes(self) -> bool:
        """Whether scores can have any size."""
        return self.defines("score") or self.general is not None

    @property
    def has_ranges(self) -> Value:
        """Whether tiles are skipped by `key_range`. It may be known only on the GPU. Lists take its place."""
        if self.sparse:
            return False
        return self.defines("first") or (self.general is not None and self.general.mask.is_given)

    @property
    def range_step(self) -> int:
        """So many queries in a row have the same `key_range`."""
        return 1 if self.defines("first") else MASK_STRIP

    def key_range(self, point: Point, length: Int32) -> View:
        """A query sees no key outside these."""
        views = [self.variant.key_range(point)] if self.variant and self.defines("first") else []
        views += [self.general.mask.key_range(point, length)] if self.general else []
        first, end = Int32(0), length
        for low, high in views:
            first, end = maximum(first, low), minimum(end, high)
        return first, end


class Changes:
    """In order: scale, softcap, bias, ALiBi, a variant's functions, the mask. `staging` is the bias's."""

    def __init__(
        self,
        held: Held,
        spec: Spec,
        scoring: Scoring,
        custom: Custom,
        staging: Int32 | None,
        *,
        must_scale: bool = False,
    ) -> None:
        self._scoring, self._custom, general = scoring, custom, custom.general
        self._list: list[Change] = []
        if spec.biased:
            self._list.append(ScaleAndCap(held, scoring.softcap, self._is_put_off))
        elif must_scale or custom.defines("score"):
            self._list.append(Scale(held))
        self.scales = bool(self._list)
        if general:
            self._list.append(AddBias(held, general.bias, spec.dtype, self._left_of, staging))
        if spec.biased:
            self._list.append(Slope(held, scoring.slopes))
        if custom.variant:
            self._list.append(Functions(held, custom.variant))
        if general:
            self._list.append(HideMasked(held, general.mask))
        self.dropper = Dropper(held, general.dropout) if general else None

    def request(self, locate: Locate) -> None:
        for change in self._list:
            change.request(locate)

    def begin(self, patch: Patch) -> None:
        for change in self._list:
            change.begin(patch)
        if self.dropper:
            self.dropper.begin(patch)

    def fetch(self, locate: Locate) -> None:
        for change in self._list:
            change.fetch(locate)

    def apply(self, locate: Locate) -> None:
        for change in self._list:
            change.apply(locate)

    def drop(self, weights: Registers, locate: Locate) -> None:
        if self.dropper:
            self.dropper.drop(weights, locate)

    def pending(self, scale: Float32) -> Float32:
        """The factor that scores still lack after `apply`."""
        if not self.scales:
            return scale
        general = self._custom.general
        return where(general.bias.is_given, 1.0, self._left_of(scale)) if general else Float32(1.0)

    def _left_of(self, scale: Float32) -> Float32:
        return where(self._is_put_off(scale), scale, 1.0)

    def _is_put_off(self, scale: Float32) -> Boolean:
        """The addition of a bias multiplies for nothing, and so does the softmax if no other change comes between."""
        general, scoring = self._custom.general, self._scoring
        if general is None:
            return Boolean(False)
        is_alone = (scoring.slopes.address == 0) & (scale > 0.0) & (not self._custom.defines("score"))
        return (scoring.softcap == 0.0) & (general.bias.is_given | is_alone)
