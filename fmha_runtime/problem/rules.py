"""The checks that all operations make of arrays and numbers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from fmha_runtime.dtypes import ITEM_BYTES
from fmha_runtime.errors import ArgumentError, ArgumentTypeError
from fmha_runtime.problem.layout import Layout

LIMIT = 1 << 30
"""Kernels count rows, heads and tiles in 32 bits, and add two such numbers."""


def result(arrays: Mapping[str, Layout], name: str, shape: tuple[int, ...], dtype: str) -> Layout:
    """The caller's array of that name if it fits, or else a contiguous layout for one that is allocated."""
    if name not in arrays:
        return Layout.of(shape, dtype)
    expect_dtype(name, arrays[name], (dtype,))
    expect_shape(name, arrays[name], shape, "the inputs")
    return arrays[name]


def rows(name: str, layout: Layout) -> Layout:
    """A dense or packed array as (batch, row, head, dim), if TMA and 16-byte stores can address it."""
    item = ITEM_BYTES[layout.dtype]
    expect_contiguous_end(name, layout)
    if any(stride % (16 // item) or not 0 <= stride < (1 << 40) // item for stride in layout.strides[:-1]):
        raise ArgumentError(
            f"{name} has strides {layout.strides}; need multiples of {16 // item} elements (16 bytes), "
            "not negative and below 2^40 bytes"
        )
    if any(extent >= LIMIT for extent in layout.shape):
        raise ArgumentError(f"{name} has shape {layout.shape}; need every extent below 2^30")
    return batched(layout, 4)


def batched(layout: Layout, rank: int) -> Layout:
    """Gives a packed array its batch of 1."""
    return layout if len(layout.shape) == rank else Layout((1, *layout.shape), (0, *layout.strides), layout.dtype)


def expect_given(arrays: Mapping[str, Layout], names: Iterable[str]) -> None:
    for name in names:
        if name not in arrays:
            raise ArgumentTypeError(f"{name} is None; need an array")


def expect_dtype(name: str, layout: Layout, dtypes: Sequence[str]) -> None:
    if layout.dtype not in dtypes:
        raise ArgumentTypeError(f"{name} has dtype {layout.dtype}; need {' or '.join(dtypes)}")


def expect_shape(name: str, layout: Layout, shape: tuple[int, ...], reason: str) -> None:
    if layout.shape != shape:
        raise ArgumentError(f"{name} has shape {layout.shape}; need {shape}, to match {reason}")


def expect_contiguous_end(name: str, layout: Layout) -> None:
    if layout.strides[-1] != 1 and layout.shape[-1] > 1:
        raise ArgumentError(f"{name} has strides {layout.strides}; need a last axis of stride 1")


def broadcast(name: str, layout: Layout, shape: tuple[int, ...]) -> Layout:
    missing = len(shape) - len(layout.shape)
    if missing < 0 or any(have not in (1, want) for have, want in zip(layout.shape, shape[missing:], strict=True)):
        raise ArgumentError(f"{name} has shape {layout.shape}; need one that broadcasts to {shape}")
    return Layout(shape, (0,) * missing + layout.strides, layout.dtype)


def flag(name: str, value: Any) -> bool:
    if not (isinstance(value, Integral) or type(value).__name__ in ("bool", "bool_")) or value not in (0, 1):
        raise ArgumentTypeError(f"{name} is {value!r:.80}; need True or False")
    return bool(value)


def integer(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> int:
    if not isinstance(value, Integral):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}; need an int, on the host")
    if not least <= int(value) <= most:
        raise ArgumentError(f"{name} is {value}; need {least} " + ("or more" if most == math.inf else f"to {most}"))
    return int(value)


def real(name: str, value: Any) -> float:
    if not isinstance(value, Real):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}; need a float, on the host")
    number = math.inf if isinstance(value, int) and value.bit_length() > 1000 else float(value)
    if not abs(number) < 1e30:  # kernels multiply it by small constants, in float32
        raise ArgumentError(f"{name} is {number}; need a finite number, below 1e30 in size")
    return number
