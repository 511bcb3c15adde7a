"""Loads and stores of 32-bit words, and the strided arrays that kernels take as parameters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import Any, TypeVar, get_type_hints

from cutlass import Boolean, Float32, Int32, Int64, Uint32

from build_kernels.device.arithmetic import pack, unpack
from build_kernels.device.threads import elected
from build_kernels.device.tracing import Pointer, Value, Variable, ceil_div, operands, ptx, traced, when

R = TypeVar("R", bound="Record")

EVICT_NORMAL = 0x1000000000000000
EVICT_FIRST = 0x12F0000000000000
"""What `createpolicy.fractional` gives for these priorities."""

_GLOBAL = ContextVar("global", default="global")


@contextmanager
def racing() -> Iterator[None]:
    """The loads traced here may race with the launch before. They leave nothing in L1 for later loads to find."""
    token = _GLOBAL.set("relaxed.gpu.global.L1::no_allocate")
    try:
        yield
    finally:
        _GLOBAL.reset(token)


def _access(address: Value, count: int) -> str:
    return (_GLOBAL.get() if isinstance(address, Int64) else "shared") + (f".v{count}.b32" if count > 1 else ".b32")


def load_words(address: Value, count: int, kind: Any = Int32) -> list[Value]:
    """Reads 1, 2 or 4 words, aligned to their size. The type of the address tells global from shared memory."""
    return list(ptx(f"ld.{_access(address, count)} {operands(0, count)}, [${count}];", address, out=[kind] * count))


def load(address: Value, kind: Any = Int32) -> Value:
    return load_words(address, 1, kind)[0]


def load_if(condition: Boolean, address: Value, otherwise: Value) -> Value:
    result = Variable(otherwise)
    with when(condition):
        result.value = load(address, type(traced(otherwise)))
    return result.value


def store(address: Value, words: Sequence[Value], only_if: Value = None) -> None:
    ptx(f"st.{_access(address, len(words))} [$0], {operands(1, len(words))};", address, *words, only_if=only_if)


def load_half(address: Pointer, dtype: str) -> Float32:
    return unpack([ptx("ld.global.u16 $0, [$1];", address, out=Int32)], dtype)[0]


def store_half(address: Pointer, value: Float32, dtype: str, only_if: Value = None) -> None:
    ptx("st.global.u16 [$0], $1;", address, *pack([value, value], dtype), only_if=only_if)


def copy_chunk(target: Int32, source: Pointer, is_blank: Boolean, policy: Int64) -> None:
    """Starts to copy 16 bytes to shared memory. A blank chunk is filled with zeros, and its source is not read."""
    ptx("cp.async.cg.shared.global.L2::cache_hint.L2::128B [$0], [$1], 16, $2, $3;", target, source, is_blank, policy)


def fetch_add(address: Pointer, amount: Value) -> Int32:
    return ptx("atom.relaxed.gpu.global.add.s32 $0, [$1], $2;", address, amount, out=Int32)


def element(array: Pointer, index: Value, stride: Value = 4) -> Pointer:
    """The address of an element, worked out in 64 bits."""
    return array + Int64(index) * Int64(stride)


@dataclass(frozen=True)
class Record:
    """A dataclass of 32-bit fields that travels through memory. The assembler drops loads of fields left unused."""

    @classmethod
    def size(cls) -> int:
        return 16 * int(ceil_div(len(fields(cls)), 4))

    @classmethod
    def read(cls: type[R], address: Value) -> R:
        return cls(*(load(address + 4 * i, kind) for i, kind in enumerate(get_type_hints(cls).values())))

    @classmethod
    def field_address(cls, address: Value, name: str) -> Value:
        return address + 4 * [field.name for field in fields(cls)].index(name)

    def write(self, address: Value) -> None:
        """One lane of the calling warp writes."""
        words = [getattr(self, field.name) for field in fields(self)]
        words += [0] * (-len(words) % 4)
        with when(elected()):
            for i in range(0, len(words), 4):
                store(address + 4 * i, words[i : i + 4])


@dataclass(frozen=True)
class Array:
    """One vector or number for each (batch, row, head). Strides are in bytes. The address is null if it is absent."""

    address: Pointer
    batch_stride: Int64
    row_stride: Int64
    head_stride: Int64

    def at(self, batch: Int32, row: Int32, head: Int32) -> Pointer:
        """No index is negative, which saves half the instructions."""
        terms = (batch, self.batch_stride), (row, self.row_stride), (head, self.head_stride)
        return sum((Int64(Uint32(index)) * stride for index, stride in terms), self.address)


@dataclass(frozen=True)
class Table:
    """One number for each (sequence, head), likewise."""

    address: Pointer
    batch_stride: Int32
    head_stride: Int32

    def at(self, sequence: Value, head: Int32) -> Pointer:
        return element(element(self.address, sequence, self.batch_stride), head, self.head_stride)

    def get(self, sequence: Int32, head: Int32, default: float) -> Float32:
        return load_if(self.address != 0, self.at(sequence, head), default)
