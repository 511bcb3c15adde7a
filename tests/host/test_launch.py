"""From a recipe to the driver: parameters, workspace, plans, graphs, threads, devices and failures."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fmha_runtime as fmha
from fmha_runtime.api import cache
from fmha_runtime.gpu import driver
from tests.host.toy import SPLIT_BYTES, called, empty, new_stream, qkv, received, view


def test_a_launch_gets_its_arguments(cu):
    arrays, stream = qkv(), new_stream()
    out, lse = fmha.attention(**arrays, scale=0.5, return_lse=True, stream=stream)
    (launch,) = cu.launches
    got = received(launch)
    assert (launch.stream, launch.blocks, launch.overlaps) == (stream, cu.sms, False)
    assert (got["rows"], got["scale"], got["out_stride"]) == (10, 0.5, 256)
    assert (got["out"], got["lse"], got["sinks"], got["workspace"]) == (out.address, lse.address, 0, 0)
    assert [got[name].address for name in "qkv"] == [array.address for array in arrays.values()]
    assert (got["k"].box, got["v"].box, got["v"].swizzle_bytes) == ((64, 1, 128, 1), (64, 1, 16, 1), 128)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == ((2, 5, 4, 64), "bfloat16", (2, 4, 5), "float32")


def test_a_given_lse_goes_with_an_allocated_out(cu):
    lse = empty(2, 4, 5, dtype="float32")
    out = fmha.attention(**qkv(), lse=lse)
    assert (received(cu.launches[0])["out"], received(cu.launches[0])["lse"]) == (out.address, lse.address)


def test_a_new_shape_encodes_only_the_maps_whose_geometry_changed(cu):
    arrays, other = qkv(), empty(2, 7, 2, 64)
    for rows, k in ((5, arrays["k"]), (6, other), (4, arrays["k"])):
        before = len(called(cu, "cuTensorMapEncodeTiled"))
        fmha.attention(empty(2, rows, 4, 64), k, arrays["v"])
        got = received(cu.launches[-1])
        assert (got["q"].dims[2], got["k"].address, got["v"].address) == (rows, k.address, arrays["v"].address)
        assert len(called(cu, "cuTensorMapEncodeTiled")) - before == (3 if rows == 5 else 1)


def test_a_repeated_call_only_replaces_the_addresses_that_changed(cu):
    arrays, out, other = qkv(), empty(2, 5, 4, 64), empty(2, 7, 2, 64)
    fmha.attention(**arrays, out=out)
    with driver.device().current():
        cu.calls.clear()
        fmha.attention(**arrays, out=out)
        fmha.attention(**{**arrays, "k": other}, out=out)
        names = [call[0] for call in cu.calls if call[0] != "cuCtxGetCurrent"]
    assert names == ["cuLaunchKernelEx", "cuTensorMapReplaceAddress", "cuLaunchKernelEx"]
    assert received(cu.launches[-1])["k"].address == other.address


@given(st.lists(st.fixed_dictionaries({}, optional=dict.fromkeys(["q", "k", "v"], st.integers(1, 3))), max_size=6))
def test_no_address_is_left_over_from_an_earlier_run(cu, runs):
    arrays, out = qkv(), empty(2, 5, 4, 64)
    plan = fmha.plan(**arrays, out=out, num_splits=2)
    for changes in [*runs, {}]:
        plan.run(**{name: 4096 * i for name, i in changes.items()})
        expected = [4096 * changes[name] if name in changes else arrays[name].address for name in "qkv"]
        for launch in (cu.launches[-2], cu.launches[-1]):
            assert [received(launch)[name].address for name in "qkv"] == expected


def test_empty_queries_launch_nothing_and_empty_keys_get_a_valid_map(cu):
    arrays, nothing = qkv(), fmha.DeviceArray.from_pointer(0, (2, 0, 2, 64), "bfloat16")
    assert fmha.attention(nothing, arrays["k"], arrays["v"]).shape == (2, 0, 2, 64)
    assert not cu.launches
    fmha.attention(arrays["q"], nothing, nothing)
    encoded = received(cu.launches[0])["k"]
    assert encoded.dims == (64, 1, 1, 1) and cu.memory.view(encoded.address, 128).size


def test_a_value_too_large_for_its_parameter_is_refused(cu):
    memory = empty(64)
    q, k = (view(memory, (8, rows, 1, 64), (0, 0, 0, 1)) for rows in (1 << 29, 1))
    with pytest.raises(ValueError, match="too large: rows"):
        fmha.plan(q, k, k)


def test_the_callers_workspace_has_only_its_start_cleared(cu):
    workspace = fmha.DeviceArray.from_numpy(np.full(2 * SPLIT_BYTES, 7, np.uint8))
    fmha.attention(**qkv(), num_splits=2, workspace=workspace)
    assert [received(launch)["workspace"] - workspace.address for launch in cu.launches] == [0, 64]
    assert [launch.overlaps for launch in cu.launches] == [False, True]
    assert workspace.numpy().tolist() == [0] * 64 + [7] * (2 * SPLIT_BYTES - 64)


def test_our_own_workspace_is_freed_in_stream_order(cu):
    arrays, out, stream = qkv(), empty(2, 5, 4, 64), new_stream()
    before = set(cu.owners)
    fmha.attention(**arrays, out=out, num_splits=3, stream=stream)
    on_stream = [call[0] for call in cu.calls if "Async" in call[0] or "Launch" in call[0]]
    assert on_stream == ["cuMemAllocFromPoolAsync", "cuMemsetD32Async", *["cuLaunchKernelEx"] * 2, "cuMemFreeAsync"]
    assert called(cu, "cuMemFreeAsync") == [(received(cu.launches[0])["workspace"], stream)]
    assert set(cu.owners) == before


def test_a_descale_given_as_a_number_reaches_the_device(cu):
    arrays, workspace = qkv("float8_e4m3fn"), empty(4096, dtype="uint8")
    for value in (0.25, 3):
        fmha.attention(**arrays, k_descale=9.0, v_descale=value, num_splits=2, workspace=workspace)
        address = received(cu.launches[-1])["v_descale"]
        assert address >= workspace.address + 2 * SPLIT_BYTES
        assert cu.memory.view(address, 4).view(np.float32) == value


def test_a_plan_takes_placeholders_and_launches_nothing(cu):
    placeholder = fmha.DeviceArray.from_pointer(0, (2, 5, 4, 64), "bfloat16")
    plan = fmha.plan(placeholder, placeholder, placeholder, num_splits=4, return_lse=True)
    assert plan.workspace_bytes == 4 * SPLIT_BYTES and not cu.launches
    workspace = empty(plan.workspace_bytes, dtype="uint8")
    plan.run(q=16, k=32, v=np.int64(48), out=64, lse=84, workspace=workspace.address)
    got = received(cu.launches[0])
    assert (got["v"].address, got["out"], got["lse"], got["workspace"]) == (48, 64, 84, workspace.address)


@pytest.mark.parametrize(
    ("addresses", "message"),
    [
        ({}, "out has the address 0x0"),
        ({"out": -16}, "out has the address -0x10"),
        ({"out": -1}, "out has the address -0x1"),
        ({"out": 1 << 64}, "out has the address"),
        ({"out": 24}, "multiple of 16"),
        ({"out": 1.5}, "out is a float"),
        ({"out": np.ones(3)}, "out is a ndarray"),
        ({"out": 16, "sinks": 16}, "no operand sinks"),
        ({"out": 16, "stream": "x"}, "stream is a str"),
    ],
)
def test_a_bad_run_is_refused(cu, addresses, message):
    plan = fmha.plan(**qkv())
    for _ in range(2):
        with pytest.raises(fmha.FmhaError, match=message):
            plan.run(**addresses)
        plan.run(out=32)
    assert [received(launch)["out"] for launch in cu.launches] == [32, 32]


def test_plan_refuses_an_unknown_option(cu):
    with pytest.raises(TypeError, match="casual"):
        fmha.plan(**qkv(), casual=True)


def test_mla_values_follow_the_keys_in_a_run(cu):
    q, k = empty(2, 1, 16, 576), empty(2, 7, 1, 576)
    plan = fmha.plan(q, k, view(k, (2, 7, 1, 512), k.strides))
    plan.run(k=4096, out=16)
    assert received(cu.launches[0])["v"].address == 4096
    with pytest.raises(ValueError, match="starts where k does"):
        plan.run(k=4096, v=8192, out=16)


def test_a_first_call_can_be_captured(cu):
    arrays, stream = qkv(), new_stream()
    with driver.device().current():
        driver.call("cuStreamBeginCapture", stream, 0)
        out = fmha.attention(**arrays, num_splits=2, stream=stream)
        fmha.attention(**qkv(), stream=stream)  # its arrays are freed during the capture
        graph = driver.call("cuGraphInstantiate", driver.call("cuStreamEndCapture", stream), 0)
        assert not cu.launches
        driver.call("cuGraphLaunch", graph, stream)
    assert len(cu.launches) == 3 and received(cu.launches[0])["out"] == out.address


def test_new_threads_race_the_first_call(cu):
    threads, rounds = 16, 30
    arrays, start = [qkv() for _ in range(threads)], threading.Barrier(threads)
    outs, streams = [empty(2, 5, 4, 64) for _ in range(threads)], [new_stream() for _ in range(threads)]

    def work(i):
        start.wait()
        for _ in range(rounds):
            fmha.attention(**arrays[i], out=outs[i], stream=streams[i])
        return cu.thread.contexts

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(threads) as pool:
            assert list(pool.map(work, range(threads))) == [[]] * threads
    finally:
        sys.setswitchinterval(interval)
    assert len(called(cu, "cuLibraryLoadData")) == 1 and len(cu.launches) == threads * rounds
    for launch in cu.launches:
        i, got = streams.index(launch.stream), received(launch)
        assert (got["q"].address, got["out"]) == (arrays[i]["q"].address, outs[i].address)


def test_each_device_is_used_through_its_own_context(install):
    cu = install(count=2)
    first, second = qkv(device=0), qkv(device=1)
    with driver.device(0).current():
        outs = fmha.attention(**first), fmha.attention(**second, num_splits=2)
        assert cu.thread.contexts == [cu.contexts[0]]
    assert [launch.device for launch in cu.launches] == [0, 1, 1]
    assert [out.device for out in outs] == [0, 1] and view(outs[1]).device == 1
    assert len(called(cu, "cuLibraryLoadData")) == 2 and len(called(cu, "cuFuncSetAttribute")) == 3
    with driver.device(1).current():
        assert empty(4).device == 1
    with pytest.raises(ValueError, match="v is on GPU 1; need GPU 0"):
        fmha.attention(first["q"], first["k"], second["v"])
    with pytest.raises(fmha.DriverError, match="INVALID_HANDLE"):
        fmha.attention(**second, stream=new_stream(0))
    with pytest.raises(ValueError, match="device is 2, but this process sees 2"):
        empty(4, device=2)


@pytest.mark.parametrize("failure", ["OUT_OF_MEMORY", KeyboardInterrupt()])
def test_a_failure_of_any_driver_call_is_reported_and_a_retry_works(install, failure):
    def run():
        arrays, out = qkv(), empty(2, 5, 4, 64)
        fmha.attention(**arrays, out=out, num_splits=2)
        fmha.attention(**{**arrays, "k": arrays["v"]}, out=out, num_splits=2)
        return arrays, out

    cu = install()
    kept = run()
    # Only a driver that has lost its context fails to undo something, and then nothing can be done.
    for name in sorted({call[0] for call in cu.calls} - {"cuCtxPopCurrent", "cuCtxGetCurrent"}):
        if name == "cuTensorMapEncodeTiled" and not isinstance(failure, str):
            continue  # it is called through C, which no exception crosses
        cu = install()
        cu.failures[name] = failure
        with pytest.raises(fmha.DriverError if isinstance(failure, str) else KeyboardInterrupt, match=f"{name}|^$"):
            run()
        assert cu.thread.contexts == []
        kept = run()
        assert received(cu.launches[-1])["k"].address == kept[0]["v"].address


def test_a_failed_load_gives_the_drivers_version_and_the_remedy(install):
    install(version=12020).failures["cuLibraryLoadData"] = "INVALID_IMAGE"
    with pytest.raises(fmha.DriverError, match=r"INVALID_IMAGE, loading toy1.cubin .* CUDA 12\.2.* driver 580"):
        fmha.attention(**qkv())


def test_a_sticky_fault_is_reported_on_every_call(cu):
    arrays = qkv()
    for _ in range(2):
        cu.failures["cuLaunchKernelEx"] = "ILLEGAL_ADDRESS"
        with pytest.raises(fmha.DriverError, match="ILLEGAL_ADDRESS"):
            fmha.attention(**arrays)


def test_memory_stays_flat_over_many_shapes_and_addresses(cu):
    memory, most = empty(64), cache.MOST_CALLS
    references = sys.getrefcount(memory)

    def churn(lengths):
        for length in lengths:
            q = view(memory, (1, 1, 1, 64))
            k = view(memory, (1, length, 1, 64), (0, 0, 0, 1))
            fmha.attention(q, k, k)
        cu.calls.clear(), cu.launches.clear(), gc.collect()
        return sys.getallocatedblocks()

    start, full, later = churn([]), churn(range(2, most + 2)), churn(range(most + 2, 9 * most + 2))
    assert later - full < (full - start) / 20 and len(cu.owners) == 1 and sys.getrefcount(memory) == references


def test_preload_leaves_nothing_to_load(cu):
    assert fmha.preload(dtype="bfloat16", head_dim=64) == 4
    loads = len(called(cu, "cuLibraryLoadData"))
    fmha.attention(**qkv(), num_splits=2)
    assert len(called(cu, "cuLibraryLoadData")) == loads == 4
    assert fmha.preload() == 8
    with pytest.raises(fmha.MissingKernelError, match="float16"):
        fmha.preload(dtype=np.float16)
