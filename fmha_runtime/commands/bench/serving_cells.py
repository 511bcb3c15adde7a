"""The workloads of the `serving` suite: steps of an inference server, causal, over a paged cache."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from fmha_runtime.dtypes import ITEM_BYTES

FP8 = "float8_e4m3fn"
MAX_DECODE_QUERIES = 4


@dataclass(frozen=True)
class ServingCell:
    """One step. Queries and outputs are bfloat16."""

    name: str
    unit: Literal["TB/s", "TFLOP/s"]
    sequences: tuple[tuple[int, int], ...]
    """The queries and the keys of each. The keys include the queries' own."""
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    value_dim: int = 128
    page_size: int = 16
    cache_dtype: str = "bfloat16"
    batch_invariant: bool = False
    is_mla: bool = False
    """The values are the first `value_dim` channels of the keys."""

    @property
    def queries(self) -> tuple[int, ...]:
        return tuple(queries for queries, _ in self.sequences)

    @property
    def keys(self) -> tuple[int, ...]:
        return tuple(keys for _, keys in self.sequences)

    @property
    def pages(self) -> tuple[int, ...]:
        return tuple(-(-keys // self.page_size) for keys in self.keys)

    @property
    def is_decode(self) -> bool:
        """Every sequence has the same few queries."""
        return min(self.queries) == max(self.queries) <= MAX_DECODE_QUERIES

    @property
    def cache_bytes(self) -> int:
        width = self.head_dim + (0 if self.is_mla else self.value_dim)
        return sum(self.keys) * self.kv_heads * width * ITEM_BYTES[self.cache_dtype]

    @property
    def operations(self) -> int:
        """Floating-point operations on visible keys."""
        pairs = sum(queries * keys - queries * (queries - 1) // 2 for queries, keys in self.sequences)
        return 2 * pairs * self.heads * (self.head_dim + self.value_dim)

    @property
    def work(self) -> int:
        return self.cache_bytes if self.unit == "TB/s" else self.operations


def _even(batch: int, keys: int, queries: int = 1) -> tuple[tuple[int, int], ...]:
    return ((queries, keys),) * batch


_MLA = ServingCell("mla", "TB/s", _even(64, 8192), kv_heads=1, head_dim=576, value_dim=512, page_size=64, is_mla=True)

CELLS = (
    ServingCell("decode 1x8k", "TB/s", _even(1, 8192)),
    ServingCell("decode 16x4k", "TB/s", _even(16, 4096)),
    ServingCell("decode 64x8k", "TB/s", _even(64, 8192)),
    ServingCell("decode 256x1k", "TB/s", _even(256, 1024)),
    ServingCell("decode 32x4k 8/1", "TB/s", _even(32, 4096), heads=8, kv_heads=1),
    ServingCell("decode 64x4k page1", "TB/s", _even(64, 4096), page_size=1),
    ServingCell("decode 64x4k q4", "TB/s", _even(64, 4096, queries=4)),
    ServingCell("prefill 8x2k", "TFLOP/s", _even(8, 2048, queries=2048)),
    ServingCell("prefill 8x2k page1", "TFLOP/s", _even(8, 2048, queries=2048), page_size=1),
    ServingCell("prefill 64x200", "TFLOP/s", _even(64, 200, queries=200)),
    ServingCell("prefill 128 on 64k", "TFLOP/s", _even(1, 65536, queries=128)),
    ServingCell("prefill mixed", "TFLOP/s", _even(1, 8192, queries=2048) + _even(63, 4096)),
    ServingCell("fp8 decode 64x8k", "TB/s", _even(64, 8192), cache_dtype=FP8),
    ServingCell("fp8 chunks 4x8k", "TFLOP/s", _even(4, 8192, queries=2048), cache_dtype=FP8),
    ServingCell("invariant 1x32k", "TB/s", _even(1, 32768), batch_invariant=True),
    ServingCell("invariant 8x8k", "TB/s", _even(8, 8192), batch_invariant=True),
    replace(_MLA, name="mla h16", heads=16),
    replace(_MLA, name="mla h128", unit="TFLOP/s", heads=128),
    replace(_MLA, name="mla h128 q2", unit="TFLOP/s", heads=128, sequences=_even(64, 8192, queries=2)),
)
