"""Float arithmetic and conversions, each one instruction."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cutlass import Float32, Int32

from build_kernels.device.tracing import Value, ptx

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


def exp2_by_polynomial(value: Float32, scale: Float32, offset: Float32) -> Float32:
    """`exp2(value * scale + offset)` to 1e-4, in eight instructions none of which needs the special-function unit."""
    span, magic = 254.0, 1.5 * 2**23
    unit = _instruction("fma.rn.sat")(value, scale * (1 / span), fma(offset, 1 / span, 0.5))
    rounded = fma(unit, span, magic - span / 2)  # its low bits are the nearest integer
    fraction = fma(unit, span, (magic - span / 2) - rounded)
    power = fma(fma(fma(fraction, 0.05500893, 0.24221098), fraction, 0.69328293), fraction, 1.0)
    return ptx("{ .reg .b32 t; shl.b32 t, $1, 23; add.s32 $0, t, $2; }", rounded, power, out=Float32, pure=True)


def fold(combine: Callable[[Value, Value], Value], values: Sequence[Value], chains: int = 2) -> Value:
    """Reduces `values` along several independent chains, so that no instruction waits for the one before."""
    partial = list(values[:chains])
    for i, value in enumerate(values[chains:]):
        partial[i % chains] = combine(partial[i % chains], value)
    return partial[0] if len(partial) == 1 else fold(combine, partial, len(partial) // 2)


def pack(values: Sequence[Float32], dtype: str) -> list[Int32]:
    """Rounds to a 16-bit type, two values to a word."""
    text = f"cvt.rn.{PTX_TYPES[dtype]}x2.f32 $0, $2, $1;"
    return [ptx(text, low, high, out=Int32, pure=True) for low, high in zip(values[::2], values[1::2], strict=True)]


def unpack(words: Sequence[Int32], dtype: str) -> list[Float32]:
    """The inverse of `pack`."""
    convert = f"cvt.f32.{PTX_TYPES[dtype]}"
    text = f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $2; {convert} $0, low; {convert} $1, high; }}"
    return [value for word in words for value in ptx(text, word, out=[Float32] * 2, pure=True)]
