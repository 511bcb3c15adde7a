"""The manifest: all that the build stage tells the runtime about a pack of cubins."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

FORMAT = 1
"""Version of the manifest's JSON."""

CONVENTION = 1
"""Version of what the kernels' parameters mean."""


@dataclass(frozen=True)
class Spec:
    """What a kernel is compiled for. Everything else about a call is a run-time value."""

    kind: str
    """`forward`, `decode`, `combine`, ...: names the kernel's source and its parameters."""
    arch: str
    dtype: str
    """Of the queries."""
    kv_dtype: str
    head_dim: int
    value_dim: int
    biased: bool = False
    """Scores are transformed before the softmax: softcap, ALiBi, or a scale that is not positive."""
    variant: str | None = None


@dataclass(frozen=True)
class Parameter:
    """One kernel parameter. A tensor map also has `axes`, `box` and `swizzle`."""

    name: str
    kind: Literal["tensor_map", "pointer", "int32", "int64", "float32"]
    size: int
    axes: tuple[str, ...] = ()
    """Innermost first, from `dim`, `head`, `row` and `batch`."""
    box: tuple[int, ...] = ()
    """The most elements that one copy moves along each axis."""
    swizzle: int = 0
    """Bytes."""


@dataclass(frozen=True)
class Kernel:
    """One cubin and how to launch it."""

    spec: Spec
    symbol: str
    file: str
    size: int
    sha256: str
    threads: int
    cluster: int
    shared_bytes: int
    tile_q: int
    tile_k: int
    parameters: tuple[Parameter, ...]
    waits_for_predecessor: bool
    """The kernel touches global memory only after `griddepcontrol.wait`, so its launch may overlap the one before."""
