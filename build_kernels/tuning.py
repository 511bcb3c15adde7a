"""Which kernels can be built: the source of each kind on each architecture, and its default tuning. Imports no DSL."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from build_kernels.ampere import backward_tuning as ampere_backward
from build_kernels.ampere import tuning as ampere
from build_kernels.blackwell import tuning as blackwell
from build_kernels.hopper import backward_tuning as backward
from build_kernels.hopper import tuning as hopper
from build_kernels.limits import NoTuning, require
from fmha_runtime.dtypes import ITEM_BYTES
from fmha_runtime.packs.cards import TARGETS
from fmha_runtime.packs.manifest import Spec


@dataclass(frozen=True)
class Source:
    module: str
    """Defines `Kernel`."""
    default: Callable[[Spec], Any]
    frugal: Mapping[str, int | str] = field(default_factory=dict)
    """The defaults that give way in turn, and how far, when overrides need their registers or shared memory."""
    companions: Callable[[Spec], list[Spec]] = lambda spec: []
    """The kernels that are built along with it."""


@dataclass(frozen=True)
class Kind:
    families: Mapping[str, Source]
    takes_variants: bool = False
    """Its kernel's `run` has a second parameter, a `Custom`."""
    never: tuple[str, ...] = ()
    """The traits of a `Spec` that it cannot have even so."""

    def can_be(self, trait: str) -> bool:
        return self.takes_variants and trait not in self.never

    @property
    def sources(self) -> dict[str, Source]:
        """By architecture."""
        return {arch: self.families[each.family] for arch, each in TARGETS.items() if each.family in self.families}

    @property
    def modules(self) -> dict[str, str]:
        return {arch: source.module for arch, source in self.sources.items()}


def _untuned(module: str, *families: str) -> Kind:
    source = Source(f"build_kernels.{module}", lambda _: NoTuning())
    return Kind(dict.fromkeys(families or ("ampere", "hopper", "blackwell"), source))


_SPARSE, _CUSTOM = ("sparse",), ("variant", "general", "sparse")


def _twin(default: Callable[[Spec], Any], never: tuple[str, ...] = _SPARSE) -> Kind:
    """Another tuning of Hopper's `forward`, which takes the calls that suit it better."""
    return Kind({"hopper": Source("build_kernels.hopper.forward", default)}, takes_variants=True, never=never)


_PASS = Source("build_kernels.hopper.backward", backward.default, backward.FRUGAL)
_AMPERE_PASS = Source("build_kernels.ampere.backward", ampere_backward.default, companions=ampere_backward.companions)

KINDS = {
    "forward": Kind(
        {
            "ampere": Source("build_kernels.ampere.forward", ampere.prefill),
            "hopper": Source("build_kernels.hopper.forward", hopper.prefill, hopper.FRUGAL_PREFILL),
            "blackwell": Source("build_kernels.blackwell.forward", blackwell.default),
        },
        takes_variants=True,
    ),
    "narrow": _twin(hopper.narrow),
    "low": _twin(hopper.low),
    "small": _twin(hopper.small),
    "fp8_weights": _twin(hopper.fp8_weights, never=_CUSTOM),
    "tiny": Kind({"ampere": Source("build_kernels.ampere.forward", ampere.tiny)}, takes_variants=True, never=_CUSTOM),
    "decode": Kind(
        {
            "ampere": Source("build_kernels.ampere.forward", ampere.decode),
            "hopper": Source("build_kernels.hopper.forward", hopper.decode, hopper.FRUGAL),
        },
        takes_variants=True,
        never=_SPARSE,
    ),
    "backward": Kind(
        {
            "ampere": _AMPERE_PASS,
            "hopper": replace(_PASS, companions=backward.companions),
        },
        takes_variants=True,
    ),
    "backward_tiny": Kind(
        {"ampere": replace(_AMPERE_PASS, default=ampere_backward.tiny)}, takes_variants=True, never=_CUSTOM
    ),
    "backward_dq": Kind({"hopper": _PASS}, takes_variants=True),
    "backward_dv": Kind({"hopper": _PASS}, takes_variants=True),
    "backward_norm": Kind(
        {"ampere": Source("build_kernels.ampere.norm", lambda _: ampere_backward.NormTuning()), "hopper": _PASS},
        takes_variants=True,
    ),
    "backward_prepare": replace(_untuned("small.prepare", "ampere", "hopper"), takes_variants=True),
    "backward_fold": _untuned("small.fold", "ampere", "hopper"),
    "backward_finish": _untuned("ampere.finish", "ampere"),
    "bias": _untuned("small.bias"),
    "mask": _untuned("small.mask"),
    "block_marks": _untuned("small.block_marks"),
    "block_lists": _untuned("small.block_lists"),
    "bounds": _untuned("small.bounds"),
    "combine": _untuned("small.combine"),
    "merge": _untuned("small.merge"),
}


def tuning_for(spec: Spec, overrides: Mapping[str, Any]) -> Any:
    """The tuning of a kernel, a frozen dataclass. Raises ValueError if the kernel cannot be built."""
    require(spec.kind in KINDS, f"there is no kind {spec.kind!r}")
    kind = KINDS[spec.kind]
    require(spec.arch in kind.sources, f"there is no {spec.kind} kernel for {spec.arch}")
    require(not spec.variant or kind.can_be("variant"), f"a {spec.kind} kernel takes no variant")
    require(not spec.general or kind.can_be("general"), f"a {spec.kind} kernel is never general")
    require(not spec.sparse or kind.can_be("sparse"), f"a {spec.kind} kernel is never sparse")
    require(spec.biased or not spec.general, "a general kernel is biased too")
    require(spec.dtype in ITEM_BYTES and spec.kv_dtype in ITEM_BYTES, "the dtype is unknown")
    source = kind.sources[spec.arch]
    tuning = replace(source.default(spec), **overrides)
    for knob, value in source.frugal.items():
        with suppress(ValueError):
            tuning.check(spec)
            return tuning
        less = value if isinstance(value, str) else min(value, getattr(tuning, knob))
        tuning = replace(tuning, **{knob: less, **overrides})
    tuning.check(spec)
    return tuning
