"""The two routes by which a group's weights, P, get from its softmax threads to the tensor cores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass import Float32, Int32

from build_kernels.blackwell.pipelines import End, Mma, Pipeline, Pipelines, Threads
from build_kernels.blackwell.tensor_memory import Region
from build_kernels.device.arithmetic import pack, product
from build_kernels.device.memory import store
from build_kernels.device.pipeline import Stage
from build_kernels.device.shared import Tile
from build_kernels.device.tracing import Registers, Value, ptx
from fmha_runtime.dtypes import FP8

FP8_GAIN = 256.0
"""fp8 weights are at most one before this, and e4m3 reaches 448, so small ones keep their precision."""

SLACK = 8.0
"""16-bit weights may reach two to this power before a row is rescaled."""


def _rounded(row: Sequence[Float32], dtype: str) -> list[Int32]:
    if dtype != FP8:
        return pack(row, dtype)
    convert, row = "cvt.rn.satfinite.e4m3x2.f32", [product(weight, FP8_GAIN) for weight in row]
    text = f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}}; }}"
    return [ptx(text, *row[i : i + 4], out=Int32, pure=True) for i in range(0, len(row), 4)]


def word_address(tile: Tile, row: Value, word: int) -> Value:
    """Where a word of a row goes. A load from tensor memory gives thread `t` row `t`, in the order of its columns."""
    return tile.chunk(row, word // 4 % 8, word // 32) + word % 4 * 4


def store_row(tile: Tile, row: Value, words: Sequence[Int32], first: int = 0) -> None:
    for i in range(0, len(words), 4):
        store(word_address(tile, row, first + i), words[i : i + 4])


@dataclass(frozen=True)
class Route:
    pipeline: Pipeline
    tile: Tile
    in_shared_memory: bool

    @classmethod
    def of(cls, pipeline: Pipelines, tile: Tile, groups: int) -> Route:
        """Weights in tensor memory overwrite their scores, and so hold up the next ones.

        That suits two groups, which take turns anyway. A lone group needs its next scores made under its softmax.
        """
        if groups == 1:
            return cls(pipeline(Threads(), Mma(), tile.bytes), tile, in_shared_memory=True)
        return cls(pipeline(Threads(in_tensor_memory=True), Mma(), copies=groups), tile, in_shared_memory=False)

    @property
    def slack(self) -> float:
        return 0.0 if self.tile.dtype == FP8 else SLACK

    @property
    def gain(self) -> float:
        return FP8_GAIN if self.tile.dtype == FP8 else 1.0

    def operand(self, stage: Stage, scores: Region) -> Tile | Region:
        return self.tile.at(stage.address) if self.in_shared_memory else scores

    def put(
        self, end: End, weights: Sequence[Float32], scores: Region, row: Int32, drop: Callable[[Registers], None]
    ) -> None:
        """Hands over one thread's row, once `drop` has seen it."""
        rounded = Registers(len(words := _rounded(weights, self.tile.dtype)), Int32)
        rounded.assign(words)
        drop(rounded)
        words = list(rounded)
        with end.stage() as stage:
            if self.in_shared_memory:
                store_row(self.tile.at(stage.address), row, words)
            else:
                scores.store(words)
