"""Tiles, stages and registers for each kernel, and which kernels can be built. Imports no DSL."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fmha_runtime.manifest import Spec
from fmha_runtime.problem import ITEM_BYTES

FP8 = "float8_e4m3fn"
HALVES = ("bfloat16", "float16")
SHARED_BYTES = 227 * 1024
MLA = (576, 512)
PAIRED, OVERLAPPED, EAGER = ORDERS = "paired", "overlapped", "eager"


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def tile_bytes(rows: int, columns: int, dtype: str) -> int:
    """In shared memory, rows are padded to whole 128-byte lines."""
    return rows * -(-columns * ITEM_BYTES[dtype] // 128) * 128


@dataclass(frozen=True)
class ForwardTypes:
    weights: str
    """Of the second product's operands. An fp8 V is widened: Hopper's fp8 accumulator drifts over long rows."""
    out: str


def forward_types(spec: Spec) -> ForwardTypes:
    return ForwardTypes(
        "float16" if spec.kv_dtype == FP8 else spec.dtype, "bfloat16" if spec.dtype == FP8 else spec.dtype
    )


@dataclass(frozen=True)
class NoTuning:
    def check(self, spec: Spec) -> None:
        require(spec.dtype in HALVES, f"{spec.kind} writes bfloat16 or float16")


@dataclass(frozen=True)
class ForwardTuning:
    tile_q: int
    tile_k: int
    stages: int = 2
    """Of K, and of V."""
    q_stages: int = 1
    wide_stages: int = 2
    """Of each widened copy of an fp8 cache."""
    q_in_registers: bool = False
    order: str = PAIRED
    turns: bool = True
    mode: int = 0
    helper_registers: int = 40

    def slices(self, spec: Spec) -> int:
        """Warpgroups that share a row's output, since one holds at most 256 columns."""
        return 2 if spec.value_dim > 256 else 1

    def shared_bytes(self, spec: Spec) -> int:
        keys, values = (self.tile_k, spec.head_dim), (self.tile_k, spec.value_dim)
        total = 1024 + self.q_stages * tile_bytes(self.tile_q, spec.head_dim, spec.dtype)
        total += self.stages * tile_bytes(*keys, spec.kv_dtype)
        total += self.stages * tile_bytes(*values, spec.kv_dtype) * (self.slices(spec) == 1)
        total += self.wide_stages * tile_bytes(*keys, spec.dtype) * (spec.kv_dtype != spec.dtype)
        return total + self.wide_stages * tile_bytes(*values, "float16") * (spec.kv_dtype == FP8)

    def check(self, spec: Spec) -> None:
        require(spec.dtype in (*HALVES, FP8), "queries are bfloat16, float16 or float8_e4m3fn")
        require(spec.kv_dtype in (spec.dtype, FP8), "keys and values have the queries' type, or are float8_e4m3fn")
        dims, step = (spec.head_dim, spec.value_dim), 64 if spec.kv_dtype == FP8 else 16
        if dims == MLA:
            require(spec.kind == "decode" and spec.kv_dtype != FP8, "head dims 576/512 are for 16-bit decode")
        else:
            require(all(0 < d <= 256 and d % step == 0 for d in dims), f"head dims are multiples of {step} up to 256")
        groups = self.tile_q // 64 * self.slices(spec)
        require(self.tile_q % 64 == 0 and 1 <= groups <= 4, "tile_q is 64, 128, 192 or 256")
        step = 32 if spec.kv_dtype == FP8 and any(d % 128 for d in dims) else 16
        require(0 < self.tile_k <= 256 and self.tile_k % step == 0, f"tile_k is a multiple of {step} up to 256")
        require(2 <= self.stages <= 8, "stages is 2 to 8")
        require(1 <= self.q_stages <= 2 and 1 <= self.wide_stages <= 4, "q_stages is 1 or 2, and wide_stages 1 to 4")
        require(self.helper_registers in range(24, 73, 8), "helper_registers is a multiple of 8 from 24 to 72")
        needed = self.shared_bytes(spec)
        require(needed <= SHARED_BYTES, f"the tiles take {needed} bytes of shared memory, and there are {SHARED_BYTES}")
        held = self.tile_k * 3 // 4 + spec.value_dim // self.slices(spec) // 2
        held += self.q_in_registers * spec.head_dim * ITEM_BYTES[spec.dtype] // 8
        budget = min(512 // (groups + 1 + (spec.kv_dtype == FP8)) // 8 * 8 * (groups + 1 + (spec.kv_dtype == FP8)), 512)
        budget = min((budget - self.helper_registers * (1 + (spec.kv_dtype == FP8))) // groups, 248) - 16
        require(held <= budget, f"the tiles take {held} registers in each thread, and there are {budget}")


def _hopper_forward(spec: Spec) -> ForwardTuning:
    dim = max(spec.head_dim, spec.value_dim)
    if spec.kv_dtype == FP8:
        tile_k = (128 if dim <= 128 else 64) // (1 + (spec.dtype != FP8 and dim > 64))
        if spec.variant:
            return ForwardTuning(128, tile_k, helper_registers=40)
        return ForwardTuning(128, tile_k, q_stages=1 + (dim <= 128), order=OVERLAPPED, helper_registers=32)
    if spec.variant:  # leaves registers for the variant's own work
        return ForwardTuning(128, 128 if dim <= 128 else 64, q_stages=1 + (dim <= 128), helper_registers=56)
    if dim <= 64:
        return ForwardTuning(192, 128, stages=3, q_stages=2, helper_registers=32)
    if spec.value_dim <= 128 and spec.head_dim <= 192:
        return ForwardTuning(128, 128, q_stages=1 + (dim <= 128), order=OVERLAPPED)
    return ForwardTuning(128, 80)


def _hopper_decode(spec: Spec) -> ForwardTuning:
    """As many bytes in flight as fit."""
    dim = max(spec.head_dim, spec.value_dim)
    tuning = ForwardTuning(64, 128 if dim <= 128 else 64, q_stages=1 + (dim <= 128), wide_stages=1 + (dim <= 64))
    tuning = replace(tuning, order=EAGER if tuning.slices(spec) > 1 else PAIRED)
    deepest = (replace(tuning, stages=stages) for stages in range(6, 2, -1))
    return next((deep for deep in deepest if deep.shared_bytes(spec) <= SHARED_BYTES), tuning)


def _blackwell_forward(spec: Spec) -> Any:
    from build_kernels.blackwell.tuning import default  # which builds on this module

    return default(spec)


def _hopper_backward(spec: Spec) -> Any:
    from build_kernels.hopper.backward_tuning import default  # which builds on this module

    return default(spec)


@dataclass(frozen=True)
class Source:
    module: str
    """Defines `Kernel`."""
    default: Callable[[Spec], Any]


@dataclass(frozen=True)
class Kind:
    sources: Mapping[str, Source]
    """By architecture."""
    companions: tuple[str, ...] = ()
    """Kinds that are built along with this one."""
    takes_variants: bool = False
    """Its kernel's `run` has a second parameter, a `Custom`."""

    @property
    def modules(self) -> dict[str, str]:
        return {arch: source.module for arch, source in self.sources.items()}


def _everywhere(module: str) -> Kind:
    return Kind(dict.fromkeys(("sm_90a", "sm_100f"), Source(module, lambda _: NoTuning())))


KINDS = {
    "forward": Kind(
        {
            "sm_90a": Source("build_kernels.hopper.forward", _hopper_forward),
            "sm_100f": Source("build_kernels.blackwell.forward", _blackwell_forward),
        },
        takes_variants=True,
    ),
    "decode": Kind({"sm_90a": Source("build_kernels.hopper.forward", _hopper_decode)}, takes_variants=True),
    **dict.fromkeys(
        ("backward", "backward_dq", "backward_dv"),
        Kind({"sm_90a": Source("build_kernels.hopper.backward", _hopper_backward)}),
    ),
    "backward_prepare": Kind({"sm_90a": Source("build_kernels.device.backward.prepare", lambda _: NoTuning())}),
    "combine": _everywhere("build_kernels.device.combine"),
    "merge": _everywhere("build_kernels.device.merge"),
}


def tuning_for(spec: Spec, overrides: Mapping[str, Any]) -> Any:
    """The tuning of a kernel, a frozen dataclass. Raises ValueError if the kernel cannot be built."""
    require(spec.kind in KINDS, f"there is no kind {spec.kind!r}")
    require(spec.arch in KINDS[spec.kind].sources, f"there is no {spec.kind} kernel for {spec.arch}")
    require(not spec.variant or KINDS[spec.kind].takes_variants, f"a {spec.kind} kernel takes no variant")
    require(spec.dtype in ITEM_BYTES and spec.kv_dtype in ITEM_BYTES, "the dtype is unknown")
    tuning = replace(KINDS[spec.kind].sources[spec.arch].default(spec), **overrides)
    tuning.check(spec)
    return tuning
