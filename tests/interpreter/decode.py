"""Turns a kernel's instructions into steps, once. A straight run of arithmetic becomes one step."""

import collections
import functools
import re

import numpy as np

from . import arithmetic
from .errors import Unsupported, require
from .ptx import FILES, Operand, Program

_HANDLERS, _BATCHED = {}, {}
_SMALLEST_BATCH = 4


def instruction(pattern):
    """Registers `handler(warp, *groups, *operands)` for the opcodes that match `pattern` whole.

    A handler that yields lets other warps run. If it yields a Wait, its own warp stops until that is ready.
    """
    return lambda handler: _HANDLERS.setdefault(pattern, handler)


def batched(pattern):
    """As `instruction`, for one that only writes registers. Each operand's `row` and `offset` have an axis in front."""
    return lambda handler: _BATCHED.setdefault(pattern, handler)


class Step:
    def __init__(self, index, instructions, handler, arguments):
        self.instructions, self.handler, self.arguments = instructions, handler, arguments
        self.next = index + len(instructions)
        self.line, self.text, opcode, self.guard, self.negated, *_ = instructions[0]
        # Every lane must get here first.
        self.converged = opcode.startswith("bar") or any(".sync" in one.opcode for one in instructions)
        self.leaves = opcode.startswith(("bra", "ret"))  # the lanes that execute it do not go on to the next
        self.writes = {name for one in instructions for name in one.writes}
        self.uses = self.writes.union(*(one.reads for one in instructions))


@functools.cache
def find(opcode):
    """The handler or the arithmetic function, its pattern's groups, and whether it can be part of a run."""
    for pattern, function in (_HANDLERS | _BATCHED | arithmetic.FUNCTIONS).items():
        if found := re.fullmatch(pattern, opcode):
            return function, found.groups(), pattern not in _HANDLERS


def _typed(program, operand, kind):
    """A register is read as `kind` at its own width, and a constant is given a row of `kind`'s width."""
    if not isinstance(operand.names[0], tuple):
        operand = program.place(operand.names[0], FILES[kind])
    letter = "f" if kind == "f32" else "i" if kind[0] == "s" else "u"
    return "b1" if operand.file == "b1" else letter + operand.file[1], operand.row


def _batches(program, run):
    """Gathers independent instructions of one opcode into one NumPy call: a softmax has dozens of each."""
    written, read, groups = collections.Counter(), collections.Counter(), collections.defaultdict(list)
    for one in run:
        level = 1 + max(*(max(read[name], written[name]) for name in one.writes), *(written[x] for x in one.reads))
        written.update({name: level - written[name] for name in one.writes})
        for name in one.reads:
            read[name] = max(level, read[name])
        if find(one.opcode)[0] in _BATCHED.values():
            groups[level, one.opcode, ()].append(one.operands)
            continue
        require(all(len(operand.names) == 1 for operand in one.operands), f"a vector in `{one.text}`", Unsupported)
        (target, *sources), kinds = one.operands, [part for part in one.opcode.split(".") if part in FILES]
        typed = [_typed(program, target, kinds[0]), *(_typed(program, source, kinds[-1]) for source in sources)]
        files, rows = zip(*typed, strict=True)
        groups[level, one.opcode, files].append(rows)
    for (_, opcode, files), group in sorted(groups.items()):
        function, modifiers, _ = find(opcode)
        if not files:
            yield function, None, [*modifiers, *map(_stacked, zip(*group, strict=True))]
            continue
        for rows in group if len(group) < _SMALLEST_BATCH else [np.array(group).T]:
            target, *sources = zip(files, rows, strict=True)
            yield functools.partial(function, *modifiers), Operand(*target, ()), sources


def _stacked(operands):
    require(all(operand.file == "i4" for operand in operands), "an operand is not of 32 bits", Unsupported)
    return Operand("i4", np.array([each.row for each in operands]), (), np.array([each.offset for each in operands]))


def _compute(warp, batches):
    files, whole = warp.files, len(warp.each) == 32
    for function, target, sources in batches:
        if target is None:
            function(warp, *sources)
            continue
        result = function(*[files[file][row] for file, row in sources])
        if whole:
            files[target.file][target.row] = result
        else:
            warp[target] = result[..., warp.lanes]


@functools.lru_cache(maxsize=32)
def decode(text):
    """The Program, and its steps by the index of their first instruction."""
    program, runs, steps, previous = Program(text), {}, {}, False
    unknown = {i.opcode: f"PTX line {i.line}: unknown: {i.text}" for i in program.instructions if not find(i.opcode)}
    require(not unknown, "\n".join(unknown.values()), Unsupported)
    labels = {one.operands[0].names[0] for one in program.instructions if one.opcode.startswith("bra")}
    for index, one in enumerate(program.instructions):
        joins = find(one.opcode)[2] and not one.guard
        if not (joins and previous) or index in labels:
            run = runs[index] = []
        run.append(one)
        previous = joins
    for index, run in runs.items():
        handler, groups, is_arithmetic = find(run[0].opcode)
        action = (_compute, [list(_batches(program, run))]) if is_arithmetic else (handler, [*groups, *run[0].operands])
        steps[index] = Step(index, run, *action)
    return program, steps
