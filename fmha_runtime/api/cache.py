"""From a call's arguments to its plan. A repeated call is one look-up, and a new shape runs its structure's program."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from fmha_runtime.api.structures import Operation, Request, Structure, named
from fmha_runtime.arrays.kinds import Borrowed, Signature, kind_of
from fmha_runtime.errors import ArgumentError, ArgumentTypeError, MissingKernelError
from fmha_runtime.gpu import driver
from fmha_runtime.gpu.launch import WORKSPACE
from fmha_runtime.packs import catalog
from fmha_runtime.packs.manifest import Kernel
from fmha_runtime.problem.layout import Layout
from fmha_runtime.problem.options import spread
from fmha_runtime.problem.rules import integer
from fmha_runtime.recipes.steps import Job

MOST_CALLS = 256
MOST_KEYS = 1024
MOST_STRUCTURES = 128
"""For each key. They differ in head counts, head dims or the planner's choices."""

_calls: dict[tuple[Any, ...], Call] = {}
_structures: dict[tuple[Any, ...], list[Structure]] = {}
_refusals: dict[tuple[Any, ...], tuple[type[Exception], str]] = {}


class Call:
    """All that repeated calls have in common: everything but addresses and the stream."""

    known_apart: list[int] | None = None

    def __init__(self, key: tuple[Any, ...], structure: Structure, values: tuple[int, ...]) -> None:
        self._key, self.structure, self.values = key, structure, values

    @property
    def workspace_bytes(self) -> int:
        return self.values[self.structure.workspace_shape][0]

    @cached_property
    def _job(self) -> Job:
        """With plain ints for sizes, which only checked mode needs."""
        return Request.of(self._key[0], self._key[1:]).job

    @cached_property
    def _layouts(self) -> dict[str, Layout]:
        arrays = (signature for signature in self._key[1:] if signature[0] in self._key[0].arrays)
        layouts = {name: kind.view(shape, strides, *rest).layout for name, shape, strides, kind, *rest in arrays}
        return layouts | {WORKSPACE: Layout.of((self.workspace_bytes,), "uint8")}

    def check_apart(self, addresses: list[int]) -> None:
        """Refuses a written array that shares memory with any other. Interleaved views of one buffer are fine."""
        for a, b, reach in self.structure.neighbours:
            distance = addresses[b] - addresses[a]
            if self.values[reach] < distance < self.values[reach + 1] and addresses[a] and addresses[b]:
                from fmha_runtime.gpu import transfers

                written, other = self.structure.launcher.names[a], self.structure.launcher.names[b]
                if transfers.overlap(self._layouts[written], self._layouts[other], distance):
                    raise ArgumentError(f"{written} overlaps {other}; it needs memory of its own")
        self.known_apart = addresses.copy()

    def check_contents(self, addresses: list[int], stream: int) -> None:
        """Checked mode. While a graph is captured the data does not exist yet, so there is nothing to check."""
        from fmha_runtime.gpu import transfers

        launcher, job = self.structure.launcher, self._job

        def fetch(name: str) -> Any:
            index = launcher.names.index(name)
            launcher.check(index, addresses[index])
            return transfers.download(launcher.device, addresses[index], job.operands[name])

        with launcher.device.current():
            if job.inspect is not None and not driver.is_capturing(stream):
                driver.call("cuStreamSynchronize", stream)
                job.inspect(fetch)


def look_up(
    operation: Operation, given: Mapping[str, Any], stream: int | None, borrowed: Borrowed
) -> tuple[Call, list[int]]:
    """The validated call, and the addresses of the arrays that it has. None stands for an argument's default."""
    signatures: list[Any] = [operation]
    addresses, arrays = [], operation.arrays
    for name, value in given.items():
        if value is None:
            continue
        if name in arrays:
            try:
                signature, address = kind_of(value.__class__).read(name, value, stream, borrowed)
            except Exception as error:
                raise named(name, error) from error
            signatures.append(signature)
            addresses.append(address)
        elif name in operation.settings:  # the types tell apart values that are equal, but not equally valid
            if isinstance(value, (tuple, list)):
                signatures.append((name, (), (), tuple(value), *map(type, value)))
            else:
                signatures.append((name, (), (), value, type(value)))
        elif name in operation.sizes:
            signatures.append((name, (value if type(value) is int else integer(name, value),), ()))
        elif name == "aux":
            return look_up(operation, {**given, "aux": None, **spread(value)}, stream, borrowed)
        elif name != "stream":
            raise ArgumentTypeError(f"{operation.name} has no option {name}")
    key = tuple(signatures)
    try:
        call = _calls.get(key)
    except TypeError:  # a setting is unhashable, and validation will say which
        structure = Structure(operation, key[1:])
        return Call(key, structure, structure.values), addresses
    return call or _new_call(key), addresses


def _new_call(key: tuple[Any, ...]) -> Call:
    signatures: tuple[Signature, ...] = key[1:]
    sizes: list[int] = []
    fixed = [key[0]]
    for signature in signatures:
        sizes += signature[1]
        sizes += signature[2]
        fixed += signature[0], len(sizes), signature[3:]
    known = _structures.get(tuple(fixed), ())
    for structure in known:
        if (values := structure.program(*sizes)) is not None:
            break
    else:
        structure = _new_structure(key)
        values = structure.values
    if not known or structure is not known[0]:
        if len(_structures) >= MOST_KEYS:
            _structures.clear()
        _structures[tuple(fixed)] = [structure, *(other for other in known if other is not structure)][:MOST_STRUCTURES]
    if len(_calls) >= MOST_CALLS:
        _calls.clear()
    call = _calls[key] = Call(key, structure, values)
    return call


def _new_structure(key: tuple[Any, ...]) -> Structure:
    """Refusals are remembered too, for callers that ask at every step and then go elsewhere."""
    if refusal := _refusals.get(key):
        raise refusal[0](refusal[1])
    try:
        return Structure(key[0], key[1:])
    except (ArgumentError, ArgumentTypeError, MissingKernelError) as error:
        if len(_refusals) >= MOST_CALLS:
            _refusals.clear()
        _refusals[key] = type(error), str(error)
        raise


def planned_kernels() -> list[Kernel]:
    """Those that the calls since `forget` launch."""
    return [kernel for known in _structures.values() for structure in known for kernel in structure.launcher.kernels]


def forget(substitute: catalog.Catalog | None = None) -> None:
    """Later calls are planned anew, from the installed packs or from these."""
    catalog.substitute = substitute
    _calls.clear()
    _structures.clear()
    _refusals.clear()
