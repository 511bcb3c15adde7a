"""Few queries over long caches: the decode path, splits, workspace and batch invariance."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

import fmha_runtime as fmha
from build_kernels.compiler import cubin
from fmha_runtime.api import cache
from fmha_runtime.gpu import driver
from fmha_runtime.packs import catalog
from fmha_runtime.packs.manifest import Spec
from fmha_runtime.problem.sizes import round_up
from fmha_runtime.recipes import dealing
from tests.kernels.arrays import allocate, lay_out
from tests.kernels.case import Case
from tests.kernels.checker import call, cases, check, gpu, memcheck, plan, run, split
from tests.kernels.mirror import Mirror

pytestmark = [pytest.mark.any_card, pytest.mark.usefixtures("device")]

SKEWED = (20011, *(1 + i * 97 % 400 for i in range(40)))


@cases(
    *(Case(len_q, (300, 17), heads=4, dim=128, capacity=320, causal=True) for len_q in (1, 2, 5, 16, 17)),
    *(Case(2, 270, heads, kv, capacity=300, causal=True) for heads, kv in ((3, 3), (6, 2), (7, 1), (24, 1), (71, 1))),
    memcheck(Case(1, (900, 0, 1, 130), heads=4, kv_heads=2, capacity=1000)),
    memcheck(Case((1, 0, 4, 2), (300, 9, 2, 129), heads=4, dim=128, capacity=300, causal=True)),
    Case((1, 1), (500, 30), heads=4),
    Case(1, tuple(i % 7 for i in range(35)), capacity=8),
    Case(1, 1100, heads=4, dtype="float16"),
    Case(3, 200, heads=4, dim=256, capacity=4000),
    Case(3, 200, heads=4, dim=192, value_dim=128, capacity=200),
    Case(3, 200, heads=4, dim=40, capacity=200),
    gpu(Case(1, 8192, heads=32, kv_heads=8, dim=128)),
    gpu(Case(1, SKEWED, heads=8, kv_heads=2, dim=128, page_size=16)),
    gpu(Case(4, SKEWED, heads=8, causal=True, window=(4095, 0), sinks=(0.0, 5.0), page_size=64)),
    gpu(Case(1, tuple(range(300)), heads=4, kv_heads=2, capacity=300)),
    gpu(Case(16, (3001, 515), heads=16, kv_heads=2, dim=256, causal=True, page_size=16)),
)
def test_decode(case):
    check(case)


@cases(
    memcheck(Case((1, 140, 1, 4), (300, 150, 20, 131), causal=True, page_size=16)),
    Case((1, 70, 0), (520, 70, 5), causal=True, capacity=520, unowned=(0, 9), num_splits=2),
    gpu(Case((1, 700, 1, 5, 1, 257), (9001, 700, 33, 4100, 1, 3000), 16, 4, dim=128, causal=True, page_size=16)),
)
def test_prefill_and_decode_in_one_batch(case):
    check(case)


@pytest.mark.parametrize("num_splits", [None, 1, 3])
@cases(
    Case(3, (600, 2), heads=4, capacity=600, causal=True, window=(300, 0), sinks=(6.0, 0.0, 100.0, -np.inf)),
    Case(2, 600, capacity=600, softcap=4.0, alibi=True, gain=4),
    Case(1, (0, 0), capacity=512, sinks=(0.5,)),
    Case(2, (0, 1), capacity=512, causal=True),
    Case(70, 400, heads=1, causal=True, sinks=(6.0,)),
)
def test_options_with_splits(case, num_splits):
    """A sink as heavy as all the keys shows if it is counted once for each split."""
    check(replace(case, num_splits=num_splits))


@cases(
    memcheck(Case(1, (140, 3), capacity=140, num_splits=16)),
    memcheck(Case((70, 9), (300, 140), heads=1, dim=72, num_splits=2, storage="sliced")),
    *(gpu(Case(2, (30011, 77), heads=4, dim=128, page_size=16, num_splits=splits)) for splits in (2, 33, 128)),
    gpu(Case((1021, 1021), 4099, heads=4, kv_heads=2, dim=128, causal=True, num_splits=5)),
)
def test_split_counts(case):
    check(case)


@cases(
    Case(1, (900, 900), capacity=900),
    Case(1, (1100, 700), capacity=1100),
    *(gpu(Case(1, (3000,) * batch, heads=4, dim=128, page_size=16)) for batch in (11, 32, 43, 64)),
    gpu(Case(1, (4096, 1024) * 16, heads=4, dim=128, page_size=16)),
)
def test_sequences_that_can_be_shared_in_whole_parts(case):
    """Unequal ones may pass for such, by their sum."""
    check(case)


@pytest.mark.hopper
def test_a_short_cache_takes_one_launch(monkeypatch):
    monkeypatch.setattr(dealing, "SHORT_RUN", 8)
    cache.forget()
    assert workspace_bytes(Case(1, 1024)) == 0 < workspace_bytes(Case(1, 1025))
    cache.forget()


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_combine_fits_beside_decode(dtype):
    """In the instruction cache, and in an SM's registers. Otherwise a short decode takes a fifth longer."""
    pack = catalog.Pack.read(catalog.shipped_folder())
    specs = [Spec(kind, "sm_90a", dtype, dtype, 128, 128) for kind in ("decode", "combine")]
    pair = [(k, cubin.read(pack.cubin(k), k.symbol)) for k in pack.kernels if k.spec in specs]
    assert len(pair) == 2
    assert sum(contents.code_bytes for _, contents in pair) <= 128 << 10
    assert sum(kernel.threads * round_up(contents.registers, 8) for kernel, contents in pair) <= 1 << 16


@pytest.mark.parametrize("heavy", [0, 350, 699])
def test_splits_whose_scores_lie_far_apart(heavy):
    case = Case(1, 700, capacity=700, num_splits=4)
    (sequence,) = case.sequences()
    sequence.q[:], sequence.k[:], sequence.k[heavy] = 1, -512, 64
    (answer,) = check(case, [sequence], exact_scores=True)
    assert (answer.out == sequence.v[heavy]).all()


def test_rows_that_no_sequence_owns_are_zero_in_an_output_that_the_call_allocates():
    case = Case((1, 2), (500, 9), capacity=500, unowned=(2, 5))
    arguments, _ = lay_out(case, case.sequences())
    out, _ = call(arguments | {"out": None, "lse": None})
    assert out[2:5].any(-1).all()
    assert not out[:2].any()
    assert not out[5:].any()


LATE_WRITER = b""".version 8.0
.target sm_90
.address_size 64
.visible .entry write(.param .u64 place, .param .u32 value) {
    .reg .b64 place64; .reg .b32 word;
    griddepcontrol.launch_dependents;
    nanosleep.u32 1000000; nanosleep.u32 1000000; nanosleep.u32 1000000; nanosleep.u32 1000000;
    ld.param.u64 place64, [place]; ld.param.u32 word, [value]; st.global.u32 [place64], word;
    ret;
}\0"""


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 32, 33])
@pytest.mark.parametrize("stale", [0, 700, 3000])
def test_a_length_that_the_launch_before_writes_late(batch, stale):
    """That launch admits ours at once, so ours finds a stale length if it looks too soon."""
    case = Case(1, (1500, *[90] * (batch - 1)), heads=4, dim=128, capacity=3000)
    expected = check(case)
    arguments, places = lay_out(case, case.sequences())
    arguments["seqlens_k"][0] = stale
    mirror = Mirror()
    placed = mirror.place_all(arguments)
    planned = fmha.plan(**placed)
    values = (placed["seqlens_k"].address, 1500), (ctypes.c_uint64, ctypes.c_uint32)
    with driver.device().current():
        workspace = fmha.DeviceArray.empty((planned.workspace_bytes,), "uint8")
        write = driver.call("cuModuleGetFunction", driver.call("cuModuleLoadData", LATE_WRITER), b"write")
        driver.call("cuLaunchKernel", write, 1, 1, 1, 1, 1, 1, 0, 0, values, 0)
        planned.run(workspace=workspace.address)
    assert split(placed["out"].numpy(), placed["lse"].numpy(), places) == expected


def workspace_bytes(case):
    return plan(lay_out(case, case.sequences())[0]).workspace_bytes


def test_workspace_does_not_grow_with_the_cache():
    case = Case(1, 9, page_size=16, capacity=2**20)
    assert 0 < workspace_bytes(case) == workspace_bytes(replace(case, capacity=2**24))


def test_what_the_workspace_held_changes_no_bit():
    case = Case(1, (600, 9), capacity=600, num_splits=3)
    expected = check(case)
    assert run(case, workspace=allocate((workspace_bytes(case) + 512,), np.uint8, 0)) == expected
    assert run(case, workspace=None) == expected


def test_a_short_workspace_is_refused():
    case = Case(1, 600, capacity=600, num_splits=3)
    with pytest.raises(fmha.FmhaError, match="workspace"):
        run(case, workspace=allocate((workspace_bytes(case) - 16,), np.uint8, 0))
