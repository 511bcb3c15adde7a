"""Hopper's warpgroup products.

A group of them is computed when all four warps have committed it. Until a warp has waited for the group, it may not
use the accumulators, and until one of the four has, nothing may change the operands.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .decode import decodes
from .errors import Fault, Unsupported
from .matrices import Descriptor, Operand, from_bytes
from .warp import Hold


class _Form(NamedTuple):
    """What consecutive instructions must share to be computed as one product."""

    kind: str
    columns: int
    accumulator: tuple
    a_in_registers: bool
    sign: int
    transposed_a: bool
    transposed_b: bool


@dataclass(frozen=True, eq=False)
class _Instruction:
    form: _Form
    a: tuple
    line: int


def _descriptor(bits):
    if bits >> 49 & 7:
        raise Unsupported("a matrix descriptor has a base offset")
    return Descriptor.unpack(bits, (0, 128, 64, 32)[bits >> 62])


class _Product:
    def __init__(self, issued):
        instructions, a_descriptors, b_descriptors, accumulates = zip(*issued, strict=True)
        self.form = form = instructions[0].form
        self.accumulates, self.rows = accumulates[0], np.array([slot.row for slot in form.accumulator])
        self.b = Operand(map(_descriptor, b_descriptors), form.kind, form.columns, form.transposed_b)
        self.covered = self.b.covered
        if form.a_in_registers:
            self.a = [slot for instruction in instructions for slot in instruction.a]
        else:
            self.a = Operand(map(_descriptor, a_descriptors), form.kind, 64, form.transposed_a)
            self.covered |= self.a.covered

    def compute(self, block, warps):
        """A thread has rows lane / 4 and 8 below, and every fourth pair of columns (or, of A, every fourth word)."""
        if self.form.a_in_registers:
            words = block.views[self.a[0].view][warps, [slot.row for slot in self.a]]
            a = from_bytes(
                self.form.kind, words.reshape(4, -1, 2, 8, 4).transpose(0, 2, 3, 1, 4).copy().reshape(64, -1)
            )
        else:
            a = self.a.read(block.shared)
        product = (a * self.form.sign) @ self.b.read(block.shared).T
        fragments = product.reshape(4, 2, 8, -1, 4, 2).transpose(0, 3, 1, 5, 2, 4).reshape(4, -1, 32)
        registers = block.views[self.form.accumulator[0].view]
        registers[warps, self.rows] = fragments + registers[warps, self.rows] if self.accumulates else fragments


@functools.lru_cache(maxsize=1024)
def _products(issued):
    chains = []
    for entry in issued:
        instruction, _, _, accumulates = entry
        if not (chains and accumulates and chains[-1][0][0].form == instruction.form):
            chains.append([])
        chains[-1].append(entry)
    return [_Product(chain) for chain in chains]


@decodes(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(?:16|32)\.f32\.(bf16|f16|e4m3)\.\2", converged=True)
def _issue(site, columns, kind):
    accumulator, a, b, accumulates, sign_a, sign_b, *transposed = site.operands
    in_registers = isinstance(a, tuple)
    slots = tuple(site.layout.slot(register, np.dtype("f4")) for register in accumulator)  # may be in flight already
    form = _Form(kind, int(columns), slots, in_registers, sign_a * sign_b, *map(bool, [0, 0, *transposed][-2:]))
    a_slots = tuple(site.source(register, "b32") for register in a) if in_registers else (site.source(a, "b64"),)
    instruction = _Instruction(form, a_slots, site.instruction.line)
    b, accumulates = site.source(b, "b64"), site.source(accumulates, "pred")
    results, operands = site.bits(accumulator), site.bits(a) if in_registers else 0

    def execute(warp, lanes):
        a_descriptor = None if in_registers else a_slots[0].at(warp, 0)
        warp.wgmmas.append((instruction, a_descriptor, b.at(warp, 0), accumulates.at(warp, 0)))
        if not warp.holds or warp.holds[-1].committed:
            warp.holds.append(Hold(f"the wgmma of PTX line {instruction.line}"))
        warp.holds[-1].results |= results
        warp.holds[-1].operands |= operands

    return execute


@decodes(r"wgmma\.commit_group\.sync\.aligned", converged=True, signals=True)
def _commit(site):
    def arrive(warp, lanes):
        block, barrier = warp.block, warp.block.warpgroups[warp.index // 4]
        products = _products(tuple(warp.wgmmas))
        for product in products:
            block.shared.check_async_read(product.b.covered)  # of A, a warp reads only its own rows
        if not products:
            warp.holds.append(Hold("an empty group"))
        if len(barrier.arrived) == 3:
            if any(other.wgmmas != warp.wgmmas for other in barrier.warps):
                raise Fault("the warps of a warpgroup commit different wgmmas or descriptors")
            ends = [block.shared.begin_async_read(product.covered, warp.holds[-1].owner) for product in products]
            for product in products:
                product.compute(block, slice(barrier.warps[0].index, barrier.warps[0].index + 4))
            for member in barrier.warps:
                member.wgmmas, member.holds[-1].committed, member.holds[-1].on_release = [], True, ends
        barrier.arrive(warp, 4)

    return arrive, lambda warp, lanes: warp.block.warpgroups[warp.index // 4].wait(warp)


@decodes(r"wgmma\.wait_group\.sync\.aligned", converged=True, signals=True)
def _wait(site):
    def execute(warp, lanes):
        while sum(hold.committed for hold in warp.holds) > site.operands[0]:
            for end_read in warp.holds.pop(0).on_release:
                end_read()

    return execute
