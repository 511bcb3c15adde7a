"""Warpgroups with different jobs: their registers, and their turns at the tensor cores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from cutlass import Int32

from build_kernels.device.threads import WARPGROUP, warp_index
from build_kernels.device.tracing import either, ptx, when, where

REGISTER_FILE = 65536

MOST_REGISTERS = 248


@dataclass(frozen=True)
class Role:
    """The job of a helper warpgroup, as a function of its warp's index within it, and its threads' registers."""

    run: Callable[[Int32], None]
    registers: int

    @classmethod
    def of_warps(cls, jobs: Sequence[Callable[[], None]], registers: int) -> Role:
        def run(warp: Int32) -> None:
            for index, job in enumerate(jobs):
                with when(warp == index):
                    job()

        return cls(run, registers)


def run_roles(helpers: Sequence[Role], compute: Callable[[Int32], None], groups: int) -> None:
    """Runs the helpers on the first warpgroups and `compute` on `groups` more, which get all the spare registers."""
    warpgroups, warp = len(helpers) + groups, warp_index()
    at_launch = REGISTER_FILE // WARPGROUP // warpgroups // 8 * 8
    spare = (at_launch * warpgroups - sum(role.registers for role in helpers)) // groups // 8 * 8

    def resize(registers: int) -> None:
        if at_launch <= MOST_REGISTERS:
            ptx(f"setmaxnreg.{'inc' if registers > at_launch else 'dec'}.sync.aligned.u32 {registers};")

    def branch(index: int) -> None:
        def helper() -> None:
            resize(helpers[index].registers)
            helpers[index].run(warp & 3)

        if index < len(helpers):
            either(warp >> 2 == index, helper, lambda: branch(index + 1))
        else:
            resize(min(spare, MOST_REGISTERS))
            compute((warp >> 2) - index if groups > 1 else Int32(0))

    branch(0)


class Turns:
    """Warpgroups use the tensor cores in rotation, so that one's softmax falls under another's products."""

    def __init__(self, group: Int32, groups: int) -> None:
        self._taken = groups > 1
        self._mine = group + 1
        self._next = where(group == groups - 1, 1, group + 2)
        with when(group == groups - 1):
            self._signal("arrive", self._next)

    @contextmanager
    def mine(self) -> Iterator[None]:
        self._signal("sync", self._mine)
        yield
        self._signal("arrive", self._next)

    def _signal(self, how: str, barrier: Int32) -> None:
        if self._taken:
            ptx(f"bar.{how} $0, {2 * WARPGROUP};", barrier)
