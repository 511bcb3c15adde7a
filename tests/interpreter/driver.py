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
import weakref
from types import SimpleNamespace
from unittest import mock

import cuda.bindings
import numpy as np
from cuda.bindings import driver as real

from fmha_runtime.api import cache
from fmha_runtime.gpu import driver as runtime
from fmha_runtime.gpu import keeper
from fmha_runtime.packs import catalog
from fmha_runtime.packs.cards import runs

from . import cards, errors, machine, tensor_map
from .memory import Memory

_ITEM_BYTES = {"UINT8": 1, "BFLOAT16": 2, "FLOAT16": 2, "FLOAT32": 4, "INT32": 4}
_HANDLES = itertools.count(0x1000, 0x10)

Launch = collections.namedtuple("Launch", "kernel device stream blocks overlaps parameters")


class Refusal(Exception):
    """Ends a call with CUDA_ERROR_<name>."""


def require(condition, name="INVALID_VALUE"):
    errors.require(condition, name, Refusal)


def host_bytes(address, nbytes):
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


_ENCODE = ctypes.CFUNCTYPE(
    *(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p),
    *[ctypes.POINTER(ctypes.c_uint64)] * 2,
    *[ctypes.POINTER(ctypes.c_uint32)] * 2,
    *[ctypes.c_int] * 4,
)


class Graph(list):
    """Captured work. Its user objects' destructors run when nothing refers to it any more."""


def _install(module):
    sys.modules["cuda.bindings.driver"] = cuda.bindings.driver = module
    for cached in (runtime.api, runtime.warn_once, catalog.installed):
        cached.cache_clear()
    cache.forget()


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.mode = [], real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


class Driver:
    """The method `Name` is the function `cuName`. If that has a result, the annotation converts it.

    `failures[function]` is an error's name, or an exception, for that function's next call. The events of
    a stream in `busy` have not happened yet.
    """

    is_gpu = False

    def __init__(self, *, capability=(9, 0), count=1, sms=4, version=12090, executes=True, seed=0, pools=True):
        self.capability, self.count, self.sms, self.version = capability, count, sms, version
        self.executes, self.seed, self.memory, self.thread = executes, seed, Memory(), _Thread()
        self.launches, self.calls = collections.deque(maxlen=10_000), collections.deque(maxlen=10_000)
        self.failures, self.objects, self.captures, self.owners = {}, {}, {}, {}
        self.contexts = [next(_HANDLES) for _ in range(count)]
        self.pools, self.busy, self.shared_bytes = pools, set(), cards.shared_bytes(capability)
        self._encode = _ENCODE(functools.partial(self._call_from_c, "cuTensorMapEncodeTiled"))

    def __getattr__(self, name):
        is_function = name.startswith("cu") and name[2].isupper()
        return functools.partial(self._call, name, getattr(Driver, name[2:])) if is_function else getattr(real, name)

    def _call(self, name, method, *arguments):
        self.calls.append((name, *arguments))
        converters = method.__annotations__.values()  # one, or none
        try:
            if failure := self.failures.pop(name, None):
                raise Refusal(failure) if isinstance(failure, str) else failure
            result = method(self, *arguments)
        except Refusal as refusal:
            return getattr(real.CUresult, f"CUDA_ERROR_{refusal}"), *(None for _ in converters)
        return real.CUresult.CUDA_SUCCESS, *(convert(result) for convert in converters)

    def _call_from_c(self, name, *arguments):
        """An exception cannot cross C, so it becomes an error."""
        with contextlib.suppress(BaseException):
            return int(getattr(self, name)(*arguments)[0])
        return int(real.CUresult.CUDA_ERROR_UNKNOWN)

    def cuGetProcAddress(self, symbol, version, flags):
        assert (symbol, version) == (b"cuTensorMapEncodeTiled", 12000)
        return real.CUresult.CUDA_SUCCESS, ctypes.cast(self._encode, ctypes.c_void_p).value, 0

    def cuStreamGetCaptureInfo(self, stream):
        graph = self.captures[int(stream)]
        return real.CUresult.CUDA_SUCCESS, 1, graph.number, graph, [], [], 0

    @contextlib.contextmanager
    def installed(self):
        """Puts this beneath a runtime that remembers nothing, as in a new process."""
        previous = sys.modules["cuda.bindings.driver"]
        with mock.patch.dict(runtime._devices, clear=True), mock.patch.dict(runtime._libraries, clear=True):
            _install(self)
            try:
                yield self
            finally:
                self.busy.clear()
                keeper.held.clear()
                _install(previous)
                for gpu in runtime._devices.values():
                    gpu.context = 0  # arrays that outlive us must not hand our handles to another driver

    def _new(self, **facts):
        self.objects[handle := next(_HANDLES)] = SimpleNamespace(**facts)
        return handle

    def _object(self, handle):
        require(int(handle) in self.objects, "INVALID_HANDLE")
        return self.objects[int(handle)]

    def _stream(self, stream):
        device = self.CtxGetDevice()
        require(int(stream) <= 2 or self._object(stream).device == device, "INVALID_HANDLE")
        return 0 if int(stream) == 1 else int(stream)

    def _queue(self, stream, work):
        graph = self.captures.get(self._stream(stream))
        work() if graph is None else graph.append(work)

    def _outside_capture(self):
        require(not self.captures or self.thread.mode.name.endswith("RELAXED"), "STREAM_CAPTURE_UNSUPPORTED")
        return self.CtxGetDevice()

    def _destroy(self, handle):
        del self.objects[int(handle)]

    CtxSynchronize = _outside_capture
    StreamDestroy = EventDestroy = GraphDestroy = GraphExecDestroy = _destroy

    def Init(self, flags):
        require(self.count, "NO_DEVICE")

    def DriverGetVersion(self) -> int:
        return self.version

    def DeviceGetCount(self) -> int:
        return self.count

    def DeviceGet(self, ordinal) -> real.CUdevice:
        require(0 <= ordinal < self.count, "INVALID_DEVICE")
        return ordinal

    def DeviceGetName(self, length, device) -> bytes:
        return b"PTX interpreter".ljust(length, b"\0")

    def DeviceGetAttribute(self, attribute, device) -> int:
        facts = dict(zip(("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR"), self.capability, strict=True))
        facts |= {"MULTIPROCESSOR_COUNT": self.sms, "L2_CACHE_SIZE": 50 << 20, "MEMORY_POOLS_SUPPORTED": self.pools}
        facts |= {"MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.shared_bytes}
        return facts[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def DevicePrimaryCtxRetain(self, device) -> real.CUcontext:
        return self.contexts[int(device)]

    def CtxGetCurrent(self) -> real.CUcontext:
        return self.thread.contexts[-1] if self.thread.contexts else 0

    def CtxGetDevice(self) -> real.CUdevice:
        require(self.thread.contexts, "INVALID_CONTEXT")
        return self.contexts.index(self.thread.contexts[-1])

    def CtxPushCurrent(self, context):
        require(int(context) in self.contexts, "INVALID_CONTEXT")
        self.thread.contexts.append(int(context))

    def CtxPopCurrent(self) -> real.CUcontext:
        self.CtxGetDevice()
        return self.thread.contexts.pop()

    def StreamCreate(self, flags) -> real.CUstream:
        return self._new(device=self.CtxGetDevice())

    def StreamSynchronize(self, stream):
        require(not self.StreamIsCapturing(stream), "STREAM_CAPTURE_UNSUPPORTED")

    def EventCreate(self, flags) -> int:
        return self._new(device=self.CtxGetDevice(), graph=None, stream=None)

    def EventRecord(self, event, stream):
        self._object(event).graph, self._object(event).stream = self.captures.get(self._stream(stream)), int(stream)

    def EventQuery(self, event):
        self._outside_capture()
        require(self._object(event).stream not in self.busy, "NOT_READY")

    def StreamWaitEvent(self, stream, event, flags):
        if (graph := self._object(event).graph) is not None:
            self.captures[self._stream(stream)] = graph
        require(graph is not None or not self.StreamIsCapturing(stream), "STREAM_CAPTURE_ISOLATION")

    def ThreadExchangeStreamCaptureMode(self, mode) -> real.CUstreamCaptureMode:
        previous, self.thread.mode = self.thread.mode, mode
        return previous

    def StreamBeginCapture(self, stream, mode):
        require(self._stream(stream), "STREAM_CAPTURE_UNSUPPORTED")
        self.captures[int(stream)] = graph = Graph()
        graph.number = next(_HANDLES)

    def StreamIsCapturing(self, stream) -> real.CUstreamCaptureStatus:
        return int(self._stream(stream) in self.captures)

    def StreamEndCapture(self, stream) -> real.CUgraph:
        work = self.captures[int(stream)]
        self.captures = {other: graph for other, graph in self.captures.items() if graph is not work}
        return self._new(work=work)

    def UserObjectCreate(self, pointer, destroy, references, flags) -> int:
        return self._new(destroy=functools.partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(int(destroy)), pointer))

    def GraphRetainUserObject(self, graph, handle, count, flags):
        weakref.finalize(graph, self._object(handle).destroy)

    def GraphInstantiate(self, graph, flags) -> real.CUgraphExec:
        return self._new(work=self._object(graph).work)

    def GraphLaunch(self, graph, stream):
        for work in self._object(graph).work:
            self._queue(stream, work)

    def _allocate(self, nbytes, device):
        require(0 < nbytes < 1 << 36, "OUT_OF_MEMORY" if nbytes else "INVALID_VALUE")
        self.owners[address := self.memory.allocate(nbytes)] = device
        return address

    def _free(self, address):
        require(self.owners.pop(int(address), None) is not None)
        self.memory.free(int(address))

    def MemAlloc(self, nbytes) -> real.CUdeviceptr:
        return self._allocate(nbytes, self._outside_capture())

    def MemFree(self, address):
        self._outside_capture()
        self._free(address)

    def MemPoolCreate(self, properties) -> int:
        require(self.pools, "NOT_SUPPORTED")
        self._outside_capture()
        return self._new(device=properties.location.id)

    def MemPoolSetAttribute(self, pool, attribute, value):
        self._object(pool)

    def MemAllocFromPoolAsync(self, nbytes, pool, stream) -> real.CUdeviceptr:
        require(not self.StreamIsCapturing(stream), "NOT_SUPPORTED")  # allowed, but the graph could not be cloned
        return self._allocate(nbytes, self._object(pool).device)

    def MemFreeAsync(self, address, stream):
        self._free(address)

    def PointerGetAttribute(self, attribute, address) -> int:
        with contextlib.suppress(errors.Fault):
            return self.owners[self.memory.find(int(address))[0]]
        raise Refusal("INVALID_VALUE")

    def MemcpyHtoD(self, address, source, nbytes):
        self._outside_capture()
        self.memory.view(int(address), nbytes)[:] = host_bytes(source, nbytes)

    def MemcpyHtoDAsync(self, address, source, nbytes, stream):
        self._queue(stream, lambda: np.copyto(self.memory.view(int(address), nbytes), host_bytes(source, nbytes)))

    def MemcpyDtoH(self, destination, address, nbytes):
        self._outside_capture()
        host_bytes(destination, nbytes)[:] = self.memory.view(int(address), nbytes)

    def MemsetD32Async(self, address, word, count, stream):
        self._queue(stream, lambda: self.memory.view(int(address), 4 * count).view(np.uint32).fill(word))

    def MemsetD16Async(self, address, half, count, stream):
        self._queue(stream, lambda: self.memory.view(int(address), 2 * count).view(np.uint16).fill(half))

    def LibraryLoadData(self, image, *options) -> int:
        digest = hashlib.sha256(image).hexdigest()
        for pack in catalog.in_use().packs:
            if kernel := next((kernel for kernel in pack.kernels if kernel.sha256 == digest), None):
                require(runs(self.capability, kernel.spec.arch), "NO_BINARY_FOR_GPU")
                return self._new(kernel=kernel, ptx=(pack.folder / kernel.file).with_suffix(".ptx"))
        raise Refusal("INVALID_IMAGE")

    def LibraryGetKernel(self, library, symbol) -> int:
        require(self._object(library).kernel.symbol == symbol.decode(), "NOT_FOUND")
        return library

    def KernelGetFunction(self, kernel) -> int:
        return self._new(**vars(self._object(kernel)), device=self.CtxGetDevice(), shared_bytes=48 << 10)

    def FuncSetAttribute(self, function, attribute, value):
        require(attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES") and value <= self.shared_bytes)
        self._object(function).shared_bytes = value

    def TensorMapEncodeTiled(self, target, element, rank, address, dims, strides, box, steps, interleave, swizzle, *_):
        self.CtxGetDevice()
        require(self.capability >= (9, 0), "NOT_SUPPORTED")
        require(target % 64 == 0 and address and steps[:rank] == [1] * rank and not interleave)
        item_bytes = _ITEM_BYTES[real.CUtensorMapDataType(element).name.rpartition("_")[2]]
        axes = dims[:rank], strides[: rank - 1], box[:rank]
        try:
            encoded = tensor_map.encode(item_bytes, address, *axes, (0, 32, 64, 128)[swizzle])
        except tensor_map.Refused:
            raise Refusal("INVALID_VALUE") from None
        ctypes.memmove(target, encoded, len(encoded))

    def TensorMapReplaceAddress(self, encoded, address):
        self.CtxGetDevice()
        require(encoded.getPtr() % 64 == 0 and address % 16 == 0)
        ctypes.c_uint64.from_address(encoded.getPtr()).value = address

    def LaunchKernelEx(self, config, handle, table, extra):
        function, given = self._object(handle), {a.id.name: a.value for a in config.attrs[: config.numAttrs]}
        cluster = given.get("CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION")
        overlap = given.get("CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION")
        overlaps = bool(overlap and overlap.programmaticStreamSerializationAllowed)
        require(function.device == self.CtxGetDevice(), "INVALID_HANDLE")
        require(config.gridDimX > 0 and config.sharedMemBytes <= function.shared_bytes)
        require(config.gridDimY == config.gridDimZ == config.blockDimY == config.blockDimZ == 1, "NOT_SUPPORTED")
        require(not cluster or cluster.clusterDim.y == cluster.clusterDim.z == 1)
        require(not (cluster or overlap) or self.capability >= (9, 0), "NOT_SUPPORTED")
        kernel = function.kernel
        shape = config.gridDimX, config.blockDimX, config.sharedMemBytes, cluster.clusterDim.x if cluster else 1
        pointers = (ctypes.c_uint64 * len(kernel.parameters)).from_address(table)
        values = {p.name: ctypes.string_at(at, p.size) for p, at in zip(kernel.parameters, pointers, strict=True)}
        launch = Launch(kernel, function.device, self._stream(config.hStream), config.gridDimX, overlaps, values)

        def run():
            self.launches.append(launch)
            if self.executes:
                text = function.ptx.read_text()
                machine.Launch(text, self.memory, [*values.values()], *shape, self.seed, self.capability).run()

        self._queue(config.hStream, run)
