"""Parses the text of a PTX module that has one kernel."""

import functools
import re
from dataclasses import dataclass, field

from .errors import Unsupported

_IGNORED = re.compile(r"//[^\n]*|^[ \t]*\.(?:loc|file)\b[^\n]*", re.MULTILINE)
_VARIABLE = r"(?:\.align\s+(\d+)\s+)?\.[busf](\d+)\s+(?:\.ptr\s+(?:\.\w+\s+)??\.align\s+\d+\s+)?([\w$]+)(?:\[(\d*)\])?"
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_ADDRESS = re.compile(r"\[\s*([^\s,+\]]+)\s*(?:\+\s*([-\w]+))?\s*(?:,\s*(\{.*\}))?\s*\]", re.DOTALL)


@dataclass(frozen=True, eq=False)
class Register:
    name: str
    width: int
    """Bytes. A predicate has one."""


@dataclass(frozen=True)
class Label:
    index: int


@dataclass(frozen=True)
class Address:
    base: object
    offset: int
    coordinates: tuple


@dataclass(frozen=True)
class Instruction:
    """An operand is a Register, a Label, an Address, a number, a tuple of operands, or the name of anything else."""

    line: int
    text: str
    opcode: str
    operands: tuple
    guard: Register | None
    negated: bool


@dataclass(frozen=True)
class Variable:
    name: str
    size: int
    alignment: int


@dataclass(frozen=True, eq=False)
class Program:
    parameters: list[Variable]
    shared: list[Variable]
    """The dynamic array has size 0."""
    directives: dict[str, tuple[int, ...]]
    instructions: list[Instruction]

    @property
    def parameter_sizes(self):
        return [parameter.size for parameter in self.parameters]


@dataclass
class _Scope:
    parent: "_Scope | None"
    names: dict = field(default_factory=dict)

    def declare(self, declaration):
        kind, names = re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", declaration, re.DOTALL).groups()
        width = 1 if kind == "pred" else max(2, int(re.search(r"\d+", kind)[0]) // 8) * (2 if "x2" in kind else 1)
        for stem, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", names):
            for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                self.names[name] = Register(name, width)

    def operand(self, text):
        text, scope = text.strip(), self
        while scope:
            if text in scope.names:
                return scope.names[text]
            scope = scope.parent
        if text[0] == "[":
            base, offset, coordinates = _ADDRESS.fullmatch(text).groups()
            return Address(self.operand(base), int(offset or "0", 0), self.operand(coordinates) if coordinates else ())
        if text[0] == "{" or "|" in text:
            return tuple(self.operand(part) for part in re.split("[,|]", text.strip("{}")))
        if text[:2] in ("0f", "0F"):
            return int(text[2:], 16)
        if text[0] in "-0123456789":
            return float(text) if "." in text else int(text.rstrip("U"), 0)
        return text

    def instruction(self, line, text):
        negated, guard, opcode, rest = _INSTRUCTION.fullmatch(text).groups()
        operands = tuple(self.operand(operand) for operand in _OPERAND.findall(rest))
        return Instruction(line, text, opcode, operands, guard and self.operand(guard), bool(negated))


def _variables(space, text):
    return [
        Variable(name, int(bits) // 8 * int(1 if count is None else count or 0), int(alignment or int(bits) // 8))
        for alignment, bits, name, count in (found.groups() for found in re.finditer(rf"\.{space}\s+{_VARIABLE}", text))
    ]


def _instructions(text, position):
    """Names are looked up in a second pass, as a label may follow its use."""
    line, scope, found = text.count("\n", 0, position) + 1, _Scope(None), []
    while scope:
        statement = _STATEMENT.match(text, position)
        brace, label, body = statement.groups()
        if brace:
            scope = _Scope(scope) if brace == "{" else scope.parent
        elif label:
            scope.names[label] = Label(len(found))
        elif body.startswith(".reg"):
            scope.declare(body)
        elif body and not body.startswith((".pragma", ".shared")):
            at = line + text.count("\n", position, statement.start(3))
            if body[0] == ".":
                raise Unsupported(f"PTX line {at}: {body}")
            found.append((scope, at, body.strip()))
        line += text.count("\n", position, statement.end())
        position = statement.end()
    return [scope.instruction(at, body) for scope, at, body in found]


@functools.lru_cache(maxsize=32)
def parse(text):
    text = _IGNORED.sub("", text)
    entries = list(re.finditer(r"\.entry\s+[\w$]+\s*\(([^)]*)\)([^{]*)\{", text))
    if len(entries) != 1:
        raise Unsupported(f"the module must have one kernel, not {len(entries)}")
    (entry,) = entries
    directives = {
        name: tuple(map(int, re.findall(r"\d+", numbers))) for name, numbers in re.findall(r"\.(\w+)([^.]*)", entry[2])
    }
    shared = _variables("shared", "\n".join(re.findall(r"(?m)^\s*(?:\.\w+\s+)?\.shared\s.*", text)))
    return Program(_variables("param", entry[1]), shared, directives, _instructions(text, entry.end()))
