"""A stand-in for `cuda.bindings.driver` that runs launches in the interpreter. Its types are the real module's.

Work runs as soon as it is queued, unless its stream is being captured. What a GPU would leave to chance, such as a
missing wait between streams, shows only in `calls`.
"""

import collections
import contextlib
import ctypes
import functools
import hashlib
import itertools
import sys
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import cuda.bindings
import numpy as np
from cuda.bindings import driver as real

from fmha_runtime import calls, catalog
from fmha_runtime import driver as runtime

from . import machine, ptx, tensor_map
from .errors import Fault
from .memory import Memory

_ITEM_BYTES = {"UINT8": 1, "BFLOAT16": 2, "FLOAT16": 2, "FLOAT32": 4, "INT32": 4}
_HANDLES = itertools.count(0x1000, 0x10)
_RELAXED = real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


class Refusal(Exception):
    """Ends a call with CUDA_ERROR_<name>."""


def require(condition, name="INVALID_VALUE"):
    if not condition:
        raise Refusal(name)


def host_bytes(address, nbytes):
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


@dataclass
class Launch:
    kernel: object
    device: int
    stream: int
    blocks: int
    overlaps: bool
    parameters: dict


@dataclass
class Thread(threading.local):
    contexts: list = field(default_factory=list)
    mode: object = real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


class Driver:
    """`failures[function]` is an error's name, or an exception, for that function's next call."""

    is_gpu = False

    def __init__(self, *, capability=(9, 0), count=1, sms=4, version=12090, executes=True, seed=0):
        self.capability, self.count, self.sms, self.version = capability, count, sms, version
        self.executes, self.seed = executes, seed
        self.memory, self.owners = Memory(), {}
        self.launches, self.calls = collections.deque(maxlen=10_000), collections.deque(maxlen=10_000)
        self.failures, self.objects, self.captures = {}, {}, {}
        self.contexts = [next(_HANDLES) for _ in range(count)]
        self.thread = Thread()

    def __getattr__(self, name):
        if not (name.startswith("cu") and name[2].isupper()):
            return getattr(real, name)
        return functools.partial(self._call, name, getattr(type(self), name[2:]))

    def _call(self, name, function, *arguments):
        self.calls.append((name, *arguments))
        try:
            if failure := self.failures.pop(name, None):
                raise Refusal(failure) if isinstance(failure, str) else failure
            result = function(self, *arguments)
        except Refusal as refusal:
            return (getattr(real.CUresult, f"CUDA_ERROR_{refusal}"), *[None] * function.has_result)
        return (real.CUresult.CUDA_SUCCESS, *[result] * function.has_result)

    @contextlib.contextmanager
    def installed(self):
        """Puts this beneath a runtime that remembers nothing, as in a new process."""
        with (
            mock.patch.dict(runtime._devices, clear=True),
            mock.patch.dict(runtime._libraries, clear=True),
            mock.patch.object(cuda.bindings, "driver", self),
        ):
            previous = sys.modules["cuda.bindings.driver"]
            _forget(self)
            try:
                yield self
            finally:
                _forget(previous)
                for gpu in runtime._devices.values():
                    gpu.context = 0  # arrays that outlive us must not hand our handles to another driver

    def _new(self, **facts):
        self.objects[handle := next(_HANDLES)] = SimpleNamespace(**facts)
        return handle

    def _object(self, handle):
        require(int(handle) in self.objects, "INVALID_HANDLE")
        return self.objects[int(handle)]

    def _device(self):
        require(self.thread.contexts, "INVALID_CONTEXT")
        return self.contexts.index(self.thread.contexts[-1])

    def _stream(self, stream):
        device = self._device()
        require(int(stream) <= 2 or self._object(stream).device == device, "INVALID_HANDLE")
        return 0 if int(stream) == 1 else int(stream)

    def _unsafe(self):
        """For calls that a capture under way forbids."""
        require(not self.captures or self.thread.mode == _RELAXED, "STREAM_CAPTURE_UNSUPPORTED")
        return self._device()

    def _queue(self, stream, work):
        graph = self.captures.get(self._stream(stream))
        work() if graph is None else graph.append(work)

    def _allocate(self, nbytes, device):
        require(0 < nbytes < 1 << 36, "OUT_OF_MEMORY" if nbytes else "INVALID_VALUE")
        self.owners[address := self.memory.allocate(nbytes)] = device
        return address

    def _free(self, address):
        require(self.owners.pop(int(address), None) is not None)
        self.memory.free(int(address))

    def _launch(self, function, grid, block, shared_bytes, stream, table, overlaps, cluster):
        function = self._object(function)
        kernel = function.kernel
        require(function.device == self._device(), "INVALID_HANDLE")
        require(min(grid) > 0 and shared_bytes <= function.shared_bytes)
        pointers = (ctypes.c_uint64 * len(kernel.parameters)).from_address(table)
        values = {p.name: ctypes.string_at(at, p.size) for p, at in zip(kernel.parameters, pointers, strict=True)}
        launch = Launch(kernel, function.device, self._stream(stream), grid[0], overlaps, values)

        def run():
            self.launches.append(launch)
            if self.executes:
                program = ptx.parse(function.ptx.read_text())
                shape = {"grid": grid, "block": block, "shared_bytes": shared_bytes, "cluster": cluster}
                machine.launch(program, self.memory, **shape, parameters=list(values.values()), seed=self.seed)

        self._queue(stream, run)


def _forget(module):
    sys.modules["cuda.bindings.driver"] = module
    for cache in (runtime.api, runtime.warn_once, catalog.installed, calls.cached_call):
        cache.cache_clear()


def action(function, has_result=False):
    """Adds `cu<Name>` to the driver."""
    function.has_result = has_result
    setattr(Driver, function.__name__, function)


query = functools.partial(action, has_result=True)


@action
def Init(self, flags):
    require(self.count, "NO_DEVICE")


@query
def DriverGetVersion(self):
    return self.version


@query
def DeviceGetCount(self):
    return self.count


@query
def DeviceGet(self, ordinal):
    require(0 <= ordinal < self.count, "INVALID_DEVICE")
    return real.CUdevice(ordinal)


@query
def DeviceGetName(self, length, device):
    return b"PTX interpreter".ljust(length, b"\0")


@query
def DeviceGetAttribute(self, attribute, device):
    major, minor = self.capability
    facts = {"COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor, "MULTIPROCESSOR_COUNT": self.sms}
    return {**facts, "L2_CACHE_SIZE": 50 << 20}[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]


@query
def DevicePrimaryCtxRetain(self, device):
    return real.CUcontext(self.contexts[int(device)])


@query
def CtxGetCurrent(self):
    return real.CUcontext(self.thread.contexts[-1] if self.thread.contexts else 0)


@query
def CtxGetDevice(self):
    return real.CUdevice(self._device())


@action
def CtxPushCurrent(self, context):
    require(int(context) in self.contexts, "INVALID_CONTEXT")
    self.thread.contexts.append(int(context))


@query
def CtxPopCurrent(self):
    self._device()
    return real.CUcontext(self.thread.contexts.pop())


@action
def CtxSetCurrent(self, context):
    self.thread.contexts[-1:] = [int(context)] if int(context) else []


@action
def CtxSynchronize(self):
    self._unsafe()


@query
def StreamCreate(self, flags):
    return real.CUstream(self._new(device=self._device()))


@action
def StreamDestroy(self, stream):
    del self.objects[int(stream)]


@action
def StreamSynchronize(self, stream):
    require(self._stream(stream) not in self.captures, "STREAM_CAPTURE_UNSUPPORTED")


@query
def EventCreate(self, flags):
    return self._new(device=self._device(), graph=None)


@action
def EventRecord(self, event, stream):
    self._object(event).graph = self.captures.get(self._stream(stream))


@action
def StreamWaitEvent(self, stream, event, flags):
    graph, stream = self._object(event).graph, self._stream(stream)
    require(graph is not None or stream not in self.captures, "STREAM_CAPTURE_ISOLATION")
    if graph is not None:
        self.captures[stream] = graph


@action
def EventQuery(self, event):
    self._unsafe()


@action
def EventDestroy(self, event):
    del self.objects[int(event)]


@query
def ThreadExchangeStreamCaptureMode(self, mode):
    previous, self.thread.mode = self.thread.mode, mode
    return previous


@action
def StreamBeginCapture(self, stream, mode):
    require(self._stream(stream), "STREAM_CAPTURE_UNSUPPORTED")
    self.captures[int(stream)] = []


@query
def StreamIsCapturing(self, stream):
    return real.CUstreamCaptureStatus(int(self._stream(stream) in self.captures))


@query
def StreamEndCapture(self, stream):
    work = self.captures[int(stream)]
    self.captures = {other: graph for other, graph in self.captures.items() if graph is not work}
    return real.CUgraph(self._new(work=work))


@query
def GraphInstantiate(self, graph, flags):
    return real.CUgraphExec(self._new(work=self._object(graph).work))


@action
def GraphLaunch(self, graph, stream):
    for work in self._object(graph).work:
        self._queue(stream, work)


@action
def GraphDestroy(self, graph):
    del self.objects[int(graph)]


Driver.GraphExecDestroy = Driver.GraphDestroy


@query
def MemAlloc(self, nbytes):
    return real.CUdeviceptr(self._allocate(nbytes, self._unsafe()))


@action
def MemFree(self, address):
    self._unsafe()
    self._free(address)


@query
def MemPoolCreate(self, properties):
    self._unsafe()
    return self._new(device=properties.location.id)


@action
def MemPoolSetAttribute(self, pool, attribute, value):
    self._object(pool)


@query
def MemAllocFromPoolAsync(self, nbytes, pool, stream):
    self._stream(stream)
    return real.CUdeviceptr(self._allocate(nbytes, self._object(pool).device))


@action
def MemFreeAsync(self, address, stream):
    if self._stream(stream) not in self.captures:  # a graph's memory keeps its address
        self._free(address)


@query
def PointerGetAttribute(self, attribute, address):
    try:
        return self.owners[self.memory.find(int(address))[0]]
    except Fault:
        raise Refusal("INVALID_VALUE") from None


@action
def MemcpyHtoD(self, address, source, nbytes):
    self._unsafe()
    self.memory.view(int(address), nbytes)[:] = host_bytes(source, nbytes)


@action
def MemcpyHtoDAsync(self, address, source, nbytes, stream):
    self._queue(stream, lambda: np.copyto(self.memory.view(int(address), nbytes), host_bytes(source, nbytes)))


@action
def MemcpyDtoH(self, destination, address, nbytes):
    self._unsafe()
    host_bytes(destination, nbytes)[:] = self.memory.view(int(address), nbytes)


@action
def MemsetD32Async(self, address, word, count, stream):
    self._queue(stream, lambda: self.memory.view(int(address), 4 * count).view(np.uint32).fill(word))


@query
def LibraryLoadData(self, image, *options):
    digest = hashlib.sha256(image).hexdigest()
    found = [(pack, kernel) for pack in catalog.installed().packs for kernel in pack.kernels if kernel.sha256 == digest]
    require(found, "INVALID_IMAGE")
    pack, kernel = found[0]
    return self._new(kernel=kernel, ptx=(pack.folder / kernel.file).with_suffix(".ptx"))


@query
def LibraryGetKernel(self, library, symbol):
    require(self._object(library).kernel.symbol == symbol.decode(), "NOT_FOUND")
    return library


@query
def KernelGetFunction(self, kernel):
    return self._new(**vars(self._object(kernel)), device=self._device(), shared_bytes=48 << 10)


@action
def FuncSetAttribute(self, function, attribute, value):
    require(attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES") and value <= machine.MOST_SHARED_BYTES)
    self._object(function).shared_bytes = value


@query
def TensorMapEncodeTiled(self, element, rank, address, dims, strides, box, steps, interleave, swizzle, promotion, fill):
    self._device()
    item_bytes = _ITEM_BYTES[element.name.rpartition("_")[2]]
    dims, strides, box = ([int(value) for value in values] for values in (dims, strides, box))
    try:
        encoded = tensor_map.encode(item_bytes, address, dims, strides, box, (0, 32, 64, 128)[int(swizzle)])
    except tensor_map.Refused as reason:
        raise Refusal("INVALID_VALUE") from reason
    result = real.CUtensorMap()
    ctypes.memmove(result.getPtr(), encoded, len(encoded))
    return result


@action
def TensorMapReplaceAddress(self, encoded, address):
    self._device()
    require(encoded.getPtr() % 64 == 0 and address % 16 == 0)
    ctypes.c_uint64.from_address(encoded.getPtr()).value = address


@action
def LaunchKernelEx(self, config, function, table, extra):
    grid = config.gridDimX, config.gridDimY, config.gridDimZ
    block = config.blockDimX, config.blockDimY, config.blockDimZ
    overlaps, cluster = False, 1
    for attribute in config.attrs[: config.numAttrs]:
        if attribute.id == real.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
            cluster = attribute.value.clusterDim.x
            require((attribute.value.clusterDim.y, attribute.value.clusterDim.z) == (1, 1))
        else:
            overlaps = bool(attribute.value.programmaticStreamSerializationAllowed)
    self._launch(function, grid, block, config.sharedMemBytes, config.hStream, table, overlaps, cluster)
