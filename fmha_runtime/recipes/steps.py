"""A recipe: the launches that solve a problem, with no address in them yet."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fmha_runtime.packs.catalog import Catalog, UnfitKernel
from fmha_runtime.packs.manifest import Kernel
from fmha_runtime.problem.layout import Layout
from fmha_runtime.problem.sizes import ceil_div, round_up


@dataclass(frozen=True)
class Address:
    """A pointer argument: `offset` bytes into the operand of that name, or null if the call has none."""

    operand: str
    offset: int = 0


@dataclass(frozen=True)
class Tiles:
    """A tensor-map argument over an operand laid out as (batch, row, head, dim)."""

    operand: str
    layout: Layout
    box: Mapping[str, int] = field(default_factory=dict)
    """The axes along which copies move fewer elements than the manifest allows."""
    offset: int = 0


Argument = int | float | Address | Tiles


@dataclass(frozen=True)
class Step:
    """One launch. `arguments` has a value for each of the kernel's parameters, by name, and may have more."""

    kernel: Kernel
    blocks: int
    arguments: Mapping[str, Argument]

    def __post_init__(self) -> None:
        for parameter in self.kernel.parameters:
            if parameter.name not in self.arguments:
                raise UnfitKernel(self.kernel, f"its parameter {parameter.name} is unknown to this release")


@dataclass(frozen=True)
class Fill:
    """A memset of `count` items."""

    address: Address
    count: int
    bits: int = 0
    item_bytes: int = 4


@dataclass(frozen=True)
class Recipe:
    """Fills, and then launches in order. They reach scratch memory as the operand `workspace`."""

    steps: tuple[Step, ...]
    workspace_bytes: int = 0
    zeroed_bytes: int = 0
    """How much of the workspace's start is cleared before the first launch."""
    fills: tuple[Fill, ...] = ()

    @property
    def all_fills(self) -> tuple[Fill, ...]:
        return (
            (Fill(Address("workspace"), ceil_div(self.zeroed_bytes, 4)), *self.fills)
            if self.zeroed_bytes
            else self.fills
        )

    def moved(self, starts: Mapping[str, Address]) -> Recipe:
        """With some operands starting elsewhere."""

        def move(argument: Any) -> Any:
            if not isinstance(argument, (Address, Tiles)) or argument.operand not in starts:
                return argument
            start = starts[argument.operand]
            return replace(argument, operand=start.operand, offset=start.offset + argument.offset)

        steps = (replace(step, arguments={n: move(a) for n, a in step.arguments.items()}) for step in self.steps)
        return replace(self, steps=tuple(steps), fills=tuple(replace(x, address=move(x.address)) for x in self.fills))

    def amid(self, before: Recipe, after: tuple[Step, ...], scratch: str) -> Recipe:
        """Between other launches, whose scratch memory follows this one's and is known to all as `scratch`."""
        start, steps = round_up(self.workspace_bytes, 128), (*before.steps, *self.steps, *after)
        whole = Recipe(steps, start + before.workspace_bytes, self.zeroed_bytes, self.fills + before.fills)
        return whole.moved({scratch: Address("workspace", start)})

    def then(self, later: Recipe) -> Recipe:
        """The later one's scratch memory follows this one's."""
        start = round_up(self.workspace_bytes, 128)
        rest = Recipe(later.steps, fills=later.all_fills).moved({"workspace": Address("workspace", start)})
        return Recipe(
            self.steps + rest.steps, start + later.workspace_bytes, self.zeroed_bytes, self.fills + rest.fills
        )


@dataclass(frozen=True)
class Job:
    """What an operation makes of a call's layouts and settings."""

    recipe: Recipe
    operands: Mapping[str, Layout]
    """As the kernels see them. Those laid out as (batch, row, head, dim) need addresses that are multiples of 16."""
    results: Mapping[str, Layout]
    """The operands that are written, as the caller sees them. Those that the call lacks are allocated."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Operands that must start where another does."""
    inspect: Callable[[Callable[[str], Any]], None] | None = None
    """Checked mode: given a function that copies an operand to the host, raises if its contents are wrong."""


def fitting(make: Callable[[Catalog], Recipe], catalog: Catalog) -> Recipe:
    """The recipe that is made from the best kernels which turn out to fit."""
    while True:
        try:
            return make(catalog)
        except UnfitKernel as unfit:
            catalog = catalog.without(unfit.kernel, unfit.reason)
