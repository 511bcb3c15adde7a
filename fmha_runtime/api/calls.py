"""The way from arrays to launches that every operation takes: look up, allocate, order streams, launch."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar, cast

from fmha_runtime.api.cache import Call, look_up
from fmha_runtime.api.structures import Operation
from fmha_runtime.arrays.kinds import Borrowed
from fmha_runtime.arrays.streams import stream_handle
from fmha_runtime.errors import FmhaError
from fmha_runtime.gpu import driver, keeper, scratch
from fmha_runtime.gpu.parameters import Block

Array = Any
"""A DeviceArray, a torch, CuPy or JAX array, or anything else on a GPU that has `__dlpack__`."""

Function = TypeVar("Function", bound=Callable[..., Any])


def implemented_by(function: Callable[..., Any]) -> Callable[[Function], Function]:
    """Gives a declaration's signature and text to a function that takes `**options`, and so pays for no default."""

    def declare(declaration: Function) -> Function:
        return cast(Function, wraps(declaration)(function))

    return declare


def execute(operation: Operation, given: Mapping[str, Any]) -> dict[str, Any]:
    """Runs an operation on its arguments, and returns the results that it allocated."""
    asked = given.get("stream")
    if asked is not None:
        asked = stream_handle(asked)
    borrowed: Borrowed = []
    call, addresses = look_up(operation, given, asked, borrowed)
    structure, values, first = call.structure, call.values, given[operation.first]
    current = structure.kind.current_stream(structure.device.ordinal, asked)
    stream = (current or 0) if asked is None else asked
    if structure.neighbours and addresses != call.known_apart:
        call.check_apart(addresses)
    if keeper.held:
        keeper.release_finished()

    results = {}
    for name, allocate, shape, strides in structure.allocations:
        results[name], address = allocate(values[shape], values[strides], first, stream)
        addresses.append(address)
    if stream == current and structure.is_plain:
        if structure.lacks_workspace:
            _workspace, address = structure.allocate_workspace(values[structure.workspace_shape], (1,), first, stream)
            addresses.append(address)
        if structure.is_inspected and checked_mode():
            call.check_contents(addresses, stream)
        launcher = structure.launcher
        launcher.launch(values, addresses, stream, launcher.idle)
        return results

    _launch_in_order(call, addresses, stream, asked)
    for kind in dict.fromkeys(kind for kind, _ in borrowed):
        kind.give_back([item for owner, item in borrowed if owner is kind], structure.device, stream)
    return {name: structure.kind.publish(array, structure.device, stream) for name, array in results.items()}


def refusal(operation: Operation, given: Mapping[str, Any]) -> str | None:
    """What `execute` would say in refusing these arguments. The addresses of placeholders are not judged."""
    try:
        stream = None if given.get("stream") is None else stream_handle(given["stream"])
        call, addresses = look_up(operation, given, stream, [])
        call.structure.launcher.check_given(addresses)
        if call.structure.neighbours and addresses != call.known_apart:
            call.check_apart(addresses)
    except FmhaError as error:
        return str(error)
    return None


def _launch_in_order(call: Call, addresses: list[int], stream: int, asked: int | None) -> None:
    """Launches as if on each framework's current stream too, so that its data is ready and its memory stays put."""
    structure = call.structure
    currents = (kind.current_stream(structure.device.ordinal, asked) for kind in structure.kinds)
    others = {other for other in currents if other is not None and other != stream}
    if not others:
        return _checked_launch(call, addresses, stream)
    with structure.device.current():
        if driver.is_capturing(stream):  # a graph cannot wait for a stream outside it
            others = {other for other in others if other and driver.is_capturing(other)}
        for other in others:
            driver.order(other, stream)
        try:
            _checked_launch(call, addresses, stream)
        finally:
            for other in others:
                driver.order(stream, other)


def _checked_launch(call: Call, addresses: list[int], stream: int) -> None:
    if call.structure.is_inspected and checked_mode():
        call.check_contents(addresses, stream)
    launch_with_scratch(call, addresses, stream, call.structure.launcher.idle)


def launch_with_scratch(call: Call, addresses: list[int], stream: int, idle: list[Block]) -> None:
    """Adds a workspace, if the addresses lack one."""
    launcher = call.structure.launcher
    if len(addresses) == len(launcher.names):
        return launcher.launch(call.values, addresses, stream, idle)
    with scratch.borrowed(launcher.device, call.workspace_bytes, stream) as workspace:
        launcher.launch(call.values, [*addresses, workspace], stream, idle)


def checked_mode() -> bool:
    return os.environ.get("FMHA_AOT_CHECK", "0") not in ("", "0")
