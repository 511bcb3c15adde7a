"""A block's shared memory, and the hazards between its threads and the asynchronous units.

Hazards are tracked in chunks of 16 bytes. A set of chunks is an integer, with one bit for each.
"""

import functools
import operator

import numpy as np

from .errors import Fault
from .memory import JUNK

CHUNK = 16
START = 1024  # the first kilobyte belongs to the system
RANK_SHIFT = 24  # a shared address has its block's rank in the cluster above its offset


def swizzled(offsets, swizzle_bytes):
    """The chunks that hold these bytes. A swizzle permutes the chunks of each 128 bytes by its address."""
    return (offsets ^ offsets >> 3 & max(swizzle_bytes - CHUNK, 0)) // CHUNK


def chunk_set(chunks):
    if isinstance(chunks, np.ndarray):
        return int.from_bytes(np.packbits(np.bincount(chunks.ravel()) > 0, bitorder="little").tobytes(), "little")
    return sum(1 << chunk for chunk in set(chunks))


def _refuse(chunks, problem):
    if chunks:
        raise Fault(f"shared address {((chunks & -chunks).bit_length() - 1) * CHUNK:#x} {problem}")


class Shared:
    def __init__(self, base, size):
        self.base, self.bytes = base, np.full(size, JUNK, np.uint8)
        self.chunks = self.bytes[: size // CHUNK * CHUNK].reshape(-1, CHUNK)
        self.outside = ~((1 << size // CHUNK) - (1 << START // CHUNK))
        self.incoming, self.unfenced, self.readers = 0, 0, {}

    def view(self, address, nbytes):
        if not START <= (offset := address - self.base) <= self.bytes.size - nbytes:
            raise Fault(f"shared addresses {offset:#x} to {offset + nbytes:#x} are outside the block's memory")
        return self.bytes[offset : offset + nbytes]

    def check(self, chunks, use):
        """`use` is "read", or a word for something that loses the contents."""
        _refuse(chunks & self.incoming, f"is {use} while a copy into it is in flight")
        for reading, reader in self.readers.values() if use != "read" else ():
            _refuse(chunks & reading, f"is {use} while {reader} may still read it")

    def fence(self, uncovered):
        """A proxy fence covers all but the writes that other warps have not yet published."""
        self.unfenced &= functools.reduce(operator.or_, uncovered, 0)

    def begin_async_read(self, chunks, reader):
        """Returns the function that ends it, which may be called more than once."""
        _refuse(chunks & self.outside, "is outside the block's memory")
        self.check(chunks, "read")
        _refuse(chunks & self.unfenced, "is read by the async proxy with no fence.proxy.async since a thread wrote it")
        self.readers[key := object()] = chunks, reader
        return lambda: self.readers.pop(key, None)
