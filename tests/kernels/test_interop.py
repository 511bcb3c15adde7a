"""torch, CuPy and JAX on a real GPU: the same bits from each, whatever the stream, thread or graph."""

import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import fmha_runtime as fmha
from fmha_runtime import DeviceArray
from fmha_runtime.arrays.streams import stream_handle
from fmha_runtime.gpu import driver, scratch
from tests.host.toy import Producer, wait_until

pytestmark = [pytest.mark.any_card, pytest.mark.gpu, pytest.mark.usefixtures("device")]

SLOW_CYCLES = 400_000_000
"""About a fifth of a second: far longer than the host needs to queue what follows."""


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    yield torch
    torch.cuda.synchronize()


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def host_inputs(seed=0, dtype=ml_dtypes.bfloat16, length=300):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((2, length, heads, 128), np.float32).astype(dtype) for heads in (4, 2, 2)]


def bits(array):
    return np.asarray(array).view(f"i{array.dtype.itemsize}")


def through_pointers(host, **options):
    out, lse = fmha.attention(*map(DeviceArray.from_numpy, host), return_lse=True, **options)
    assert np.isfinite(lse.numpy()).all() and bits(out.numpy()).any()
    return bits(out.numpy()), lse.numpy()


def to_torch(torch, host):
    return [torch.from_numpy(bits(x)).view(torch.bfloat16).cuda() for x in host]


def torch_bits(torch, tensor):
    return tensor.cpu().view(torch.int16).numpy()


OPTIONS = pytest.mark.parametrize("options", [{"causal": True}, {"num_splits": 2}], ids=["causal", "with workspace"])


@OPTIONS
def test_torch_gives_the_same_bits(torch, options):
    host = host_inputs()
    out, lse = fmha.attention(*to_torch(torch, host), return_lse=True, **options)
    assert (type(out), out.dtype, out.device.type, lse.dtype) == (torch.Tensor, torch.bfloat16, "cuda", torch.float32)
    np.testing.assert_equal((torch_bits(torch, out), lse.cpu().numpy()), through_pointers(host, **options))


@OPTIONS
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_cupy_gives_the_same_bits(cupy, options, dtype):
    host = host_inputs(dtype=dtype)
    with cupy.cuda.Stream(non_blocking=True):
        out, lse = fmha.attention(*map(cupy.asarray, host), return_lse=True, **options)
        assert isinstance(out, cupy.ndarray) and out.dtype == dtype
        results = bits(out.get()), lse.get()
    np.testing.assert_equal(results, through_pointers(host, **options))


@OPTIONS
def test_jax_gives_the_same_bits(jax, options):
    host = host_inputs()
    out, lse = fmha.attention(*map(jax.numpy.asarray, host), return_lse=True, **options)
    assert isinstance(out, jax.Array) and out.dtype == jax.numpy.bfloat16
    np.testing.assert_equal((bits(out), np.asarray(lse)), through_pointers(host, **options))


@OPTIONS
def test_the_adapters_give_the_same_bits_and_gradients(torch, cupy, jax, options):
    from fmha_runtime.jax import attention as jax_attention
    from fmha_runtime.torch import attention as torch_attention

    host, dout, mask = host_inputs(), host_inputs(1)[0], {"causal": options.get("causal", False)}

    def by_core(place, fetch):
        inputs = [place(x) for x in host]
        out, lse = fmha.attention(*inputs, return_lse=True, **options)
        gradients = fmha.attention_backward(place(dout), *inputs, out, lse, deterministic=True, **mask)
        return [bits(fetch(x)) for x in (out, *gradients[:3])]

    expected = by_core(DeviceArray.from_numpy, DeviceArray.numpy)
    np.testing.assert_equal(by_core(cupy.asarray, cupy.asnumpy), expected)

    leaves = [x.requires_grad_() for x in to_torch(torch, host)]
    out = torch_attention(*leaves, deterministic=True, **options)
    results = out.detach(), *torch.autograd.grad(out, leaves, to_torch(torch, [dout]))
    np.testing.assert_equal([torch_bits(torch, x) for x in results], expected)

    out, pull_back = jax.vjp(jax.jit(lambda *x: jax_attention(*x, deterministic=True, **options)), *host)
    np.testing.assert_equal([bits(x) for x in (out, *pull_back(dout))], expected)


def test_jax_waits_for_a_late_launch_and_keeps_its_inputs(jax, torch):
    host, negate = host_inputs(), jax.jit(lambda x: -x)
    expected, side = through_pointers(host)[0], torch.cuda.Stream()
    negate(fmha.attention(*map(jax.numpy.asarray, host))).block_until_ready()  # compiles what follows
    inputs = [jax.numpy.asarray(x) for x in host]
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW_CYCLES)
    out = fmha.attention(*inputs, stream=side)
    del inputs
    churn = [jax.numpy.asarray(np.full_like(x, np.nan)) for x in host * 4]
    np.testing.assert_equal(bits(negate(out)) ^ np.int16(-0x8000), expected)
    assert len(churn) == 12


@pytest.mark.parametrize("fate", ["donated", "deleted"])
def test_a_jax_input_may_be_given_up_before_the_launch_runs(jax, torch, fate):
    host, spoil = host_inputs(), jax.jit(lambda x: x * np.nan, donate_argnums=0)
    expected, side = through_pointers(host)[0], torch.cuda.Stream()
    for delay in (0, SLOW_CYCLES):  # the first round compiles
        inputs = jax.block_until_ready([jax.numpy.array(x) for x in host])
        with torch.cuda.stream(side):
            torch.cuda._sleep(delay)
        out = fmha.attention(*inputs, stream=side)
        assert not (delay and side.query()), "the call waited for the GPU"
        later = [spoil(x) if fate == "donated" else x.delete() for x in inputs]
        later += [jax.numpy.full(x.shape, np.nan, x.dtype) for x in host * 4]
        assert all(x.is_deleted() for x in inputs)
        np.testing.assert_equal(bits(out), expected)


def test_a_dlpack_input_is_held_until_the_launch_ends_and_no_longer(torch):
    host, side = host_inputs(), torch.cuda.Stream()
    inputs = [Producer(DeviceArray.from_numpy(x)) for x in host]
    out, alive = DeviceArray.empty(host[0].shape, "bfloat16"), weakref.WeakSet(inputs)
    fmha.attention(*inputs, out=out, stream=side)
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW_CYCLES)
    fmha.attention(*inputs, out=out, stream=side)
    del inputs
    assert len(alive) == 3
    side.synchronize()
    wait_until(lambda: not alive)
    np.testing.assert_equal(bits(out.numpy()), through_pointers(host)[0])


def test_the_stream_may_come_from_torch_accelerator(torch):
    host, side = host_inputs(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        assert stream_handle(torch.accelerator.current_stream()) == side.cuda_stream
        out = fmha.attention(*to_torch(torch, host), stream=torch.accelerator.current_stream())
        np.testing.assert_equal(torch_bits(torch, out), through_pointers(host)[0])


def test_a_graph_with_our_workspace_can_be_cloned_and_instantiated_twice(torch):
    host, stream = host_inputs(), torch.cuda.Stream().cuda_stream
    inputs, expected = [DeviceArray.from_numpy(x) for x in host], through_pointers(host, num_splits=2)[0]
    out, gpu, shelves = DeviceArray.empty(host[0].shape, "bfloat16"), driver.device(), []
    with gpu.current():
        for _ in range(3):
            driver.call("cuStreamBeginCapture", stream, driver.api().CUstreamCaptureMode(0))
            fmha.attention(*inputs, out=out, num_splits=2, stream=stream)
            graph = driver.call("cuStreamEndCapture", stream)
            clone = driver.call("cuGraphClone", graph)
            instances = [driver.call("cuGraphInstantiate", each, 0) for each in (graph, graph, clone)]
            for each in (graph, clone):
                driver.call("cuGraphDestroy", each)
            for instance in instances:
                driver.call("cuMemsetD8Async", out.address, 0, out.nbytes, stream)
                driver.call("cuGraphLaunch", instance, stream)
                np.testing.assert_equal(bits(out.numpy()), expected)
                driver.call("cuGraphExecDestroy", instance)
            time.sleep(0.1)  # the driver tells of a graph's end from another thread
            shelves.append([buffer.address for buffer, *_ in scratch._shelf(gpu)._in_graphs])
    assert shelves[1] == shelves[2], "a dead graph's workspace was not used again"


def test_jax_is_refused_where_it_cannot_work(jax):
    q, k, v = map(jax.numpy.asarray, host_inputs())
    with pytest.raises(TypeError, match="q is being traced"):
        jax.jit(fmha.attention)(q, k, v)
    with pytest.raises(ValueError, match="out is read-only"):
        fmha.attention(q, k, v, out=jax.numpy.zeros_like(q))


def test_kinds_can_be_mixed(torch, cupy, jax):
    host = host_inputs()
    with torch.cuda.stream(torch.cuda.Stream()):
        out = fmha.attention(to_torch(torch, host)[0], cupy.asarray(host[1]), jax.numpy.asarray(host[2]))
        np.testing.assert_equal(torch_bits(torch, out), through_pointers(host)[0])


def test_a_device_array_goes_to_every_framework(torch, cupy, jax):
    host = host_inputs(dtype=np.float16)[0]
    tensor = torch.from_dlpack(array := DeviceArray.from_numpy(host))
    assert tensor.data_ptr() == array.address
    results = [cupy.from_dlpack(array).get(), np.asarray(jax.numpy.from_dlpack(array))]
    del array
    np.testing.assert_equal([*results, tensor.cpu().numpy()], [host] * 3)


def test_a_tensor_that_needs_a_gradient_is_refused(torch):
    q, k, v = to_torch(torch, host_inputs())
    with pytest.raises(ValueError, match="k needs a gradient"):
        fmha.attention(q, k.requires_grad_(), v)
    with pytest.raises(ValueError, match="v is on cpu"):
        fmha.attention(q, k.detach(), v.cpu())


@OPTIONS
@pytest.mark.parametrize("where", ["current", "given"])
def test_a_slow_producer_is_waited_for_and_inputs_may_be_freed(torch, options, where):
    host, producer = host_inputs(), torch.cuda.Stream()
    expected, sources = through_pointers(host, **options)[0], to_torch(torch, host)
    stream = torch.cuda.Stream() if where == "given" else None
    torch.cuda.synchronize()
    for cycles in (1, SLOW_CYCLES):  # the first round loads kernels and fills pools, which may wait
        with torch.cuda.stream(producer):
            inputs = [torch.full_like(x, torch.nan) for x in sources]
            torch.cuda._sleep(cycles)
            for x, source in zip(inputs, sources, strict=True):
                x.copy_(source)
            out = fmha.attention(*inputs, stream=stream, **options)
            host_ran_ahead = not producer.query()
            del inputs, x
            churn = [torch.full_like(x, torch.nan) for x in sources * 2]
            np.testing.assert_equal(torch_bits(torch, out), expected)
            del churn, out
    assert host_ran_ahead


@OPTIONS
@pytest.mark.parametrize("where", ["current", "given"])
def test_a_graph_replays_on_new_data_and_lengths(torch, options, where):
    inputs = to_torch(torch, host_inputs())
    lengths = torch.tensor([300, 300], dtype=torch.int32, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream() if where == "given" else None
    with torch.cuda.graph(graph):
        out = fmha.attention(*inputs, seqlens_k=lengths, stream=stream, **options)
    for replay in range(1, 21):
        for x in inputs:
            x.normal_()
        lengths.copy_(torch.tensor([15 * replay, 300 - 7 * replay]))
        out.fill_(torch.nan)
        graph.replay()
        assert torch.equal(out, fmha.attention(*inputs, seqlens_k=lengths, **options))


def test_a_cupy_graph_holds_the_launch(cupy):
    before, after = host_inputs(0, np.float16), host_inputs(1, np.float16)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        inputs = [cupy.asarray(x) for x in before]
        out = cupy.empty_like(inputs[0])
        stream.begin_capture()
        fmha.attention(*inputs, out=out)
        graph = stream.end_capture()
        for x, values in zip(inputs, after, strict=True):
            x.set(values)
        graph.launch(stream)
        result = bits(out.get())
    np.testing.assert_equal(result, through_pointers(after)[0])


def test_repeats_under_memory_pressure_have_the_same_bits(torch):
    inputs = to_torch(torch, host_inputs())
    first, differences = fmha.attention(*inputs, num_splits=2), torch.zeros((), dtype=torch.int64, device="cuda")
    for repeat in range(1000):
        torch.full((1 + repeat % 7 << 17,), torch.nan, device="cuda")  # leaves NaN where the next workspace may lie
        differences += (fmha.attention(*inputs, num_splits=2) != first).sum()
    assert differences.item() == 0


@OPTIONS
def test_new_threads_get_the_same_result_and_keep_no_context(options):
    hosts = [host_inputs(seed, length=200 + seed % 3) for seed in range(8)]
    arrays, start = [[DeviceArray.from_numpy(x) for x in host] for host in hosts], threading.Barrier(len(hosts))

    def work(inputs):
        start.wait()
        outs = [fmha.attention(*inputs, **options) for _ in range(5)]
        assert int(driver.call("cuCtxGetCurrent")) == 0
        return [bits(out.numpy()) for out in outs]

    with ThreadPoolExecutor(len(hosts)) as pool:
        results = list(pool.map(work, arrays))
    np.testing.assert_equal(results, [[through_pointers(host, **options)[0]] * 5 for host in hosts])


def test_a_new_thread_and_the_autograd_thread_can_call_with_torch(torch):
    inputs, results = to_torch(torch, host_inputs()), []
    expected = fmha.attention(*inputs)
    with ThreadPoolExecutor(1) as pool:
        results.append(pool.submit(fmha.attention, *inputs).result())
    leaf = torch.ones((), device="cuda", requires_grad=True)
    leaf.register_hook(lambda _: results.append(fmha.attention(*inputs)))
    leaf.clone().backward()
    assert [torch.equal(result, expected) for result in results] == [True, True]


COLD_START = """
import sys, threading
import numpy as np
import fmha_runtime as fmha
from fmha_runtime.gpu import driver

host = np.random.default_rng(0).standard_normal((1, 300, 2, 128)).astype(np.float16)
x = fmha.DeviceArray.from_numpy(host)
with driver.device().current():
    stream = driver.call("cuStreamCreate", 1)
    driver.call("cuStreamBeginCapture", stream, driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    captured = fmha.attention(x, x, x, num_splits=2, stream=stream)
    graph = driver.call("cuGraphInstantiate", driver.call("cuStreamEndCapture", stream), 0)
    for _ in range(2):
        driver.call("cuGraphLaunch", graph, stream)
assert np.array_equal(captured.numpy(), fmha.attention(x, x, x, num_splits=2).numpy())

outs = []
threads = [threading.Thread(target=lambda: outs.append(fmha.attention(x, x, x, softcap=9.0))) for _ in range(8)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
assert len(outs) == 8 and all(np.array_equal(out.numpy(), outs[0].numpy()) for out in outs)
assert not {"torch", "jax", "cupy", "cutlass"} & set(sys.modules)
queued_at_exit = fmha.attention(x, x, x)
"""


def test_a_new_process_loads_kernels_under_capture_and_from_racing_threads():
    run = subprocess.run(
        [sys.executable, "-c", COLD_START], capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=120
    )
    assert run.returncode == 0, run.stderr
