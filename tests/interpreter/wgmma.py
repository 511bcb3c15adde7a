"""Hopper's warpgroup products.

A group of them is computed when all four warps have committed it. Until a warp has waited for the group, it may not
use the accumulators, and until one of the four has, nothing may change the operands.
"""

import collections
import functools

import numpy as np

from .decode import instruction
from .errors import Fault, require
from .matrices import Matrix, multiply

_Issued = collections.namedtuple("_Issued", "d kind flags a_in_registers a b adds")


class _Hold:
    """Until it is released, the warp may neither use the registers in `results` nor write those in `operands`."""

    def __init__(self, line):
        self.owner, self.results, self.operands = f"the wgmma of PTX line {line}", set(), set()
        self.ends = None  # once the group is committed, the functions that end its reads of shared memory

    def check(self, step):
        if self.results.isdisjoint(step.uses) and self.operands.isdisjoint(step.writes):
            return
        for one in step.instructions:
            writes = () if one.opcode.startswith("wgmma") else one.writes  # products may queue on an accumulator
            if one.opcode.startswith("mov") and self.ends is not None and not self.results.isdisjoint(one.reads):
                self.results.update(writes)  # the compiler emits such moves, and the assembler removes them
            elif not self.results.isdisjoint([*one.reads, *writes]):
                raise Fault(f"PTX line {one.line} uses a result of {self.owner} before waiting for it")
            elif not self.operands.isdisjoint(writes):
                raise Fault(f"PTX line {one.line} overwrites an operand of {self.owner} before waiting for it")


class _Product:
    """Consecutive instructions of one form that add to one accumulator, computed as one."""

    def __init__(self, chain):
        self.first = first = chain[0]
        sign_a, sign_b, *transposed = (flag.names[0] for flag in first.flags)
        transposed_a, transposed_b = (0, 0, *transposed)[-2:]  # fp8 has neither flag, and A in registers has none
        self.sign, a = sign_a * sign_b, [one.a for one in chain]
        self.a = np.ravel([x.row for x in a]) if first.a_in_registers else Matrix(a, first.kind, 64, transposed_a)
        self.b = Matrix([one.b for one in chain], first.kind, 2 * len(first.d.row), transposed_b)
        self.covered = self.b.covered if first.a_in_registers else self.b.covered | self.a.covered

    def compute(self, shared, registers):
        """A thread has rows lane / 4 and 8 below, and every fourth pair of columns (or, of A, every fourth word)."""
        if self.first.a_in_registers:
            words = registers[:, self.a].reshape(4, -1, 2, 8, 4).transpose(0, 2, 3, 1, 4).copy()
            a = words.reshape(64, -1).view(self.b.dtype).astype("f4")
        else:
            a = self.a.read(shared)
        product, rows = multiply(a * self.sign, self.b.read(shared)), self.first.d.row
        fragments = product.reshape(4, 2, 8, -1, 4, 2).transpose(0, 3, 1, 5, 2, 4).reshape(4, -1, 32)
        registers[:, rows] = fragments + registers[:, rows] if self.first.adds else fragments


@functools.lru_cache(maxsize=1024)
def _products(issued):
    chains, last = [], None
    for one in issued:
        form = one.d.names, one.kind, one.flags, one.a_in_registers
        if form != last or not one.adds:
            chains.append([])
        chains[-1].append(one)
        last = form
    return [_Product(chain) for chain in chains]


def _open_hold(warp):
    if not warp.holds or warp.holds[-1].ends is not None:
        warp.holds.append(_Hold(warp.step.line))
    return warp.holds[-1]


@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k(?:16|32)\.f32\.(bf16|f16|e4m3)\.\1")
def _issue(warp, kind, d, a, b, adds, *flags):
    hold, in_registers = _open_hold(warp), len(a.names) > 1
    hold.results.update(d.names)
    hold.operands.update(a.names if in_registers else ())
    a = a if in_registers else warp.at(a, 0)
    warp.wgmmas.append(_Issued(d, kind, flags, in_registers, a, warp.at(b, 0), warp.at(adds, 0)))


@instruction(r"wgmma\.commit_group\.sync\.aligned")
def _commit(warp):
    block, group, hold = warp.block, warp.block.warpgroups[warp.index // 4], _open_hold(warp)
    products, warp.last_poll = _products(tuple(warp.wgmmas)), None
    for product in products:
        block.shared.begin_async_read(product.b.covered, hold.owner)()  # of A, a warp reads only its own rows
    if group.arrived == 3:
        require(all(other.wgmmas == warp.wgmmas for other in group.warps), "its warpgroup commits other wgmmas")
        ends = [block.shared.begin_async_read(product.covered, hold.owner) for product in products]
        for product in products:
            product.compute(block.shared, block.files["f4"][group.warps[0].index :][:4])
        for member in group.warps:
            member.wgmmas, member.holds[-1].ends = [], ends
    yield group.arrive(4)


@instruction(r"wgmma\.wait_group\.sync\.aligned")
def _wait(warp, count):
    while sum(hold.ends is not None for hold in warp.holds) > warp.at(count, 0):
        for end_read in warp.holds.pop(0).ends:
            end_read()
    yield
