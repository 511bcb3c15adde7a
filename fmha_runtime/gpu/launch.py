"""The launcher: turns any recipe into launches, given the values of its sizes and the addresses of its operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fmha_runtime.dtypes import ITEM_BYTES
from fmha_runtime.errors import ArgumentError
from fmha_runtime.gpu import driver
from fmha_runtime.gpu.parameters import Block, Blueprint
from fmha_runtime.problem.layout import Layout
from fmha_runtime.problem.options import AUX, BLOCK_LISTS, BY_SCORE
from fmha_runtime.problem.sizes import Trace, round_up
from fmha_runtime.recipes.steps import Address, Fill, Job

WORKSPACE = "workspace"

_READ_BY_ITEM = frozenset(AUX).union(BY_SCORE, *BLOCK_LISTS)
"""Other operands with four axes are read in rows."""


class Launcher:
    """Launches one job on one GPU, at any sizes that its trace holds for. Safe to share between threads.

    `names` orders the addresses that `launch` takes. `numbers` has the bits of the float32 operands that were given as
    Python numbers, which are written behind the recipe's workspace before each launch.
    """

    def __init__(
        self, job: Job, device: driver.Device, trace: Trace, names: Sequence[str], numbers: Mapping[str, int]
    ) -> None:
        recipe, self.device, self._cu = job.recipe, device, driver.api()
        steps = [step for step in recipe.steps if step.blocks]
        end = round_up(recipe.workspace_bytes, 16) if numbers else recipe.workspace_bytes
        self._numbers = {name: end + 16 * i for i, name in enumerate(numbers)}
        self.workspace_bytes = end + 16 * len(numbers) if steps else 0
        self.names = (*names, WORKSPACE) if self.workspace_bytes and WORKSPACE not in names else tuple(names)
        self._alignments = [self._alignment(name, job.operands) for name in self.names]
        self._aliases = [(self.names.index(a), self.names.index(b)) for a, b in job.aliases.items()]

        fills = [*recipe.all_fills, *(Fill(Address(name), 1, bits) for name, bits in numbers.items())]
        self._fills = [self._fill(fill, trace) for fill in fills] if steps else []
        self._blueprint = Blueprint(steps, device, trace, self._locate)
        self.kernels = [step.kernel for step in steps]
        self.idle: list[Block] = []

    def _fill(self, fill: Fill, trace: Trace) -> tuple[str, Any, int]:
        """A memset, its operand's place among the addresses, and that of its numbers among the values."""
        operand, offset = self._locate(fill.address)
        return f"cuMemsetD{8 * fill.item_bytes}Async", operand, trace.output(offset, fill.bits, fill.count)

    def _alignment(self, name: str, operands: Mapping[str, Layout]) -> int:
        """0 for an operand whose address is never used."""
        if name == WORKSPACE:
            return 16 if self.workspace_bytes else 0
        layout = operands[name]
        if name in self._numbers or layout.is_empty:
            return 0
        return 16 if len(layout.shape) >= 4 and name not in _READ_BY_ITEM else ITEM_BYTES[layout.dtype]

    def _locate(self, address: Address) -> tuple[int | None, int]:
        name, offset = address.operand, address.offset
        if name in self._numbers:
            name, offset = WORKSPACE, self._numbers[name]
        if name in self.names and self._alignments[self.names.index(name)]:
            return self.names.index(name), offset
        return None, self.device.blank() if name in self.names and name != WORKSPACE else 0

    def launch(self, values: tuple[int, ...], addresses: list[int], stream: int, idle: list[Block]) -> None:
        """Takes a block from `idle`, and puts it back unless the launch fails half way."""
        cu = self._cu
        status, context = cu.cuCtxGetCurrent()
        is_foreign = status or int(context) != self.device.context
        if is_foreign:
            self.device.push()
        try:
            try:
                block = idle.pop()
            except IndexError:
                block = Block(self._blueprint, len(values), len(self.names))
            if values is not block.values:
                block.resize(values)
            if addresses != block.addresses:
                if self._aliases:
                    self._check_aliases(addresses)
                block.point_at(addresses, self.check)
            if stream != block.stream:
                block.move_to(stream)
            for memset, operand, place in self._fills:
                offset, bits, count = values[place : place + 3]
                if status := getattr(cu, memset)(addresses[operand] + offset, bits, count, stream)[0]:
                    raise driver.failure(memset, status)
            for config, function, parameters in block.launches:
                if status := cu.cuLaunchKernelEx(config, function, parameters, 0)[0]:
                    raise driver.failure("cuLaunchKernelEx", status)
            idle.append(block)
        finally:
            if is_foreign:
                self.device.pop()

    def check(self, index: int, address: int) -> None:
        name, alignment = self.names[index], self._alignments[index]
        if alignment and not 0 < address < 1 << 63:
            raise ArgumentError(f"{name} has the address {address:#x}; need that of memory on the GPU")
        if alignment and address % alignment:
            raise ArgumentError(f"{name} is at address {address:#x}; need a multiple of {alignment}")

    def check_given(self, addresses: list[int]) -> None:
        """Those of a call's own arrays, before any is allocated. Zero is a placeholder's."""
        for index, address in enumerate(addresses):
            if address:
                self.check(index, address)
        self._check_aliases(addresses)

    def _check_aliases(self, addresses: list[int]) -> None:
        for a, b in self._aliases:
            if addresses[a] != addresses[b] and self._alignments[a]:
                raise ArgumentError(f"{self.names[a]} must be a view that starts where {self.names[b]} does")
