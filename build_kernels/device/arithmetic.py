"""Arithmetic and conversions in as few instructions as there can be."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass import Float32, Int32

from build_kernels.device.tracing import Value, ptx
from fmha_runtime.dtypes import FP8

LOG2_E = math.log2(math.e)
LN_2 = math.log(2)

PTX_TYPES = {"bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3"}


def _instruction(name: str) -> Callable[..., Float32]:
    def emit(*inputs: Value) -> Float32:
        sources = ", ".join(f"${i + 1}" for i in range(len(inputs)))
        return ptx(f"{name}.f32 $0, {sources};", *inputs, out=Float32, pure=True)

    return emit


exp2 = _instruction("ex2.approx.ftz")
log2 = _instruction("lg2.approx.ftz")
tanh = _instruction("tanh.approx")
reciprocal = _instruction("rcp.approx.ftz")
absolute = _instruction("abs")
fma = _instruction("fma.rn")
fmax = _instruction("max")
"""Ignores a NaN."""
product = _instruction("mul.rn")
"""Rounded, and never fused with a later addition."""


def exp(value: Float32) -> Float32:
    return exp2(value * LOG2_E)


def spread_nan(source: Float32, value: Float32) -> Float32:
    """`value`, or NaN unless `source` is finite."""
    return fma(source, 0.0, value)


def divide(number: Value, by: Value) -> tuple[Int32, Int32]:
    """`divmod` where neither is negative, in two thirds of the instructions."""
    quotient = ptx("div.u32 $0, $1, $2;", number, by, out=Int32, pure=True)
    return quotient, number - quotient * by


def divide_up(number: Value, by: Value) -> Int32:
    return divide(number + by - 1, by)[0]


@dataclass(frozen=True)
class Divisor:
    """`value`, made ready by the host for dividing numbers from 0 to below 2^30."""

    value: Int32
    multiplier: Int32
    shift: Int32

    def quotient(self, number: Int32) -> Int32:
        return ptx("mul.hi.u32 $0, $1, $2;", number << 2, self.multiplier, out=Int32, pure=True) >> self.shift

    def remainder(self, number: Int32) -> Int32:
        return number - self.quotient(number) * self.value


def fold(combine: Callable[[Value, Value], Value], values: Sequence[Value], chains: int = 2) -> Value:
    """Reduces `values` along several independent chains, so that no instruction waits for the one before."""
    partial = list(values[:chains])
    for i, value in enumerate(values[chains:]):
        partial[i % chains] = combine(partial[i % chains], value)
    return partial[0] if len(partial) == 1 else fold(combine, partial, len(partial) // 2)


def pack(values: Sequence[Float32], dtype: str) -> list[Int32]:
    """Rounds to a narrower type, as many values to a word as fit."""
    if dtype == FP8:
        convert = "cvt.rn.satfinite.e4m3x2.f32"
        text = f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}}; }}"
        return [ptx(text, *values[i : i + 4], out=Int32, pure=True) for i in range(0, len(values), 4)]
    text = f"cvt.rn.{PTX_TYPES[dtype]}x2.f32 $0, $2, $1;"
    return [ptx(text, low, high, out=Int32, pure=True) for low, high in zip(values[::2], values[1::2], strict=True)]


def add_halves(a: Int32, b: Int32) -> Int32:
    """Adds two pairs of float16."""
    return ptx("add.rn.f16x2 $0, $1, $2;", a, b, out=Int32, pure=True)


def unpack(words: Sequence[Int32], dtype: str) -> list[Float32]:
    """The inverse of `pack`."""
    convert = f"cvt.f32.{PTX_TYPES[dtype]}"
    text = f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $2; {convert} $0, low; {convert} $1, high; }}"
    return [value for word in words for value in ptx(text, word, out=[Float32] * 2, pure=True)]
