"""Global memory: separate allocations, with an error for any access outside them."""

import bisect
import mmap
import threading

import numpy as np

from .errors import Fault, require

JUNK = 0xFF  # a byte that makes a NaN in every float format, and -1 in every signed integer
GUARD_BYTES = 1 << 20
LAZY_BYTES = 1 << 28  # larger allocations take host memory only where they are touched, and so start as zeros
_LAZY = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)


class Memory:
    """The device's address space. An address is never used twice, so a use after `free` always faults."""

    def __init__(self):
        self._starts, self._arrays, self._next = [0], {}, 0x7F00_0000_0000
        self._lock = threading.RLock()  # re-entrant, because a finalizer may free at any time

    def allocate(self, nbytes):
        lazy = nbytes > LAZY_BYTES
        array = np.frombuffer(mmap.mmap(-1, nbytes, flags=_LAZY), "u1") if lazy else np.full(nbytes, JUNK, "u1")
        with self._lock:
            address, self._next = self._next, self._next + (nbytes // GUARD_BYTES + 2) * GUARD_BYTES
            self._arrays[address] = array
            bisect.insort(self._starts, address)
        return address

    def free(self, address):
        with self._lock:
            require(self._arrays.pop(address, None) is not None, f"{address:#x} is not the start of an allocation")
            self._starts.remove(address)

    def find(self, address):
        """The start and the bytes of the allocation that holds `address`."""
        with self._lock:
            start = self._starts[bisect.bisect_right(self._starts, max(address, 0)) - 1]
            array = self._arrays.get(start)
        if array is None or address > start + array.size:
            raise Fault(f"global address {address:#x} is outside every allocation")
        return start, array

    def view(self, address, nbytes):
        start, array = self.find(address)
        if (end := address - start + nbytes) > array.size:
            raise Fault(f"byte {end - 1} is outside the allocation of {array.size} at {start:#x}")
        return array[end - nbytes : end]
