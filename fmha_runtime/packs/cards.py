"""GPUs, and the architectures that kernels are built for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from fmha_runtime.packs.convention import WIDEST_TILE
from fmha_runtime.packs.manifest import Spec

_ARCH = re.compile(r"sm_(\d+)(\d)([af]?)")


@dataclass(frozen=True)
class Architecture:
    """GPUs that one set of kernels serves, or would serve."""

    name: str
    cards: Mapping[tuple[int, int], tuple[str, ...]]
    """By compute capability, the words that tell each card by its name."""
    arch: str | None = None
    """What its kernels are built for, if it has any."""
    caveat: str | None = None
    """What to tell those who list, check or load its kernels."""


ARCHITECTURES = (
    Architecture("Pascal", {(6, 0): ("P100",), (6, 1): ("P4", "P40")}),
    Architecture("Volta", {(7, 0): ("V100",)}),
    Architecture("Turing", {(7, 5): ("T4", "2060", "2070", "2080")}),
    Architecture(
        "Ampere",
        {
            (8, 0): ("A100", "A800", "A30"),
            (8, 6): ("A2", "A10", "A16", "A40", "A4000", "A5000", "A6000", "3060", "3070", "3080", "3090"),
            (8, 7): ("Orin",),
        },
    ),
    Architecture("Ada", {(8, 9): ("L4", "L20", "L40", "Ada", "4060", "4070", "4080", "4090")}),
    Architecture("Hopper", {(9, 0): ("H100", "H200", "H800", "H20", "GH200")}, arch="sm_90a"),
    Architecture(
        "Blackwell",
        {(10, 0): ("B100", "B200", "GB200"), (10, 3): ("B300", "GB300")},
        arch="sm_100f",
        caveat="The sm_100f (Blackwell) kernels have not run on hardware, only in an interpreter of their PTX.",
    ),
    Architecture("Thor", {(11, 0): ("Thor",)}),
    Architecture("RTX Blackwell", {(12, 0): ("RTX PRO", "5060", "5070", "5080", "5090"), (12, 1): ("GB10", "Spark")}),
)
"""Oldest first."""

BUILDABLE = tuple(each.arch for each in ARCHITECTURES if each.arch)

CAVEATS = {each.arch: each.caveat for each in ARCHITECTURES if each.arch and each.caveat}

DEFAULT_ARCH = "sm_90a"
"""What a build is for unless it is told."""


@dataclass(frozen=True)
class Card:
    """What planning knows of a GPU."""

    name: str
    capability: tuple[int, int]
    sms: int
    l2_bytes: int

    @property
    def arch(self) -> str:
        """The architecture to build this card's kernels for."""
        return next((arch for arch in BUILDABLE if self.runs(arch)), "sm_{}{}".format(*self.capability))

    def runs(self, arch: str) -> bool:
        """An `a` target runs on its own capability alone, any other on later minor versions too."""
        match = _ARCH.fullmatch(arch)
        if not match or int(match[1]) != self.capability[0]:
            return False
        return int(match[2]) == self.capability[1] if match[3] == "a" else int(match[2]) <= self.capability[1]


def only_on_hopper(spec: Spec) -> str | None:
    if spec.kind == "backward":
        return "the backward pass"
    if spec.head_dim > WIDEST_TILE:
        return "MLA (head dims 576/512)" if spec.values_in_keys else f"a head dim over {WIDEST_TILE}"
    return "an fp8 cache under 16-bit queries" if spec.kv_dtype != spec.dtype else None
