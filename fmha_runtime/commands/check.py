"""`fmha-aot check`: are the packs whole, and does each of their kernels compute attention on this GPU?"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fmha_runtime.api import cache
from fmha_runtime.commands import trials
from fmha_runtime.errors import DriverError, FmhaError, PackError
from fmha_runtime.gpu import driver
from fmha_runtime.packs import catalog
from fmha_runtime.packs.catalog import Catalog, Pack
from fmha_runtime.packs.manifest import Kernel
from fmha_runtime.recipes.kernels import GUARD

Say = Callable[[str], None]


def check_installation(say: Say, *, require_gpu: bool = False) -> int:
    """Says what it finds, and returns how many checks failed."""
    installed = catalog.installed()
    failures = _check_packs(installed, say)
    try:
        card = driver.device().card
    except DriverError as error:
        say(f"Nothing was launched: {error}")
        return failures + require_gpu
    say("{}, compute capability {}.{}".format(card.name, *card.capability))
    kernels = [kernel for kernel in installed.kernels if card.runs(kernel) and kernel.spec.kind in trials.KINDS]
    if not kernels:
        say("FAILED: no installed kernel runs on this GPU, so nothing was launched")
    return failures + (not kernels) + sum(not _check_kernel(installed, kernel, say) for kernel in kernels)


def _check_packs(installed: Catalog, say: Say) -> int:
    faults = list(installed.faults)
    for pack in installed.packs:
        before = len(faults)
        for kernel in pack.kernels:
            try:
                pack.cubin(kernel)
            except PackError as error:
                faults.append(str(error))
        whole = len(pack.kernels) - (len(faults) - before)
        say(f"{pack.folder}: {whole} of {len(pack.kernels)} cubins match the manifest")
        _advise(pack, say)
    for caveat in installed.caveats:
        say(caveat)
    for fault in faults:
        say(f"FAILED: {fault}")
    return len(faults)


def _advise(pack: Pack, say: Say) -> None:
    for kernel in pack.kernels:
        if kernel.spec.kind in ("forward", "decode", "backward") and not kernel.has(GUARD):
            effect = "may give wrong numbers on" if kernel.spec.variant else "is passed over by calls that could have"
            say(f"A rebuild would improve {kernel.file}: it {effect} corrupt lengths, negative descales or huge biases")
            say(f"    {catalog.build_line(kernel.spec)}")


def _check_kernel(installed: Catalog, kernel: Kernel, say: Say) -> bool:
    """Its pack comes first and all its rivals are hidden, so that no other kernel can answer for it."""
    own = installed.pack_of(kernel)
    packs = [own, *(pack for pack in installed.packs if pack is not own)]
    alone = [tuple(k for k in pack.kernels if k is kernel or k.spec.kind != kernel.spec.kind) for pack in packs]
    name = _name(kernel) + ("" if own is installed.packs[-1] else f", in {own.folder}")
    cache.forget(Catalog(tuple(replace(pack, kernels=kept) for pack, kept in zip(packs, alone, strict=True))))
    try:
        error, allowed = trials.measure(kernel)
        was_launched = any(each is kernel for each in cache.planned_kernels())
    except FmhaError as failure:
        say(f"FAILED: {name}: {failure}")
        return False
    finally:
        cache.forget()
    if not was_launched:
        say(f"unused: {name}: calls go to a kernel of another kind")
        return True
    say(f"{'ok' if error <= allowed else 'FAILED'}: {name}: error {error:.1e}, at most {allowed:.1e}")
    return error <= allowed


def _name(kernel: Kernel) -> str:
    spec = kernel.spec
    dtypes = spec.dtype if spec.kv_dtype == spec.dtype else f"{spec.dtype} over {spec.kv_dtype}"
    extras = (["general"] if spec.general else ["softcap"] * spec.biased) + ["sparse"] * spec.sparse
    extras += [spec.variant] if spec.variant else []
    return ", ".join([spec.kind, spec.arch, dtypes, f"head dim {spec.head_dim}/{spec.value_dim}", *extras])
