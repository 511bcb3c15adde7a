"""The workloads of the benchmark suites."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from fmha_runtime.dtypes import FP8, ITEM_BYTES

TOKENS = 32768
WIDTH = 2048


@dataclass(frozen=True)
class Cell:
    """One workload. Prefill and backward have as many queries as keys; decode has one query a sequence."""

    name: str
    lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    phase: Literal["prefill", "decode", "backward"] = "prefill"
    dtype: str = "bfloat16"
    causal: bool = False
    window: int | None = None
    """How many keys a query sees, its own included."""
    sinks: bool = False
    values_in_keys: bool = False
    variant: Literal["bias", "document"] | None = None
    """One of the examples, which must have been built."""
    is_hard: bool = False
    """It is there to show each contender's error, so no finite one is too large."""
    score_offset: float = 0.0
    """That channels shared by all queries and keys add to every score."""
    value_mean: float = 0.0
    modes: tuple[str, ...] = ()
    """Other ways of ours to run the cell, timed beside the default."""
    spaced: bool = False
    """A tiny torch kernel comes before each call, and is timed with it. No call can then overlap the one before."""
    sustained_seconds: float | None = None
    """Run each contender once for this long, in place of short bursts."""

    @property
    def ragged(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def unit(self) -> str:
        return "TB/s" if self.phase == "decode" else "TFLOP/s"

    @property
    def work(self) -> float:
        """Bytes of cache that decode must read, or else floating-point operations on visible keys."""
        if self.phase == "decode":
            width = self.head_dim + (0 if self.values_in_keys else self.value_dim)
            return sum(self.lengths) * self.kv_heads * width * ITEM_BYTES[self.dtype]
        spans = self.documents * len(self.lengths) if self.variant == "document" else self.lengths
        forward = 2 * sum(map(self._pairs, spans)) * self.heads * (self.head_dim + self.value_dim)
        return 2.5 * forward if self.phase == "backward" else forward

    @property
    def documents(self) -> tuple[int, ...]:
        """The lengths of twelve uneven documents that fill a sequence."""
        later = tuple(self.lengths[0] * (1 + i * 5 % 11) // 72 for i in range(11))
        return (self.lengths[0] - sum(later), *later)

    def _pairs(self, length: int) -> float:
        reach = min(self.window or length, length)
        return length * reach - reach**2 / 2 if self.causal else length**2


def _short(length: int) -> str:
    return str(length) if length % 1024 else f"{length // 1024}k"


def _square(dim: int, causal: bool, length: int) -> Cell:
    name = f"d{dim} {'causal' if causal else 'full'} {_short(length)}"
    return Cell(name, (length,) * max(TOKENS // length, 1), WIDTH // dim, WIDTH // dim, dim, dim, causal=causal)


def _grid(dims: tuple[int, ...], lengths: tuple[int, ...] = (1024, 4096, 16384)) -> list[Cell]:
    return [_square(dim, causal, length) for dim in dims for causal in (False, True) for length in lengths]


def _decode(batch: int, keys: int) -> Cell:
    return Cell(f"decode {batch}x{_short(keys)}", (keys,) * batch, 32, 8, 128, 128, "decode", modes=("paged16",))


def _mla(batch: int, keys: int) -> Cell:
    cell = Cell(f"mla {batch}x{_short(keys)}", (keys,) * batch, 16, 1, 576, 512, "decode", values_in_keys=True)
    return replace(cell, modes=("paged16", "paged64"))


FASTER_MODES = ("fp8_weights",)
"""These race the peers. Any other mode has a cost, which is shown against our default."""

_EVEN = [_decode(1, 8192), _decode(1, 131072), _decode(16, 4096), _decode(64, 8192), _decode(256, 1024)]
_PACKED = Cell("32/8 d128 packed", tuple(9000 // rank for rank in range(1, 21)), 32, 8, 128, 128, causal=True)
_WINDOWED = Cell("64/8 d64 window", (8192,) * 4, 64, 8, 64, 64, causal=True, window=128)
_HARD = Cell("", (4096,), 2, 1, 256, 256, dtype=FP8, is_hard=True, modes=FASTER_MODES)
_SKEWED = replace(_decode(1, 1), name="decode skewed", lengths=(65536, *(256 + i * 997 % 3840 for i in range(31))))

SUITES: dict[str, list[Cell]] = {
    "forward": _grid((64, 128, 256)),
    "models": [
        _PACKED,
        replace(_WINDOWED, name="64/8 d64 window sinks", sinks=True),
        Cell("192/128 causal 4k", (4096,) * 8, 16, 16, 192, 128, causal=True),
        Cell("24 d128 full 4429", (4429,) * 4, 24, 24, 128, 128),
    ],
    "fp8": [replace(cell, dtype=FP8, modes=FASTER_MODES) for cell in _grid((128, 256))],
    "fp8-error": [
        replace(_HARD, name="128k keys", lengths=(131072,)),
        *(replace(_HARD, name=f"scores + {offset}", score_offset=offset) for offset in (45, 181)),
        replace(_HARD, name="values + 1", value_mean=1),
        replace(_HARD, name="values + 1, 128k keys", lengths=(131072,), value_mean=1),
    ],
    "decode": [*_EVEN, _SKEWED],
    "spaced": [replace(cell, spaced=True) for cell in _EVEN],
    "mla": [_mla(16, 32768), _mla(128, 4096)],
    "backward": [replace(cell, phase="backward", modes=("deterministic",)) for cell in _grid((64, 128, 256))],
    "paged": [
        replace(_square(dim, True, length), modes=("paged16", "paged256"))
        for dim, length in ((64, 4096), (128, 1024), (128, 4096), (128, 16384), (256, 4096))
    ],
    "invariant": [
        replace(cell, modes=("invariant",))
        for cell in (_PACKED, _decode(1, 8192), _decode(1, 131072), _decode(64, 8192), _SKEWED)
    ],
    "offgrid": [*_grid((128,), (1500, 3000, 50000)), _square(64, True, 3000), _square(256, True, 3000), _WINDOWED],
    "d80": _grid((80,), (4096,)),
    "variants": [
        Cell("bias 4k", (4096,) * 2, 16, 16, 128, 128, variant="bias"),
        Cell("documents causal 16k", (16384,) * 2, 16, 16, 128, 128, causal=True, variant="document"),
    ],
    "sustained": [replace(_square(128, True, 8192), sustained_seconds=3.0)],
}
