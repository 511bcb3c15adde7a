"""A block's shared memory, and the hazards between its threads and the asynchronous units.

Hazards are tracked in chunks of 16 bytes. A set of chunks is an integer, with one bit for each.
"""

import numpy as np

from .errors import Fault
from .memory import JUNK

CHUNK = 16
START = 1024
"""The first kilobyte belongs to the system."""
RANK_SHIFT = 24
"""A shared address has its block's rank in the cluster above its offset."""


def swizzled(addresses, swizzle_bytes):
    """The chunks that hold these byte addresses. A swizzle permutes the chunks of each 128 bytes by its address."""
    return (addresses ^ addresses >> 3 & max(swizzle_bytes - CHUNK, 0)) // CHUNK


def chunk_set(chunks):
    flags = np.zeros(chunks.max(initial=0) + 1, bool)
    flags[chunks] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def _refuse(overlap, problem):
    if overlap:
        raise Fault(f"shared address {((overlap & -overlap).bit_length() - 1) * CHUNK:#x} {problem}")


class Shared:
    def __init__(self, size):
        self.size = size
        self.chunks = np.full((-(-size // CHUNK), CHUNK), JUNK, np.uint8)
        self.bytes = self.chunks.reshape(-1)[:size]
        self._within = (1 << size // CHUNK) - (1 << START // CHUNK)
        self._incoming = 0
        self._readers = {}
        self._unfenced = 0
        self._private = {}  # for each warp, its writes since it last arrived at a barrier

    def check_read(self, chunks):
        _refuse(chunks & self._incoming, "is read while a copy into it is in flight")

    def note_write(self, warp, chunks):
        """Called with the chunks whose contents change."""
        self._check_write(chunks)
        self._unfenced |= chunks
        self._private[warp] = self._private.get(warp, 0) | chunks

    def publish(self, warp):
        """From now on, a proxy fence in any warp covers what this one has written."""
        self._private.pop(warp, None)

    def fence(self, warp):
        self.publish(warp)
        uncovered = 0
        for chunks in self._private.values():
            uncovered |= chunks
        self._unfenced &= uncovered

    def check_async_read(self, chunks):
        self._check_bounds(chunks)
        self.check_read(chunks)
        _refuse(chunks & self._unfenced, "is read by the async proxy with no fence.proxy.async since a thread wrote it")

    def begin_async_read(self, chunks, reader):
        """Returns the function that ends it, which may be called more than once."""
        self.check_async_read(chunks)
        key = object()
        self._readers[key] = chunks, reader
        return lambda: self._readers.pop(key, None)

    def begin_async_write(self, chunks):
        self._check_bounds(chunks)
        self._check_write(chunks)
        self._incoming |= chunks
        self._unfenced &= ~chunks

    def end_async_write(self, chunks):
        self._incoming &= ~chunks

    def check_idle(self):
        _refuse(self._incoming, "has a copy into it in flight when its block exits")
        for chunks, reader in self._readers.values():
            _refuse(chunks, f"may still be read by {reader} when its block exits")

    def _check_bounds(self, chunks):
        _refuse(chunks & ~self._within, f"is outside the block's memory, {START:#x} to {self.size:#x}")

    def _check_write(self, chunks):
        _refuse(chunks & self._incoming, "is written while a copy into it is in flight")
        for reading, reader in self._readers.values():
            _refuse(chunks & reading, f"is overwritten while {reader} may still read it")
