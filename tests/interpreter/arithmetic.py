"""Instructions that are pure functions of each lane's registers. Each takes its pattern's groups, then its sources.

Sources arrive in the opcode's last type, and the result is cast to its first. Narrow floats travel as integers.
"""

import functools
import operator

import ml_dtypes
import numpy as np

from .shared import RANK_SHIFT

TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "e4m3": ml_dtypes.float8_e4m3fn}
TYPES |= {f"{letter}{bits}": f"{code}{bits // 8}" for letter, code in ("bu", "uu", "si") for bits in (8, 16, 32, 64)}


def _wide(a, b):
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}") * b


def _pair(bits, low, high):
    half = int(bits) // 2
    return low.astype("u8") & (1 << half) - 1 | high.astype("u8") << half


def _narrow(kind, high, low):
    """Rounds to nearest, ties to even. A NaN has every bit set but the sign."""
    values, size = np.array([low, high]), np.dtype(TYPES[kind]).itemsize
    codes = np.where(np.isnan(values), (1 << 8 * size - 1) - 1, values.astype(TYPES[kind]).view(f"u{size}"))
    return _pair(16 * size, *codes)


def _compare_floats(relation, unordered, a, b):
    return np.where(np.isnan(a) | np.isnan(b), bool(unordered), getattr(operator, relation)(a, b))


def _flushed(values):
    return np.where(np.abs(values) < 2.0**-126, values * 0, values)


def _float(name, flushes, *sources):
    return _flushed(_FLOAT[name](*map(_flushed, sources))) if flushes else _FLOAT[name](*sources)


def _packed(name, kind, a, b):
    return _FLOAT[name](a.view(TYPES[kind]), b.view(TYPES[kind])).view(a.dtype)


_FLOAT = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c, "min": np.fmin, "max": np.fmax,
    "max.NaN": lambda *sources: functools.reduce(np.maximum, sources),
    "ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "tanh": np.tanh,
}  # fmt: skip
_INTEGER = {
    "add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "popc": np.bitwise_count,
    "mul.lo": np.multiply, "mad.lo": lambda a, b, c: a * b + c, "mul.wide": _wide,
    "div": lambda a, b: np.where(b == 0, ~b, (a - np.fmod(a, b)) // b),
    "rem": lambda a, b: np.where(b == 0, ~b, np.fmod(a, b)),
    "shl": lambda a, count: a << np.minimum(count.astype("u4"), 64).astype(a.dtype),
    "shr": lambda a, count: a >> np.minimum(count.astype("u4"), 64).astype(a.dtype),
}  # fmt: skip


def _widen_pairs(a):
    """A NaN becomes the card's canonical one."""
    halves = a.view(TYPES["e4m3"]).astype("f2")
    return np.where(np.isnan(halves), np.uint16(0x7FFF), halves.view("u2")).view("u4")


def _permute(low, high, selector):
    """Of the default mode, without its bit that spreads a sign."""
    assert not np.any(selector & 0x8888)
    source = _pair(64, low, high)
    return sum((source >> 8 * (selector >> 4 * i & 7).astype("u8") & 0xFF) << 8 * i for i in range(4))


def _fused_pairs(a, b, c):
    return (a.astype("f8") * b.astype("f8") + c.astype("f8")).astype(a.dtype).view("u4")


FUNCTIONS = {rf"{name}\.(?:pred|[bus](?:16|32|64))": function for name, function in _INTEGER.items()} | {
    r"mul\.hi\.[us]32": lambda a, b: _wide(a, b) >> 32,
    r"(min|max)\.relu\.s32": lambda name, a, b: np.maximum(_INTEGER[name](a, b), 0),
    rf"({'|'.join(_FLOAT)})(?:\.rn|\.approx)?(\.ftz)?\.f32": _float,
    r"(add|sub|mul)(?:\.rn)?\.(b?f16|f32)x2": _packed,
    r"fma\.rn\.bf16x2": lambda *words: _fused_pairs(*(word.view(TYPES["bf16"]) for word in words)),
    r"mov\.(?:pred|f32|[bus]\d+)|cvta\.param\.u64|cvt\.rn\.f32\.[us]32": lambda a: a,
    r"mov\.pair\.b(32|64)": _pair,
    r"mov\.(low|high)\.b(?:32|64)": lambda half, a: a if half == "low" else a >> 4 * a.itemsize,
    r"selp\.(?:f32|[bus]\d+)": lambda a, b, condition: np.where(condition, a, b),
    **{rf"setp\.{name}\.[bus]\d+": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    r"setp\.(eq|ne|lt|le|gt|ge)(u?)\.f32": _compare_floats,
    r"cvt\.([us]\d+)\.([us]\d+)": lambda to, kind, a: a.astype(TYPES[kind]).astype(TYPES[to]),
    r"cvt\.f32\.(b?f16)": lambda kind, a: a.view(TYPES[kind]),
    r"cvt\.rn\.(b?f16)x2\.f32": _narrow,
    r"cvt\.rn\.satfinite\.e4m3x2\.f32": lambda *pair: _narrow("e4m3", *np.clip(pair, -448, 448)),
    r"cvt\.rn\.f16x2\.e4m3x2": _widen_pairs,
    r"prmt\.b32": _permute,
    r"mapa\.shared::cluster\.u32": lambda address, rank: address & (1 << RANK_SHIFT) - 1 | rank << RANK_SHIFT,
}
