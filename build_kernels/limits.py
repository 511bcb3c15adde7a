"""What the tunings of all kernels have in common. Imports no DSL."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fmha_runtime.dtypes import FP8, HALVES, ITEM_BYTES
from fmha_runtime.packs.convention import LEAST_BLOCK, WIDEST_TILE
from fmha_runtime.packs.manifest import Spec

SHARED_BYTES = 227 * 1024


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def require_shared_memory(needed: int, room: int = SHARED_BYTES) -> None:
    require(needed <= room, f"the tiles take {needed} bytes of shared memory, and there are {room}")


def is_wide(spec: Spec) -> bool:
    return max(spec.head_dim, spec.value_dim) > WIDEST_TILE


def require_head_dims(spec: Spec, widest_keys: int = 512, widest_values: int = WIDEST_TILE) -> None:
    step = 64 if spec.kv_dtype == FP8 else 16
    widest = (WIDEST_TILE,) * 2 if spec.kv_dtype == FP8 else (widest_keys, widest_values)
    fits = (0 < d <= most and d % step == 0 for d, most in zip((spec.head_dim, spec.value_dim), widest, strict=True))
    require(all(fits), f"head dims are multiples of {step} up to {'/'.join(map(str, dict.fromkeys(widest)))}")


def require_mask_tile(spec: Spec, knob: str, columns: int, stages_bias: bool) -> None:
    require(not spec.general or columns in (32, 64, 128), f"{knob} of a general kernel is 32, 64 or 128")
    require(spec.general or not stages_bias, "stages_bias is for a general kernel")


def require_listed_tiles(spec: Spec, **tiles: int) -> None:
    for knob, rows in tiles.items():
        require(
            not spec.sparse or (rows > 0 and LEAST_BLOCK % rows == 0),
            f"{knob} of a sparse kernel divides {LEAST_BLOCK}",
        )


def require_kept(knob: str, columns: int, dim: int, dtype: str) -> None:
    step = 32 // ITEM_BYTES[dtype]
    require(columns in range(0, dim + 1, step), f"{knob} is a multiple of {step} up to {dim}")


def tile_bytes(rows: int, columns: int, dtype: str) -> int:
    """In shared memory, rows are padded to whole 128-byte lines."""
    return rows * -(-columns * ITEM_BYTES[dtype] // 128) * 128


@dataclass(frozen=True)
class ForwardTypes:
    weights: str
    """Of the second product's operands. By default an fp8 V is widened, since fp8 weights keep only four bits."""
    out: str


def forward_types(spec: Spec) -> ForwardTypes:
    weights = "float16" if spec.kv_dtype == FP8 and not spec.values_in_keys else spec.dtype
    return ForwardTypes(FP8 if spec.kind == "fp8_weights" else weights, "bfloat16" if spec.dtype == FP8 else spec.dtype)


def backward_helpers(spec: Spec) -> list[Spec]:
    """The kernels that go with a backward one in every family. The two small ones serve every head dim."""
    norms = [replace(spec, kind="backward_norm")] if spec.variant or spec.general else []
    small = replace(spec, head_dim=128, value_dim=128, biased=spec.general)
    fold = replace(small, kind="backward_fold", biased=False, variant=None, general=False, sparse=False)
    return [*norms, replace(small, kind="backward_prepare"), fold]


def statistic_planes(spec: Spec) -> int:
    """Room for the statistics of each query in the backward pass."""
    return 4 if spec.variant and not spec.general else 2


@dataclass(frozen=True)
class NoTuning:
    def check(self, spec: Spec) -> None:
        require(spec.dtype in HALVES, f"{spec.kind} writes bfloat16 or float16")


SLOWDOWNS = ("spills", "serialised-wgmma", "injected-wait", "dropped-setmaxnreg")
"""Findings that leave a kernel correct. Any other means that it cannot be launched."""
