"""A block's tensor memory, and the order that the PTX manual demands between accesses to it.

An access to cells that another has touched, if either writes, must come after that one was completed (by a wait or a
commit), fenced and signalled, and after a fence of its own. Within a warp, completion is enough.
"""

import itertools

import numpy as np

from .errors import Fault, require

COLUMNS, LANES, QUARTERS = 512, 128, range(4)
clock = itertools.count(1)

# The states of an access. Each says what the access still lacks.
STARTED = "has not been waited for"
COMPLETE = "has no tcgen05.fence::before_thread_sync after it"
FENCED = "has not been signalled since its fence"
RELEASED = "has no tcgen05.fence::after_thread_sync between its signal and this"


class Access:
    """`kind` is `ld`, `st`, `dealloc`, or a product's `operand` or `accumulator`."""

    def __init__(self, warp, kind, address, count, lane=0):
        require(address >> 16 == lane, f"the address in tensor memory has lane {address >> 16}, not {lane}")
        self.warp, self.kind, self.line, self.state, self.released_at = warp, kind, warp.step.line, STARTED, 0
        self.first, self.stop = address & 0xFFFF, (address & 0xFFFF) + count

    def release(self):
        self.state, self.released_at = RELEASED, next(clock)

    def signal(self):
        """Its warp arrives at a barrier. Returns whether that releases it."""
        if self.state is FENCED:
            self.release()
        return self.state is RELEASED

    def may_follow(self, earlier):
        if {self.kind, earlier.kind} <= {"ld", "operand"}:
            return True
        if self.warp is earlier.warp and earlier.kind in ("ld", "st"):
            return earlier.state is not STARTED
        if self.warp is earlier.warp and self.kind == "accumulator":  # one thread's products are pipelined
            return True
        fenced = earlier.released_at < self.warp.fenced_at or self.kind == "dealloc"  # which is synchronous
        return earlier.state is RELEASED and fenced


class TensorMemory:
    def __init__(self):
        self.cells, self.allocated, self.may_allocate, self.latest = None, 0, True, [{} for _ in QUARTERS]

    def allocate(self, count):
        """One allocation at a time, at the top, so that a kernel which takes its address for zero goes wrong."""
        possible = count in (32, 64, 128, 256, 512) and self.may_allocate and not self.allocated
        require(possible, f"{count} columns of tensor memory cannot be allocated now")
        self.cells, self.allocated = np.full((COLUMNS, LANES), -1, "i4"), count
        return COLUMNS - count

    def use(self, access, quarters=QUARTERS):
        """Checks and records an access to some quarters of the lanes. Returns its cells, as (column, lane)."""
        first, stop = access.first, access.stop
        require(COLUMNS - self.allocated <= first < stop <= COLUMNS, "the columns of tensor memory are not allocated")
        for quarter in quarters:
            for earlier in self.latest[quarter].values():
                if earlier.first < stop and first < earlier.stop and not access.may_follow(earlier):
                    other = f"the {earlier.kind} of warp {earlier.warp.index} at PTX line {earlier.line}"
                    raise Fault(f"columns {first} to {stop} of tensor memory are used, but {other} {earlier.state}")
            self.latest[quarter][access.warp, access.kind, first, stop] = access
        return self.cells[first:stop]
