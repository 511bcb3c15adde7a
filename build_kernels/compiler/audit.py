"""Checks a cubin against its manifest entry and its PTX, for what the tracer or the assembler changed in silence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from build_kernels.compiler import cubin
from fmha_runtime.packs.cards import RESERVED_BYTES, TARGETS
from fmha_runtime.packs.manifest import Kernel


@dataclass(frozen=True)
class Finding:
    name: str
    detail: str

    def __str__(self) -> str:
        return f"{self.name}: {self.detail}"


def audit(kernel: Kernel, image: bytes, ptx: str) -> list[Finding]:
    """All that is wrong with a compiled kernel."""
    try:
        contents = cubin.read(image, kernel.symbol)
    except ValueError as error:
        return [Finding("symbol", str(error))]
    sizes = tuple(parameter.size for parameter in kernel.parameters)
    shared = max(contents.static_shared_bytes, RESERVED_BYTES) + kernel.shared_bytes  # a cubin may count it as static
    room = TARGETS[kernel.spec.arch].shared_bytes + RESERVED_BYTES
    findings = []
    if contents.parameter_sizes != sizes:
        detail = f"the cubin takes parameters of {contents.parameter_sizes} bytes, the manifest lists {sizes}"
        findings.append(Finding("parameters", f"{detail}; the tracer drops unused ones and merges equal ones"))
    if contents.threads not in (None, kernel.threads):
        findings.append(Finding("threads", f"the cubin needs {contents.threads}, the manifest says {kernel.threads}"))
    if shared > room:
        findings.append(Finding("shared-memory", f"{shared} bytes with the static part, and {room} fit"))
    if contents.illegal_copies:
        findings.append(Finding("illegal-copy", "a cp.async has a cache policy, and a uniform part in its target"))
    return findings + _slowdowns(contents, ptx)


def against_tuning(kernel: Kernel, tuning: Any) -> list[Finding]:
    """A tuning's estimate of shared memory chooses defaults and refuses requests, so it must not be too low."""
    if not hasattr(tuning, "shared_bytes"):  # a kernel with nothing to tune
        return []
    estimate = tuning.shared_bytes(kernel.spec)
    if kernel.shared_bytes <= estimate:
        return []
    return [Finding("shared-estimate", f"the kernel takes {kernel.shared_bytes} bytes, its tuning counts {estimate}")]


def _slowdowns(contents: cubin.Contents, ptx: str) -> list[Finding]:
    wgmmas, groups, waits = (ptx.count(f"wgmma.{name}") for name in ("mma_async", "commit_group", "wait_group"))
    findings = []
    if contents.stack_bytes:
        findings.append(Finding("spills", f"{contents.stack_bytes} bytes of stack for each thread"))
    if wgmmas > groups and not contents.chained_wgmmas:  # the assembler serialises all of a kernel's wgmma or none
        findings.append(Finding("serialised-wgmma", "each wgmma waits for the one before"))
    elif wgmmas == contents.wgmmas and contents.wgmma_waits > waits:  # equal unless the assembler unrolled a loop
        detail = f"{contents.wgmma_waits} waits for wgmma where the PTX has {waits}"
        findings.append(Finding("injected-wait", f"{detail}; registers are touched while a wgmma owns them"))
    if "setmaxnreg" in ptx and not contents.register_handovers:
        findings.append(Finding("dropped-setmaxnreg", f"every warp has {contents.registers} registers"))
    return findings
