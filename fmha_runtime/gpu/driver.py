"""The CUDA driver, loaded on first use: devices, their primary contexts, kernels and memory."""

from __future__ import annotations

import ctypes
import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from fmha_runtime.errors import ArgumentError, DriverError
from fmha_runtime.packs import catalog
from fmha_runtime.packs.cards import CAVEATS, Card, preferred_family
from fmha_runtime.packs.manifest import Kernel

_OLDEST_DRIVER, _PROVEN_DRIVER = 12000, 13000
_DRIVER_ADVICE = (
    "The kernels are known to load on driver 580 (CUDA 13.0): upgrade to it. "
    "To stay on this one, first try `pip install 'cuda-bindings<13'`"
)
_FORK_ADVICE = "CUDA cannot be used in a process forked after its first use; start workers with `spawn`"

_lock = threading.RLock()
_devices: dict[int, Device] = {}
_libraries: dict[str, Any] = {}
_forked = False


@cache
def api() -> Any:
    """`cuda.bindings.driver`, initialised."""
    try:
        cu = importlib.import_module("cuda.bindings.driver")
        # The search for packs needs a module that is slow to import, and the driver's start is slower still.
        meanwhile = threading.Thread(target=importlib.import_module, args=["importlib.metadata"])
        meanwhile.start()
        (status,) = cu.cuInit(0)
        meanwhile.join()
    except (ImportError, RuntimeError, OSError) as error:
        raise DriverError(f"no NVIDIA driver could be loaded: {error}") from None
    if status:
        hint = f". {_FORK_ADVICE}" if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED else ""
        raise DriverError(f"no GPU is usable: cuInit gave {status.name}{hint}")
    status, version = cu.cuDriverGetVersion()
    if status:
        raise failure("cuDriverGetVersion", status)
    if version < _OLDEST_DRIVER:
        raise DriverError(f"the driver supports CUDA {_dotted(version)}; need 12.0 or later")
    return cu


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def entry_point(name: str) -> Any:
    """A function of the driver as CUDA 12.0 declares it, for ctypes to call. It returns its status as an int."""
    status, address, _ = api().cuGetProcAddress(name.encode(), _OLDEST_DRIVER, 0)
    if status or not address:
        raise failure(f"cuGetProcAddress of {name}", status)
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


def failure(function: str, status: Any) -> DriverError:
    return DriverError(f"{function} failed with {status.name}")


def call(function: str, *arguments: Any) -> Any:
    """Calls the driver, and returns its last result."""
    if _forked:
        raise DriverError(_FORK_ADVICE)
    results = getattr(api(), function)(*arguments)
    if results[0]:
        raise failure(function, results[0])
    return results[-1]


def device(ordinal: int | None = None) -> Device:
    """The GPU of that ordinal. By default that of the thread's current context, or else the first."""
    if ordinal is None:
        ordinal = int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0
    if type(ordinal) is not int:
        raise ArgumentError(f"device is {ordinal!r}; need a GPU's ordinal")
    with _lock:
        if ordinal not in _devices:
            count = call("cuDeviceGetCount")
            if not 0 <= ordinal < count:
                raise ArgumentError(f"device is {ordinal}, but this process sees {count} GPU(s)")
            _devices[ordinal] = Device(ordinal)
        return _devices[ordinal]


def ordinal_of(address: int) -> int:
    """The GPU that an address belongs to."""
    attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    with suppress(DriverError):
        return int(call("cuPointerGetAttribute", attribute, address))
    with device().current():  # only now, since making a context takes time and GPU memory
        status, ordinal = api().cuPointerGetAttribute(attribute, address)
    if status == api().CUresult.CUDA_ERROR_INVALID_VALUE:
        raise ArgumentError(f"address {address:#x} is not GPU memory")
    if status:
        raise failure("cuPointerGetAttribute", status)
    return int(ordinal)


def is_capturing(stream: int) -> bool:
    return bool(call("cuStreamIsCapturing", stream) != api().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)


def order(earlier: int, later: int) -> None:
    """Makes one stream's future work wait for another's past work. The host does not wait."""
    event = new_event()
    try:
        call("cuEventRecord", event, earlier)
        call("cuStreamWaitEvent", later, event, 0)
    finally:
        call("cuEventDestroy", event)


@cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def new_event() -> Any:
    return call("cuEventCreate", int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))


class Device:
    """A GPU, used through its primary context, as torch, CuPy and JAX use it."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._handle = call("cuDeviceGet", ordinal)
        self.card = Card(
            name=call("cuDeviceGetName", 128, self._handle).split(b"\0")[0].decode(errors="replace").strip(),
            capability=(self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")),
            sms=self._attribute("MULTIPROCESSOR_COUNT"),
            l2_bytes=self._attribute("L2_CACHE_SIZE"),
            shared_bytes=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            preferred_family=preferred_family(),
        )
        self.context = int(call("cuDevicePrimaryCtxRetain", self._handle))
        self._functions: dict[tuple[str, str], Any] = {}
        self.has_pools = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))
        self._blank = 0

    def _attribute(self, name: str) -> int:
        attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self._handle))

    def current(self) -> Device:
        """`with gpu.current():` makes the context current in this thread, then puts back the caller's."""
        return self

    def push(self) -> None:
        call("cuCtxPushCurrent", self.context)

    def pop(self, *_: object) -> None:
        call("cuCtxPopCurrent")

    __enter__, __exit__ = push, pop

    @contextmanager
    def beside_capture(self) -> Iterator[None]:
        """As `current`, for work that is on no stream, which a graph capture under way would otherwise forbid."""
        with self.current():
            mode = call("cuThreadExchangeStreamCaptureMode", api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                yield
            finally:
                call("cuThreadExchangeStreamCaptureMode", mode)

    def function(self, kernel: Kernel) -> Any:
        """The kernel, loaded on this GPU and allowed its shared memory."""
        key = kernel.sha256, kernel.symbol
        if key not in self._functions:
            with _lock, self.beside_capture():
                if key not in self._functions:
                    self._functions[key] = self._load(kernel)
        return self._functions[key]

    def _load(self, kernel: Kernel) -> Any:
        if kernel.spec.arch in CAVEATS:
            warn_once(f"{CAVEATS[kernel.spec.arch]} Run `fmha-aot check` to test them on this GPU.")
        try:
            if kernel.sha256 not in _libraries:
                image = catalog.in_use().pack_of(kernel).cubin(kernel)
                _libraries[kernel.sha256] = call("cuLibraryLoadData", image, [], [], 0, [], [], 0)
            handle = call("cuLibraryGetKernel", _libraries[kernel.sha256], kernel.symbol.encode())
            function = call("cuKernelGetFunction", handle)
        except DriverError as error:
            version = call("cuDriverGetVersion")
            advice = f". {_DRIVER_ADVICE}" if version < _PROVEN_DRIVER else ""
            raise DriverError(
                f"{error}, loading {kernel.file} on a driver of CUDA {_dotted(version)}{advice}"
            ) from None
        shared = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", function, shared, kernel.shared_bytes)
        return function

    def allocate(self, nbytes: int) -> int:
        with self.beside_capture():
            return int(call("cuMemAlloc", max(nbytes, 1)))

    def free(self, address: int) -> None:
        """Waits for the GPU, so no stream can still be using the memory. Finalizers call it, so it never raises."""
        with suppress(DriverError), self.beside_capture():
            call("cuMemFree", address)

    def blank(self) -> int:
        """An address for empty operands: a tensor map needs one, and a null pointer would mean `absent`."""
        with _lock:
            self._blank = self._blank or self.allocate(4096)
            return self._blank


def _after_fork() -> None:
    global _forked, _lock
    _lock = threading.RLock()
    _forked = _forked or api.cache_info().currsize > 0
    for gpu in _devices.values():
        gpu.context = -1  # never current, so that cached plans too come by `call`


os.register_at_fork(after_in_child=_after_fork)
