"""Instructions that are pure functions of each lane's registers."""

import functools
import operator

import numpy as np

from . import floats
from .decode import Lanewise, decodes, vector
from .registers import TYPES
from .shared import GENERIC_WINDOW, RANK_SHIFT

INTEGER = r"([bus](?:16|32|64))"
ANY_INTEGER = r"([us](?:8|16|32|64))"
FLOAT = r"(f32|b?f16|b?f16x2)"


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


@decodes(r"shf\.([lr])\.(wrap|clamp)\.b32")
def _funnel_shift(site, direction, mode):
    def shift(low, high, count):
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        return (high.astype(np.uint64) << 32 | low) >> (32 - count if direction == "l" else count)

    return site.lanewise(shift, "b32", "b32", "b32", "u32")


@decodes(rf"bfe\.{INTEGER}")
def _extract_field(site, kind):
    def extract(a, start, length):
        spare = (_bits(kind) - np.minimum(length & 255, _bits(kind))).astype(a.dtype)
        return a >> (start & 255).astype(a.dtype) << spare >> spare

    return site.lanewise(extract, kind, kind, "u32", "u32")


@decodes(r"prmt\.b32")
def _permute_bytes(site):
    def permute(low, high, selectors):
        pool, result = high.astype(np.uint64) << 32 | low, 0
        for i in range(4):
            byte = pool >> 8 * (selectors >> 4 * i & 7) & 255
            result |= np.where(selectors >> 4 * i & 8, (byte >> 7) * 255, byte) << 8 * i
        return result

    return site.lanewise(permute, "b32", "b32", "b32", "b32")


_BIT_COUNTS = {
    "popc.b32": np.bitwise_count,
    "clz.b32": lambda a: 32 - np.frexp(a)[1],
    "bfind.u32": lambda a: np.frexp(a)[1] - 1,
    "bfind.shiftamt.u32": lambda a: np.where(a == 0, -1, 32 - np.frexp(a)[1]),
    "brev.b32": lambda a: sum((a >> i & 1) << 31 - i for i in range(32)),
}


@decodes(f"({'|'.join(_BIT_COUNTS)})")
def _count_bits(site, opcode):
    return site.lanewise(_BIT_COUNTS[opcode], "u32", "u32")


_FLOAT_FUNCTIONS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "abs": np.abs,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c, "copysign": lambda a, b: np.copysign(b, a),
    "min": np.fmin, "max": np.fmax, "min.NaN": np.minimum, "max.NaN": np.maximum,
    "ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "tanh": np.tanh,
}  # fmt: skip


def _flushed(values):
    return np.where(np.abs(values) < 2.0**-126, values * 0, values)


@decodes(rf"({'|'.join(_FLOAT_FUNCTIONS)})(?:\.rn|\.approx|\.full)?(\.ftz)?\.{FLOAT}")
def _float(site, name, flushes, kind):
    exact, item = _FLOAT_FUNCTIONS[name], kind.removesuffix("x2")
    if name[:3] in ("min", "max") and len(site.operands) > 3:
        exact = functools.partial(lambda pairwise, *all: functools.reduce(pairwise, all), exact)

    def flushing(*sources):
        return _flushed(exact(*map(_flushed, sources)))

    def single(*sources):
        return floats.narrow(item, function(*(floats.widen(item, source) for source in sources)))

    def paired(*sources):
        lows, highs = zip(*(floats.unpack(item, source) for source in sources), strict=True)
        return floats.pack(item, function(*lows), function(*highs))

    function = flushing if flushes else exact
    return site.lanewise(
        function if kind == "f32" else single if kind == item else paired, *[kind] * len(site.operands)
    )


@decodes(r"(add|sub|mul)(?:\.rn)?\.f32x2")
def _float_pair(site, name):
    def paired(*sources):
        return _FLOAT_FUNCTIONS[name](*(source.copy().view(np.float32) for source in sources)).view(np.uint64)

    return site.lanewise(paired, "b64", "b64", "b64")


@decodes(rf"cvt\.{ANY_INTEGER}\.{ANY_INTEGER}")
@decodes(rf"cvt\.rn\.(f32)\.{ANY_INTEGER}")
def _convert_integer(site, to, kind):
    return site.lanewise(lambda a: a.astype(TYPES[to]), to, kind)


@decodes(r"cvt\.r([nzmp])i(?:\.ftz)?\.(f32|[us]32)\.f32")
def _round(site, mode, to):
    rounded = {"n": np.rint, "z": np.trunc, "m": np.floor, "p": np.ceil}[mode]

    def saturated(a):
        limits = np.iinfo(TYPES[to])
        return np.clip(np.nan_to_num(rounded(a).astype(np.float64)), limits.min, limits.max)

    return site.lanewise(rounded if to == "f32" else saturated, to, "f32")


@decodes(r"cvt\.f32\.(b?f16)")
def _widen(site, kind):
    return site.lanewise(functools.partial(floats.widen, kind), "f32", kind)


@decodes(r"cvt\.rn\.(b?f16)\.f32")
def _narrow(site, to):
    return site.lanewise(functools.partial(floats.narrow, to), to, "f32")


@decodes(r"cvt\.rn\.(b?f16)x2\.f32")
@decodes(r"cvt\.rn\.satfinite\.(e4m3)x2\.f32")
def _narrow_pair(site, to):
    return site.lanewise(lambda high, low: floats.pack(to, low, high), f"{to}x2", "f32", "f32")


@decodes(r"cvt\.rn\.(f16)x2\.(e4m3)x2")
@decodes(r"cvt\.rn\.satfinite\.(e4m3)x2\.(f16)x2")
def _convert_pair(site, to, kind):
    return site.lanewise(lambda a: floats.pack(to, *floats.unpack(kind, a)), f"{to}x2", f"{kind}x2")


@decodes(r"cvta(\.to)?\.(global|param|shared)(?:::cta|::cluster)?\.u64")
def _convert_address(site, from_generic, space):
    window = GENERIC_WINDOW if space == "shared" else 0
    return site.lanewise(lambda a: a - window if from_generic else a + window, "u64", "u64")


@decodes(r"mapa(?:\.shared::cluster)?\.(u32|u64)")
def _map_to_rank(site, kind):
    def remap(address, rank):
        return address ^ ((address >> RANK_SHIFT & 255) ^ rank) << RANK_SHIFT

    return site.lanewise(remap, kind, kind, "u32")
