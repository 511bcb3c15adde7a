"""Finds what people call their GPU in the table of architectures."""

from __future__ import annotations

import re

from fmha_runtime.packs.cards import ARCHITECTURES, TARGETS, arch_for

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


def supported() -> str:
    """The cards that have kernels, for a message."""
    by_arch: dict[str | None, list[str]] = {}
    for capabilities in ARCHITECTURES.values():
        for capability, cards in capabilities.items():
            by_arch.setdefault(arch_for(capability), []).extend(cards)
    return "; ".join(f"{', '.join(cards)} ({arch})" for arch, cards in by_arch.items() if arch)


def in_family(arch: str, family: str | None, kind: str) -> str | None:
    """The target that a family has for the same cards. A card's own is the default, if it has a backward pass."""
    target = TARGETS[arch]
    if family is None:
        return target.twin if target.family == "blackwell" and kind.startswith("backward") else arch
    return arch if family == target.family else target.twin if family == "ampere" else None


def _words(name: str) -> str:
    """Runs of letters and of digits, each between spaces, so that H100-SXM5 holds H100 and A100 does not hold A10."""
    runs = re.findall("[a-z]+|[0-9]+", name.lower())
    return f" {' '.join(runs)} "
