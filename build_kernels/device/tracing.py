"""How kernels are written: as plain Python that the DSL traces once.

Python's own `if` and `for` run while tracing, so they specialise and unroll. `when`, `loop` and `repeat` run on the
GPU. A value that changes inside those lives in a `Variable` or in `Registers`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, TypeAlias

import cutlass
from cutlass import Boolean, Float32, Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm, scf
from cutlass.cutlass_dsl import LoopUnroll

Value: TypeAlias = Any
"""A traced scalar, or a Python number that stands for one."""

Pointer: TypeAlias = Annotated[Int64, "pointer"]
"""A byte address in global memory. Shared addresses are `Int32`."""

_CONSTRAINTS = {Boolean: "b", Int32: "r", Int64: "l", Float32: "f"}


def traced(value: Value) -> Value:
    """The traced form of a Python number; a traced value is returned as it is."""
    kind = {bool: Boolean, int: Int32, float: Float32}.get(type(value))
    return kind(value) if kind else value


def ptx(text: str, *inputs: Value, out: Any = (), pure: bool = False, tied: int = 0, only_if: Value = None) -> Any:
    """Inline PTX. `$0`, `$1`, ... are the results, whose type or types `out` gives, and then the inputs.

    A `pure` instruction may be moved or dropped. The first `tied` inputs share their registers with the results.
    """
    kinds = list(out) if isinstance(out, Sequence) else [out]
    values = [traced(value) for value in inputs]
    if only_if is not None:
        text = f"@${len(kinds) + len(values)} {text}"
        values.append(Boolean(only_if))
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in kinds]
    constraints += [str(i) if i < tied else _CONSTRAINTS[type(value)] for i, value in enumerate(values)]
    types = [kind.mlir_type for kind in kinds]
    result = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None,
        [value.ir_value() for value in values],
        text,
        ",".join(constraints if pure else [*constraints, "~{memory}"]),
        has_side_effects=not pure,
    )
    parts = [llvm.extractvalue(type_, result, [i]) for i, type_ in enumerate(types)] if len(types) > 1 else [result]
    results = [kind(part) for kind, part in zip(kinds, parts, strict=False)]
    return results if isinstance(out, Sequence) else results[0]


def pinned(values: Sequence[Value]) -> list[Value]:
    """The same values. The compiler moves no work on them across this point."""
    return list(ptx("", *values, out=[type(value) for value in values], tied=len(values)))


def afresh(value: Value) -> Value:
    """What follows from this is worked out here, and not kept in registers since earlier."""
    return pinned([value])[0]


def operands(first: int, count: int) -> str:
    """A PTX vector of consecutive operands, such as `{$2, $3}`."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def where(condition: Value, yes: Value, no: Value) -> Value:
    yes = traced(yes)
    return type(yes)(cutlass.select_(condition, yes, type(yes)(no)))


def minimum(a: Value, b: Value) -> Value:
    return where(a < b, a, b)


def maximum(a: Value, b: Value) -> Value:
    return where(a > b, a, b)


def clamp(value: Value, low: Value, high: Value) -> Value:
    return minimum(maximum(value, low), high)


def ceil_div(a: Value, b: Value) -> Value:
    return (a + b - 1) // b


def _allocate(count: int, type_: Any) -> list[Any]:
    """At the kernel's start, where the compiler turns such cells into registers."""
    scope = ir.InsertionPoint.current.block.owner.operation
    while scope.name.startswith("scf."):
        scope = scope.parent
    with ir.InsertionPoint.at_block_begin(scope.regions[0].blocks[0]):
        one = Int32(1).ir_value()
        return [llvm.alloca(llvm.PointerType.get(), one, type_) for _ in range(count)]


class Registers:
    """A mutable array in one thread's registers. Indices are Python integers."""

    def __init__(self, count: int, kind: Any = Float32) -> None:
        self.count = count
        self.kind = kind
        self._type = kind.mlir_type
        self._cells = _allocate(count, self._type)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Value:
        return self.kind(llvm.LoadOp(self._type, self._cells[index]).result)

    def __setitem__(self, index: int, value: Value) -> None:
        llvm.StoreOp((value if type(value) is self.kind else self.kind(value)).ir_value(), self._cells[index])

    def __iter__(self) -> Iterator[Value]:
        return (self[i] for i in range(self.count))

    def assign(self, values: Iterable[Value]) -> None:
        for i, value in zip(range(self.count), list(values), strict=True):
            self[i] = value

    def forget(self) -> None:
        """Before they are overwritten. Nothing that these registers held stays alive."""
        self.assign(ptx("", out=[self.kind] * len(self)))


class Variable:
    """One mutable scalar."""

    def __init__(self, initial: Value) -> None:
        initial = traced(initial)
        self._cell = Registers(1, type(initial))
        self.value = initial

    @property
    def value(self) -> Value:
        return self._cell[0]

    @value.setter
    def value(self, value: Value) -> None:
        self._cell[0] = value


@contextmanager
def _block(block: Any) -> Iterator[None]:
    with ir.InsertionPoint(block):
        yield
        scf.YieldOp([])


@contextmanager
def when(condition: Value, *, rare: bool = False) -> Iterator[None]:
    """Runs the body if `condition` holds. The compiler moves no work out of a `rare` body, but leaves it in line."""
    if rare:
        condition = Boolean(llvm.intr_expect(Boolean(condition).ir_value(), Boolean(False).ir_value()))
    with _block(scf.IfOp(Boolean(condition).ir_value(), []).then_block):
        yield


def either(condition: Value, yes: Callable[[], object], no: Callable[[], object]) -> None:
    branch = scf.IfOp(Boolean(condition).ir_value(), [], has_else=True)
    with _block(branch.then_block):
        yes()
    with _block(branch.else_block):
        no()


def loop(start: Value, stop: Value, step: Value = 1, *, unroll: int = 1) -> Iterator[Int32]:
    """`range` on the GPU."""
    for index in cutlass.for_generate(Int32(start), Int32(stop), Int32(step), unroll=LoopUnroll(count=unroll)):
        yield index
        cutlass.yield_out()


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """`while` on the GPU."""
    with cutlass.while_generate([], condition):
        yield
        cutlass.yield_out()
