"""A warpgroup that turns tiles of fp8 into tiles of a 16-bit type, exactly, on their way to the tensor cores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from cutlass import Int32

from build_kernels.device.memory import load_words, store
from build_kernels.device.pipeline import Cursor, Ring
from build_kernels.device.shared import SharedMemory, Tile, publish_to_async_units
from build_kernels.device.threads import WARP, WARPGROUP, sync_warp, thread_index
from build_kernels.device.tracing import ptx
from build_kernels.feeds.cache import CacheLoader


class Widener:
    def __init__(self, memory: SharedMemory, source: CacheLoader, dtype: str, stages: int, readers: int) -> None:
        self._source = source
        self.tile = replace(source.tile, dtype=dtype)
        self.ring = Ring(memory, stages, self.tile.bytes, readers=readers, writers=WARPGROUP // WARP)

    def stepper(self, registers: int) -> Callable[[], None]:
        """A function that passes on one tile each time it is called. More `registers` keep more loads in flight."""
        reader, writer = Cursor(self._source.ring), Cursor(self.ring)

        def step() -> None:
            narrow, wide = reader.next_full(), writer.next_free()
            _widen_tile(self._source.tile.at(narrow.address), self.tile.at(wide.address), 4 if registers >= 40 else 2)
            publish_to_async_units()
            sync_warp()
            wide.full.arrive()
            narrow.free.arrive()

        return step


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
