"""What calls of one structure have in common: all but their sizes, their addresses and their stream."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fmha_runtime.arrays.kinds import Allocator, Kind, Signature, View
from fmha_runtime.errors import ArgumentError, ArgumentTypeError, FmhaError
from fmha_runtime.gpu import driver
from fmha_runtime.gpu.launch import WORKSPACE, Launcher
from fmha_runtime.packs.cards import Card
from fmha_runtime.problem.layout import Layout, row_major
from fmha_runtime.problem.options import Form, Pass, options_of
from fmha_runtime.problem.sizes import Program, Trace
from fmha_runtime.problem.written import expect_distinct_elements, expect_workspace, neighbours
from fmha_runtime.recipes.steps import Job

Prepare = Callable[[Mapping[str, Layout], Mapping[str, Any], Card], Job]
"""Validates the layouts of the arrays that a call has (less the workspace) and its settings."""


@dataclass(frozen=True, eq=False)
class Operation:
    """A public function. Make each once: calls are cached by its identity."""

    name: str
    first: str
    """The array that decides the results' kind, the GPU and the stream."""
    arrays: frozenset[str]
    settings: frozenset[str]
    sizes: frozenset[str]
    prepare: Prepare

    @classmethod
    def of_pass(cls, name: str, which: Pass, prepare: Prepare) -> Operation:
        def names(*forms: Form) -> frozenset[str]:
            return frozenset(name for name, option in options_of(which).items() if option.form in forms)

        return cls(name, "q", names(Form.INPUT, Form.OUTPUT), names(Form.SETTING), names(Form.SIZE), prepare)

    def by_head(self, *names: str, **models: str) -> Operation:
        """With these torch tensors as (batch, heads, seq, dim), which spares an adapter their views in every call.

        Each result in `models` is allocated with its heads outside its rows if its model has them so.
        """

        def swapped(layouts: Mapping[str, Layout]) -> dict[str, Layout]:
            return {name: layout.swapped(1, 2) if name in names else layout for name, layout in layouts.items()}

        def prepare(arrays: Mapping[str, Layout], settings: Mapping[str, Any], card: Card) -> Job:
            layouts = swapped(arrays)
            for result, model in models.items():
                (batch, rows, heads, dim), strides = layouts[model].shape, layouts[model].strides
                if 0 < strides[1] < strides[2]:
                    shape = batch, heads, rows, layouts["v"].shape[3] if result == "out" else dim
                    layouts[result] = Layout.of(shape, layouts[model].dtype).swapped(1, 2)
            job = self.prepare(layouts, settings, card)
            return replace(job, results=swapped(job.results))

        return replace(self, prepare=prepare)


@dataclass(frozen=True)
class Request:
    """A call's signatures, read and validated."""

    views: dict[str, View]
    kinds: dict[str, Kind]
    device: driver.Device
    job: Job

    @classmethod
    def of(cls, operation: Operation, signatures: Sequence[Signature]) -> Request:
        views, kinds, settings = {}, {}, {}
        for name, shape, strides, *structure in signatures:
            if name in operation.arrays:
                kinds[name] = structure[0]
                try:
                    views[name] = kinds[name].view(shape, strides, *structure[1:])
                except FmhaError as error:
                    raise named(name, error) from None
            else:
                settings[name] = shape[0] if name in operation.sizes else structure[0]
        device = driver.device(_common_gpu(views, operation.first))
        layouts = {name: view.layout for name, view in views.items() if name != WORKSPACE}
        return cls(views, kinds, device, operation.prepare(layouts, settings, device.card))


class Structure:
    """Made by tracing one call. Its `values` are that call's, and its `program` gives those of others."""

    def __init__(self, operation: Operation, signatures: Sequence[Signature]) -> None:
        self._trace = trace = Trace()
        request = Request.of(operation, [(s[0], trace.inputs(s[1]), trace.inputs(s[2]), *s[3:]) for s in signatures])
        views, job, self.device = request.views, request.job, request.device
        written = [name for name in (*job.results, WORKSPACE) if name in views]
        for name in written:
            if not views[name].writable:
                raise ArgumentError(f"{name} is read-only, as every JAX array is; need memory that may be written")
            expect_distinct_elements(name, views[name].layout)

        numbers = {name: view.bits for name, view in views.items() if view.bits is not None}
        self.kind = request.kinds[operation.first]
        self.kinds = list({type(kind): kind for name, kind in request.kinds.items() if name not in numbers}.values())
        self.is_plain = self.kind.has_allocator and len(self.kinds) == 1
        self.is_inspected, self.aliases = job.inspect is not None, job.aliases

        # The results that a call lacks, and then the workspace, are allocated, and their addresses follow the others'.
        missing = {name: layout for name, layout in job.results.items() if name not in views}
        self.allocations = [(name, *self._allocation(layout)) for name, layout in missing.items()]
        self.launcher = Launcher(job, self.device, trace, [*views, *missing], numbers)
        needed = self.launcher.workspace_bytes
        if WORKSPACE in views:
            expect_workspace(views[WORKSPACE].layout, needed)
        self.lacks_workspace = WORKSPACE not in views and needed > 0
        self.allocate_workspace, self.workspace_shape, _ = self._allocation(Layout((needed,), (1,), "uint8"))

        layouts = {name: view.layout for name, view in views.items() if name not in numbers}
        if WORKSPACE in views:
            layouts[WORKSPACE] = Layout((needed,), (1,), "uint8")
        self.neighbours = [self._neighbours(layouts, *pair) for pair in neighbours(layouts, written)]
        self.values = trace.values

    @cached_property
    def program(self) -> Program:
        return self._trace.compile()

    def _allocation(self, layout: Layout) -> tuple[Allocator, slice, slice]:
        """An allocator, and where the shape and the strides are among the values."""
        strides = (stride or plain for stride, plain in zip(layout.strides, row_major(layout.shape), strict=True))
        start, rank = self._trace.output(*layout.shape, *strides), len(layout.shape)
        allocator = self.kind.allocator(layout.dtype, self.device.ordinal)
        return allocator, slice(start, start + rank), slice(start + rank, start + 2 * rank)

    def _neighbours(self, layouts: Mapping[str, Layout], written: str, other: str) -> tuple[int, int, int]:
        """Two arrays' positions among the addresses, and among the values the range of distances at which they meet."""
        (low, high), (other_low, other_high), names = layouts[written].span, layouts[other].span, self.launcher.names
        return names.index(written), names.index(other), self._trace.output(low - other_high, high - other_low)


def named(name: str, error: Exception) -> FmhaError:
    if isinstance(error, FmhaError):
        return type(error)(f"{name} {error}")
    return ArgumentError(f"{name} has no memory that a kernel can use: {error}")


def _common_gpu(views: Mapping[str, View], first: str) -> int:
    if first not in views or (ordinal := views[first].device) is None:
        raise ArgumentTypeError(f"{first} must be an array on a GPU")
    for name, view in views.items():
        if view.device not in (None, ordinal):
            raise ArgumentError(f"{name} is on GPU {view.device}; need GPU {ordinal}, where {first} is")
    return ordinal
