"""Tiles and stages of the backward kernels on Hopper. Imports no DSL."""

from __future__ import annotations

from dataclasses import dataclass, replace

from build_kernels.limits import (
    SHARED_BYTES,
    backward_helpers,
    is_wide,
    require,
    require_head_dims,
    require_kept,
    require_listed_tiles,
    require_mask_tile,
    require_shared_memory,
    statistic_planes,
    tile_bytes,
)
from fmha_runtime.dtypes import HALVES
from fmha_runtime.packs.convention import SUMS_BYTES
from fmha_runtime.packs.manifest import Spec

FRUGAL = {"first_kept": 0, "second_kept": 0}


def _is_plain(spec: Spec) -> bool:
    return not (spec.biased or spec.variant or spec.sparse)


def _has_room_for_both(spec: Spec) -> bool:
    """For dK and dV, in one warpgroup's registers."""
    return spec.head_dim + spec.value_dim <= 320 and not is_wide(spec)


def is_relayed(spec: Spec) -> bool:
    """One warpgroup gives dV and the other dK. A change to scores would need both its products in one place."""
    return spec.kind == "backward" and _is_plain(spec) and not (_has_room_for_both(spec) or is_wide(spec))


def held_rows(spec: Spec) -> int:
    return 64 if is_wide(spec) or is_relayed(spec) else 128


def gradients(spec: Spec) -> tuple[str, ...]:
    """What a kernel gives. The main one gives as much as it has registers for."""
    if spec.kind == "backward_norm":
        return ()
    if spec.kind != "backward":
        return (spec.kind.removeprefix("backward_"),)
    if spec.head_dim <= 128 and spec.value_dim <= (64 if spec.head_dim <= 64 else 128):
        return "dq", "dk", "dv"
    return ("dk", "dv") if _has_room_for_both(spec) or is_relayed(spec) else ("dk",)


def holds_keys(spec: Spec) -> bool:
    return spec.kind in ("backward", "backward_dv")


def companions(spec: Spec) -> list[Spec]:
    """The other kernels that a call launches."""
    passes = [replace(spec, kind=f"backward_{name}") for name in ("dv", "dq") if name not in gradients(spec)]
    return passes + backward_helpers(spec)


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
    early: int = 16
    """Offsets that a thread reads before the scores are ready."""
    turns: bool = False
    """The warpgroups take turns to start their scores."""
    helper_registers: int = 40
    stages_bias: bool = False
    first_kept: int = 0
    """Columns of held K or Q that stay in registers."""
    second_kept: int = 0
    """Of held V or dO."""

    def shared_bytes(self, spec: Spec) -> int:
        gives, held = gradients(spec), held_rows(spec)
        firsts = self.held_stages * held + self.first_stages * self.tile
        seconds = (held if {"dq", "dk"} & set(gives) else 0) + (self.second_stages * self.tile if gives else 0)
        total = 1024 + tile_bytes(firsts, spec.head_dim, spec.dtype) + tile_bytes(seconds, spec.value_dim, spec.dtype)
        if len(gives) == 3:  # two stages of dS, and the parts of dQ
            total += 2 * tile_bytes(held, self.tile, spec.dtype) + SUMS_BYTES
        if is_relayed(spec):
            total += 4 * held * self.tile
        if holds_keys(spec):
            statistics = 4 * statistic_planes(spec) * self.tile * self.first_stages
            total += statistics + -statistics % 1024
        return total + 2 * 128 * self.tile * self.stages_bias

    def spare_registers(self, spec: Spec) -> int:
        """Beside the accumulators, and the 24 that come before the first."""
        sizes = {"dq": spec.head_dim * (spec.kind == "backward_dq"), "dk": spec.head_dim, "dv": spec.value_dim}
        held = sum(sizes[name] for name in gradients(spec)) // (4 if is_wide(spec) else 2) + self.tile
        held += (self.first_kept + self.second_kept) // 4
        if is_relayed(spec):  # each group has one gradient, and one product beside a fragment
            own = spec.value_dim // 2 + self.first_kept // 4, spec.head_dim // 2 + self.second_kept // 4
            held = max(own) + 3 * self.tile // 4
        return (504 - self.helper_registers) // 16 * 8 - 24 - held

    def check(self, spec: Spec) -> None:
        gives = gradients(spec)
        require(spec.dtype in HALVES and spec.kv_dtype == spec.dtype, "the backward pass is in bfloat16 or float16")
        require_head_dims(spec, widest_values=512)
        dims = spec.head_dim, spec.value_dim
        require(not is_wide(spec) or all(d % 128 == 0 for d in dims), "past 256, both head dims are multiples of 128")
        require_mask_tile(spec, "tile", self.tile, self.stages_bias)
        require_listed_tiles(spec, tile=self.tile)
        require(0 < self.tile <= 128 and self.tile % 16 == 0, "tile is a multiple of 16 up to 128")
        require(self.tile == (fixed := _fixed_tile(spec) or self.tile), f"tile is {fixed} at these head dims")
        require(2 <= self.first_stages <= 4, "first_stages is 2 to 4")
        least = 1 + ("dv" in gives and not is_relayed(spec))
        require(least <= self.second_stages <= 4, f"second_stages is {least} to 4")
        require_kept("first_kept", self.first_kept, spec.head_dim, spec.dtype)
        require_kept("second_kept", self.second_kept, spec.value_dim, spec.dtype)
        require(1 <= self.held_stages <= 2 and 1 <= self.early <= 32, "held_stages is 1 or 2, and early 1 to 32")
        require(self.helper_registers in range(24, 73, 8), "helper_registers is a multiple of 8 from 24 to 72")
        require_shared_memory(self.shared_bytes(spec))
        require(self.spare_registers(spec) >= 0, "the tiles take more registers than a thread has")


def _fixed_tile(spec: Spec) -> int | None:
    """A step's dQ is two parts of 64 by 64. Separate passes for dK and dV share the workspace's slots."""
    gives = gradients(spec)
    if len(gives) == 3:
        return 128 if spec.head_dim <= 64 else 64
    if gives not in (("dk",), ("dv",)):
        return None
    return 32 if is_wide(spec) else 64


def default(spec: Spec) -> BackwardTuning:
    tuning = _unstaged(spec)
    staged = replace(tuning, held_stages=1, stages_bias=True)
    return staged if spec.general and staged.shared_bytes(spec) <= SHARED_BYTES else tuning


def _unstaged(spec: Spec) -> BackwardTuning:
    """The largest tile that fits. The comments are what an H200 measured."""
    gives, fixed, changed = gradients(spec), _fixed_tile(spec), spec.biased or bool(spec.variant)
    if not gives:
        return BackwardTuning(64)
    tiles = [fixed] if fixed else [32] if is_wide(spec) else [128, 64] if spec.general or spec.sparse else [128, 96, 64]
    if len(gives) == 3:  # a second K gains 2% at head dim 64, and nothing at 128
        if spec.head_dim <= 64:
            return BackwardTuning(tiles[0], held_stages=2, early=8)
        return BackwardTuning(tiles[0], first_kept=32 * _is_plain(spec))
    if is_relayed(spec):
        return BackwardTuning(64, first_kept=64, second_kept=64)
    # At head dim 256, turns gain 3% in the pass for dK and lose 7% in that for dQ; 64 rows in one stage beat 48 in two.
    choices = [BackwardTuning(tile, turns=gives == ("dk",), early=8) for tile in tiles]
    if "dv" not in gives:
        choices.append(replace(choices[-1], second_stages=1))
    spare = 32 if changed and not fixed and spec.head_dim <= 192 else 16
    fitting = (t for t in choices if t.shared_bytes(spec) <= SHARED_BYTES and t.spare_registers(spec) >= spare)
    return next(
        fitting,
        BackwardTuning(32, early=8) if changed or spec.sparse else BackwardTuning(48, early=8, helper_registers=24),
    )
