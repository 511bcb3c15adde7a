"""Register files. An operand is a row of 32 lanes; constants and special registers get rows too."""

import collections
from typing import NamedTuple

import numpy as np

from .errors import Unsupported
from .ptx import Register

LANES = np.arange(32)
"""Stands for the whole warp wherever a set of lanes is passed."""

JUNK = 0x7FF7_7FF7_7FF7_7FF7
"""A NaN in every float format, and a large integer."""

TYPES = {
    f"{kind}{bits}": np.dtype(f"{code}{bits // 8}") for kind, code in ("bu", "uu", "si") for bits in (8, 16, 32, 64)
}
TYPES |= {"pred": np.dtype(bool), "f32": np.dtype("f4")}
TYPES |= dict.fromkeys(("f16", "bf16", "e4m3x2"), TYPES["u16"]) | dict.fromkeys(("f16x2", "bf16x2"), TYPES["u32"])

_FILES = {1: TYPES["pred"], 2: TYPES["u16"], 4: TYPES["u32"], 8: TYPES["u64"]}
_VIEWS = [(width, dtype) for width in _FILES for dtype in dict.fromkeys(TYPES.values()) if dtype.itemsize <= width]
_VIEW_INDEX = {view: index for index, view in enumerate(_VIEWS)}


class Slot(NamedTuple):
    """Where an operand is. A type narrower than its register sees the low bytes."""

    view: int
    row: int

    def get(self, warp):
        return warp.views[self.view][self.row]

    def at(self, warp, lane):
        return warp.views[self.view].item(self.row, lane)

    def put(self, warp, lanes, values):
        warp.views[self.view][self.row][... if lanes is LANES else lanes] = values

    def is_uniform(self, warp):
        row = self.get(warp).tobytes()
        return row == row[: len(row) // 32] * 32

    def uniform(self, warp, lanes):
        if not self.is_uniform(warp) and len(values := set(self.get(warp)[lanes].tolist())) > 1:
            raise Unsupported(f"an operand differs between lanes: {values}")
        return self.at(warp, lanes[0])


class Pointer(NamedTuple):
    base: Slot
    offset: int

    def get(self, warp, lanes):
        return self.base.get(warp)[lanes].astype(np.int64) + self.offset

    def at(self, warp, lane):
        return self.base.at(warp, lane) + self.offset

    def uniform(self, warp, lanes):
        return self.base.uniform(warp, lanes) + self.offset


class Layout:
    """Gives each operand of a program its row. There is one file for each width of register."""

    def __init__(self):
        self._rows = {width: {} for width in _FILES}
        self._constants = collections.defaultdict(dict)
        self._names = []
        self._bits = {}

    def bit(self, register):
        """Sets of registers are integers, with one bit for each."""
        return 1 << self._bits.setdefault(register, len(self._bits))

    def slot(self, operand, dtype):
        width = operand.width if isinstance(operand, Register) else dtype.itemsize
        if isinstance(operand, float):
            operand = np.float32(operand).view(np.uint32).item()
        rows = self._rows[width]
        if operand not in rows:
            if isinstance(operand, int):
                self._constants[width][len(rows)] = operand % (1 << 8 * width)
            elif isinstance(operand, str) and operand != "_":
                self._names.append((width, len(rows), operand))
            rows[operand] = len(rows)
        return Slot(_VIEW_INDEX[width, dtype], rows[operand])

    def allocate(self, warps, named):
        """A block's registers, as views of shape (warps, rows, lanes). `named` has symbols and special registers."""
        files = {}
        for width, dtype in _FILES.items():
            files[width] = np.full((warps, len(self._rows[width]), 32), JUNK % (1 << 8 * width), dtype)
            constants = self._constants[width]
            files[width][:, list(constants)] = np.array(list(constants.values()), dtype)[:, None]
        for width, row, name in self._names:
            if name not in named:
                raise Unsupported(f"unknown operand {name}")
            files[width][:, row] = np.asarray(named[name]).astype(_FILES[width])
        return [files[width].view(dtype)[..., :: width // dtype.itemsize] for width, dtype in _VIEWS]
