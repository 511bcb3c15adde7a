"""Which kernels can be built: the source of each kind on each architecture, and its default tuning. Imports no DSL."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from build_kernels.blackwell import tuning as blackwell
from build_kernels.hopper import backward_tuning as backward
from build_kernels.hopper import tuning as hopper
from build_kernels.limits import NoTuning, require
from fmha_runtime.dtypes import ITEM_BYTES
from fmha_runtime.packs.manifest import Spec


@dataclass(frozen=True)
class Source:
    module: str
    """Defines `Kernel`."""
    default: Callable[[Spec], Any]
    frugal: Mapping[str, int] = field(default_factory=dict)
    """The defaults that give way, and how far, when overrides need their registers or shared memory."""


@dataclass(frozen=True)
class Kind:
    sources: Mapping[str, Source]
    """By architecture."""
    companions: Callable[[Spec], list[Spec]] | None = None
    """The kernels that are built along with one of this kind."""
    takes_variants: bool = False
    """Its kernel's `run` has a second parameter, a `Custom`."""

    @property
    def modules(self) -> dict[str, str]:
        return {arch: source.module for arch, source in self.sources.items()}


def _small(module: str, *archs: str) -> Kind:
    return Kind(dict.fromkeys(archs, Source(f"build_kernels.small.{module}", lambda _: NoTuning())))


def _narrow(spec: Spec) -> hopper.ForwardTuning:
    """CLIP's 77 keys fit in one such tile, and a window of 128 in two."""
    return replace(hopper.prefill(spec), tile_k=80)


_BACKWARD = {"sm_90a": Source("build_kernels.hopper.backward", backward.default)}

KINDS = {
    "forward": Kind(
        {
            "sm_90a": Source("build_kernels.hopper.forward", hopper.prefill),
            "sm_100f": Source("build_kernels.blackwell.forward", blackwell.default),
        },
        takes_variants=True,
    ),
    "narrow": Kind({"sm_90a": Source("build_kernels.hopper.forward", _narrow)}, takes_variants=True),
    "decode": Kind(
        {"sm_90a": Source("build_kernels.hopper.forward", hopper.decode, hopper.FRUGAL)}, takes_variants=True
    ),
    "backward": Kind(_BACKWARD, backward.companions, takes_variants=True),
    "backward_dq": Kind(_BACKWARD, takes_variants=True),
    "backward_dv": Kind(_BACKWARD, takes_variants=True),
    "backward_norm": Kind(_BACKWARD, takes_variants=True),
    "backward_prepare": replace(_small("prepare", "sm_90a"), takes_variants=True),
    "backward_fold": _small("fold", "sm_90a"),
    "bias": _small("bias", "sm_90a", "sm_100f"),
    "mask": _small("mask", "sm_90a", "sm_100f"),
    "bounds": _small("bounds", "sm_90a", "sm_100f"),
    "combine": _small("combine", "sm_90a", "sm_100f"),
    "merge": _small("merge", "sm_90a", "sm_100f"),
}


def tuning_for(spec: Spec, overrides: Mapping[str, Any]) -> Any:
    """The tuning of a kernel, a frozen dataclass. Raises ValueError if the kernel cannot be built."""
    require(spec.kind in KINDS, f"there is no kind {spec.kind!r}")
    require(spec.arch in KINDS[spec.kind].sources, f"there is no {spec.kind} kernel for {spec.arch}")
    require(not spec.variant or KINDS[spec.kind].takes_variants, f"a {spec.kind} kernel takes no variant")
    require(not spec.general or KINDS[spec.kind].takes_variants, f"a {spec.kind} kernel is never general")
    require(spec.biased or not spec.general, "a general kernel is biased too")
    require(spec.dtype in ITEM_BYTES and spec.kv_dtype in ITEM_BYTES, "the dtype is unknown")
    source = KINDS[spec.kind].sources[spec.arch]
    tuning = replace(source.default(spec), **overrides)
    try:
        tuning.check(spec)
    except ValueError:
        tuning = replace(tuning, **{**source.frugal, **overrides})
        tuning.check(spec)
    return tuning
