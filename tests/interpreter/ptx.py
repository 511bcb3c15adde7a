"""Parses a PTX module that has one kernel, and gives each of its operands a place in the register files."""

import collections
import re
from dataclasses import dataclass

import numpy as np

from .errors import Unsupported, require

_PAIR = r"\{([^,{}]*),([^,{}]*)\}"
_REWRITES = {  # after these, arithmetic has one result and no vectors, and `*name` is the value of a parameter
    r"//[^\n]*|\.pragma[^;]*;": "",
    rf"(@\S+\s+)?mov\.(b\d+)\s+{_PAIR},([^;]*);": r"\1mov.low.\2 \3,\5; \1mov.high.\2 \4,\5;",
    rf"mov\.(b\d+\s[^,;]*),\s*{_PAIR}": r"mov.pair.\1, \2, \3",
    r"ld\.param\.(\w+\s[^,]*),\s*\[([\w$]+)\]": r"mov.\1, *\2",
}
_PARAMETER = re.compile(r"\s*\.param\s+(?:\.align (\d+)\s+)?\.[busf](\d+)\s.*?([\w$]+)(?:\[(\d+)\])?\s*")
_DIRECTIVES = re.compile(r"(?:\s*\.(?:reqntid \d+(?:, 1)*|minnctapersm \d+))*\s*")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|\.reg\s*\.(\w+)([^;]*);|([^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,|\s]+")
_ADDRESS = re.compile(r"\[\s*([^\s,+\]]+)\s*(?:\+\s*([-\w]+))?\s*(?:,\s*(\{.*\}))?\s*\]", re.DOTALL)
FILES = {"pred": "b1", "e4m3x2": "i2", "f16x2": "i4", "bf16x2": "i4", "f32x2": "i8", "bf16": "i2"}
FILES |= {f"{letter}{bits}": f"i{max(bits // 8, 2)}" for letter in "busf" for bits in (8, 16, 32, 64)}

Instruction = collections.namedtuple("Instruction", "line text opcode guard negated operands reads writes")


@dataclass(eq=False, slots=True)
class Operand:
    """A row of 32 lanes in the register file of a NumPy type, or for a vector several. Constants have rows too."""

    file: str
    row: int | np.ndarray
    names: tuple  # a register's name is a tuple, a symbol's is a string, and a constant's or a label's is its value
    offset: int = 0  # of an address
    corner: "Operand | None" = None  # the coordinates in the address of a tensor map


class Program:
    def __init__(self, text):
        for pattern, replacement in _REWRITES.items():
            text = re.sub(pattern, replacement, text)
        require(text.count(".entry") == 1, "the module must have one kernel", Unsupported)
        entry = re.search(r"\.entry\s+[\w$]+\s*\(([^)]*)\)([^{]*)\{", text)
        self.directives = {name: int(number) for name, number in re.findall(r"\.(\w+)\s+(\d+)", entry[2])}
        require(_DIRECTIVES.fullmatch(entry[2]), f"the directives {entry[2]}", Unsupported)
        self.shared_symbols = re.findall(r"\.extern \.shared .* ([\w$]+)\[\];", text)
        self.offsets, self.sizes, end = {}, [], 0  # of the parameters
        for alignment, bits, name, count in (_PARAMETER.fullmatch(one).groups() for one in entry[1].split(",")):
            self.offsets[name] = end + -end % int(alignment or int(bits) // 8)
            self.sizes.append(int(bits) // 8 * int(count or 1))
            end = self.offsets[name] + self.sizes[-1]
        self.rows = {file: {} for file in FILES.values()}
        statements = list(self._statements(text, entry.end()))  # all of them first, as a label may follow its use
        self.instructions = [self._instruction(*statement) for statement in statements]
        self.opcodes = {one.opcode for one in self.instructions}

    def place(self, name, file):
        rows = self.rows[file]
        return rows.get(name) or rows.setdefault(name, Operand(file, len(rows), (name,)))

    def _statements(self, text, position):
        line, scopes, count = text.count("\n", 0, position) + 1, [{}], 0
        while scopes:
            statement = _STATEMENT.match(text, position)
            brace, label, kind, declared, body = statement.groups()
            if brace:
                scopes = [{}, *scopes] if brace == "{" else scopes[1:]
            elif label:
                scopes[0][label] = count, "i8"
            elif kind:
                for stem, many in re.findall(r"([%\w$]+)(?:<(\d+)>)?", declared):
                    names = [f"{stem}{i}" for i in range(int(many))] if many else [stem]
                    scopes[0].update({name: ((name, position), FILES[kind]) for name in names})
            else:
                count += 1
                yield scopes, line + text.count("\n", position, statement.start(5)), body
            line, position = line + statement[0].count("\n"), statement.end()

    def _instruction(self, scopes, line, text):
        negated, guard, opcode, rest = _INSTRUCTION.fullmatch(text).groups()
        operands = [self._operand(scopes, operand) for operand in _OPERAND.findall(rest)]
        writes = operands[0].names if operands and rest[0] != "[" else ()
        reads = [name for operand in operands[bool(writes) :] for name in operand.names]
        guard = guard and self._operand(scopes, guard)
        return Instruction(line, " ".join(text.split())[:120], opcode, guard, bool(negated), operands, reads, writes)

    def _operand(self, scopes, text, file="i8"):
        for scope in scopes:
            if text in scope:
                return self.place(*scope[text])
        if text[0] == "[":
            base, offset, corner = _ADDRESS.fullmatch(text).groups()
            base, corner = self._operand(scopes, base), corner and self._operand(scopes, corner)
            names = base.names + (corner.names if corner else ())
            return Operand(base.file, base.row, names, int(offset or "0", 0), corner)
        if text[0] == "{":
            parts = [self._operand(scopes, part.strip(), "i4") for part in text[1:-1].split(",")]
            require(len({part.file for part in parts}) == 1, f"the vector {text} has several widths", Unsupported)
            return Operand(parts[0].file, np.array([part.row for part in parts]), tuple(p.names[0] for p in parts))
        return self.place(int(re.sub("^0f", "0x", text), 0) if text[0] in "-0123456789" else text, file)
