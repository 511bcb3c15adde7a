"""Tiles and stages of the backward kernels on `mma.sync`. Imports no DSL."""

from __future__ import annotations

from dataclasses import dataclass, replace

from build_kernels.ampere.tuning import require_room, require_served
from build_kernels.limits import backward_helpers, require, require_mask_tile, statistic_planes, tile_bytes
from fmha_runtime.packs.cards import TARGETS
from fmha_runtime.packs.manifest import Spec


def width(spec: Spec) -> int:
    """Of all four tiles."""
    return next(columns for columns in (64, 128, 256, 1024) if columns >= max(spec.head_dim, spec.value_dim))


def companions(spec: Spec) -> list[Spec]:
    finish = Spec("backward_finish", spec.arch, spec.dtype, spec.dtype, 128, 128)
    return [*backward_helpers(spec), finish]


@dataclass(frozen=True)
class BackwardTuning:
    held: int
    """Keys."""
    tile: int
    """Queries in one step."""
    warps: int
    stages: int = 1
    """Of Q and dO."""
    rows: int = 32
    span: int = 32
    """The keys and the queries whose scores a warp makes at a time."""
    stages_bias: bool = False
    sm_warps: int = 8
    """That an SM has registers for."""

    @property
    def blocks(self) -> int:
        return self.sm_warps // max(self.warps, 1)

    def shared_bytes(self, spec: Spec) -> int:
        tiles = tile_bytes(2 * (self.held + self.stages * self.tile), width(spec), spec.dtype)
        tiles += tile_bytes(self.held, 2 * self.tile, spec.dtype) + 32 * self.warps * self.span * self.stages_bias
        statistics = 4 * statistic_planes(spec) * self.tile * self.stages
        return 1024 + tiles + (statistics if statistics > 512 else 0)

    def check(self, spec: Spec) -> None:
        require_served(spec)
        require({self.held, self.tile} <= {16, 32, 64, 128}, "held and tile are 16, 32, 64 or 128")
        require(self.warps > 1 and self.rows <= self.held, "warps is at least 2, and rows at most held")
        require(self.rows in (16, 32) and self.span in (16, 32, 64), "rows is 16 or 32, and span 16, 32 or 64")
        require(self.rows == 16 or not spec.general, "rows is 16 in a general kernel")
        require_mask_tile(spec, "span", self.span, self.stages_bias)
        require(self.span <= self.tile and self.held <= self.rows * self.warps, "the warps' scores must fit a step's")
        require(max(self.tile, 32) * width(spec) >= 512 * self.warps, "a step's dQ is too small for so many warps")
        require(max(self.held, 64) * width(spec) >= 1024 * self.warps, "dK is too small for so many warps")
        require(1 <= self.stages <= 2, "stages is 1 or 2")
        registers = self.held * width(spec) // (16 * max(self.warps, 1)) + self.rows * self.span // 16
        require_room(spec, self.warps, self.blocks, registers=registers, shared_bytes=self.shared_bytes(spec))


def default(spec: Spec) -> BackwardTuning:
    """Two small blocks beat one large one, and an A100 has room for two. At head dim 256 they would be too small."""
    if width(spec) <= 128:
        tuning = BackwardTuning(8192 // width(spec), 64, 4)
    elif TARGETS[spec.arch].shared_bytes >= TARGETS["sm_80"].shared_bytes:
        tuning = BackwardTuning(64, 64, 8, span=16)
    else:
        tuning = BackwardTuning(32, 32, 4, rows=16, span=16)
    if not (spec.variant or spec.general):
        return tuning
    held = min(tuning.held, 16 * tuning.warps)
    return replace(tuning, held=held, rows=16, span=32, stages_bias=spec.general)


def tiny(spec: Spec) -> BackwardTuning:
    return BackwardTuning(16, 16, 2, rows=16, span=16, sm_warps=16 if width(spec) == 64 else 12)


@dataclass(frozen=True)
class NormTuning:
    def check(self, spec: Spec) -> None:
        require_served(spec)
