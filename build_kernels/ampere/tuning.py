"""Tiles and stages of the forward kernel on `mma.sync`. Imports no DSL.

The defaults fit the 99 KB of shared memory that the smallest cards give a block, so all cards have the same.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from build_kernels.limits import (
    require,
    require_head_dims,
    require_listed_tiles,
    require_mask_tile,
    require_shared_memory,
    tile_bytes,
)
from fmha_runtime.dtypes import HALVES
from fmha_runtime.packs.cards import TARGETS
from fmha_runtime.packs.convention import WIDEST_TILE
from fmha_runtime.packs.manifest import Spec


def require_served(spec: Spec) -> None:
    require(spec.dtype in HALVES and spec.kv_dtype == spec.dtype, "the Ampere family takes bfloat16 or float16")
    require_head_dims(spec, widest_keys=WIDEST_TILE)


def require_room(spec: Spec, warps: int, blocks: int, *, registers: int, shared_bytes: int) -> None:
    require(warps in (1, 2, 4, 8) and 1 <= blocks <= 32 // warps, "warps is 1, 2, 4 or 8, with up to 32 on an SM")
    require_shared_memory(shared_bytes, TARGETS[spec.arch].shared_bytes)
    budget = min(2048 // (warps * blocks) // 8 * 8, 255) - 16
    require(registers <= budget, f"the tiles take {registers} registers in each thread, and there are {budget}")


@dataclass(frozen=True)
class ForwardTuning:
    rows: int
    """Of each warp. With 32, each read of K or V from shared memory feeds twice the products."""
    tile_k: int
    blocks: int
    """That an SM has registers for."""
    warps: int = 4
    stages: int = 1
    """Of K, and of V."""
    holds_queries: bool = False
    """In registers."""
    stages_bias: bool = False

    def tile_q(self, spec: Spec) -> int:
        return self.rows * (1 if spec.kind == "decode" else self.warps)

    def pooled_columns(self, spec: Spec) -> int:
        """Of the output, that each of a decode kernel's warps writes."""
        return -(-spec.value_dim // (32 * self.warps)) * 32

    def pool_bytes(self, spec: Spec) -> int:
        return 512 * self.warps * (1 + self.warps * self.pooled_columns(spec) // 8) * (spec.kind == "decode")

    def shared_bytes(self, spec: Spec) -> int:
        stage = sum(tile_bytes(self.tile_k, columns, spec.dtype) for columns in (spec.head_dim, spec.value_dim))
        tiles = tile_bytes(self.tile_q(spec), spec.head_dim, spec.dtype) + self.stages * stage
        return 1024 + max(tiles + 2 * self.tile_q(spec) * self.tile_k * self.stages_bias, self.pool_bytes(spec))

    def check(self, spec: Spec) -> None:
        require_served(spec)
        is_decode = spec.kind == "decode"
        require(not is_decode or not (spec.variant or spec.general), "in the Ampere family, forward takes such calls")
        require(self.rows in (16, 32), "rows is 16 or 32")
        require(self.rows == 16 or not (is_decode or spec.general), "rows is 16 in a decode or general kernel")
        require(self.warps == 4 or not is_decode, "warps is 4 in a decode kernel")
        step = 64 if is_decode else 4 * max(self.warps, 4)
        require(0 < self.tile_k <= 128 and self.tile_k % step == 0, f"tile_k is a multiple of {step} up to 128")
        require(self.tile_k <= 32 * self.warps, "tile_k is at most 32 for each warp")
        require_mask_tile(spec, "tile_k", self.tile_k, self.stages_bias)
        require_listed_tiles(spec, tile_q=self.tile_q(spec), tile_k=self.tile_k)
        require(1 <= self.stages <= 4, "stages is 1 to 4")
        own_keys = self.tile_k // (self.warps if is_decode else 1)
        words = spec.value_dim // 2 + own_keys // 2 + spec.head_dim // 4 * self.holds_queries
        registers = words * self.rows // 16 + own_keys // 4
        require_room(spec, self.warps, self.blocks, registers=registers, shared_bytes=self.shared_bytes(spec))


def prefill(spec: Spec) -> ForwardTuning:
    dim = max(spec.head_dim, spec.value_dim)
    if spec.variant or spec.general:  # leaves registers for their own work
        tuning = ForwardTuning(16, 64 if dim <= 128 else 32, 2, holds_queries=dim <= 128)
        return replace(tuning, stages_bias=spec.general)
    if dim <= 64:
        return ForwardTuning(32, 128 if not spec.biased else 64 if spec.sparse else 96, 2)
    return ForwardTuning(32, 64, 2) if spec.value_dim <= 128 and spec.head_dim <= 192 else ForwardTuning(16, 64, 2)


def decode(spec: Spec) -> ForwardTuning:
    dim = max(spec.head_dim, spec.value_dim)
    if dim <= 128:
        return ForwardTuning(16, 128 if dim <= 64 else 64, 2, stages=2, holds_queries=True)
    return ForwardTuning(16, 64, 2)


def tiny(spec: Spec) -> ForwardTuning:
    """Each warp is a block, with a head of a sequence to itself."""
    return ForwardTuning(16, 16, 20 if max(spec.head_dim, spec.value_dim) <= 64 else 12, warps=1)
