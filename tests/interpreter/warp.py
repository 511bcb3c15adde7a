"""One warp: its registers, and its lanes' places in the program.

A set of lanes is a mask: an integer with one byte for each lane, which a predicate's row converts to at once.
"""

import collections
import functools

import numpy as np

from .errors import Fault, Unsupported, require

LANES = np.arange(32)
WHOLE = int.from_bytes(bytes([1] * 32), "little")

Wait = collections.namedtuple("Wait", "ready reason")


@functools.lru_cache(maxsize=4096)
def _lanes(mask):
    """As an index into a row, and as a list."""
    each = [lane for lane in range(32) if mask >> 8 * lane & 1]
    return slice(each[0], each[-1] + 1) if each[-1] - each[0] < len(each) else np.array(each), each


class Warp:
    """`warp[operand]` reads or writes the lanes that execute the current `step`, and `each` lists them."""

    def __init__(self, block, index, files):
        self.block, self.index, self.files, self.running = block, index, files, self._run()
        self.live, self.paths = WHOLE, {0: WHOLE}  # the lanes that have not exited, and those by their next step
        self.wait, self.last_poll, self.branches = None, None, 0
        self.cluster_wait = Wait(lambda: False, "the cluster's barrier, at which it has not arrived")
        self.unpublished = 0  # its writes to shared memory since it last arrived at a barrier
        self.bulk_groups = collections.defaultdict(lambda: [[]])  # by lane; the last group is not yet committed
        self.chunk_copies, self.chunk_groups = [], collections.deque()  # those in no group yet, and the groups
        self.holds, self.wgmmas = [], []
        self.accesses, self.fenced_at = [], 0  # to tensor memory, until they are released
        self.issuer, self.uncommitted, self.commits = None, [], collections.deque()  # of tcgen05 products

    def __str__(self):
        return f"{self.block}, warp {self.index}, PTX line {self.step.line} `{self.step.text}`"

    def __getitem__(self, operand):
        return self.files[operand.file][operand.row][..., self.lanes]

    def __setitem__(self, operand, values):
        rows = self.files[operand.file][operand.row]
        rows[..., self.lanes] = values
        self.files[operand.file][operand.row] = rows

    def at(self, operand, lane):
        return self.files[operand.file].item(operand.row, lane) + operand.offset

    def uniform(self, operand):
        values = set(self[operand].tolist())
        require(len(values) == 1, "an operand differs between lanes", Unsupported)
        return values.pop() + operand.offset

    def repeats(self, *seen):
        """Whether this poll finds what the last one did, with no store or arrival between."""
        previous, self.last_poll = self.last_poll, (self.step, seen)
        return previous == self.last_poll

    def publish(self):
        """The warp arrives at a barrier, so others may come to rely on what it has done."""
        self.unpublished, self.last_poll = 0, None
        self.accesses = [access for access in self.accesses if not access.signal()]

    def _run(self):
        steps, paths = self.block.launch.steps, self.paths
        while paths:
            at = min(paths) if len(paths) == 1 else self._furthest_behind(steps)
            step = self.step = steps[at]
            mask = self.active = paths.pop(at)
            if step.guard:
                holds = int.from_bytes(self.files["b1"][step.guard.row].tobytes(), "little")
                self.active &= ~holds if step.negated else holds
            if self.active:
                if step.converged and self.active != self.live:
                    raise Fault("only some lanes execute an instruction that needs the whole warp")
                for hold in self.holds:
                    hold.check(step)
                self.lanes, self.each = _lanes(self.active)
                yield from step.handler(self, *step.arguments) or ()
            if mask := mask ^ self.active if step.leaves else mask:
                paths[step.next] = paths.get(step.next, 0) | mask
        self.block.note_exit()

    def _furthest_behind(self, steps):
        """Diverged lanes go in the program's order, and so catch up with those that wait for the whole warp."""
        for at in sorted(self.paths):
            if not steps[at].converged:
                return at
        raise Fault(f"lanes wait for each other on PTX lines {[steps[at].line for at in self.paths]}")
