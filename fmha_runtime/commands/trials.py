"""For each kind of kernel, a small call that needs it, and how far its results are from NumPy's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fmha_runtime.api.backward import attention_backward
from fmha_runtime.api.forward import attention
from fmha_runtime.api.merge import merge_states
from fmha_runtime.arrays.device_array import DeviceArray
from fmha_runtime.commands.reference import Floats, Precision, Reference, allowed_error, round_to
from fmha_runtime.gpu import driver
from fmha_runtime.gpu.transfers import numpy_dtype
from fmha_runtime.packs.convention import LEAST_BLOCK
from fmha_runtime.packs.manifest import Kernel, Spec
from fmha_runtime.problem.sizes import ceil_div
from fmha_runtime.recipes.kernels import SMALLER_TILES, TINY_HEADS, TINY_TOKENS

KINDS = {"forward": 203, "narrow": 70, "decode": 1, "combine": 1, "merge": 1, "bounds": 1, "backward": 203}
KINDS |= {"low": 60, "small": 50, "fp8_weights": 203, "tiny": 20, "backward_tiny": 20, "mask": 70, "bias": 70}
"""Each with a count of queries that makes the planner choose it. A backward kernel's companions run along with it."""

_KEYS, _HEADS, _KV_HEADS, _PAGE = 331, 2, 1, 16
_VARIANT_ERROR = 0.02

Verdict = tuple[float, float]
"""An error, and how large it may be."""


def measure(kernel: Kernel) -> Verdict:
    spec = kernel.spec
    if spec.variant:
        return _variant(kernel)
    return (_backward if spec.kind.startswith("backward") else _forward)(_Inputs.random(spec, *_sizes(kernel)))


def _sizes(kernel: Kernel) -> tuple[int, int]:
    """The counts of keys and of sequences that make the planner choose it."""
    if kernel.spec.kind in ("tiny", "backward_tiny"):
        return TINY_TOKENS - 1, TINY_HEADS * driver.device().card.sms
    return kernel.tile_k - 1 if kernel.spec.kind in SMALLER_TILES else _KEYS, 1


@dataclass(frozen=True)
class _Inputs:
    """One causal, grouped-query sequence."""

    spec: Spec
    q: Floats
    k: Floats
    v: Floats
    dout: Floats
    copies: int
    """Of it in a dense batch."""

    @classmethod
    def random(cls, spec: Spec, keys: int, copies: int = 1) -> _Inputs:
        random, queries = np.random.default_rng(0).standard_normal, KINDS[spec.kind]
        q, dout = (round_to(random((queries, _HEADS, dim)), spec.dtype) for dim in (spec.head_dim, spec.value_dim))
        k, v = (round_to(random((keys, _KV_HEADS, dim)), spec.kv_dtype) for dim in (spec.head_dim, spec.value_dim))
        return cls(spec, q, k, k[..., : spec.value_dim] if spec.values_in_keys else v, dout, copies)

    @property
    def options(self) -> dict[str, Any]:
        return {"causal": True, "softcap": 2.0 if self.spec.biased else None}

    @property
    def by_score(self) -> dict[str, Any]:
        """For a general kernel, a bias and a mask. The length of their rows is odd, so the bias has to be copied."""
        kind, shape = self.spec.kind, (len(self.q), len(self.k))
        values = round_to(np.random.default_rng(1).standard_normal(shape), self.spec.dtype)
        arrays = {"bias": values.astype(numpy_dtype(self.spec.dtype)), "mask": values > -1}
        return {name: array for name, array in arrays.items() if self.spec.general or kind == name}

    @property
    def reference(self) -> Reference:
        arrays = self.by_score
        if self.spec.sparse:
            rows, keys = (np.arange(len(x)) // LEAST_BLOCK for x in (self.q, self.k))
            arrays["mask"] = arrays.get("mask", True) & (self.blocks["block_indices"][rows, :, None] == keys).any(1)
        return Reference(**self.options, **{name: array[None] for name, array in arrays.items()})

    @property
    def blocks(self) -> dict[str, Any]:
        """For a sparse kernel, two blocks of keys for each of the two of queries."""
        indices = np.array([[0, 1], [2, 0]], np.int32) % ceil_div(len(self.k), LEAST_BLOCK)
        return {"block_counts": np.array([2, 2], np.int32), "block_indices": indices} if self.spec.sparse else {}

    def batch(self, array: Floats) -> Floats:
        return np.repeat(array[None], self.copies, 0)

    def upload_options(self) -> dict[str, Any]:
        return self.options | {
            name: DeviceArray.from_numpy(array) for name, array in (self.by_score | self.blocks).items()
        }

    def upload(self, q: Floats, k: Floats, v: Floats) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        keys, values = _upload(k, self.spec.kv_dtype), _upload(v, self.spec.kv_dtype)
        if self.spec.values_in_keys:
            values = DeviceArray.from_pointer(keys.address, values.shape, keys.dtype, keys.strides)
        return _upload(q, self.spec.dtype), keys, values


def _forward(inputs: _Inputs) -> Verdict:
    """On contiguous keys; and, if it takes those, with packed queries on pages in reverse order."""
    spec, (q, k, v) = inputs.spec, (inputs.q, inputs.k, inputs.v)
    options = inputs.upload_options()
    options.update(
        num_splits=3 if spec.kind == "combine" else None, fp8_weights=spec.kind == "fp8_weights", return_lse=True
    )
    pages = [np.pad(x, ((0, -len(x) % _PAGE), (0, 0), (0, 0))).reshape(-1, _PAGE, *x.shape[1:])[::-1] for x in (k, v)]
    paging = {"page_table": np.arange(len(pages[0]))[None, ::-1], "seqlens_k": [len(k)], "cu_seqlens_q": [0, len(q)]}
    paged: dict[str, Any] = options | {name: _upload(x, "int32") for name, x in paging.items()}
    results = [attention(*inputs.upload(*map(inputs.batch, (q, k, v))), **options)]
    if not (inputs.by_score or spec.sparse):
        results.append(attention(*inputs.upload(q, pages[0], pages[1]), **paged))
    if spec.kind == "merge":  # a result merged with itself is the same
        results = [merge_states([out, out], [lse, lse]) for out, lse in results]
    precisions = Precision(), Precision.plain(spec.dtype)
    exact, plain = (inputs.reference.attend(q, k, v, precision=each)[0] for each in precisions)
    errors = [np.abs(_download(out) - exact).max() for out, _ in results]
    return float(np.max(errors)), allowed_error(exact, plain, results[0][0].dtype)


def _backward(inputs: _Inputs) -> Verdict:
    """Of the gradient that is nearest its limit."""
    dtype, operands, reference = inputs.spec.dtype, (inputs.q, inputs.k, inputs.v), inputs.reference
    out, lse = reference.attend(*operands)
    dout, q, k, v, out_array = (_upload(inputs.batch(x), dtype) for x in (inputs.dout, *operands, out))
    lse_array = _upload(inputs.batch(lse), "float32")
    found = attention_backward(dout, q, k, v, out_array, lse_array, **inputs.upload_options())
    exact, plain = (reference.gradients(inputs.dout, *operands, dtype=each) for each in ("float64", dtype))
    verdicts = [
        (float(np.abs(_download(got) - right).max()), allowed_error(right, rough, dtype, times=3))
        for got, right, rough in zip(found[:3], exact, plain, strict=False)
    ]
    return max(verdicts, key=lambda verdict: np.nan_to_num(verdict[0] / verdict[1], nan=np.inf))


def _variant(kernel: Kernel) -> Verdict:
    """A pack does not say what its variant computes. But if V is the identity, the output is the weights.

    Each row of those must sum to one or see no key, and dV must follow from them.
    """
    spec = kernel.spec
    inputs = _Inputs.random(spec, spec.value_dim)
    identity, k = np.eye(spec.value_dim)[None, :, None], inputs.k[None].copy()
    if spec.values_in_keys:
        k[..., : spec.value_dim] = identity
    operands = inputs.upload(inputs.q[None], k, identity)
    aux = [_upload(np.ones([1] * rank), dtype) for dtype, rank in zip(kernel.aux_dtypes, kernel.aux_ranks, strict=True)]
    options: dict[str, Any] = inputs.options | {"variant": spec.variant, "aux": aux}
    options |= {name: DeviceArray.from_numpy(array) for name, array in inputs.blocks.items()}
    out, lse = attention(*operands, **options, return_lse=True)
    weights = _download(out)[0]
    if spec.kind != "backward":
        sees_a_key = ~np.isneginf(_download(lse)[0].T)
        return float(np.abs(weights.sum(-1) - sees_a_key).max()), _VARIANT_ERROR
    dv = attention_backward(_upload(inputs.dout[None], spec.dtype), *operands, out, lse, **options).dv
    exact = np.einsum("qhk,qhd->kd", weights, inputs.dout)
    return float(np.abs(_download(dv)[0, :, 0] - exact).max()), _VARIANT_ERROR * float(np.abs(exact).max())


def _upload(values: Any, dtype: str) -> DeviceArray:
    return DeviceArray.from_numpy(np.asarray(values).astype(numpy_dtype(dtype)))


def _download(array: DeviceArray) -> Floats:
    return array.numpy().astype(np.float64)
