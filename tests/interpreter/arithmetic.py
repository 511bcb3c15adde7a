"""Instructions that are pure functions of each lane's registers."""

import functools
import operator

import numpy as np

from . import floats
from .decode import Lanewise, decodes, vector
from .registers import TYPES
from .shared import RANK_SHIFT

INTEGER = r"([bus](?:16|32|64))"
ANY_INTEGER = r"([us](?:8|16|32|64))"


def _bits(kind):
    return 8 * TYPES[kind].itemsize


@decodes(r"mov\.(pred|f32|[bus]\d+)")
def _move(site, kind):
    targets, sources = map(vector, site.operands)
    if len(targets) == len(sources):
        return site.lanewise(lambda a: a, kind, kind)
    bits = _bits(kind) // max(len(targets), len(sources))

    def pack(*parts):
        return sum(part.astype(TYPES[kind]) << i * bits for i, part in enumerate(parts))

    def unpack(whole):
        return [whole >> i * bits & (1 << bits) - 1 for i in range(len(targets))]

    if len(sources) > 1:
        return Lanewise(pack, [site.target(*targets, kind)], [site.source(part, f"b{bits}") for part in sources])
    return Lanewise(unpack, [site.target(part, f"b{bits}") for part in targets], [site.source(*sources, kind)])


@decodes(r"selp\.(f32|[bus]\d+)")
def _select(site, kind):
    return site.lanewise(lambda a, b, condition: np.where(condition, a, b), kind, kind, kind, "pred")


@decodes(r"setp\.(eq|ne|lt|le|gt|ge|num|nan)(u?)(?:\.ftz)?\.(f32|[bus]\d+)")
def _compare(site, relation, unordered, kind):
    def compare_floats(a, b):
        either_nan = np.isnan(a) | np.isnan(b)
        if relation in ("num", "nan"):
            return either_nan == (relation == "nan")
        return np.where(either_nan, bool(unordered), getattr(operator, relation)(a, b))

    return site.lanewise(compare_floats if kind == "f32" else getattr(operator, relation), "pred", kind, kind)


def _high_product(a, b):
    return (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype)


_INTEGER_FUNCTIONS = {
    "add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "mul.lo": np.multiply, "mul.hi": _high_product, "mad.lo": lambda a, b, c: a * b + c,
    "div": lambda a, b: np.where(b == 0, ~b, (a - np.fmod(a, b)) // b),
    "rem": lambda a, b: np.where(b == 0, ~b, np.fmod(a, b)),
}  # fmt: skip


@decodes(rf"({'|'.join(_INTEGER_FUNCTIONS)})\.(pred|[bus](?:16|32|64))")
def _integer(site, name, kind):
    return site.lanewise(_INTEGER_FUNCTIONS[name], *[kind] * len(site.operands))


@decodes(r"(min|max)\.relu\.s32")
def _rectified(site, name):
    return site.lanewise(lambda a, b: np.maximum(_INTEGER_FUNCTIONS[name](a, b), 0), "s32", "s32", "s32")


@decodes(rf"(mul|mad)\.wide\.{INTEGER}")
def _wide_product(site, name, kind):
    wide = f"{kind[0]}{2 * _bits(kind)}"
    addend = [wide] if name == "mad" else []
    return site.lanewise(lambda a, b, c=0: a.astype(TYPES[wide]) * b + c, wide, kind, kind, *addend)


@decodes(rf"(shl|shr)\.{INTEGER}")
def _shift(site, name, kind):
    shift = np.left_shift if name == "shl" else np.right_shift
    return site.lanewise(lambda a, count: shift(a, np.minimum(count, 64).astype(a.dtype)), kind, kind, "u32")


@decodes(r"popc\.b32")
def _count_bits(site):
    return site.lanewise(np.bitwise_count, "u32", "u32")


_FLOAT_FUNCTIONS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c, "min": np.fmin, "max": np.fmax,
    "max.NaN": lambda *sources: functools.reduce(np.maximum, sources),
    "ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "tanh": np.tanh,
}  # fmt: skip


def _flushed(values):
    return np.where(np.abs(values) < 2.0**-126, values * 0, values)


@decodes(rf"({'|'.join(_FLOAT_FUNCTIONS)})(?:\.rn|\.approx)?(\.ftz)?\.f32")
def _float(site, name, flushes):
    def flushing(*sources):
        return _flushed(_FLOAT_FUNCTIONS[name](*map(_flushed, sources)))

    return site.lanewise(flushing if flushes else _FLOAT_FUNCTIONS[name], *["f32"] * len(site.operands))


@decodes(r"(add|mul)\.rn\.(b?f16)x2")
def _half_pair(site, name, kind):
    def paired(*sources):
        return floats.pack(kind, *_FLOAT_FUNCTIONS[name](*(floats.unpack(kind, source) for source in sources)))

    return site.lanewise(paired, "b32", "b32", "b32")


@decodes(r"(mul|sub)\.f32x2")
def _float_pair(site, name):
    def paired(*sources):
        return _FLOAT_FUNCTIONS[name](*(source.copy().view("f4") for source in sources)).view("u8")

    return site.lanewise(paired, "b64", "b64", "b64")


@decodes(rf"cvt\.{ANY_INTEGER}\.{ANY_INTEGER}")
@decodes(rf"cvt\.rn\.(f32)\.{ANY_INTEGER}")
def _convert_integer(site, to, kind):
    return site.lanewise(lambda a: a.astype(TYPES[to]), to, kind)


@decodes(r"cvt\.f32\.(b?f16)")
def _widen(site, kind):
    return site.lanewise(functools.partial(floats.widen, kind), "f32", kind)


@decodes(r"cvt\.rn\.(b?f16)x2\.f32")
@decodes(r"cvt\.rn\.satfinite\.(e4m3)x2\.f32")
def _narrow_pair(site, to):
    return site.lanewise(lambda high, low: floats.pack(to, low, high), f"{to}x2", "f32", "f32")


@decodes(r"cvt\.rn\.(f16)x2\.(e4m3)x2")
def _convert_pair(site, to, kind):
    return site.lanewise(lambda a: floats.pack(to, *floats.unpack(kind, a)), f"{to}x2", f"{kind}x2")


@decodes(r"cvta\.param\.u64")
def _convert_address(site):
    return site.lanewise(lambda a: a, "u64", "u64")


@decodes(r"mapa\.shared::cluster\.(u32)")
def _map_to_rank(site, kind):
    def remap(address, rank):
        return address ^ ((address >> RANK_SHIFT & 255) ^ rank) << RANK_SHIFT

    return site.lanewise(remap, kind, kind, "u32")
