"""The kinds of array that a call takes and returns. A framework is found in `sys.modules`, never imported."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from typing import Any

from fmha_runtime.arrays import dlpack
from fmha_runtime.arrays.device_array import DeviceArray
from fmha_runtime.arrays.streams import stream_handle
from fmha_runtime.dtypes import ITEM_BYTES, dtype_name
from fmha_runtime.errors import ArgumentError, ArgumentTypeError
from fmha_runtime.gpu import driver, keeper
from fmha_runtime.problem.layout import Layout
from fmha_runtime.problem.options import descale

Signature = tuple[Any, ...]
"""All about an argument but its address, in whatever hashable form is quickest to get.

That is its name, two tuples of sizes, and then what belongs to a plan's structure. An array's sizes are its shape and
its strides, and its structure starts with its kind.
"""

Borrowed = list[tuple["Kind", object]]
"""What must outlive a launch."""

Allocator = Callable[[tuple[int, ...], tuple[int, ...], Any, int], tuple[Any, int]]
"""Given a shape, its strides, and the call's first array and stream, makes an array. Returns it with its address."""


@dataclass(frozen=True)
class View:
    """What a signature means."""

    layout: Layout
    device: int | None
    writable: bool = True
    bits: int | None = None
    """Of a Python number, as a float32. It is on no device."""


class Kind:
    """DeviceArray, and what other kinds have in common with it. Errors are worded to follow an argument's name."""

    has_allocator = False
    """Memory that is dropped after a launch on the current stream is not reused too early, so it can be scratch."""

    def read(self, name: str, array: Any, stream: int | None, borrowed: Borrowed) -> tuple[Signature, int]:
        """Signature and address. Runs on every call."""
        return (name, array._shape, array._strides, self, array._dtype, array._device, True), array._address

    def view(self, shape: tuple[int, ...], strides: tuple[int, ...], *structure: Any) -> View:
        dtype, device, writable = structure
        return View(Layout.of(shape, dtype, strides), device, writable)

    def current_stream(self, device: int, asked: int | None) -> int | None:
        """The stream on which arrays of this kind are ready, if there is one."""
        return None

    def allocator(self, dtype: str, device: int) -> Allocator:
        def allocate(shape: tuple[int, ...], strides: tuple[int, ...], like: Any, stream: int) -> tuple[Any, int]:
            array = DeviceArray.empty(shape, dtype, device=device)
            return array, array.address

        return allocate

    def publish(self, array: Any, device: driver.Device, stream: int) -> Any:
        """What the caller gets for an allocated array, once the launches that write it are on `stream`."""
        return array

    def give_back(self, borrowed: list[object], device: driver.Device, stream: int) -> None:
        """Sees that what `read` borrowed stays as it is until `stream` has passed this point."""
        keeper.hold(borrowed, device, stream)


class Number(Kind):
    """Its bits count as a size, so that all numbers share one plan."""

    def read(self, name: str, array: Any, stream: int | None, borrowed: Borrowed) -> tuple[Signature, int]:
        return (name, (), struct.unpack("<I", struct.pack("<f", descale(array))), self), 0

    def view(self, shape: tuple[int, ...], strides: tuple[int, ...], *structure: Any) -> View:
        return View(Layout((), (), "float32"), None, writable=False, bits=strides[0])


class Torch(Kind):
    has_allocator = True

    def __init__(self) -> None:
        self.torch = sys.modules["torch"]

    def read(self, name: str, array: Any, stream: int | None, borrowed: Borrowed) -> tuple[Signature, int]:
        if array.requires_grad and self.torch.is_grad_enabled():
            raise ArgumentError("needs a gradient, which would be lost; use fmha_runtime.torch, or torch.no_grad()")
        device = array.get_device() if array.is_cuda else array.device  # an ordinal is quicker to get and to compare
        return (name, array.shape, array.stride(), self, array.dtype, device, array.is_neg()), array.data_ptr()

    def view(self, shape: tuple[int, ...], strides: tuple[int, ...], *structure: Any) -> View:
        dtype, device, negated = structure
        if type(device) is not int:
            raise ArgumentError(f"is on {device}; need a tensor on a CUDA device")
        if negated:
            raise ArgumentError("is a negated view; call .resolve_neg() on it")
        return View(Layout.of(shape, _dtype(dtype), strides), device)

    def current_stream(self, device: int, asked: int | None) -> int | None:
        stream: int = self.torch._C._cuda_getCurrentRawStream(device)  # the public route costs several microseconds
        return stream

    def allocator(self, dtype: str, device: int) -> Allocator:
        torch, element = self.torch, getattr(self.torch, dtype)
        place, current_device = torch.device("cuda", device), torch._C._cuda_getDevice
        empty_here = torch._C._dynamo.guards._empty_strided_cuda  # Inductor's, which spares the dispatcher

        def allocate(shape: tuple[int, ...], strides: tuple[int, ...], like: Any, stream: int) -> tuple[Any, int]:
            if current_device() == device:
                tensor = empty_here(shape, strides, element)
            else:
                tensor = torch.empty_strided(shape, strides, dtype=element, device=place)
            return tensor, tensor.data_ptr()

        return allocate


class CuPy(Kind):
    has_allocator = True

    def __init__(self) -> None:
        self.cupy = sys.modules["cupy"]

    def read(self, name: str, array: Any, stream: int | None, borrowed: Borrowed) -> tuple[Signature, int]:
        memory = array.data
        return (name, array.shape, array.strides, self, array.dtype, memory.device_id), memory.ptr

    def view(self, shape: tuple[int, ...], strides: tuple[int, ...], *structure: Any) -> View:
        dtype, device = structure
        item = ITEM_BYTES[_dtype(dtype)]
        if any(stride % item for extent, stride in zip(shape, strides, strict=True) if extent > 1):
            raise ArgumentError(f"has strides of {strides} bytes; need multiples of its {item}-byte elements")
        return View(Layout.of(shape, _dtype(dtype), [stride // item for stride in strides]), device)

    def current_stream(self, device: int, asked: int | None) -> int | None:
        return stream_handle(self.cupy.cuda.get_current_stream(device).ptr)

    def allocator(self, dtype: str, device: int) -> Allocator:
        from fmha_runtime.gpu import transfers

        element = transfers.numpy_dtype(dtype)

        def allocate(shape: tuple[int, ...], strides: tuple[int, ...], like: Any, stream: int) -> tuple[Any, int]:
            with self.cupy.cuda.Device(device):
                array = self.cupy.empty(shape, element)
            return array, array.data.ptr

        return allocate


class DLPack(Kind):
    """Any other producer. Its allocator knows nothing of our stream, so its memory is held until the launch ends."""

    def read(self, name: str, array: Any, stream: int | None, borrowed: Borrowed) -> tuple[Signature, int]:
        capsule, address, layout, device, writable = dlpack.borrow(array, stream or 0)
        borrowed.append((self, (array, capsule)))
        return (name, layout.shape, layout.strides, self, layout.dtype, device, writable), address

    def current_stream(self, device: int, asked: int | None) -> int | None:
        return asked or 0


class Jax(DLPack):
    def __init__(self) -> None:
        self.jax = sys.modules["jax"]
        self._use = self.jax.jit(lambda token, arrays: token + 1, keep_unused=True)

    def read(self, name: str, array: Any, stream: int | None, borrowed: Borrowed) -> tuple[Signature, int]:
        if isinstance(array, self.jax.core.Tracer):
            raise ArgumentTypeError("is being traced by JAX; under jit, grad or vmap use fmha_runtime.jax")
        _, address, layout, device, _ = dlpack.borrow(array, stream or 0)
        borrowed.append((self, array))  # not the capsule: while one exists, JAX refuses to donate the array
        return (name, layout.shape, layout.strides, self, layout.dtype, device, False), address

    def allocator(self, dtype: str, device: int) -> Allocator:
        def allocate(shape: tuple[int, ...], strides: tuple[int, ...], like: Any, stream: int) -> tuple[Any, int]:
            buffer = self._zeros(shape, dtype, like)
            return buffer, dlpack.borrow(buffer, stream)[1]

        return allocate

    def publish(self, array: Any, device: driver.Device, stream: int) -> Any:
        """JAX believes the buffer to be finished. A new array over it is ready only when our launches are."""
        return self.jax.numpy.from_dlpack(_Written(array, device, stream)) if array.size else array

    def give_back(self, borrowed: list[object], device: driver.Device, stream: int) -> None:
        """A reference would not stop a donation or a `delete`. So XLA gets a use of the arrays that waits for us."""
        with device.current():
            if driver.is_capturing(stream):
                return
        with self.jax.ensure_compile_time_eval():
            self._use(self.publish(self._zeros((1,), "int32", borrowed[0]), device, stream), borrowed)

    def _zeros(self, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
        (place,) = like.devices()
        return self.jax.numpy.zeros(shape, getattr(self.jax.numpy, dtype), device=place)


@dataclass(frozen=True)
class _Written:
    """A DLPack producer for an array that `stream` is still writing."""

    array: Any
    device: driver.Device
    stream: int

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **_: Any) -> Any:
        with self.device.current():
            if stream is None:  # the consumer names no stream that could wait, so the host must
                driver.call("cuStreamSynchronize", self.stream)
            else:
                driver.order(self.stream, stream)
        return self.array.__dlpack__(stream=stream)


@lru_cache(maxsize=64)
def kind_of(array_type: type) -> Kind:
    ancestors = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in array_type.__mro__}
    if issubclass(array_type, DeviceArray):
        return Kind()
    if "torch.Tensor" in ancestors:
        return Torch()
    if "cupy.ndarray" in ancestors:
        return CuPy()
    if ancestors & {"jax.Array", "jax.Tracer", "jaxlib.ArrayImpl"}:
        return Jax()
    if array_type is not bool and issubclass(array_type, Real):
        return Number()
    if hasattr(array_type, "__dlpack__"):
        return DLPack()
    raise ArgumentTypeError(f"is a {array_type.__name__}; need a DeviceArray, or an array on a GPU that has __dlpack__")


def _dtype(dtype: Any) -> str:
    try:
        return dtype_name(dtype)
    except ArgumentTypeError:
        raise ArgumentTypeError(f"has dtype {dtype}, which no kernel takes") from None
