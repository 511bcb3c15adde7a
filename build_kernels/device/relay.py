"""Hands registers from each thread of one warpgroup to the thread in the same place of another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cutlass import Int32

from build_kernels.device.memory import load_words, store
from build_kernels.device.pipeline import Cursor, Ring, Stage
from build_kernels.device.shared import SharedMemory
from build_kernels.device.threads import WARP, WARPGROUP, sync_warp, thread_index
from build_kernels.device.tracing import Value, ceil_div

RUN = 4
"""Words in one store."""


class Relay:
    """It holds one message: groups of words, of at most these `sizes`. Each is even, and has words of one type."""

    def __init__(self, memory: SharedMemory, sizes: Sequence[int]) -> None:
        runs, warps = sum(ceil_div(size, RUN) for size in sizes), WARPGROUP // WARP
        self.ring = Ring(memory, 1, runs * WARPGROUP * 4 * RUN, readers=warps, writers=warps)


def send(cursor: Cursor, *groups: Sequence[Value]) -> None:
    stage = cursor.next_free()
    runs = [group[i : i + RUN] for group in groups for i in range(0, len(group), RUN)]
    for index, run in enumerate(runs):
        store(_place(stage, index), run)
    sync_warp()
    stage.full.arrive()


def receive(cursor: Cursor, *groups: tuple[int, Any]) -> list[list[Value]]:
    """Takes the size and the type of each group that was sent."""
    stage, index, message = cursor.next_full(), 0, []
    for size, kind in groups:
        words: list[Value] = []
        while len(words) < size:
            words += load_words(_place(stage, index), min(size - len(words), RUN), kind)
            index += 1
        message.append(words)
    sync_warp()
    stage.free.arrive()
    return message


def _place(stage: Stage, run: int) -> Int32:
    return stage.address + (run * WARPGROUP + (thread_index() & (WARPGROUP - 1))) * (4 * RUN)
