"""What a variant's functions compute with: bool, int32 and float32 values whose operations are recorded, not run."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NoReturn, TypeAlias

Operand: TypeAlias = "Expression | bool | int | float"
_KINDS = (bool, int, float)
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def _operator(name: str, least: type = int, most: type = float, *, swapped: bool = False) -> Callable[..., Any]:
    def method(*operands: Operand) -> Expression:
        return _apply(name, *(operands[::-1] if swapped else operands), least=least, most=most)

    return method


def _both_ways(name: str, least: type = int, most: type = float) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name, least, most), _operator(name, least, most, swapped=True)


@dataclass(frozen=True, eq=False, repr=False)
class Expression:
    """Operators work as on Python's numbers, but ints have 32 bits."""

    operation: str
    kind: type
    operands: tuple[Expression, ...] = ()
    value: Any = None
    """A constant's number, an input's name, or the position of a load's array."""

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("truediv", float)
    __floordiv__, __rfloordiv__ = _both_ways("floordiv", most=int)
    __mod__, __rmod__ = _both_ways("mod", most=int)
    __and__, __rand__ = _both_ways("and", bool, int)
    __or__, __ror__ = _both_ways("or", bool, int)
    __xor__, __rxor__ = _both_ways("xor", bool, int)
    __lshift__, __rlshift__ = _both_ways("lshift", most=int)
    __rshift__, __rrshift__ = _both_ways("rshift", most=int)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, _COMPARISONS)

    def __neg__(self) -> Expression:
        return _apply("sub", 0, self)

    def __abs__(self) -> Expression:
        return maximum(self, -self)

    def __invert__(self) -> Expression:
        return _apply("xor", self, True if self.kind is bool else -1, least=bool, most=int)

    def __bool__(self) -> NoReturn:
        raise TypeError("a value is known only on the GPU; write &, |, ~, where, minimum and maximum in place of "
                        "and, or, not, if, min and max")  # fmt: skip


def lift(value: Operand) -> Expression:
    if isinstance(value, Expression):
        return value
    if not isinstance(value, Real):
        raise TypeError(f"need a number, and got {value!r:.80}")
    kind: type = bool if isinstance(value, bool) else int if isinstance(value, Integral) else float
    if kind is int and not -(2**31) <= value < 2**31:
        raise ValueError(f"{value} does not fit 32 bits")
    return Expression("constant", kind, value=kind(value))


def convert(value: Operand, kind: type) -> Expression:
    """Widens a bool to an int, or either to a float."""
    value = lift(value)
    if _KINDS.index(value.kind) > _KINDS.index(kind):
        raise TypeError(f"need {'a bool' if kind is bool else 'an int'}, and got a value of type {value.kind.__name__}")
    if value.kind is kind:
        return value
    return lift(kind(value.value)) if value.operation == "constant" else Expression("convert", kind, (value,))


def _apply(name: str, *operands: Operand, least: type = int, most: type = float) -> Expression:
    kind = min(max(least, *(lift(operand).kind for operand in operands), key=_KINDS.index), most, key=_KINDS.index)
    return Expression(name, bool if name in _COMPARISONS else kind, tuple(convert(each, kind) for each in operands))


def where(condition: Operand, yes: Operand, no: Operand) -> Expression:
    choices = _apply("where", yes, no, least=bool)
    return Expression("where", choices.kind, (convert(condition, bool), *choices.operands))


def minimum(a: Operand, b: Operand) -> Expression:
    return where(_apply("lt", a, b), a, b)


def maximum(a: Operand, b: Operand) -> Expression:
    return where(_apply("gt", a, b), a, b)


def exp(value: Operand) -> Expression:
    return _apply("exp2", lift(value) * math.log2(math.e), least=float)


def log(value: Operand) -> Expression:
    return _apply("mul", _apply("log2", value, least=float), math.log(2))


def tanh(value: Operand) -> Expression:
    return _apply("tanh", value, least=float)


def diagonal(query: Operand) -> Expression:
    """The key that a query meets when the last query meets the last key, as in `causal`."""
    return _apply("add", query, Expression("input", int, value="shift"))


def derivative(result: Expression, variable: Expression) -> Expression:
    """By the chain rule. Comparisons and loads count as constant."""
    slopes: dict[int, Expression | None] = {id(variable): lift(1.0)}

    def slope(node: Expression) -> Expression | None:
        if id(node) not in slopes:
            slopes[id(node)] = chain(node) if node.kind is float else None
        return slopes[id(node)]

    def chain(node: Expression) -> Expression | None:
        inner = [slope(operand) for operand in node.operands]
        if all(each is None for each in inner):
            return None
        if node.operation == "where":
            return where(node.operands[0], *(0.0 if each is None else each for each in inner[1:]))
        partials = _PARTIALS[node.operation](node, *node.operands)
        terms = [_times(each, partial) for each, partial in zip(inner, partials, strict=True) if each is not None]
        return lift(sum(terms[1:], terms[0]))

    found = slope(result)
    return lift(0.0) if found is None else found


def _times(a: Operand, b: Operand) -> Expression:
    factors = [each for each in map(lift, (a, b)) if not (each.operation == "constant" and each.value == 1)]
    return _apply("mul", *factors) if len(factors) == 2 else factors[0] if factors else lift(1.0)


_PARTIALS: dict[str, Callable[..., tuple[Operand, ...]]] = {
    "add": lambda result, a, b: (1.0, 1.0),
    "sub": lambda result, a, b: (1.0, -1.0),
    "mul": lambda result, a, b: (b, a),
    "truediv": lambda result, a, b: (1 / b, -result / b),
    "exp2": lambda result, a: (result * math.log(2),),
    "log2": lambda result, a: (math.log2(math.e) / a,),
    "tanh": lambda result, a: (1 - result * result,),
}
