"""What people call their GPUs."""

from __future__ import annotations

import re
from collections.abc import Mapping

from fmha_runtime.errors import ArgumentError
from fmha_runtime.packs.cards import TARGETS, arch_for, runs

ARCHITECTURES: Mapping[str, Mapping[tuple[int, int], tuple[str, ...]]] = {
    "Pascal": {(6, 0): ("P100",), (6, 1): ("P4", "P40")},
    "Volta": {(7, 0): ("V100",)},
    "Turing": {(7, 5): ("T4", "2060", "2070", "2080")},
    "Ampere": {
        (8, 0): ("A100", "A800", "A30"),
        (8, 6): (
            *("A2", "A10", "A16", "A40", "A2000", "A4000", "A4500", "A5000", "A5500", "A6000"),
            *("3050", "3060", "3070", "3080", "3090"),
        ),
        (8, 7): ("Orin",),
    },
    "Ada": {(8, 9): ("L4", "L20", "L40", "Ada", "4050", "4060", "4070", "4080", "4090")},
    "Hopper": {(9, 0): ("H100", "H200", "H800", "H20", "GH200")},
    "Blackwell": {(10, 0): ("B100", "B200", "GB200"), (10, 3): ("B300", "GB300")},
    "Thor": {(11, 0): ("Thor",)},
    "RTX Blackwell": {(12, 0): ("RTX PRO", "5050", "5060", "5070", "5080", "5090"), (12, 1): ("GB10", "Spark")},
}
"""By compute capability, the words that tell each card by its name. Oldest first."""

_CAPABILITY = re.compile(r"(?:sm|compute|cc)?[\s_-]*(?P<major>[2-9]|[1-9][0-9])[._]?(?P<minor>[0-9])[\s_-]?[af]?")


def capability_of(name: str) -> tuple[int, int] | None:
    """From a number such as `sm90` or `9.0+PTX`, an architecture's name, or a card's."""
    if match := _CAPABILITY.fullmatch(name.strip().lower().removesuffix("+ptx")):
        return int(match["major"]), int(match["minor"])
    words = _words(name)
    for architecture, capabilities in ARCHITECTURES.items():
        # An architecture's name counts only by itself, since another's cards may have it: RTX PRO 6000 Blackwell.
        is_named = words == _words(architecture)
        for capability, cards in capabilities.items():
            if is_named or any(_words(card) in words for card in cards):
                return capability
    return None


def cards_of(arch: str) -> list[str]:
    """Those that run its kernels."""
    every = (item for capabilities in ARCHITECTURES.values() for item in capabilities.items())
    return [card for capability, cards in every if runs(capability, arch) for card in cards]


def arch_named(name: str) -> str:
    """Makes no guess at the nearest, whose kernels would not run on the card that was meant."""
    capability = capability_of(name)
    if capability and (arch := arch_for(capability)):
        return arch
    owners = {card: arch for arch in TARGETS for card in cards_of(arch)}
    groups = (
        f"{', '.join(c for c in owners if owners[c] == arch)} ({arch})" for arch in dict.fromkeys(owners.values())
    )
    fault = f"unknown arch {name!r:.80}"
    if capability:
        fault = f"{name!r:.80} has compute capability {capability[0]}.{capability[1]}, which is not supported"
    raise ArgumentError(f"{fault}. fmha-aot runs only on {'; '.join(groups)}")


def runs_on(arch: str, name: str) -> bool:
    """Whether the card of that name runs the kernels of `arch`."""
    return runs(capability_of(arch_named(name)) or (0, 0), arch)


def _words(name: str) -> str:
    """Runs of letters and of digits, each between spaces, so that H100-SXM5 holds H100 and A100 does not hold A10."""
    runs = re.findall("[a-z]+|[0-9]+", name.lower())
    return f" {' '.join(runs)} "
