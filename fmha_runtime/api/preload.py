"""`preload`: loads kernels before their first call."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from fmha_runtime.dtypes import FP8, dtype_name
from fmha_runtime.errors import ArgumentTypeError, MissingKernelError
from fmha_runtime.gpu import driver
from fmha_runtime.packs import catalog
from fmha_runtime.packs.cards import Card
from fmha_runtime.packs.catalog import Catalog, Pack
from fmha_runtime.packs.convention import MLA_DIMS
from fmha_runtime.packs.manifest import Kernel
from fmha_runtime.problem.rules import integer
from fmha_runtime.recipes.kernels import SMALL_KINDS

_ANY_DTYPE = ("bounds", "mask", "block_marks", "block_lists")


def preload(
    *, dtype: Any = None, head_dim: int | None = None, value_dim: int | None = None, device: int | None = None
) -> int:
    """Loads the kernels that serve queries of this dtype and these head dims (by default, all). Returns how many."""
    gpu, installed = driver.device(device), catalog.in_use()
    name = None if dtype is None else dtype_name(dtype)
    dims = None
    if head_dim is not None:
        head_dim = integer("head_dim", head_dim, 1)
        dims = head_dim, min(head_dim, MLA_DIMS[1]) if value_dim is None else integer("value_dim", value_dim, 1)
    elif value_dim is not None:
        raise ArgumentTypeError("value_dim was given without head_dim")

    kernels = [kernel for pack in installed.packs for kernel in _attention_kernels(pack, gpu.card, name, dims)]
    if not kernels:
        complaint = f"no installed kernel serves dtype={dtype} and head_dim={head_dim} on {gpu.card.name}"
        raise MissingKernelError("\n".join([*installed.faults, complaint]))
    outputs = {"bfloat16" if kernel.spec.dtype == FP8 else kernel.spec.dtype for kernel in kernels}
    archs = {gpu.card.arch, *(kernel.spec.arch for kernel in kernels)}
    small = [kernel for kernel in installed.kernels if kernel.spec.kind in SMALL_KINDS and kernel.spec.arch in archs]
    kernels += [kernel for kernel in small if kernel.spec.dtype in outputs or kernel.spec.kind in _ANY_DTYPE]
    for kernel in kernels:
        gpu.function(kernel)
    return len(kernels)


def _attention_kernels(pack: Pack, card: Card, dtype: str | None, dims: tuple[int, int] | None) -> set[Kernel]:
    """Which pack serves a call depends on its options, so each gives its most exact kernels."""
    exact, alone = set(), Catalog((pack,))
    for kernel in pack.kernels:
        if card.runs(kernel) and kernel.spec.kind not in SMALL_KINDS and dtype in (None, kernel.spec.dtype):
            spec = replace(kernel.spec, head_dim=dims[0], value_dim=dims[1]) if dims else kernel.spec
            with suppress(MissingKernelError):  # not every kind of kernel comes in every size
                exact.add(alone.find(spec, card))
    return exact
