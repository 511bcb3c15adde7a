"""A user's variant on the GPU: its arrays, and its recorded functions turned into instructions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, make_dataclass
from typing import Any, TypeAlias

from cutlass import Boolean, Float32, Int32, Int64

from build_kernels.device.arithmetic import exp2, log2, reciprocal, tanh, unpack
from build_kernels.device.memory import element
from build_kernels.device.tracing import Pointer, Value, clamp, ptx, traced, where
from build_kernels.variant import Term, Variant
from fmha_runtime.dtypes import ITEM_BYTES

Point: TypeAlias = Mapping[str | int, Value]
"""The inputs `batch`, `head`, `query`, `shift` (len_k - len_q), `key` and `score`, as far as a function reads them.

It may also hold, by their positions, steps whose values are at hand.
"""

_TYPES = {bool: Boolean, int: Int32, float: Float32}


@dataclass(frozen=True)
class Axis:
    last: Int32
    """The highest index."""
    stride: Int64


@dataclass(frozen=True)
class Aux:
    address: Pointer
    axes: Sequence[Axis]
    dtype: str

    def at(self, indices: Sequence[Int32]) -> Pointer:
        """Each index is clamped, so no read leaves the array, and an axis of extent 1 is broadcast."""
        address = self.address
        for index, axis in zip(indices, self.axes, strict=False):
            address = element(address, clamp(index, 0, axis.last), axis.stride)
        return address

    def bits(self, address: Pointer) -> Int32:
        """One element, zero-extended."""
        return ptx(f"ld.global.u{8 * ITEM_BYTES[self.dtype]} $0, [$1];", address, out=Int32)

    def decode(self, word: Int32, part: int = 0) -> Value:
        """Element `part` of a word."""
        width = 8 * ITEM_BYTES[self.dtype]
        if self.dtype == "float32":
            return ptx("mov.b32 $0, $1;", word, out=Float32, pure=True)
        if "float" in self.dtype:
            return unpack([word], self.dtype)[part]
        if self.dtype.startswith("int"):
            return word << (32 - width * (part + 1)) >> (32 - width)
        byte = word >> (8 * part) & 0xFF
        return byte != 0 if self.dtype == "bool" else byte


def aux_tree(variant: Variant) -> Any:
    """The dataclass of a variant's parameters, which have names such as `aux0.axis1.stride`."""
    arrays = [[("address", Pointer), *((f"axis{i}", Axis) for i in range(rank))] for rank in variant.aux_ranks]
    return make_dataclass("AuxArguments", [(f"aux{i}", make_dataclass("Array", a)) for i, a in enumerate(arrays)])


@dataclass(frozen=True)
class Applied:
    """A variant with its arrays."""

    variant: Variant
    aux: Sequence[Aux]

    @classmethod
    def of(cls, variant: Variant, tree: Any) -> Applied:
        arrays = [list(vars(array).values()) for array in vars(tree).values()]
        return cls(variant, [Aux(a[0], a[1:], dtype) for a, dtype in zip(arrays, variant.aux_dtypes, strict=True)])

    def defines(self, result: str) -> bool:
        """One of `score`, `derivative`, `mask`, `first` and `end`."""
        return result in self.variant.results

    def key_range(self, point: Point) -> tuple[Int32, Int32]:
        evaluation = Evaluation(self)
        return evaluation.result("first", point), evaluation.result("end", point)


@dataclass
class Evaluation:
    """Evaluates many points in one stretch of code. A step is done once for each set of objects that it reads."""

    applied: Applied
    _done: dict[tuple[int, ...], tuple[Value, Point]] = field(default_factory=dict)

    def result(self, name: str, point: Point) -> Value:
        return self.step(self.applied.variant.results[name], point)

    def step(self, position: int, point: Point) -> Value:
        step = self.applied.variant.steps[position]
        key = (position, *(id(point[name]) for name in step.reads))
        if key not in self._done:  # the point is kept so that no other object gets those identities
            self._done[key] = point[position] if position in point else self._emit(step, point), point
        return self._done[key][0]

    def _emit(self, step: Term, point: Point) -> Value:
        if step.operation in ("input", "constant"):
            return traced(point[step.value] if step.operation == "input" else step.value)
        operands = [self.step(i, point) for i in step.operands]
        if step.operation == "load":
            array = self.applied.aux[step.value]
            return array.decode(array.bits(array.at(operands)))
        if step.operation == "convert":
            return _TYPES[step.kind](where(operands[0], 1, 0) if isinstance(operands[0], Boolean) else operands[0])
        return (_OPERATIONS.get(step.operation) or getattr(operator, f"__{step.operation}__"))(*operands)


def _floor_divide(a: Int32, b: Int32) -> Int32:
    return a // where(b == 0, 1, b)


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "truediv": lambda a, b: a * reciprocal(b),
    "floordiv": _floor_divide,
    "mod": lambda a, b: a - _floor_divide(a, b) * b,
    "lshift": lambda a, b: ptx("shl.b32 $0, $1, $2;", a, b, out=Int32, pure=True),
    "rshift": lambda a, b: ptx("shr.s32 $0, $1, $2;", a, b, out=Int32, pure=True),
    "where": where,
    "exp2": exp2,
    "log2": log2,
    "tanh": tanh,
}
