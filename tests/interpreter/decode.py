"""Turns a program into steps, once. The modules of instructions register their decoders with `decodes`."""

import collections
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .errors import Unsupported
from .ptx import Instruction, Label, Register
from .registers import LANES, TYPES, Layout, Pointer, Slot

_DECODERS = []
_SMALLEST_BATCH = 4


class Wait(NamedTuple):
    """What a step returns when it cannot go on. It is executed again once `ready()` holds."""

    ready: Callable[[], bool]
    describe: Callable[[], str]
    on_other_blocks: bool = False


class Lanewise(NamedTuple):
    """What a decoder returns for a pure function of registers. It must work on arrays of any shape."""

    function: Callable
    targets: list[Slot]
    sources: list[Slot]


@dataclass
class Site:
    """One instruction as its decoder sees it. It records the registers that the decoder asks for."""

    instruction: Instruction
    layout: Layout
    reads: list = field(default_factory=list)
    writes: list = field(default_factory=list)

    def __post_init__(self):
        self.operands = self.instruction.operands
        self.parts = self.instruction.opcode.split(".")

    def source(self, operand, kind):
        if isinstance(operand, Register):
            self.reads.append(operand)
        return self.layout.slot(operand, TYPES[kind])

    def target(self, operand, kind):
        """An integer is extended to the width of its register."""
        if isinstance(operand, Register):
            self.writes.append(operand)
            if operand.width > TYPES[kind].itemsize:
                kind = f"{'s' if kind[0] == 's' else 'u'}{8 * operand.width}"
        return self.layout.slot(operand, TYPES[kind])

    def pointer(self, address):
        narrow = isinstance(address.base, Register) and address.base.width == 4
        return Pointer(self.source(address.base, "s32" if narrow else "s64"), address.offset)

    def lanewise(self, function, target_kind, *source_kinds):
        target, *sources = self.operands
        slots = [self.source(operand, kind) for operand, kind in zip(sources, source_kinds, strict=True)]
        return Lanewise(function, [self.target(target, target_kind)], slots)

    def bits(self, registers):
        return sum(self.layout.bit(register) for register in set(registers))


@dataclass
class Step:
    sites: list[Site]
    execute: Callable | None = None
    converged: bool = False
    """Every lane of the warp must get here before it executes."""
    signals: bool = False
    """It may let another warp go on, so the scheduler chooses again after it."""
    guard: Slot | None = None
    jump: int | None = None
    reads: int = 0
    writes: int = 0


def decodes(pattern, **traits):
    """Registers `decoder(site, *groups)` for the opcodes that match `pattern` whole. `traits` are fields of Step.

    A decoder returns a Lanewise, or `execute(warp, lanes) -> Wait | None`, or a tuple of those to execute in turn.
    """

    def register(decoder):
        _DECODERS.append((re.compile(pattern), decoder, traits))
        return decoder

    return register


def vector(operand):
    return operand if isinstance(operand, tuple) else (operand,)


@functools.cache
def _find_decoder(opcode):
    for pattern, decoder, traits in _DECODERS:
        if found := pattern.fullmatch(opcode):
            return decoder, found.groups(), traits
    raise Unsupported("unknown instruction")


def _batched(run):
    """Gathers independent instructions of one opcode into one NumPy call: a softmax has dozens of each."""
    written, read, groups = {}, {}, collections.defaultdict(list)
    for site, operation in run:
        after = [written.get(r, 0) for r in site.reads + site.writes] + [read.get(r, 0) for r in site.writes]
        level = 1 + max(after, default=0)
        read.update({r: max(level, read.get(r, 0)) for r in site.reads})
        written.update(dict.fromkeys(site.writes, level))
        views = tuple(slot.view for slot in operation.targets + operation.sources)
        groups[level, site.instruction.opcode, views].append(operation)

    def stacked(lists):
        return [Slot(slots[0].view, np.array([slot.row for slot in slots])) for slots in zip(*lists, strict=True)]

    for _, group in sorted(groups.items()):
        if len(group) < _SMALLEST_BATCH:
            yield from group
        else:
            functions, targets, sources = zip(*group, strict=True)
            yield Lanewise(functions[0], stacked(targets), stacked(sources))


def _run_step(run):
    operations = list(_batched(run))

    def execute(warp, lanes):
        views = warp.views
        for function, targets, sources in operations:
            result = function(*[views[view][row] for view, row in sources])
            if lanes is LANES and len(targets) == 1:
                view, row = targets[0]
                views[view][row] = result
                continue
            for (view, row), values in zip(targets, result if len(targets) > 1 else [result], strict=True):
                merged = views[view][row]
                merged[..., lanes] = values[..., lanes]
                views[view][row] = merged

    return Step([site for site, _ in run], execute)


def _decode_each(program, layout):
    """Reports every instruction that cannot be decoded, not only the first."""
    decoded, problems = [], {}
    for instruction in program.instructions:
        site = Site(instruction, layout)
        try:
            decoder, groups, traits = _find_decoder(instruction.opcode)
            decoded.append((site, decoder(site, *groups), traits))
        except (Unsupported, KeyError, ValueError) as error:
            problems.setdefault(instruction.opcode, f"PTX line {instruction.line}: {error}: {instruction.text[:160]}")
    if problems:
        raise Unsupported("\n".join(problems.values()))
    return decoded


@functools.lru_cache(maxsize=32)
def decode(program):
    """The program's steps and register layout. Straight-line arithmetic becomes one step."""
    layout, steps, run, starts = Layout(), [], [], {}
    decoded = _decode_each(program, layout)
    landings = {action.index for _, action, _ in decoded if isinstance(action, Label)}
    for index, (site, action, traits) in enumerate(decoded):
        guard = site.instruction.guard and site.source(site.instruction.guard, "pred")
        joins_run = isinstance(action, Lanewise) and not guard
        if run and (index in landings or not joins_run):
            steps.append(_run_step(run))
            run = []
        starts[index] = len(steps)
        if joins_run:
            run.append((site, action))
        elif isinstance(action, Label):
            steps.append(Step([site], guard=guard, jump=action.index))
        else:
            actions = _run_step([(site, action)]).execute if isinstance(action, Lanewise) else action
            steps += [Step([site], execute, guard=guard, **traits) for execute in vector(actions)]
    starts[len(decoded)] = len(steps)  # arithmetic at the very end has no effect, and is dropped
    for step in steps:
        step.jump = starts.get(step.jump)
        step.reads = step.sites[0].bits(r for site in step.sites for r in site.reads)
        step.writes = step.sites[0].bits(r for site in step.sites for r in site.writes)
    return steps, layout
