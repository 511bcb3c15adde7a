"""Guards and stream ordering for each framework. tests/kernels/test_interop.py runs the real ones on a GPU."""

import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import fmha_runtime as fmha
from fmha_runtime.arrays import kinds
from fmha_runtime.gpu import driver
from tests.host.toy import Producer, called, empty, new_stream, qkv, received


@pytest.fixture(autouse=True)
def _fresh_kinds():
    kinds.kind_of.cache_clear()
    yield
    kinds.kind_of.cache_clear()


class ndarray:
    """As much of CuPy's array as the runtime reads."""

    __module__ = "cupy"

    def __init__(self, shape, dtype):
        self.memory, host = fmha.DeviceArray.empty(shape, dtype), np.empty(shape, dtype)
        self.shape, self.strides, self.dtype = host.shape, host.strides, host.dtype
        self.data = SimpleNamespace(ptr=self.memory.address, device_id=0)


@pytest.fixture
def cupy(cu, monkeypatch):
    """Its current stream is `cupy.stream.ptr`."""
    stream = SimpleNamespace(ptr=new_stream())
    cuda = SimpleNamespace(get_current_stream=lambda device: stream, Device=nullcontext)
    module = SimpleNamespace(empty=ndarray, cuda=cuda, stream=stream)
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module


def cupy_qkv():
    return {name: ndarray(array.shape, "bfloat16") for name, array in qkv().items()}


def timeline(cu):
    """Launches, and (earlier, later) for each time that one stream was made to wait for another."""
    recorded, events = {}, []
    for name, *arguments in cu.calls:
        if name == "cuEventRecord":
            recorded[arguments[0]] = arguments[1]
        events += [(recorded[arguments[1]], arguments[0])] if name == "cuStreamWaitEvent" else []
        events += ["launch"] if name == "cuLaunchKernelEx" else []
    return events


def test_stream_results_and_workspace_are_the_frameworks(cu, cupy):
    out, lse = fmha.attention(**cupy_qkv(), num_splits=2, return_lse=True)
    assert (type(out), out.dtype.name, lse.dtype.name) == (ndarray, "bfloat16", "float32")
    assert [launch.stream for launch in cu.launches] == [cupy.stream.ptr] * 2
    assert timeline(cu) == ["launch"] * 2 and not called(cu, "cuMemAllocFromPoolAsync")


def test_a_plan_follows_the_current_stream(cu, cupy):
    plan = fmha.plan(**cupy_qkv())
    cupy.stream.ptr = new_stream()
    plan.run(out=16)
    assert cu.launches[0].stream == cupy.stream.ptr


@pytest.mark.parametrize(
    "spell",
    [
        np.int64,
        lambda handle: SimpleNamespace(cuda_stream=handle),
        lambda handle: SimpleNamespace(ptr=handle),
        lambda handle: SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
        lambda handle: driver.api().CUstream(handle),
    ],
)
def test_another_stream_is_joined_to_the_current_one(cu, cupy, spell):
    current, side = cupy.stream.ptr, new_stream()
    fmha.attention(**cupy_qkv(), stream=spell(side))
    assert cu.launches[0].stream == side and timeline(cu) == [(current, side), "launch", (side, current)]


def test_an_array_of_another_library_is_ordered_too(cu, cupy):
    producer = Producer(empty(2, 7, 2, 64))
    fmha.attention(**{**cupy_qkv(), "k": producer})
    assert producer.streams == [1] and timeline(cu) == [(0, cupy.stream.ptr), "launch", (cupy.stream.ptr, 0)]


@pytest.mark.parametrize("captured", ["current", "side"])
def test_a_launch_on_another_stream_lands_in_the_graph(cu, cupy, captured):
    inputs, streams = cupy_qkv(), {"current": cupy.stream.ptr, "side": new_stream()}
    with driver.device().current():
        driver.call("cuStreamBeginCapture", streams[captured], 0)
        fmha.attention(**inputs, num_splits=2, stream=streams["side"])
        graph = driver.call("cuGraphInstantiate", driver.call("cuStreamEndCapture", streams[captured]), 0)
        assert not cu.launches
        driver.call("cuGraphLaunch", graph, 0)  # would fault if the workspace had gone back to the framework
    assert len(cu.launches) == 2


class Array(Producer):
    """As much of JAX's array as the runtime uses."""

    __module__ = "jax"

    size = property(lambda self: self.array.nbytes)

    def devices(self):
        return {0}


def test_jax_waits_for_the_launch_with_its_result_and_with_its_inputs(cu, monkeypatch):
    ready = new_stream()
    numpy = SimpleNamespace(
        bfloat16="bfloat16",
        int32="int32",
        zeros=lambda shape, dtype, device: Array(empty(*shape, dtype=dtype, device=device)),
        from_dlpack=lambda producer: producer.__dlpack__(stream=ready) and producer.array,
    )
    uses, core = [], SimpleNamespace(Tracer=type(None))
    jax = SimpleNamespace(numpy=numpy, core=core, ensure_compile_time_eval=nullcontext)
    jax.jit = lambda function, keep_unused: lambda *arguments: uses.append(arguments)
    monkeypatch.setitem(sys.modules, "jax", jax)
    inputs = {name: Array(array) for name, array in qkv().items()}
    out = fmha.attention(**inputs)
    assert received(cu.launches[0])["out"] == out.array.address
    assert out.streams == [1, ready] and timeline(cu) == ["launch", (0, ready), (0, ready)]
    ((token, used),) = uses
    assert token.streams == [ready] and used == list(inputs.values())
    with pytest.raises(ValueError, match="out is read-only"):
        fmha.attention(**inputs, out=out)


@pytest.fixture
def torch(cu, monkeypatch):
    """CPU tensors that claim to be on the GPU: `torch.on_gpu(tensor)`. Launches are not run, so nothing reads them."""
    torch = pytest.importorskip("torch")

    class OnGpu(torch.Tensor):
        device, is_cuda = torch.device("cuda", 0), True

        def get_device(self):
            return 0

    def empty_anywhere(*shape, device=OnGpu.device, real=torch.empty, **options):
        if device != OnGpu.device:
            return real(*shape, device=device, **options)
        return real(*shape, **options).as_subclass(OnGpu)

    monkeypatch.setattr(torch, "on_gpu", lambda tensor: tensor.as_subclass(OnGpu), raising=False)
    monkeypatch.setattr(torch, "empty", empty_anywhere)
    monkeypatch.setattr(torch, "empty_strided", partial(empty_anywhere, real=torch.empty_strided))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(
        torch._C._dynamo.guards,
        "_empty_strided_cuda",
        lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype),
    )
    return torch


def test_torch_views_are_read_in_place(cu, torch):
    q, k, v = torch.empty(2, 5, 3, 4, 64, dtype=torch.bfloat16).unbind(2)
    out = fmha.attention(q, k, v[:1].expand(2, -1, -1, -1))
    got = received(cu.launches[0])
    assert (got["k"].address, got["k"].strides, got["v"].strides[3]) == (k.data_ptr(), (2, 128, 1536, 7680), 0)
    assert (out.shape, out.dtype, out.data_ptr()) == (q.shape, torch.bfloat16, got["out"])


def test_a_result_is_on_its_inputs_gpu_when_another_is_current(cu, torch, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 1)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", lambda *_: pytest.fail("on the current GPU"))
    q = torch.empty(2, 5, 4, 64, dtype=torch.bfloat16)
    assert fmha.attention(q, q, q).device == q.device


def fake(torch, tensor):
    meta = torch.ones(tensor.shape, dtype=tensor.dtype, device="meta")
    return torch._subclasses.FakeTensor(torch._subclasses.FakeTensorMode(), meta, torch.device("cuda", 0))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("entry", [fmha.attention, lambda *arrays: fmha.plan(*arrays).run(out=16)])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda torch, k: k.clone().requires_grad_(), "k needs a gradient"),
        (lambda torch, k: k._neg_view(), "k is a negated view"),
        (lambda torch, k: k.as_subclass(torch.Tensor), "k is on cpu"),
        (lambda torch, k: k.as_subclass(torch.Tensor).to("meta"), "k is on meta"),
        (lambda torch, k: k.as_subclass(torch.Tensor).to_sparse(), "k has no memory"),
        (lambda torch, k: k.to(torch.complex64), "k has dtype torch.complex64"),
        (fake, "k has (no memory|the address 0x0)"),
    ],
)
def test_a_torch_tensor_that_would_mislead_is_refused(cu, torch, entry, spoil, message):
    q = torch.on_gpu(torch.ones(2, 5, 4, 64, dtype=torch.bfloat16))
    fmha.attention(q, q, q)
    with pytest.raises(fmha.FmhaError, match=message):
        entry(q, spoil(torch, q), q)
    assert len(cu.launches) == 1


def test_a_tensor_that_needs_a_gradient_is_fine_when_none_is_recorded(cu, torch):
    q = torch.empty(2, 5, 4, 64, dtype=torch.bfloat16).requires_grad_()
    with torch.no_grad():
        assert not fmha.attention(q, q, q).requires_grad
    with pytest.raises(ValueError, match="q needs a gradient"):
        fmha.attention(q, q, q)
