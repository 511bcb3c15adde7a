"""Rounds and stores the rows of a gradient."""

from __future__ import annotations

from collections.abc import Sequence

from cutlass import Float32, Int32, Int64

from build_kernels.device.arithmetic import pack
from build_kernels.device.memory import store
from build_kernels.device.threads import thread_index, transpose
from build_kernels.device.tracing import Pointer


def store_row(address: Pointer, row: Sequence[Float32], dtype: str, width: Int32) -> None:
    """Four lanes each have a pair of every eight columns. They trade words, and store the first `width` columns."""
    words, lane = pack(row, dtype), thread_index() & 3
    address, width = address + Int64(16 * lane), width - 8 * lane
    for i in range(0, len(words), 4):
        store(address + 16 * i, transpose((words[i : i + 4] + words[:4])[:4]), only_if=width > 8 * i)
