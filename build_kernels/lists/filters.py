"""The patterns of `--only` and of exceptions, which pick kernels from a list. Case never matters."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable

from build_kernels.lists import spelling
from fmha_runtime.packs.cards import family_of
from fmha_runtime.packs.manifest import Spec
from fmha_runtime.packs.names import runs_on

Filter = Callable[[Spec], bool]


def parse(pattern: str) -> Filter:
    """Fields that must all match, as in `kind=forward,head_dim=128`, or a glob on a kernel's name or a part of it."""
    return _by_fields(pattern) if "=" in pattern else _by_name(pattern)


def _by_fields(pattern: str) -> Filter:
    written = spelling.keyed(spelling.pairs(pattern), spelling.FIELDS)
    wanted = spelling.split_head_dims({field: spelling.FIELDS[field](value) for field, value in written.items()})

    def has(spec: Spec, field: str, value: object) -> bool:
        if field == "arch":  # whatever such a card runs
            return runs_on(spec.arch, str(value))
        return str(family_of(spec) if field == "family" else getattr(spec, field)).lower() == str(value).lower()

    return lambda spec: all(has(spec, field, value) for field, value in wanted.items())


def _by_name(pattern: str) -> Filter:
    glob = pattern.strip().lower().removesuffix(".py")

    def matches(spec: Spec) -> bool:
        name = spelling.name_of(spec).lower()
        return any(fnmatch.fnmatchcase(part, glob) for part in (name, *re.split("[-+]", name)))

    return matches
