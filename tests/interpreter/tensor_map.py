"""Tiled tensor maps: what the driver accepts, and which global bytes a box covers."""

import functools
import math
import struct
from dataclasses import dataclass

import numpy as np

from .errors import Fault

SIZE = 128
_MAGIC = b"tm"
_BIT_85 = 0x20  # of byte 10. It means nothing here, and is set so that a test can see the runtime clear it
_LAYOUT = struct.Struct("<Q2sHBBH5Q4Q5H")


class Refused(ValueError):
    """`cuTensorMapEncodeTiled` would return CUDA_ERROR_INVALID_VALUE."""


@dataclass(frozen=True)
class TensorMap:
    """Axes are innermost first. `strides` are in bytes, and include the innermost."""

    address: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int

    @property
    def box_bytes(self):
        return math.prod(self.box) * self.strides[0]

    def window(self, memory, corner):
        """The part of the box at `corner` that is within bounds: a view of its global bytes, and its place in the box.

        Both have the outermost axis first, and bytes for the innermost. None if the whole box is out of bounds.
        """
        if len(corner) != len(self.dims):
            raise Fault(f"{len(corner)} coordinates for a tensor map of rank {len(self.dims)}")
        if corner[0] * self.strides[0] % 16:
            raise Fault(f"the innermost coordinate, {corner[0]}, is not at a multiple of 16 bytes")
        first, extent, shape, place = self.address, 1, [], []
        for axis, (at, dim, stride, box) in enumerate(zip(corner, self.dims, self.strides, self.box, strict=True)):
            low, high = max(at, 0), min(at + box, dim)
            if low >= high:
                return None
            first += low * stride
            scale, step = (stride, 1) if axis == 0 else (1, stride)
            shape.insert(0, (high - low) * scale)
            place.insert(0, slice((low - at) * scale, (high - at) * scale))
            extent += (shape[0] - 1) * step
        strides = (*self.strides[:0:-1], 1)
        return np.ndarray(shape, np.uint8, memory.view(first, extent), 0, strides), tuple(place)

    def empty_box(self):
        return np.zeros((*self.box[:0:-1], self.box[0] * self.strides[0]), np.uint8)


def encode(item_bytes, address, dims, byte_strides, box, swizzle_bytes):
    """As the driver takes them: axes innermost first, and no stride for the innermost."""
    rank = len(dims)
    if not 1 <= rank <= 5 or len(box) != rank or len(byte_strides) != rank - 1:
        raise Refused(f"need 1 to 5 dims, as many box sizes and one stride fewer: {dims}, {box}, {byte_strides}")
    row_bytes = box[0] * item_bytes
    rules = {
        "items have 1, 2, 4 or 8 bytes": item_bytes in (1, 2, 4, 8),
        "the address is a multiple of 16": address % 16 == 0 and 0 <= address < 1 << 57,
        "dims are from 1 to 2**32": all(1 <= dim <= 1 << 32 for dim in dims),
        "strides are multiples of 16 below 2**40": all(0 <= s < 1 << 40 and s % 16 == 0 for s in byte_strides),
        "box sizes are from 1 to 256": all(1 <= size <= 256 for size in box),
        "a row of the box is a multiple of 16 bytes": row_bytes % 16 == 0,
        "the swizzle is 0, 32, 64 or 128 bytes": swizzle_bytes in (0, 32, 64, 128),
        "a row of the box fits in the swizzle": swizzle_bytes == 0 or row_bytes <= swizzle_bytes,
    }
    for rule, holds in rules.items():
        if not holds:
            raise Refused(f"it must be that {rule}: {address=:#x}, {dims=}, {byte_strides=}, {box=}, {swizzle_bytes=}")
    unused = (0,) * (5 - rank)
    head = address, _MAGIC, _BIT_85, rank, item_bytes, swizzle_bytes
    return _LAYOUT.pack(*head, *dims, *unused, *byte_strides, *unused, *box, *unused).ljust(SIZE, b"\0")


@functools.lru_cache(maxsize=256)
def decode(encoded):
    address, magic, _, rank, item_bytes, swizzle_bytes, *rest = _LAYOUT.unpack_from(encoded)
    if magic != _MAGIC:
        raise Fault("the operand does not point at a tensor map")
    if address % 16:
        raise Fault(f"the tensor map's address, {address:#x}, is not a multiple of 16")
    dims, strides, box = rest[:rank], (item_bytes, *rest[5 : 4 + rank]), rest[9 : 9 + rank]
    return TensorMap(address, tuple(dims), strides, tuple(box), swizzle_bytes)
