"""Attention in float64 NumPy, and the accuracy rule that the kernels are held to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

# Significant bits, and the exponent of the smallest subnormal.
_FORMATS = {"float32": (24, -149), "bfloat16": (8, -133), "float16": (11, -24), "float8_e4m3fn": (4, -9)}


def ulp(values: ArrayLike, dtype: str) -> Floats:
    """The gap between neighbouring numbers of `dtype` at the size of each value."""
    bits, smallest = _FORMATS[dtype]
    fraction, exponent = np.frexp(np.asarray(values, np.float64))
    return np.ldexp(1.0, np.where(fraction == 0, smallest, np.maximum(exponent - bits, smallest)))


def round_to(values: ArrayLike, dtype: str) -> Floats:
    """The nearest numbers of `dtype`, ties to even, held in float64. Nothing overflows."""
    wide = np.asarray(values, np.float64)
    if dtype == "float64":
        return wide
    gap = ulp(wide, dtype)
    return np.rint(wide / gap) * gap


@dataclass(frozen=True)
class Precision:
    """The dtypes that scores, softmax weights and the output are rounded to."""

    scores: str = "float64"
    weights: str = "float64"
    out: str = "float64"

    @classmethod
    def plain(cls, dtype: str) -> Precision:
        """A plain implementation on `dtype` inputs. Products of fp8 numbers come out in bf16."""
        products = "bfloat16" if dtype == "float8_e4m3fn" else dtype
        return cls(scores=products, weights=dtype, out=products)


EXACT = Precision()


@dataclass(frozen=True)
class Reference:
    """Attention over one sequence, with the options of `attention`. Sinks and slopes are one per query head."""

    causal: bool = False
    window: tuple[int | None, int | None] = (None, None)
    scale: float | None = None
    softcap: float | None = None
    sinks: ArrayLike | None = None
    alibi_slopes: ArrayLike | None = None
    q_offset: int | None = None
    chunk: int | None = None
    bias: ArrayLike | None = None
    mask: ArrayLike | None = None
    gains: ArrayLike | None = None
    """What dropout multiplies each weight by. These three broadcast to (head, row, key)."""

    def attend(
        self, q: ArrayLike, k: ArrayLike, v: ArrayLike, rows: ArrayLike | None = None, precision: Precision = EXACT
    ) -> tuple[Floats, Floats]:
        """Output (row, head, dim) and LSE (head, row) of the chosen query rows. Inputs are (row, head, dim)."""
        q, k, v = (np.asarray(operand, np.float64) for operand in (q, k, v))
        rows = np.arange(len(q)) if rows is None else np.asarray(rows, np.intp)
        heads, kv_heads = q.shape[1], k.shape[1]
        grouped = (kv_heads, heads // kv_heads * len(rows))
        scale = q.shape[2] ** -0.5 if self.scale is None else self.scale

        products = q[rows].swapaxes(0, 1).reshape(*grouped, q.shape[2]) @ k.transpose(1, 2, 0)
        ahead = self._ahead(rows, len(q), len(k))
        bias, mask, gains = (
            np.broadcast_to(x, (heads, len(q), len(k)))[:, rows] if x.ndim else x for x in self._arrays
        )
        scores = self._biased(scale * products.reshape(heads, len(rows), len(k)), ahead) + bias
        scores = np.where(self._visible(ahead) & mask, round_to(scores, precision.scores), -np.inf)
        weights, total, lse = self._softmax(scores)
        out = (round_to(weights, precision.weights) * gains).reshape(*grouped, len(k)) @ v.swapaxes(0, 1)
        out = out.reshape(heads, len(rows), v.shape[2]) / total
        return round_to(out, precision.out).swapaxes(0, 1), lse

    def gradients(
        self, dout: ArrayLike, q: ArrayLike, k: ArrayLike, v: ArrayLike, dlse: ArrayLike = 0.0, dtype: str = "float64"
    ) -> tuple[Floats, Floats, Floats, Floats, Floats]:
        """dq, dk, dv, dsinks, and dbias for every score.

        A plain implementation in `dtype` rounds each tensor that it makes to that.
        """
        dout, q, k, v = (np.asarray(operand, np.float64).swapaxes(0, 1) for operand in (dout, q, k, v))
        kv_heads, group = len(k), len(q) // len(k)
        k, v = (np.repeat(operand, group, 0) for operand in (k, v))
        scale = q.shape[2] ** -0.5 if self.scale is None else self.scale
        ahead = self._ahead(np.arange(q.shape[1]), q.shape[1], k.shape[1])

        products, (bias, mask, gains) = scale * q @ k.swapaxes(1, 2), self._arrays
        scores = np.where(self._visible(ahead) & mask, round_to(self._biased(products, ahead) + bias, dtype), -np.inf)
        weights, total, lse = self._softmax(scores)
        weights = round_to(weights / total, dtype)
        out = round_to((kept := round_to(weights * gains, dtype)) @ v, dtype)
        delta = (dout * out).sum(-1, keepdims=True) - np.asarray(dlse)[..., None]
        dbias = round_to(weights * (round_to(dout @ v.swapaxes(1, 2), dtype) * gains - delta), dtype)
        dscores = round_to(dbias * self._derivative(products, ahead), dtype)

        def for_keys(left: Floats, right: Floats) -> Floats:
            each = round_to(left.swapaxes(1, 2) @ right, dtype)
            return np.asarray(each.reshape(kv_heads, group, *each.shape[1:]).sum(1), np.float64)

        gradients = scale * dscores @ k, for_keys(scale * dscores, q), for_keys(kept, dout)
        dq, dk, dv = (round_to(gradient, dtype).swapaxes(0, 1) for gradient in gradients)
        sinks = np.asarray(-np.inf if self.sinks is None else self.sinks, np.float64).reshape(-1, 1)
        shares = round_to(np.exp(sinks - np.where(np.isneginf(lse), 0.0, lse)), dtype)
        return dq, dk, dv, -(shares * delta[..., 0]).sum(-1), dbias

    @property
    def _arrays(self) -> list[NDArray[Any]]:
        given = (self.bias, 0.0, np.float64), (self.mask, True, np.bool_), (self.gains, 1.0, np.float64)
        return [np.asarray(default if array is None else array, dtype) for array, default, dtype in given]

    def _ahead(self, rows: NDArray[np.intp], len_q: int, len_k: int) -> NDArray[np.intp]:
        """How far each key lies past the diagonal of each row."""
        return np.arange(len_k) - (rows[:, None] + (len_k - len_q if self.q_offset is None else self.q_offset))

    def _derivative(self, scores: Floats, ahead: NDArray[np.intp]) -> Floats:
        """Of `_biased`."""
        return np.asarray(1 - np.tanh(scores / self.softcap) ** 2 if self.softcap else 1.0, np.float64)

    def _biased(self, scores: Floats, ahead: NDArray[np.intp]) -> Floats:
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        if self.alibi_slopes is not None:
            scores = scores - np.asarray(self.alibi_slopes, np.float64)[:, None, None] * np.abs(ahead)
        return scores

    def _visible(self, ahead: NDArray[np.intp]) -> NDArray[np.bool_]:
        left, right = self.window[0], 0 if self.causal else self.window[1]
        visible = np.ones(ahead.shape, bool)
        if left is not None and left >= 0:
            visible &= ahead >= -left
        if right is not None and right >= 0:
            visible &= ahead <= right
        if self.chunk:
            keys = np.arange(ahead.shape[1])
            visible &= keys // self.chunk == (keys - ahead) // self.chunk
        return visible

    def _softmax(self, scores: Floats) -> tuple[Floats, Floats, Floats]:
        """Weights of at most 1, the sum to divide them by, and the LSE."""
        sinks = np.asarray(-np.inf if self.sinks is None else self.sinks, np.float64).reshape(-1, 1, 1)
        peak = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sinks)
        empty = np.isneginf(peak)
        shift = np.where(empty, 0.0, peak)
        weights = np.exp(scores - shift)
        total = np.where(empty, 1.0, weights.sum(-1, keepdims=True) + np.exp(sinks - shift))
        return weights, total, (peak + np.log(total))[..., 0]


def allowed_error(exact: Floats, plain: Floats, dtype: str, times: int = 2) -> float:
    """Twice the largest error of the plain implementation, plus one unit in the last place of a `dtype` output.

    Gradients are allowed three `times` the error.
    """
    return float(times * np.abs(plain - exact).max(initial=0.0) + ulp(np.abs(exact).max(initial=0.0), dtype))
