"""One warp: its lanes' places in the program, and the registers that asynchronous work holds.

A set of lanes is a mask here, an integer with one byte for each lane, which a predicate's row converts to at once.
"""

import collections
import functools
from dataclasses import dataclass

import numpy as np

from .decode import Wait
from .errors import Fault
from .registers import LANES
from .tensor_memory import State

WHOLE = int.from_bytes(bytes([1] * 32), "little")
MOST_BRANCHES = 5_000_000


@functools.lru_cache(maxsize=4096)
def _lanes(mask):
    return LANES if mask == WHOLE else np.flatnonzero(np.frombuffer(mask.to_bytes(32, "little"), np.uint8))


@dataclass
class Hold:
    """Until it is released, the warp may neither use the registers in `results` nor write those in `operands`."""

    owner: str
    results: int = 0
    operands: int = 0
    committed: bool = False
    on_release: tuple = ()

    def check(self, step):
        """A copy of a result is held too: the compiler emits such moves, and the assembler removes them."""
        for site in step.sites:
            reads, writes = site.bits(site.reads), site.bits(site.writes)
            if site.parts[0] == "mov" and reads & self.results and self.committed:
                self.results |= writes
            elif (reads | writes) & self.results or writes & self.operands:
                use = "uses a result" if (reads | writes) & self.results else "overwrites an operand"
                raise Fault(f"PTX line {site.instruction.line} {use} of {self.owner} before waiting for it")


class Warp:
    def __init__(self, block, index, threads):
        self.block, self.index = block, index
        self.views = [view[index] for view in block.views]
        self.live = WHOLE >> 8 * (32 - threads)
        self.paths = {0: self.live}  # lanes that have diverged, by their next step
        self.step = self.wait = self.last_poll = None
        self.branches = 0
        self.tickets = {}  # the generation of each barrier at this warp's last arrival
        self.holds, self.wgmmas = [], []
        self.bulk_groups = collections.defaultdict(lambda: [[]])  # by lane; the last group is not yet committed
        self.accesses, self.fenced_at = [], 0  # to tensor memory, until they are released
        self.issuer, self.uncommitted, self.commits = None, [], collections.deque()  # of tcgen05 products

    def __str__(self):
        instruction = self.step.sites[0].instruction
        text = " ".join(instruction.text.split())
        return f"{self.block}, warp {self.index}, PTX line {instruction.line} `{text[:100]}`"

    def is_spinning(self, seen):
        """Whether this poll repeats the last one, with no store or arrival between."""
        previous, self.last_poll = self.last_poll, (id(self.step), seen)
        return previous == self.last_poll

    def publish(self):
        """The warp arrives at a barrier, so others may come to rely on what it has done."""
        self.block.shared.publish(self)
        for access in self.accesses:
            if access.state is State.FENCED:
                access.release()
        self.accesses = [access for access in self.accesses if access.state is not State.RELEASED]

    def exit(self, lanes):
        self.live &= ~sum(1 << 8 * lane for lane in lanes.tolist())

    def advance(self):
        """Runs until the warp signals, waits or exits. The lanes that are furthest behind go first, and so catch up."""
        steps, paths, parked, waits = self.block.launch.steps, self.paths, {}, []
        self.wait = None
        while paths:
            at = min(paths)
            mask = paths.pop(at) | parked.pop(at, 0)
            if at == len(steps):
                self.live &= ~mask
                break
            step = self.step = steps[at]
            active, live = mask if step.guard is None else mask & self._guard(step), self.live
            if step.converged and mask != live:
                parked[at] = mask
                continue
            if step.jump is not None and active:
                self._count_branch()
                paths[step.jump] = paths.get(step.jump, 0) | active
                mask ^= active
            elif active and (wait := self._execute(step, active)):
                parked[at] = mask
                waits.append(wait)
                continue
            if mask & self.live:
                paths[at + 1] = paths.get(at + 1, 0) | mask & self.live
            if step.signals or self.live != live:
                break
        else:
            self.wait = self._any_of(waits, parked)
        for at, mask in parked.items():
            paths[at] = paths.get(at, 0) | mask

    def _guard(self, step):
        holds = int.from_bytes(step.guard.get(self).tobytes(), "little")
        return holds ^ WHOLE if step.sites[0].instruction.negated else holds

    def _count_branch(self):
        self.branches += 1
        if self.branches > MOST_BRANCHES:
            raise Fault("the warp seems to loop for ever")

    def _execute(self, step, active):
        if step.converged and active != self.live:
            raise Fault("only some lanes execute an instruction that needs the whole warp")
        for hold in self.holds:
            if (step.reads | step.writes) & hold.results or step.writes & hold.operands:
                hold.check(step)
        return step.execute(self, _lanes(active))

    def _any_of(self, waits, parked):
        if not waits:
            lines = [self.block.launch.steps[at].sites[0].instruction.line for at in parked]
            raise Fault(f"lanes wait for each other at different instructions, on PTX lines {lines}")
        if len(waits) == 1:
            return waits[0]
        return Wait(
            lambda: any(wait.ready() for wait in waits),
            lambda: " or ".join(wait.describe() for wait in waits),
            any(wait.on_other_blocks for wait in waits),
        )
