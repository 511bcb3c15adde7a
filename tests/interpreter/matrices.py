"""The operands that tensor cores read from shared memory."""

from typing import NamedTuple

import numpy as np

from . import floats
from .shared import CHUNK, chunk_set, swizzled

DEPTH_BYTES = 32
"""Of one instruction's operands, along the axis that is summed over."""


class Descriptor(NamedTuple):
    start: int
    leading_offset: int
    stride_offset: int
    swizzle_bytes: int

    @classmethod
    def unpack(cls, bits, swizzle_bytes):
        return cls(*((bits >> at & 0x3FFF) * CHUNK for at in (0, 16, 32)), swizzle_bytes)

    def chunks(self, rows, item_bytes, transposed):
        """The operand's chunks, by row and then depth; or if it is transposed, by depth and then row."""
        pitch = self.swizzle_bytes or CHUNK
        lines, line_bytes = (DEPTH_BYTES // item_bytes, rows * item_bytes) if transposed else (rows, DEPTH_BYTES)
        line, byte = np.arange(lines)[:, None], np.arange(0, line_bytes, CHUNK)
        across, down = self.leading_offset, self.stride_offset
        if transposed and not self.swizzle_bytes:
            across, down = down, across
        addresses = self.start + line // 8 * down + line % 8 * pitch + byte // pitch * across + byte % pitch
        return swizzled(addresses, self.swizzle_bytes)


class Operand:
    """The operands of several instructions, side by side along their depth."""

    def __init__(self, descriptors, kind, rows, transposed):
        self.kind, self.transposed = kind, transposed
        tables = [descriptor.chunks(rows, floats.BITS[kind] // 8, transposed) for descriptor in descriptors]
        self.table = np.concatenate(tables, axis=0 if transposed else 1)
        self.covered = chunk_set(self.table)

    def read(self, shared):
        """As float32, of shape (rows, depth)."""
        values = from_bytes(self.kind, shared.chunks.take(self.table, axis=0).reshape(len(self.table), -1))
        return values.T if self.transposed else values


def from_bytes(kind, data):
    return floats.widen(kind, data.view(f"u{floats.BITS[kind] // 8}"))
