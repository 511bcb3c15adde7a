"""The parameters of the backward kernels."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Float32, Int32

from build_kernels.attention.backward.workspace import Batch, Workspace
from build_kernels.attention.masks import Window
from build_kernels.attention.results import Sinks
from build_kernels.attention.scores import Scoring
from build_kernels.device.memory import Table
from build_kernels.device.tracing import Pointer


@dataclass(frozen=True)
class Shape:
    """What `prepare` and the passes both know of a call."""

    batch: Batch
    window: Window
    workspace: Workspace
    sinks: Sinks
    heads: Int32
    kv_heads: Int32
    head_dim: Int32
    value_dim: Int32


@dataclass(frozen=True)
class Order:
    counter: Pointer
    """Of this launch's tickets."""
    section_tiles: Int32
    shares: Int32
    """Among how many blocks the query heads of one tile of keys are shared out. Each gives a dK and a dV of its own."""
    query_cuts: Int32
    """Into how many runs each share's queries are cut. Each of those gives its own too."""
    most_awaited: Int32
    """How many earlier additions to dQ a block waits for: the first, or all if the sum must be reproducible."""
    chain_bits: Int32
    """Tiles of keys take turns among two to this power sums of dQ, so that few queries make no one long queue."""


@dataclass(frozen=True)
class PassArguments:
    """A kernel adds `q`, `k`, `v` and `dout`, in the form that it reads, and an `Array` for each gradient it gives."""

    shape: Shape
    scoring: Scoring
    exponent_scale: Float32
    """`scale` times log2(e)."""
    order: Order
    dsinks: Table
    has_junk: Int32
    """Whether there may be rows past a sequence's length, where TMA would not give zeros."""
