"""The installed kernels: packs on disk, and the choice of a kernel for a specialization."""

from __future__ import annotations

import hashlib
import shlex
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from fmha_runtime.errors import FmhaError, MissingKernelError, PackError
from fmha_runtime.packs import discovery, manifest
from fmha_runtime.packs.cards import CAVEATS, TARGETS, Card
from fmha_runtime.packs.manifest import Kernel, Spec


class UnfitKernel(Exception):
    """Planning starts again without this kernel."""

    def __init__(self, kernel: Kernel, reason: str) -> None:
        self.kernel, self.reason = kernel, reason


@dataclass(frozen=True)
class Pack:
    """A folder with a manifest and its cubins."""

    folder: Path
    kernels: tuple[Kernel, ...]

    @classmethod
    def read(cls, folder: Path) -> Pack:
        try:
            return cls(folder, manifest.loads((folder / manifest.FILE_NAME).read_bytes()))
        except (OSError, PackError) as error:
            raise PackError(f"the pack in {folder} is unusable: {error}") from None

    def cubin(self, kernel: Kernel) -> bytes:
        """The kernel's image, verified: the driver is told no length, and would read past the end of a short one."""
        path = self.folder / kernel.file
        try:
            if path.is_symlink() and path.resolve().parent != (self.folder / manifest.FILE_NAME).resolve().parent:
                raise PackError(f"{path} is a link that leads out of its pack")
            size = path.stat().st_size
            if size != kernel.size:
                raise PackError(f"{path} has {size} bytes, not {kernel.size}; reinstall or rebuild the pack")
            image = path.read_bytes()
        except OSError as error:
            raise PackError(f"cannot read {path}: {error.strerror}; reinstall or rebuild the pack") from None
        if hashlib.sha256(image).hexdigest() != kernel.sha256:
            raise PackError(f"{path} does not have the manifest's SHA-256; reinstall or rebuild the pack")
        return image


@dataclass(frozen=True)
class Catalog:
    """Packs in order of precedence, and what is wrong with each that could not be read."""

    packs: tuple[Pack, ...]
    faults: tuple[str, ...] = ()
    passed_over: tuple[tuple[Kernel, str], ...] = ()
    """Kernels that turned out not to fit the call in hand, each with the reason."""

    @classmethod
    def read(cls, folders: Iterable[Path]) -> Catalog:
        packs, faults = [], []
        for folder in folders:
            try:
                packs.append(Pack.read(folder))
            except PackError as error:
                faults.append(str(error))
        return cls(tuple(packs), tuple(faults))

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for pack in self.packs for kernel in pack.kernels]

    @property
    def caveats(self) -> list[str]:
        archs = {kernel.spec.arch for kernel in self.kernels}
        return list(dict.fromkeys(text for arch, text in CAVEATS.items() if arch in archs))

    def pack_of(self, kernel: Kernel) -> Pack:
        return next(pack for pack in self.packs if any(each is kernel for each in pack.kernels))

    def without(self, kernel: Kernel, reason: str) -> Catalog:
        return replace(self, passed_over=(*self.passed_over, (kernel, reason)))

    def find(self, spec: Spec, card: Card, needs: Collection[str] = (), wants: Collection[str] = ()) -> Kernel:
        """The most exact kernel that can do the work of `spec` on this card, and has the parameters that it `needs`.

        One that also has those which it `wants` comes before any that has not. Then comes the card's family.
        """
        runnable = [kernel for kernel in self.kernels if card.runs(kernel)]
        defining = next((kernel for kernel in runnable if kernel.spec.variant == spec.variant), None)
        able, reasons = [], []
        for kernel in (kernel for kernel in runnable if _serves(kernel.spec, spec)):
            if reason := self._objection(kernel, needs, defining or kernel):
                reasons.append(f"{self.pack_of(kernel).folder / kernel.file} was passed over: {reason}")
            else:
                able.append(kernel)
        if able:
            return min(able, key=lambda k: (not all(map(k.has, wants)), card.distance(k.spec), _padding(k.spec)))
        raise self._missing(spec, card, reasons)

    def beside(self, kernel: Kernel, spec: Spec, needs: Collection[str] = ()) -> Kernel:
        """A kernel that shares a workspace with another, and so must come from its pack."""
        mates = [other for other in self.pack_of(kernel).kernels if other.spec.arch == kernel.spec.arch]
        able = [other for other in mates if _serves(other.spec, spec) and not self._objection(other, needs, kernel)]
        if not able:
            raise UnfitKernel(kernel, f"its pack has no {spec.kind} kernel to go with it")
        return min(able, key=lambda other: _padding(other.spec))

    def twin(self, kernel: Kernel, spec: Spec, needs: Collection[str] = ()) -> Kernel | None:
        """The one of exactly that specialization that was built with it."""
        twins = (other for other in self.pack_of(kernel).kernels if other.spec == spec)
        return next((other for other in twins if not self._objection(other, needs, kernel)), None)

    def _objection(self, kernel: Kernel, needs: Collection[str], defining: Kernel) -> str | None:
        """A variant is whatever its `defining` kernel computes."""
        if kernel.spec.variant and kernel.variant_digest != defining.variant_digest:
            return f"it was built from another {kernel.spec.variant} than those in {self.pack_of(defining).folder}"
        if lacking := sorted(name for name in needs if not kernel.has(name)):
            return f"it has no parameter {lacking[0]}, which this call needs"
        return next((reason for other, reason in self.passed_over if other is kernel), None)

    def _missing(self, spec: Spec, card: Card, reasons: list[str]) -> FmhaError:
        capability = "{} has compute capability {}.{}".format(card.name, *card.capability)
        if card.arch not in TARGETS:
            return MissingKernelError(f"{capability}; fmha-aot needs 8.0, 8.6, 8.9, 9.0, 10.x or 12.x")
        if lack := card.lacks(spec):
            return MissingKernelError(f"{lack}; {capability}")
        complaint = f"no installed kernel serves this call on {card.name}; make one with\n    {build_line(spec)}"
        return (PackError if self.faults else MissingKernelError)("\n".join([*self.faults, *reasons, complaint]))


def _padding(spec: Spec) -> tuple[int, bool, bool]:
    return spec.head_dim + spec.value_dim, spec.general, spec.biased


def _serves(built: Spec, wanted: Spec) -> bool:
    """Smaller head dims are padded with zeros, and a biased or general kernel also runs with its options off."""
    return (
        built.kind == wanted.kind
        and (built.dtype, built.kv_dtype, built.variant) == (wanted.dtype, wanted.kv_dtype, wanted.variant)
        and built.head_dim >= wanted.head_dim
        and built.value_dim >= wanted.value_dim
        and built.biased >= wanted.biased
        and built.general >= wanted.general
        and (built.values_in_keys, built.sparse) == (wanted.values_in_keys, wanted.sparse)
    )


def build_line(spec: Spec) -> str:
    """The shell command that builds `spec`."""
    words = ["fmha-aot", "build", "--kind", spec.kind, "--arch", spec.arch, "--dtype", spec.dtype]
    words += ["--family", "ampere"] * any(spec.arch == target.twin for target in TARGETS.values())
    words += ["--kv-dtype", spec.kv_dtype] if spec.kv_dtype != spec.dtype else []
    words += ["--head-dim", str(spec.head_dim)]
    words += ["--value-dim", str(spec.value_dim)] if spec.value_dim != spec.head_dim else []
    words += ["--general"] if spec.general else ["--biased"] * spec.biased
    words += ["--sparse"] * spec.sparse
    words += ["--variant", spec.variant] if spec.variant is not None else []
    return shlex.join(words)


def shipped_folder() -> Path:
    """The pack inside the installed package, or else the one of the checkout."""
    package = Path(__file__).parents[1]
    return package / "artifacts" if (package / "artifacts").is_dir() else package.parent / "artifacts"


def pack_folders() -> dict[Path, str]:
    """Where packs are looked for, in order of precedence, each with its origin."""
    return {**discovery.added_folders(), shipped_folder(): "shipped"}


@cache
def installed() -> Catalog:
    """The catalog of this process, read on first use."""
    catalog = Catalog.read(pack_folders())
    if catalog.packs:  # with none, every call fails and names the faults
        for fault in catalog.faults:
            warnings.warn(fault, RuntimeWarning, stacklevel=2)
    return catalog


substitute: Catalog | None = None
"""What calls are planned from in place of the installed packs, while a command tries particular kernels."""


def in_use() -> Catalog:
    return substitute or installed()
