"""Shared memory: its budget, and the one tile layout that TMA and the tensor cores agree on."""

from __future__ import annotations

from dataclasses import dataclass, replace

from cutlass import Int8, Int32, cute

from build_kernels.device.memory import store
from build_kernels.device.threads import WARP, lane_index, sync_block, thread_index
from build_kernels.device.tracing import Value, ceil_div, loop, ptx, when
from fmha_runtime.dtypes import ITEM_BYTES

LINE = 128
"""Bytes in one swizzled line."""

TILE_ALIGNMENT = 8 * LINE

START = 1024
"""Where a block's shared memory starts, after the system's part, unless it is in a cluster."""


def publish_to_async_units(only_if: Value = None) -> None:
    """Makes the writes to shared memory that this thread has made, or waited for, visible to TMA and tensor cores."""
    ptx("fence.proxy.async.shared::cta;", only_if=only_if)


@dataclass(frozen=True)
class Tile:
    """A matrix cut into panels one line wide. In a line, 16-byte chunk `c` of row `r` sits at `c ^ (r % 8)`."""

    rows: int
    columns: int
    dtype: str
    address: Value = None

    @property
    def panel_columns(self) -> int:
        return LINE // ITEM_BYTES[self.dtype]

    @property
    def panels(self) -> int:
        return int(ceil_div(self.columns, self.panel_columns))

    @property
    def panel_bytes(self) -> int:
        return self.rows * LINE

    @property
    def bytes(self) -> int:
        return self.panels * self.panel_bytes

    def at(self, address: Int32) -> Tile:
        return replace(self, address=address)

    def part(self, first_column: Value, columns: int) -> Tile:
        """It starts with a panel."""
        return replace(self, columns=columns, address=self.line(0, first_column // self.panel_columns))

    def line(self, row: Value, panel: Value = 0) -> Int32:
        return self.address + (panel * self.panel_bytes + row * LINE)

    def chunk(self, row: Value, chunk: Value, panel: Value = 0) -> Int32:
        return self.line(row, panel) + ((chunk ^ (row & 7)) << 4)

    def clear_from(self, row: Int32) -> None:
        """One warp zeroes this row and all after it."""
        for offset in loop(row * LINE + 16 * lane_index(), self.panel_bytes, 16 * WARP):
            for panel in range(self.panels):
                store(self.line(0, panel) + offset, [0] * 4)


class SharedMemory:
    """Hands out offsets before tracing. Barriers and other small things share the first kilobyte."""

    def __init__(self, *, constant_start: bool = False) -> None:
        self.bytes, self._constant_start = TILE_ALIGNMENT, constant_start
        self._small_bytes = 0
        self._barriers: list[tuple[int, int]] = []

    def reserve(self, size: int) -> int:
        """Space aligned for a tile or, if it fits among the small things, to 16 bytes."""
        if self._small_bytes + size <= TILE_ALIGNMENT:
            offset = self._small_bytes
            self._small_bytes += size + -size % 16
        else:
            offset = self.bytes
            self.bytes += size + -size % TILE_ALIGNMENT
        return offset

    def address(self, offset: Value) -> Int32:
        """Without a `constant_start`, the assembler reads the block's rank in its cluster anew in every loop.

        The constant is hidden from the compiler, which would fold it into addresses that then take more registers.
        """
        return (ptx(f"mov.b32 $0, {START};", out=Int32, pure=True) if self._constant_start else _symbol()) + offset

    def barriers(self, count: int, arrivals: int) -> int:
        first = self.reserve(8 * count)
        self._barriers += [(first + 8 * i, arrivals) for i in range(count)]
        return first

    def initialise(self) -> None:
        """Every thread calls this before it uses a barrier."""
        with when(thread_index() == 0):
            for offset, arrivals in self._barriers:
                ptx("mbarrier.init.shared::cta.b64 [$0], $1;", _symbol() + offset, arrivals)
            ptx("fence.mbarrier_init.release.cluster;")
        sync_block()


def _symbol() -> Int32:
    return cute.arch.get_dyn_smem(Int8, alignment=TILE_ALIGNMENT).toint()
