"""Tiles, stages and registers of the Blackwell forward kernel. Imports no DSL."""

from __future__ import annotations

from dataclasses import dataclass

from build_kernels.limits import SHARED_BYTES, require, require_head_dims, require_shared_memory, tile_bytes
from fmha_runtime.dtypes import FP8, HALVES
from fmha_runtime.packs.manifest import Spec

ROWS = 128
"""Of a group: one for each lane of tensor memory, and for each thread of a warpgroup."""

STAGING_STAGES, STAGING_COLUMNS = 2, 64
NOTE_BYTES = 8


@dataclass(frozen=True)
class BlackwellTuning:
    tile_k: int
    stages: int
    """Of the ring that K and V share."""
    pair: bool
    """Two blocks share each product, and each holds half of K and of V."""
    helper_registers: int = 48
    correction_registers: int = 80

    @property
    def cluster(self) -> int:
        return 2 if self.pair else 1

    def output_columns(self, spec: Spec) -> int:
        """Each block's part of V is whole swizzled lines, as in the layouts that NVIDIA's own kernels use."""
        step = self.cluster * (128 if spec.dtype == FP8 else 64)
        return -(-spec.value_dim // step) * step

    def groups(self, spec: Spec) -> int:
        """Tensor memory has 512 columns, and a group needs its output's and up to 128 for its scores."""
        return 2 if self.output_columns(spec) <= 128 else 1

    def shared_bytes(self, spec: Spec) -> int:
        groups = self.groups(spec)
        keys = tile_bytes(self.tile_k // self.cluster, spec.head_dim, spec.dtype)
        values = tile_bytes(self.tile_k, self.output_columns(spec) // self.cluster, spec.dtype)
        total = 1024 + groups * (tile_bytes(ROWS, spec.head_dim, spec.dtype) + ROWS * NOTE_BYTES)
        total += self.stages * max(keys, values) + STAGING_STAGES * tile_bytes(ROWS, STAGING_COLUMNS, "bfloat16")
        return total + tile_bytes(ROWS, self.tile_k, spec.dtype) * (groups == 1)

    def check(self, spec: Spec) -> None:
        require(spec.dtype in (*HALVES, FP8), "queries are bfloat16, float16 or float8_e4m3fn")
        require(spec.kv_dtype == spec.dtype, "on Blackwell, keys and values have the queries' type")
        require_head_dims(spec, widest_keys=256)
        require(not spec.general or spec.dtype != FP8, "on Blackwell, a general kernel has 16-bit queries")
        require(not spec.sparse, "on Blackwell, a sparse kernel is of the Ampere family")
        require(self.tile_k in (64, 128), "tile_k is 64 or 128")
        require(2 <= self.stages <= 8, "stages is 2 to 8")
        registers = self.helper_registers, self.correction_registers
        require(all(n in range(40, 97, 8) for n in registers), "a role's registers are a multiple of 8 from 40 to 96")
        require_shared_memory(self.shared_bytes(spec))


def default(spec: Spec) -> BlackwellTuning:
    """The deepest ring that fits. With 16-bit rows past 128, only half tiles leave room for a third stage."""
    pair = spec.dtype != FP8 and max(spec.head_dim, spec.value_dim) > 128
    options = [BlackwellTuning(128, stages, pair) for stages in range(8, 1, -1)]
    return next((tuning for tuning in options if tuning.shared_bytes(spec) <= SHARED_BYTES), options[-1])
