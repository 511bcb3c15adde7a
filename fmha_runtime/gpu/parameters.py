"""The parameters of a recipe's launches, in host memory.

A block holds the tensor maps, then a word for each of the trace's outputs, for each constant and for each pointer, and
then each launch's table of the addresses of its parameters. Parameters that have one value share one word; a 32-bit
parameter is its low half. So new sizes are one write, and new addresses a few.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from fmha_runtime.errors import ArgumentError
from fmha_runtime.gpu import driver, tensor_map
from fmha_runtime.gpu.tensor_map import Description, TensorMap
from fmha_runtime.packs.manifest import Kernel, Parameter
from fmha_runtime.problem.sizes import Size, Trace
from fmha_runtime.recipes.steps import Address, Argument, Step, Tiles

Region = Literal["maps", "values", "constants", "pointers"]
Slot = tuple[Region, int]

Locate = Callable[[Address], "tuple[int | None, int]"]
"""Gives the position of an operand among a call's addresses and the offset from it, or None and a fixed address."""


@dataclass(frozen=True)
class _Launch:
    kernel: Kernel
    function: Any
    blocks: int
    """Its position among the values."""
    slots: list[Slot]


class Blueprint:
    """Where each parameter's value will lie. What depends on sizes is made an output of the trace."""

    def __init__(self, steps: Sequence[Step], device: driver.Device, trace: Trace, locate: Locate) -> None:
        self._card, self._trace, self._locate, self._slots = device.card, trace, locate, dict[Any, Slot]()
        self.constants: list[bytes] = []
        self.pointers: list[tuple[int, int]] = []
        """Each has an operand's position among the addresses, and its offset's among the values."""
        self.maps: list[tuple[int | None, int, Description, int]] = []
        """Each has what `locate` gave, a description, and its geometry's position among the values."""
        self.launches = [
            _Launch(
                step.kernel,
                device.function(step.kernel),
                trace.output(step.blocks),
                [self._slot(parameter, step.arguments[parameter.name]) for parameter in step.kernel.parameters],
            )
            for step in steps
        ]

    def _slot(self, parameter: Parameter, argument: Argument) -> Slot:
        if isinstance(argument, Tiles):
            return self._map(
                Description.of(parameter, argument, self._card), Address(argument.operand, argument.offset)
            )
        if isinstance(argument, Address):
            operand, offset = self._locate(argument)
            return self._integer(offset) if operand is None else self._pointer(operand, offset)
        if parameter.kind == "float32":
            return self._constant(struct.pack("<f4x", argument))
        if parameter.kind == "int32" and not abs(argument) < 1 << 31:
            raise ArgumentError(f"the call is too large: {parameter.name} = {argument} is no int32")
        return self._integer(argument)

    def _shared(self, key: Any, region: Region, add: Callable[[], int]) -> Slot:
        if key not in self._slots:
            self._slots[key] = region, add()
        return self._slots[key]

    def _integer(self, number: Any) -> Slot:
        if isinstance(number, Size):
            return self._shared(number.name, "values", lambda: self._trace.output(number))
        return self._constant(struct.pack("<q", number))

    def _constant(self, word: bytes) -> Slot:
        return self._shared(word, "constants", lambda: _append(self.constants, word))

    def _pointer(self, operand: int, offset: int) -> Slot:
        key = operand, self._integer(offset)
        return self._shared(key, "pointers", lambda: _append(self.pointers, (operand, self._trace.output(offset))))

    def _map(self, description: Description, start: Address) -> Slot:
        def add() -> int:
            geometry = self._trace.output(*description.geometry)
            return _append(self.maps, (*self._locate(start), description, geometry))

        return self._shared((start, replace(description, geometry=())), "maps", add)


def _append(items: list[Any], item: Any) -> int:
    items.append(item)
    return len(items) - 1


class Block:
    """Belongs to one call at a time. Between calls, only what has changed is rewritten."""

    def __init__(self, blueprint: Blueprint, values: int, operands: int) -> None:
        first_value = tensor_map.BYTES // 8 * len(blueprint.maps)
        first_constant = first_value + values
        first_pointer = first_constant + len(blueprint.constants)
        table = first_pointer + len(blueprint.pointers)
        count = table + sum(len(launch.slots) for launch in blueprint.launches)
        memory = ctypes.create_string_buffer(8 * count + tensor_map.BYTES)
        self._words = (ctypes.c_uint64 * count).from_buffer(memory, -ctypes.addressof(memory) % tensor_map.BYTES)
        base = ctypes.addressof(self._words)

        def address(region: Region, index: int) -> int:
            firsts = {"values": first_value, "constants": first_constant, "pointers": first_pointer}
            return base + (tensor_map.BYTES * index if region == "maps" else 8 * (firsts[region] + index))

        ctypes.memmove(address("constants", 0), b"".join(blueprint.constants), 8 * len(blueprint.constants))
        self._write_values = struct.Struct(f"<{values}q").pack_into
        self._first_value = 8 * first_value
        self._pointers: list[list[tuple[int, int]]] = [[] for _ in range(operands)]
        for index, (operand, offset) in enumerate(blueprint.pointers):
            self._pointers[operand].append((first_pointer + index, offset))
        self._maps: list[list[TensorMap]] = [[] for _ in range(operands)]
        self._blank_maps: list[tuple[TensorMap, int]] = []
        for index, (source, fixed, description, geometry) in enumerate(blueprint.maps):
            encoded = TensorMap(
                description, address("maps", index), address("values", geometry), 0 if source is None else fixed
            )
            if source is None:
                self._blank_maps.append((encoded, fixed))
            else:
                self._maps[source].append(encoded)
        self.launches: list[tuple[Any, Any, int]] = []
        self._grids: list[tuple[Any, int]] = []
        for launch in blueprint.launches:
            config = _config(launch.kernel)
            self.launches.append((config, launch.function, base + 8 * table))
            self._grids.append((config, launch.blocks))
            self._words[table : table + len(launch.slots)] = [address(*slot) for slot in launch.slots]
            table += len(launch.slots)
        self._unknown = [None] * operands
        self.values: tuple[int, ...] = ()
        self.addresses: Sequence[int | None] = self._unknown
        self.stream = 0

    def resize(self, values: tuple[int, ...]) -> None:
        self._write_values(self._words, self._first_value, *values)
        for config, blocks in self._grids:
            config.gridDimX = values[blocks]
        for encoded, address in self._blank_maps:
            encoded.renew(address)
        self.values, self.addresses = values, self._unknown

    def point_at(self, addresses: list[int], check: Callable[[int, int], None]) -> None:
        """Keeps `addresses`, to tell next time which have changed. `check` sees each that looks wrong."""
        words, values = self._words, self.values
        for index, previous in enumerate(self.addresses):
            address = addresses[index]
            if address == previous:
                continue
            if address & 15 or not 0 < address < 1 << 63:
                check(index, address)
            for word, offset in self._pointers[index]:
                words[word] = address + values[offset]
            for encoded in self._maps[index]:
                if previous is None:
                    encoded.renew(address)
                else:
                    encoded.move(address)
        self.addresses = addresses

    def move_to(self, stream: int) -> None:
        for config, _ in self._grids:
            config.hStream = stream
        self.stream = stream


def _config(kernel: Kernel) -> Any:
    cu = driver.api()
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = 1, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes = kernel.shared_bytes
    attributes = []
    if kernel.waits_for_predecessor:
        overlap = cu.CUlaunchAttribute()
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        attributes.append(overlap)
    if kernel.cluster > 1:
        cluster = cu.CUlaunchAttribute()
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = kernel.cluster, 1, 1
        attributes.append(cluster)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config
