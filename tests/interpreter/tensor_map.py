"""Tiled tensor maps: what the driver accepts, and which global bytes a box covers."""

import functools
import struct
from typing import NamedTuple

import numpy as np

from .errors import require

_MAGIC = b"tm"
_BIT_85 = 0x20  # of byte 10. It means nothing here, and is set so that a test can see the runtime clear it
_LAYOUT = struct.Struct("<Q2sHBBH5Q4Q5H30x")


class Refused(ValueError):
    """`cuTensorMapEncodeTiled` would return CUDA_ERROR_INVALID_VALUE."""


class TensorMap(NamedTuple):
    """Axes are innermost first. `strides` are in bytes, and include the innermost."""

    address: int
    dims: tuple
    strides: tuple
    box: tuple
    swizzle_bytes: int

    def window(self, memory, corner):
        """A box of zeros; the part of it that is within bounds at `corner`; and that part in global memory."""
        require(len(corner) == len(self.dims), "the tensor map has another rank")
        require(corner[0] * self.strides[0] % 16 == 0, "the innermost coordinate is not at a multiple of 16 bytes")
        box, strides = np.zeros(self.box[::-1], f"u{self.strides[0]}"), self.strides[::-1]
        part = box[tuple(slice(max(-at, 0), max(dim - at, 0)) for at, dim in zip(corner, self.dims, strict=True))[::-1]]
        if not part.size:
            return box, part, part
        first = self.address + sum(max(at, 0) * stride for at, stride in zip(corner, self.strides, strict=True))
        extent = box.itemsize + sum((size - 1) * stride for size, stride in zip(part.shape, strides, strict=True))
        return box, part, np.ndarray(part.shape, box.dtype, memory.view(first, extent), 0, strides)


def encode(item_bytes, address, dims, byte_strides, box, swizzle_bytes):
    """As the driver takes them: axes innermost first, and no stride for the innermost."""
    rank, row_bytes, unused = len(dims), box[0] * item_bytes if box else 0, (0,) * (5 - len(dims))
    rules = {
        "there are 1 to 5 axes": 1 <= rank <= 5 and len(box) == len(byte_strides) + 1 == rank,
        "items have 1, 2, 4 or 8 bytes": item_bytes in (1, 2, 4, 8),
        "the address is a multiple of 16": address % 16 == 0 and 0 <= address < 1 << 57,
        "dims are from 1 to 2**32": all(1 <= dim <= 1 << 32 for dim in dims),
        "strides are multiples of 16 below 2**40": all(0 <= s < 1 << 40 and s % 16 == 0 for s in byte_strides),
        "box sizes are from 1 to 256": all(1 <= size <= 256 for size in box),
        "a row of the box is a multiple of 16 bytes": row_bytes % 16 == 0,
        "the swizzle is 0, 32, 64 or 128 bytes": swizzle_bytes in (0, 32, 64, 128),
        "a row of the box fits in the swizzle": swizzle_bytes == 0 or row_bytes <= swizzle_bytes,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise Refused(f"it must be that {broken[0]}: {address=:#x}, {dims=}, {byte_strides=}, {box=}, {swizzle_bytes=}")
    head = address, _MAGIC, _BIT_85, rank, item_bytes, swizzle_bytes
    return _LAYOUT.pack(*head, *dims, *unused, *byte_strides, *unused, *box, *unused)


@functools.lru_cache(maxsize=256)
def decode(encoded):
    require(encoded[8:10] == _MAGIC, "the operand does not point at a tensor map")
    address, _, _, rank, item_bytes, swizzle_bytes, *rest = _LAYOUT.unpack(encoded)
    require(address % 16 == 0, f"the tensor map's address, {address:#x}, is not a multiple of 16")
    return TensorMap(address, (*rest[:rank],), (item_bytes, *rest[5 : 4 + rank]), (*rest[9 : 9 + rank],), swizzle_bytes)
