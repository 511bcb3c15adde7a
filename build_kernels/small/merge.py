"""Merges a caller's partial results. A thread takes eight columns of one row and head, through all the parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, make_dataclass
from typing import Any

from cutlass import Float32, Int32, Int64

from build_kernels.attention.softmax import LOWEST
from build_kernels.device.arithmetic import LN_2, exp, fma, fmax, log2, pack, reciprocal, unpack
from build_kernels.device.memory import Array, load, load_words, store
from build_kernels.device.shared import Tile
from build_kernels.device.threads import block_index, follow_previous_launch, thread_index
from build_kernels.device.tracing import Pointer, Registers, Variable, either, when, where
from build_kernels.limits import NoTuning
from fmha_runtime.packs.manifest import Spec

THREADS = 256
COLUMNS = 8
PARTS = 8

Place = tuple[Int32, Int32, Int32]
"""Batch, row and head."""


class Merger:
    """A running softmax over partial results, whose scores are their log-sum-exps."""

    def __init__(self, columns: int) -> None:
        self._top, self._total, self._values = Variable(LOWEST), Variable(0.0), Registers(columns)
        self._values.assign([0.0] * columns)

    def add(self, lse: Float32, values: Sequence[Float32]) -> None:
        """A part with no keys counts for nothing, whatever its values."""
        top = fmax(self._top.value, lse)
        kept, weight = exp(self._top.value - top), exp(lse - top)
        pairs = zip((value * kept for value in self._values), values, strict=True)
        self._values.assign(where(lse == -math.inf, a, fma(b, weight, a)) for a, b in pairs)
        self._top.value, self._total.value = top, fma(self._total.value, kept, weight)

    def finish(self) -> tuple[list[Float32], Float32]:
        total = self._total.value
        factor = where(total == 0.0, 0.0, reciprocal(total))
        return [value * factor for value in self._values], fma(log2(total), LN_2, self._top.value)


@dataclass(frozen=True)
class State:
    """Attention over some of the keys. Its values are float32, or have the kernel's 16-bit type."""

    out: Array
    lse: Array
    item_bytes: Int32

    def read(self, place: Place, column: Int32, dtype: str) -> list[Float32]:
        address, values = self._address(place, column), Registers(COLUMNS)
        either(
            self.item_bytes == 4,
            lambda: values.assign(load_words(address, 4, Float32) + load_words(address + 16, 4, Float32)),
            lambda: values.assign(unpack(load_words(address, 4), dtype)),
        )
        return list(values)

    def write(self, place: Place, column: Int32, dtype: str, values: list[Float32]) -> None:
        address = self._address(place, column)

        def unrounded() -> None:
            store(address, values[:4])
            store(address + 16, values[4:])

        either(self.item_bytes == 4, unrounded, lambda: store(address, pack(values, dtype)))

    def _address(self, place: Place, column: Int32) -> Pointer:
        return self.out.at(*place) + Int64(column * self.item_bytes)


Parts: Any = make_dataclass("Parts", [(f"part{i}", State) for i in range(PARTS)], frozen=True)


@dataclass(frozen=True)
class MergeArguments:
    parts: Parts
    count: Int32
    """How many of the parts there are."""
    merged: State
    batch: Int32
    rows: Int32
    heads: Int32
    value_dim: Int32


class Kernel:
    Arguments = MergeArguments
    threads, cluster, shared_bytes = THREADS, 1, 0
    tile_q, tile_k = PARTS, COLUMNS

    def __init__(self, spec: Spec, tuning: NoTuning) -> None:
        self.dtype = spec.dtype
        self.tiles: dict[str, Tile] = {}

    def run(self, arguments: MergeArguments) -> None:
        lanes = arguments.value_dim // COLUMNS
        slot, slots = thread_index() // lanes, THREADS // lanes
        vector = block_index() * slots + slot
        token = vector // arguments.heads
        place = token // arguments.rows, token % arguments.rows, vector % arguments.heads
        follow_previous_launch()
        with when((slot < slots) & (place[0] < arguments.batch)):
            self._merge(arguments, place, thread_index() % lanes * COLUMNS)

    def _merge(self, arguments: MergeArguments, place: Place, column: Int32) -> None:
        merger = Merger(COLUMNS)
        for index, field in enumerate(fields(Parts)):
            part = getattr(arguments.parts, field.name)
            with when(index < arguments.count):
                merger.add(load(part.lse.at(*place), Float32), part.read(place, column, self.dtype))
        values, lse = merger.finish()
        arguments.merged.write(place, column, self.dtype, values)
        store(arguments.merged.lse.at(*place), [lse], only_if=column == 0)
