"""The operands that tensor cores read from shared memory."""

import numpy as np

from .arithmetic import TYPES
from .errors import Unsupported, require
from .shared import CHUNK, chunk_set, swizzled

DEPTH_BYTES = 32  # of one instruction's operands, along the axis that is summed over


def _chunks(descriptor, rows, item_bytes, transposed):
    """By row and then depth; or if the operand is transposed, by depth and then row."""
    require(descriptor >> 49 & 0x1FFF == 0, f"the matrix descriptor {descriptor:#x}", Unsupported)
    swizzle_bytes = (0, 128, 64, 32)[descriptor >> 62 & 3]
    start, across, down = ((descriptor >> at & 0x3FFF) * CHUNK for at in (0, 16, 32))
    if transposed and not swizzle_bytes:
        across, down = down, across
    lines, line_bytes = (DEPTH_BYTES // item_bytes, rows * item_bytes) if transposed else (rows, DEPTH_BYTES)
    line, byte, pitch = np.arange(lines)[:, None], np.arange(0, line_bytes, CHUNK), swizzle_bytes or CHUNK
    return swizzled(start + line // 8 * down + line % 8 * pitch + byte // pitch * across + byte % pitch, swizzle_bytes)


class Matrix:
    """The operands of several instructions, side by side along their depth."""

    def __init__(self, descriptors, kind, rows, transposed):
        self.dtype, self.transposed = np.dtype(TYPES[kind]), transposed
        tables = [_chunks(bits, rows, self.dtype.itemsize, transposed) for bits in descriptors]
        self.table = np.concatenate(tables, axis=0 if transposed else 1)
        self.covered = chunk_set(self.table.ravel().tolist())

    def read(self, shared):
        """As float32, of shape (rows, depth)."""
        values = shared.chunks.take(self.table, axis=0).reshape(len(self.table), -1).view(self.dtype).astype("f4")
        return values.T if self.transposed else values


def multiply(a, b):
    """`a @ b.T`, rounded once. In float32, a row's last bits would depend on its place, as they do not on a card."""
    return np.matmul(a, b.T, dtype="f8").astype("f4")
