"""Tiles and stages of the backward kernels on Hopper. Imports no DSL."""

from __future__ import annotations

from dataclasses import dataclass

from build_kernels.tuning import HALVES, SHARED_BYTES, require, tile_bytes
from fmha_runtime.manifest import Spec

HELD_ROWS = 128


@dataclass(frozen=True)
class BackwardTuning:
    tile: int
    """Rows of the passing side in one step."""
    first_stages: int = 2
    """Of passing Q or K."""
    second_stages: int = 2
    """Of passing dO or V."""
    held_stages: int = 1
    """Of held K or Q."""
    dq_stages: int = 1
    lookahead: int = 0
    helper_registers: int = 40
    early: int = 8
    masks_first: bool = True
    early_deltas: int = 0
    turns: int = 0
    late_fence: bool = True
    together: bool = True
    order: int = 0
    drains: bool = True
    discards: bool = False

    def gradients(self, spec: Spec) -> tuple[str, ...]:
        """The main kernel gives as many as it has registers for."""
        if spec.kind != "backward":
            return (spec.kind.removeprefix("backward_"),)
        if max(spec.head_dim, spec.value_dim) <= 128:
            return "dq", "dk", "dv"
        return ("dk", "dv") if spec.head_dim + spec.value_dim <= 320 else ("dk",)

    def shared_bytes(self, spec: Spec) -> int:
        gives = self.gradients(spec)
        total = 1024 + tile_bytes(self.held_stages * HELD_ROWS + self.first_stages * self.tile, spec.head_dim, spec.dtype)
        total += tile_bytes(HELD_ROWS * (gives != ("dv",)) + self.second_stages * self.tile, spec.value_dim, spec.dtype)
        if len(gives) == 3:
            total += 2 * tile_bytes(HELD_ROWS, self.tile, spec.dtype) + self.dq_stages * 2 * 4 * 64 * 64
        return total + (gives != ("dq",)) * -(-8 * self.tile * self.first_stages // 1024) * 1024

    def check(self, spec: Spec) -> None:
        dims, gives = (spec.head_dim, spec.value_dim), self.gradients(spec)
        require(spec.dtype in HALVES and spec.kv_dtype == spec.dtype, "the backward pass is in bfloat16 or float16")
        require(all(0 < d <= 256 and d % 16 == 0 for d in dims), "head dims are multiples of 16 up to 256")
        require(0 < self.tile <= 128 and self.tile % 16 == 0, "tile is a multiple of 16 up to 128")
        if len(gives) == 3:
            fitting = 128 if spec.head_dim <= 64 else 64
            require(self.tile == fitting, f"tile is {fitting} at this head dim, which makes dQ two parts of 64 by 64")
        require(2 <= self.first_stages <= 4, "first_stages is 2 to 4")
        require(1 + ("dv" in gives) <= self.second_stages <= 4, f"second_stages is {1 + ('dv' in gives)} to 4")
        require(1 <= self.held_stages <= 2 and 0 <= self.lookahead <= 8, "held_stages is 1 or 2, and lookahead 0 to 8")
        require(self.helper_registers in range(24, 73, 8), "helper_registers is a multiple of 8 from 24 to 72")
        needed = self.shared_bytes(spec)
        require(needed <= SHARED_BYTES, f"the tiles take {needed} bytes of shared memory, and there are {SHARED_BYTES}")


def default(spec: Spec) -> BackwardTuning:
    dim = max(spec.head_dim, spec.value_dim)
    if spec.kind == "backward_dv":
        return BackwardTuning(64)
    if dim <= 128:
        return BackwardTuning(128 if spec.head_dim <= 64 else 64)
    if spec.head_dim + spec.value_dim <= 320:
        return BackwardTuning(32 if spec.biased else 48, helper_registers=24) if spec.kind == 'backward' else BackwardTuning(64 if spec.biased else 96)
    return BackwardTuning(64, second_stages=1)
