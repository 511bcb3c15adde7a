"""Reads what the audit needs out of a cubin, which is an ELF file with one kernel."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass

# NVIDIA documents none of these numbers. They are what cuobjdump shows for the pinned DSL's output.
_SIZED = 4  # the format of an attribute whose 16-bit value is the length of a payload
_REQUIRED_THREADS, _FRAME_SIZE, _STACK_SIZE, _PARAMETER, _REGISTERS = 0x10, 0x11, 0x12, 0x17, 0x2F
_WARPGROUP_MMA = (0x1F0, 0x1F3)  # HGMMA (16-bit) and QGMMA (fp8), in the low nine bits of an instruction
_WARPGROUP_SYNC, _WAITS = 0x1C5, 1 << 47  # WARPGROUP.ARRIVE, or with that bit WARPGROUP.DEPBAR
_SET_MAX_REGISTERS = 0x1C8
_COPY_TO_UNIFORM = 0xDAE  # LDGSTS with one field for both a uniform offset and a descriptor, in the low twelve bits
_NO_SCOREBOARD = 7  # in bits 84 to 86 of a warpgroup MMA; the last of a group has 0 there, shown as `gsb0`


@dataclass(frozen=True)
class Contents:
    """What the assembler made of a kernel."""

    parameter_sizes: tuple[int, ...]
    threads: int | None
    """The block size that the kernel insists on, if any."""
    code_bytes: int
    registers: int
    stack_bytes: int
    static_shared_bytes: int
    wgmmas: int
    chained_wgmmas: int
    """Those that another of the same group follows without a wait."""
    wgmma_waits: int
    register_handovers: int
    """`setmaxnreg` instructions."""
    illegal_copies: int
    """`cp.async` instructions that a card refuses to run."""


def read(image: bytes, symbol: str) -> Contents:
    """Raises ValueError unless `image` is a cubin that defines `symbol`."""
    try:
        sections = _sections(image)
        code, _ = sections[f".text.{symbol}"]
        records = [*_attributes(sections[".nv.info"][0]), *_attributes(sections[f".nv.info.{symbol}"][0])]
        instructions = [(low & 0x1FF, low, high) for low, high in struct.iter_unpack("<QQ", code)]
    except (KeyError, IndexError, ValueError, struct.error):
        raise ValueError(f"this is not a cubin that defines {symbol}") from None

    def values(attribute: int, layout: str) -> list[tuple[int, ...]]:
        return [struct.unpack(layout, payload) for found, payload in records if found == attribute]

    scoreboards = [high >> 20 & 7 for op, _, high in instructions if op in _WARPGROUP_MMA]
    return Contents(
        parameter_sizes=tuple(flags >> 18 for _, flags in sorted(values(_PARAMETER, "<4xH2xI"))),
        threads=next(map(math.prod, values(_REQUIRED_THREADS, "<3I")), None),
        code_bytes=len(code),
        registers=max(values(_REGISTERS, "<4xI"))[0],
        stack_bytes=max(values(_FRAME_SIZE, "<4xI") + values(_STACK_SIZE, "<4xI"))[0],
        static_shared_bytes=sections.get(f".nv.shared.{symbol}", (b"", 0))[1],
        wgmmas=len(scoreboards),
        chained_wgmmas=scoreboards.count(_NO_SCOREBOARD),
        wgmma_waits=sum(op == _WARPGROUP_SYNC and bool(low & _WAITS) for op, low, _ in instructions),
        register_handovers=sum(op == _SET_MAX_REGISTERS for op, _, _ in instructions),
        illegal_copies=sum(low & 0xFFF == _COPY_TO_UNIFORM for _, low, _ in instructions),
    )


def _sections(image: bytes) -> dict[str, tuple[bytes, int]]:
    """Each section's bytes and its size, which is all that a section of shared memory has."""
    magic, table, entry_bytes, count, names_index = struct.unpack_from("<4s36xQ10x3H", image)
    if magic != b"\x7fELF":
        raise ValueError
    headers = [struct.unpack_from("<I20xQQ", image, table + index * entry_bytes) for index in range(count)]
    names = headers[names_index][1]
    return {
        image[names + name : image.index(0, names + name)].decode(): (image[start : start + size], size)
        for name, start, size in headers
    }


def _attributes(section: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position < len(section):
        form, attribute, value = struct.unpack_from("<BBH", section, position)
        position += 4
        if form == _SIZED:
            yield attribute, section[position : position + value]
            position += value
