"""A block's tensor memory, and the order that the PTX manual demands between accesses to it.

An access to cells that another has touched, if either writes, must come after that one was completed (by a wait or a
commit), fenced and signalled, and after a fence of its own. Within a warp, completion is enough.
"""

import enum
import itertools
from dataclasses import dataclass

import numpy as np

from .errors import Fault
from .registers import JUNK

COLUMNS, LANES, QUARTERS = 512, 128, range(4)
clock = itertools.count(1)


class State(enum.Enum):
    """Each value says what an access in that state still lacks."""

    STARTED = "has not been waited for"
    COMPLETE = "has no tcgen05.fence::before_thread_sync after it"
    FENCED = "has not been signalled since its fence"
    RELEASED = "has no tcgen05.fence::after_thread_sync between its signal and this"


@dataclass(eq=False)
class Access:
    warp: object
    kind: str
    """`ld`, `st`, `dealloc`, or a product's `operand` or `accumulator`."""
    columns: range
    line: int
    state: State = State.STARTED
    released_at: int = 0

    def release(self):
        self.state, self.released_at = State.RELEASED, next(clock)

    def may_follow(self, earlier):
        if {self.kind, earlier.kind} <= {"ld", "operand"}:
            return True
        if self.warp is earlier.warp and earlier.kind in ("ld", "st"):
            return earlier.state is not State.STARTED
        if self.warp is earlier.warp and self.kind == "accumulator":  # one thread's products are pipelined
            return True
        fenced = earlier.released_at < self.warp.fenced_at or self.kind == "dealloc"  # which is synchronous
        return earlier.state is State.RELEASED and fenced


class TensorMemory:
    def __init__(self):
        self.cells, self.allocated, self.may_allocate = None, range(0), True
        self._latest = [{} for _ in QUARTERS]

    def allocate(self, columns):
        """One allocation at a time, at the top, so that a kernel which takes its address for zero goes wrong."""
        if columns not in (32, 64, 128, 256, 512) or not self.may_allocate or self.allocated:
            raise Fault(f"{columns} columns of tensor memory cannot be allocated now")
        self.cells = np.full((COLUMNS, LANES), JUNK & 0xFFFF_FFFF, np.uint32)
        self.allocated = range(COLUMNS - columns, COLUMNS)
        return self.allocated.start

    def free(self, access):
        if access.columns != self.allocated:
            raise Fault(f"columns {access.columns} are freed, but {self.allocated} are allocated")
        self.use(access, QUARTERS)
        self.allocated = range(0)

    def use(self, access, quarters):
        """Checks and records an access to some quarters of the lanes. Returns its columns, as (column, lane)."""
        first, stop = access.columns.start, access.columns.stop
        if first not in self.allocated or stop > self.allocated.stop:
            raise Fault(f"columns {first} to {stop} of tensor memory are not allocated")
        for quarter in quarters:
            for earlier in self._latest[quarter].values():
                if earlier.columns.start < stop and first < earlier.columns.stop and not access.may_follow(earlier):
                    raise Fault(
                        f"column {max(first, earlier.columns.start)} of tensor memory is used, but the {earlier.kind} "
                        f"of warp {earlier.warp.index} at PTX line {earlier.line} {earlier.state.value}"
                    )
            self._latest[quarter][access.warp, access.kind, access.columns] = access
        return self.cells[first:stop]

    def check_idle(self):
        if self.allocated:
            raise Fault("the block exits with tensor memory allocated")
