"""An additive bias, and its gradient."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from cutlass import Boolean, Float32, Int32, Int64

from build_kernels.attention.scores import Change, Held, Locate, Patch
from build_kernels.device.arithmetic import fma, unpack
from build_kernels.device.fragments import WARP_ROWS, load_matrices
from build_kernels.device.memory import Array, load, load_half, store_half
from build_kernels.device.shared import SharedMemory
from build_kernels.device.threads import WARP, address_from_lane, lane_index, sync_warp, thread_index
from build_kernels.device.tracing import Pointer, Value, afresh, clamp, either, minimum, ptx, when, where

_CHUNK_KEYS = 8


@dataclass(frozen=True)
class Matrix:
    """A number for each sequence, query, head and key: a float32, or one of the kernel's 16-bit type.

    The strides of queries and keys fit in 32 bits.
    """

    rows: Array
    key_stride: Int64
    queries: Int32
    keys: Int32
    item_bytes: Int32

    @property
    def is_given(self) -> Boolean:
        return self.rows.address != 0

    def addresses(self, held: Held, patch: Patch) -> Callable[[int, int], Pointer]:
        """Of each of a thread's scores. Those past an end get the last's."""
        sides = (self.queries, self.rows.row_stride), (self.keys, self.key_stride)
        (rows, row_stride), (columns, column_stride) = reversed(sides) if held.holds_keys else sides

        def step(start: Pointer, index: Int32, stride: Int64) -> Pointer:
            return ptx(
                "{ .reg .b64 far; mul.wide.u32 far, $1, $2; add.u64 $0, far, $3; }",
                index,
                Int32(stride),
                start,
                out=Int64,
            )

        heads = (self.rows.at(patch.sequence, Int32(0), head) for head in patch.heads)
        starts = [step(start, minimum(row, rows - 1), row_stride) for start, row in zip(heads, patch.rows, strict=True)]
        position = held.position(patch)
        column = cache(lambda i: minimum(position(i), columns - 1))
        return lambda r, i: step(starts[r], column(i), column_stride)

    def by_width(self, wide: Callable[[], None], narrow: Callable[[], None]) -> None:
        either(self.item_bytes == 4, wide, narrow)


class Staging:
    """Room for each warp's part of one tile of the bias."""

    def __init__(self, memory: SharedMemory, warps: int, tile: int) -> None:
        self._memory, self._warp_bytes = memory, 2 * WARP_ROWS * tile
        self._offset = memory.reserve(warps * self._warp_bytes)

    def of_warp(self, group: Int32) -> Int32:
        return self._memory.address(self._offset + (4 * group + (thread_index() >> 5 & 3)) * self._warp_bytes)


class AddBias(Change):
    """Multiplies scores by what is `left_of` their scale, and adds the bias.

    Aligned 16-bit rows pass through `staging`. Any others are read one number at a time.
    """

    def __init__(
        self, held: Held, bias: Matrix, dtype: str, left_of: Callable[[Float32], Float32], staging: Int32 | None
    ) -> None:
        super().__init__(held)
        self._bias, self._dtype, self._left_of = bias, dtype, left_of
        self._stage = None if staging is None else _Stage(held, bias, staging)

    def request(self, locate: Locate) -> None:
        if self._stage:
            with when(self._stage.is_used):
                self._stage.request(locate())

    def apply(self, locate: Locate) -> None:
        def add(read: Callable[[int, int], Float32]) -> None:
            factor = self._left_of(locate().scale)
            self.held.map(lambda r, i, score: fma(score, factor, read(r, i)))

        def singly(load_one: Callable[[Pointer], Float32]) -> None:
            address = self._bias.addresses(self.held, locate())
            add(lambda r, i: load_one(address(r, i)))

        def directly() -> None:
            with when(self._bias.is_given, rare=True):
                wide, narrow = partial(load, kind=Float32), partial(load_half, dtype=self._dtype)
                self._bias.by_width(partial(singly, wide), partial(singly, narrow))

        if stage := self._stage:
            either(stage.is_used, lambda: add(stage.reader(self._dtype)), directly)
        else:
            directly()


class _Stage:
    """One warp's part of a tile of the bias, in shared memory: a line for each query, in chunks of eight keys.

    `ldmatrix` then gives each lane its own numbers, transposed if it holds keys. Lines are cut into swizzled panels.
    """

    def __init__(self, held: Held, bias: Matrix, address: Int32) -> None:
        self._held, self._bias, self._address = held, bias, address
        self._lines, keys = (held.tile, WARP_ROWS) if held.holds_keys else (WARP_ROWS, held.tile)
        self._chunks = keys // _CHUNK_KEYS
        self._panel_chunks = min(self._chunks, 8)

    @property
    def is_used(self) -> Boolean:
        bias, rows = self._bias, self._bias.rows
        is_aligned = (rows.address | rows.batch_stride | rows.row_stride | rows.head_stride) & 15 == 0
        return bias.is_given & is_aligned & (bias.key_stride == 2) & (bias.item_bytes == 2)

    def request(self, patch: Patch) -> None:
        bias, across, lane = self._bias, self._panel_chunks, afresh(lane_index())
        own_line, own_chunk, down = lane >> (across.bit_length() - 1), lane & (across - 1), WARP // across
        first_key = patch.rows[0] - (lane >> 2) if self._held.holds_keys else patch.first_column
        key = first_key + _CHUNK_KEYS * own_chunk
        for line in range(0, self._lines, down):
            start = self._start(patch, line, own_line) + Int64(2 * key)
            for chunk in range(0, self._chunks, across):
                size = 2 * clamp(bias.keys - key - _CHUNK_KEYS * chunk, 0, _CHUNK_KEYS)
                text = f"cp.async.cg.shared.global.L2::128B [$0], [$1+{16 * chunk}], 16, $2;"
                ptx(text, self._place(line, own_line, chunk, own_chunk), start, size)

    def reader(self, dtype: str) -> Callable[[int, int], Float32]:
        """Waits for the copies. Numbers are read when first asked for."""
        ptx("cp.async.wait_all;")
        sync_warp()
        lane = afresh(lane_index())
        row, row_half, column_half = lane & 7, lane >> 3 & 1, lane >> 4
        squares: list[list[Float32]] = []

        def read(r: int, i: int) -> Float32:
            while (square := len(squares)) <= i // 4:
                if self._held.holds_keys:
                    place = self._place(16 * square, 8 * column_half + row, 0, row_half)
                else:
                    place = self._place(0, 8 * row_half + row, 2 * square, column_half)
                squares.append(unpack(load_matrices(place, transposed=self._held.holds_keys), dtype))
            return squares[i // 4][2 * (i & 2) + 2 * r + i % 2]

        return read

    def _start(self, patch: Patch, line: int, own_line: Int32) -> Pointer:
        """Of a line's query. If rows are queries, a lane that holds that row knows it."""

        def at(query: Int32, head: Int32) -> Pointer:
            return self._bias.rows.at(patch.sequence, minimum(query, self._bias.queries - 1), head)

        if self._held.holds_keys:
            return at(patch.first_column + own_line + line, patch.heads[0])
        return address_from_lane(at(patch.rows[line // 8], patch.heads[line // 8]), 4 * (own_line + line % 8))

    def _place(self, line: int, own_line: Int32, chunk: int, own_chunk: Int32) -> Int32:
        """Each index has a constant part and a lane's own, which share no bit."""
        across = self._panel_chunks

        def swizzle(index: Value) -> Value:
            return (index * across >> 3) & (across - 1)

        own = 16 * (own_line * across + (own_chunk ^ swizzle(own_line)))
        lines = chunk // across * self._lines + line
        return self._address + (own ^ 16 * (chunk % across ^ swizzle(line))) + 16 * across * lines


def write_gradient(dbias: Matrix, held: Held, patch: Patch, dtype: str) -> None:
    """A 16-bit gradient is stored. A float32 one, which may be broadcast, is added to: past an end, with zeros."""
    assert held.gradient
    gradient = held.gradient

    def add() -> None:
        address, text = dbias.addresses(held, patch), "red.relaxed.gpu.global.add.f32 [$0], $1;"
        held.each(lambda r, i, value: ptx(text, address(r, i), value), gradient.read())

    def store() -> None:
        address, query = dbias.addresses(held, patch), held.position(patch)
        ends = [where(key < dbias.keys, dbias.queries, 0) for key in patch.rows]
        held.each(lambda r, i, value: store_half(address(r, i), value, dtype, query(i) < ends[r]), gradient.read())

    dbias.by_width(add, store)
