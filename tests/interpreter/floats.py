"""The narrow float formats, held as unsigned integers."""

import numpy as np

BITS = {"bf16": 16, "f16": 16, "e4m3": 8}


def _e4m3_values():
    code = np.arange(128)
    exponent, fraction = code >> 3, code & 7
    values = np.ldexp(np.where(exponent > 0, fraction + 8, fraction), np.maximum(exponent, 1) - 10).astype(np.float32)
    values[127] = np.nan
    return np.concatenate([values, -values])


_VALUES = {"f16": np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32), "e4m3": _e4m3_values()}


def widen(kind, codes):
    if kind == "bf16":
        return (codes.astype(np.uint32) << 16).view(np.float32)
    return _VALUES[kind].take(codes)


def narrow(kind, values):
    """Rounds to nearest, ties to even. e4m3 saturates, as PTX has no other conversion to it."""
    if kind == "f16":
        return values.astype(np.float16).view(np.uint16).astype(np.uint32)
    bits = values.astype(np.float32).view(np.uint32)
    if kind == "bf16":
        return np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    magnitude = np.fmin(np.abs(values), 448)
    exponent = np.frexp(np.maximum(magnitude, 2.0**-6))[1] - 1
    codes = (exponent + 6) * 8 + np.rint(np.ldexp(magnitude, 3 - exponent))
    return np.where(np.isnan(values), 0x7F, codes.astype(np.uint32) | bits >> 31 << 7)


def unpack(kind, pairs):
    """The low and the high value of each pair."""
    return widen(kind, pairs & (1 << BITS[kind]) - 1), widen(kind, pairs >> BITS[kind])


def pack(kind, low, high):
    return narrow(kind, low) | narrow(kind, high) << BITS[kind]
