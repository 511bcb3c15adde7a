"""Global memory: separate allocations, with an error for any access outside them."""

import bisect
import mmap
import threading

import numpy as np

from .errors import Fault

JUNK = 0xFF
"""A byte that makes a NaN in every float format, and -1 in every signed integer."""

GUARD_BYTES = 1 << 20
LAZY_BYTES = 1 << 28
"""Larger allocations take host memory only where they are touched, and so start as zeros instead of junk."""


class Memory:
    """The device's address space. An address is never used twice, so a use after `free` always faults."""

    def __init__(self):
        self._starts = []
        self._arrays = {}
        self._next = 0x7F00_0000_0000
        self._lock = threading.RLock()  # re-entrant, because a finalizer may free at any time

    def allocate(self, nbytes):
        if nbytes > LAZY_BYTES:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
            array = np.frombuffer(mmap.mmap(-1, nbytes, flags=flags), np.uint8)
        else:
            array = np.full(nbytes, JUNK, np.uint8)
        with self._lock:
            address = self._next
            self._next += (nbytes // GUARD_BYTES + 2) * GUARD_BYTES
            self._arrays[address] = array
            bisect.insort(self._starts, address)
        return address

    def free(self, address):
        with self._lock:
            if self._arrays.pop(address, None) is None:
                raise Fault(f"{address:#x} is not the start of an allocation")
            self._starts.remove(address)

    def find(self, address):
        """The start and the bytes of the allocation that holds `address`."""
        with self._lock:
            index = bisect.bisect_right(self._starts, address)
            start = self._starts[index - 1] if index else 0
            array = self._arrays.get(start)
        if array is None or address > start + array.size:
            near = "" if array is None else f" (the one before has {array.size} bytes at {start:#x})"
            raise Fault(f"global address {address:#x} is outside every allocation{near}")
        return start, array

    def view(self, address, nbytes):
        start, array = self.find(address)
        offset = address - start
        if offset + nbytes > array.size:
            raise Fault(f"bytes {offset} to {offset + nbytes} are outside the allocation of {array.size} at {start:#x}")
        return array[offset : offset + nbytes]
