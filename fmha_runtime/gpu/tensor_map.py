"""Tensor maps: the descriptors through which TMA reads an operand."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

from fmha_runtime.dtypes import FP8, ITEM_BYTES
from fmha_runtime.gpu import driver
from fmha_runtime.packs.cards import Card
from fmha_runtime.packs.manifest import Parameter
from fmha_runtime.problem.sizes import round_up
from fmha_runtime.recipes.steps import Tiles

BYTES = 128
_POSITIONS = {"batch": 0, "row": 1, "head": 2, "dim": 3}
_SMALL_BYTES = 128 << 10


@dataclass(frozen=True)
class Description:
    """All of a map but its address."""

    dtype: str
    box: tuple[int, ...]
    swizzle: int
    geometry: tuple[int, ...]
    """The extents, innermost first, and then the strides in bytes of all but the first."""
    is_fragile: bool
    """On Blackwell, the driver sets a bit that can make TMA fault on a strided view of an allocation under 128 KiB."""

    @classmethod
    def of(cls, parameter: Parameter, tiles: Tiles, card: Card) -> Description:
        layout, item = tiles.layout, ITEM_BYTES[tiles.layout.dtype]
        positions = [_POSITIONS[axis] for axis in parameter.axes]
        # The driver refuses an extent of 0. Kernels read nothing of an empty operand, so one row stands in for it.
        shape = (1, 1, 1, layout.shape[3]) if layout.is_empty else layout.shape
        strides = [round_up(shape[3] * item, 16) if shape[i] == 1 else layout.strides[i] * item for i in positions[1:]]
        return cls(
            dtype=layout.dtype,
            box=tuple(int(tiles.box.get(axis, most)) for axis, most in zip(parameter.axes, parameter.box, strict=True)),
            swizzle=parameter.swizzle,
            geometry=(*(shape[i] for i in positions), *strides),
            is_fragile=card.capability[0] == 10 and layout.span[1] <= _SMALL_BYTES,
        )


class TensorMap:
    """A map at `destination`, in host memory, whose geometry lies as 64-bit words at `geometry`.

    It starts `offset` bytes into its operand.

    The driver is called through ctypes: the bindings would have it write to memory that is not aligned as it asks.
    """

    def __init__(self, description: Description, destination: int, geometry: int, offset: int = 0) -> None:
        self._offset, self._start = offset, 0
        self._words = (ctypes.c_char * (8 * len(description.geometry))).from_address(geometry)
        self._encoded = b""
        cu, rank = driver.api(), len(description.box)
        element = "UINT8" if description.dtype == FP8 else description.dtype.upper()
        swizzle = f"{description.swizzle}B" if description.swizzle else "NONE"
        self._address, self._handle = ctypes.c_void_p(), cu.CUtensorMap(_ptr=destination)
        self._encode, self._replace = driver.entry_point("cuTensorMapEncodeTiled"), cu.cuTensorMapReplaceAddress
        self._second_word = ctypes.c_uint64.from_address(destination + 8) if description.is_fragile else None
        self._arguments: tuple[Any, ...] = (
            ctypes.c_void_p(destination),
            int(getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}")),
            rank,
            self._address,
            ctypes.c_void_p(geometry),
            ctypes.c_void_p(geometry + 8 * rank),
            (ctypes.c_uint32 * rank)(*description.box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
            int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )

    def renew(self, address: int) -> None:
        """For when the geometry may have changed. That of a cache seldom has. Needs a current context."""
        if (geometry := self._words.raw) != self._encoded:
            self._encode_at(address)
            self._encoded, self._start = geometry, address
        elif address != self._start:
            self.move(address)

    def _encode_at(self, address: int) -> None:
        self._address.value = address + self._offset
        if status := self._encode(*self._arguments):
            raise driver.failure("cuTensorMapEncodeTiled", driver.api().CUresult(status))
        if self._second_word is not None:  # the remedy in NVIDIA's notes for driver 595.71.05, which all may need
            self._second_word.value &= ~(1 << 21)

    def move(self, address: int) -> None:
        """For a map whose geometry is as it was last encoded."""
        if status := self._replace(self._handle, address + self._offset)[0]:
            raise driver.failure("cuTensorMapReplaceAddress", status)
        self._start = address
