"""An array with no address."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fmha_runtime.dtypes import ITEM_BYTES
from fmha_runtime.problem.sizes import least, most


@dataclass(frozen=True)
class Layout:
    """Shape and strides, in elements. An axis of extent 1, or one that is broadcast, has stride 0."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, shape: Sequence[int], dtype: str, strides: Sequence[int] | None = None) -> Layout:
        """Row-major unless `strides` says otherwise. Strides that address nothing are made uniform."""
        if strides is None or 0 in shape:
            strides = row_major(shape)
        return cls(tuple(shape), tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True)), dtype)

    def swapped(self, a: int, b: int) -> Layout:
        axes = [{a: b, b: a}.get(axis, axis) for axis in range(len(self.shape))]
        return Layout.of([self.shape[i] for i in axes], self.dtype, [self.strides[i] for i in axes])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def span(self) -> tuple[int, int]:
        """The byte offsets of the lowest element and of the end of the highest."""
        if self.is_empty:
            return 0, 0
        item = ITEM_BYTES[self.dtype]
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        return item * sum(least(reach, 0) for reach in reaches), item * (1 + sum(most(reach, 0) for reach in reaches))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a contiguous array."""
    return tuple(math.prod(extent or 1 for extent in shape[axis + 1 :]) for axis in range(len(shape)))
