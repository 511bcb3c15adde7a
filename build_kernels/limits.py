"""What the tunings of all kernels have in common. Imports no DSL."""

from __future__ import annotations

from dataclasses import dataclass

from fmha_runtime.dtypes import FP8, HALVES, ITEM_BYTES
from fmha_runtime.packs.manifest import Spec

SHARED_BYTES = 227 * 1024


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def require_shared_memory(needed: int) -> None:
    require(needed <= SHARED_BYTES, f"the tiles take {needed} bytes of shared memory, and there are {SHARED_BYTES}")


def require_head_dims(spec: Spec) -> None:
    dims, step = (spec.head_dim, spec.value_dim), 64 if spec.kv_dtype == FP8 else 16
    require(all(0 < d <= 256 and d % step == 0 for d in dims), f"head dims are multiples of {step} up to 256")


def tile_bytes(rows: int, columns: int, dtype: str) -> int:
    """In shared memory, rows are padded to whole 128-byte lines."""
    return rows * -(-columns * ITEM_BYTES[dtype] // 128) * 128


@dataclass(frozen=True)
class ForwardTypes:
    weights: str
    """Of the second product's operands. An fp8 V is widened: Hopper's fp8 accumulator drifts over long rows."""
    out: str


def forward_types(spec: Spec) -> ForwardTypes:
    weights = "float16" if spec.kv_dtype == FP8 and not spec.values_in_keys else spec.dtype
    return ForwardTypes(weights, "bfloat16" if spec.dtype == FP8 else spec.dtype)


@dataclass(frozen=True)
class NoTuning:
    def check(self, spec: Spec) -> None:
        require(spec.dtype in HALVES, f"{spec.kind} writes bfloat16 or float16")


SLOWDOWNS = ("spills", "serialised-wgmma", "injected-wait", "dropped-setmaxnreg")
"""Findings that leave a kernel correct. Any other means that it cannot be launched."""
