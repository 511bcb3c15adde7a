"""GPUs, and the architectures that kernels are built for."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from fmha_runtime.dtypes import FP8
from fmha_runtime.errors import ArgumentError
from fmha_runtime.packs.convention import WIDEST_TILE
from fmha_runtime.packs.manifest import Kernel, Spec

_ARCH = re.compile(r"sm_(\d+)(\d)([af]?)")

RESERVED_BYTES = 1024
"""Of an SM's shared memory, that the system keeps for each block."""

FAMILIES = ("ampere", "hopper", "blackwell")


@dataclass(frozen=True)
class Target:
    """What kernels are built for."""

    family: str
    shared_bytes: int
    """The most that a block has, on the cards that it is tuned for."""
    caveat: str | None = None
    """What to tell those who list, check or load its kernels."""
    twin: str | None = None
    """The Ampere family's target for the same cards."""


_BY_PROXY = (
    "The sm_80, sm_86, sm_100 and sm_120 kernels have not run on the cards that they are for, "
    "only as PTX on a Hopper card and in an interpreter."
)
_INTERPRETED = "The sm_100f (Blackwell) kernels have not run on hardware, only in an interpreter of their PTX."

TARGETS = {
    "sm_80": Target("ampere", 163 << 10, _BY_PROXY),
    "sm_86": Target("ampere", 99 << 10, _BY_PROXY),
    "sm_90": Target("ampere", 227 << 10),
    "sm_90a": Target("hopper", 227 << 10, twin="sm_90"),
    "sm_100": Target("ampere", 227 << 10, _BY_PROXY),
    "sm_100f": Target("blackwell", 227 << 10, _INTERPRETED, twin="sm_100"),
    "sm_120": Target("ampere", 99 << 10, _BY_PROXY),
}
"""Of those that a card runs, the last is its own."""

CAVEATS = {arch: target.caveat for arch, target in TARGETS.items() if target.caveat}

DEFAULT_ARCH = "sm_90a"
"""What a build is for unless it is told."""


def runs(capability: tuple[int, int], arch: str) -> bool:
    """An `a` target runs on its own capability alone, any other on later minor versions too. No other runs on Orin."""
    match = _ARCH.fullmatch(arch)
    if not match or int(match[1]) != capability[0]:
        return False
    return int(match[2]) == capability[1] if match[3] == "a" or capability == (8, 7) else int(match[2]) <= capability[1]


def arch_for(capability: tuple[int, int]) -> str | None:
    return next((arch for arch in reversed(TARGETS) if runs(capability, arch)), None)


def family_of(spec: Spec) -> str | None:
    return TARGETS[spec.arch].family if spec.arch in TARGETS else None


def preferred_family() -> str | None:
    written = os.environ.get("FMHA_AOT_FAMILY", "")
    if (family := written.strip().lower()) and family not in FAMILIES:
        raise ArgumentError(f"FMHA_AOT_FAMILY is {written!r:.80}; need one of {', '.join(FAMILIES)}, or nothing")
    return family or None


@dataclass(frozen=True)
class Card:
    """What planning knows of a GPU."""

    name: str
    capability: tuple[int, int]
    sms: int
    l2_bytes: int
    shared_bytes: int
    """The most that a block has."""
    preferred_family: str | None = None

    @property
    def arch(self) -> str:
        """The architecture to build this card's kernels for."""
        return arch_for(self.capability) or "sm_{}{}".format(*self.capability)

    def runs(self, kernel: Kernel) -> bool:
        return runs(self.capability, kernel.spec.arch) and kernel.shared_bytes <= self.shared_bytes

    def distance(self, spec: Spec) -> tuple[bool, bool]:
        """Least for the family that this card should use."""
        own = TARGETS[self.arch].family if self.arch in TARGETS else None
        return family_of(spec) != self.preferred_family, family_of(spec) != own

    def places(self, kernel: Kernel) -> int:
        """How many of a kernel's blocks, or clusters, run at once."""
        fitting = (self.shared_bytes + RESERVED_BYTES) // (kernel.shared_bytes + RESERVED_BYTES)
        return self.sms * min(kernel.blocks_per_sm, fitting) // kernel.cluster

    def lacks(self, spec: Spec) -> str | None:
        """What this card has no kernel for, and can have none."""
        if self.arch == "sm_90a":
            return None
        if max(spec.head_dim, spec.value_dim) > WIDEST_TILE:
            feature = "MLA (head dims 576/512)" if spec.values_in_keys else f"a head dim over {WIDEST_TILE}"
            return f"{feature} needs a Hopper GPU"
        if spec.kv_dtype != spec.dtype:
            return "an fp8 cache under 16-bit queries needs a Hopper GPU"
        return "fp8 needs a Hopper GPU, or a B200 or B300" if spec.dtype == FP8 and self.arch != "sm_100f" else None
