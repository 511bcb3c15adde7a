"""A warpgroup that passes tiles of fp8 on in a form which the tensor cores take: widened, exactly, or transposed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from cutlass import Int32

from build_kernels.device.fragments import load_matrices, store_matrices
from build_kernels.device.memory import load_words, store
from build_kernels.device.pipeline import Cursor, Ring
from build_kernels.device.shared import LINE, SharedMemory, Tile, publish_to_async_units
from build_kernels.device.threads import WARP, WARPGROUP, lane_index, sync_warp, thread_index
from build_kernels.device.tracing import Value, loop, ptx, where
from build_kernels.feeds.cache import CacheLoader
from fmha_runtime.dtypes import FP8


class Converter:
    """To a 16-bit `dtype` it widens. A product in fp8 cannot sum down a tile's columns, so to that it transposes."""

    def __init__(self, memory: SharedMemory, source: CacheLoader, dtype: str, stages: int, readers: int) -> None:
        self._source, self._convert = source, _transpose_tile if dtype == FP8 else _widen_tile
        self.tile = (
            Tile(source.tile.columns, source.tile.rows, FP8) if dtype == FP8 else replace(source.tile, dtype=dtype)
        )
        self.ring = Ring(memory, stages, self.tile.bytes, readers=readers, writers=WARPGROUP // WARP)

    def stepper(self, registers: int) -> Callable[[], None]:
        """A function that passes on one tile each time it is called. More `registers` keep more loads in flight."""
        reader, writer = Cursor(self._source.ring), Cursor(self.ring)

        def step() -> None:
            old, new = reader.next_full(), writer.next_free()
            self._convert(self._source.tile.at(old.address), self.tile.at(new.address), 4 if registers >= 40 else 2)
            publish_to_async_units()
            sync_warp()
            new.full.arrive()
            old.free.arrive()

        return step


def _transpose_tile(values: Tile, turned: Tile, batch: int) -> None:
    """A warp moves 32 keys by 16 columns at a time. Each 16 keys come out in the order of `Fragment.write`.

    A lane reads pairs of columns, and sorts their bytes into two rows. Half the lanes take the odd column first, so
    that the rows of one store lie in different banks.
    """
    lane, warp = lane_index(), thread_index() >> 5 & 3
    first_bytes = where(lane < 16, 0x6420, 0x7531)
    row = 16 * warp + 2 * (lane & 7) + ((lane >> 2 ^ lane >> 3) & 1)
    sources, targets = values.chunk(lane, warp), turned.chunk(row, lane >> 4)

    def address(tile: Tile, first: Int32, row: Value, column: Value) -> Int32:
        return (first ^ (column & LINE - 1)) + (row * LINE + (column >> 7) * tile.panel_bytes)

    columns = range(0, values.columns, 64)
    for key in loop(0, values.rows, WARP):
        for i in range(0, len(columns), batch):
            loaded = {
                c: load_matrices(address(values, sources, key, c), transposed=True) for c in columns[i : i + batch]
            }
            for column, words in loaded.items():
                rows = [
                    ptx("prmt.b32 $0, $1, $2, $3;", *words[half : half + 2], picked, out=Int32, pure=True)
                    for half in (0, 2)
                    for picked in (first_bytes, first_bytes ^ 0x1111)
                ]
                store_matrices(address(turned, targets, column, key), rows)


def _widen_tile(narrow: Tile, wide: Tile, batch: int) -> None:
    """Neighbouring lanes take the same chunk of neighbouring rows, which the swizzle spreads over all banks."""
    chunks = 4 if narrow.columns % narrow.panel_columns else 8
    rows = WARPGROUP // chunks
    row, chunk = thread_index() % rows, thread_index() % WARPGROUP // rows
    moves = []
    for first in range(0, narrow.columns // 16, chunks):
        source = narrow.chunk(row, first % 8 + chunk, first // 8)
        targets = [wide.chunk(row, 2 * (chunk & 3) + half, first // 4 + (chunk >> 2)) for half in (0, 1)]
        moves += [(source + skip, [t + skip for t in targets]) for skip in range(0, narrow.panel_bytes, rows * 128)]
    for i in range(0, len(moves), batch):
        loaded = [(load_words(source, 4), targets) for source, targets in moves[i : i + batch]]
        for words, targets in loaded:
            for half, target in enumerate(targets):
                store(target, [pair for word in words[2 * half : 2 * half + 2] for pair in _widen(word, wide.dtype)])


def _widen(word: Int32, dtype: str) -> list[Int32]:
    convert = "cvt.rn.f16x2.e4m3x2"
    text = f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $2; {convert} $0, low; {convert} $1, high; }}"
    halves = list(ptx(text, word, out=[Int32] * 2, pure=True))
    if dtype == "float16":
        return halves
    return [_as_bfloat16(pair) for pair in halves]


def _as_bfloat16(pair: Int32) -> Int32:
    """These float16 values are normal and their low seven bits are clear, so they need only a wider exponent.

    That would make a NaN finite. But read as bfloat16 it is still one, and the other values still are not.
    """
    moved = (pair >> 3 & 0x0FFF0FFF) | (pair & -0x7FFF8000)
    zero_or_nan = ptx("mul.rn.bf16x2 $0, $1, $2;", pair, 0, out=Int32, pure=True)
    return ptx("fma.rn.bf16x2 $0, $1, $2, $3;", moved, 0x77807780, zero_or_nan, out=Int32, pure=True)  # 2 ** 112
