"""The gradients of attention, against float64."""

from dataclasses import replace

import numpy as np
import pytest

import fmha_runtime as fmha
from fmha_runtime.gpu import driver, transfers
from fmha_runtime.packs import catalog
from fmha_runtime.packs.cards import family_of
from fmha_runtime.recipes.kernels import SMALL_KINDS
from tests.cards import changed
from tests.kernels.case import Case
from tests.kernels.checker import cases, gpu, memcheck
from tests.kernels.gradients import Problem, check, same_bits
from tests.kernels.mirror import Mirror
from tests.kernels.test_specializations import launched  # noqa: F401 (a fixture)

pytestmark = [pytest.mark.ampere, pytest.mark.usefixtures("device")]

SHIPPED = [k for k in catalog.Pack.read(catalog.shipped_folder()).kernels if k.spec.kind.startswith("backward")]
SHIPPED = [kernel for kernel in SHIPPED if kernel.spec.kind != "backward_tiny"]
DIMS = [(64, 64), (128, 128), (192, 128), (256, 256)]


def at_every_dim(case, mark=lambda case: case):
    return [mark(replace(case, dim=dim, value_dim=value_dim)) for dim, value_dim in DIMS]


@pytest.mark.every_card
@pytest.mark.parametrize(
    "kernel", [kernel for kernel in SHIPPED if kernel.spec.kind == "backward"], ids=lambda k: k.file.partition(".")[0]
)
def test_every_kernel(launched, kernel):  # noqa: F811
    """One sequence ends just past a tile on both sides, and another has rows that see no key."""
    spec = kernel.spec
    biases = {"softcap": 4.0, "alibi": True} if spec.biased else {}
    case = Case((133, 9), (165, 3), 1, 1, spec.head_dim, spec.value_dim, spec.dtype, causal=True, **biases)
    if spec.sparse:
        case = replace(case, len_q=133, len_k=300, blocks="h", seed=1)
    if spec.general:
        case = replace(case, len_q=133, len_k=165, softcap=None, bias="qk", mask="k", dropout=0.1)
    with changed(preferred_family=family_of(spec)):
        check(case, dlse=True)
    passes = {other for other in SHIPPED if replace(other.spec, kind="backward") == spec}
    assert {x for x in launched if x.spec.kind not in SMALL_KINDS} == {
        x for x in passes if x.spec.kind not in SMALL_KINDS
    }


@cases(
    memcheck(Case(70, 140, heads=8, kv_heads=2, dim=72, value_dim=40, causal=True, storage="sliced")),
    Case((50, 9), (140, 3), heads=6, dtype="float16", unowned=(2, 3)),
    Case(70, 20, heads=4, dim=256),
    gpu(Case(1300, 1300, heads=8, dim=128, causal=True)),
)
def test_few_kv_heads_are_shared_out(launched, case):  # noqa: F811
    check(case)
    assert [kernel.spec.kind for kernel in launched[-2:]] == ["backward_fold"] * 2


@cases(
    memcheck(Case(1100, 20, heads=1, dim=128)),
    Case((2100, 60), (9, 50), heads=1, dim=80, unowned=(2, 3)),
    Case(1100, 60, heads=1, dim=128, window=(700, None), top_left=True, bias="k"),
    gpu(Case(1100, 70, heads=2, dim=256)),
    gpu(Case(9000, 300, heads=4, kv_heads=2, sinks=(1.0,))),
    gpu(Case(3000, 3000, heads=1, dim=128, causal=True)),
)
def test_many_queries_on_few_keys_are_cut_into_runs(launched, case):  # noqa: F811
    with changed(sms=max(driver.device().card.sms, 8)):
        check(case)
        problem = Problem.of(case)
        assert same_bits(problem.run(deterministic=True), problem.run(deterministic=True))
    assert [kernel.spec.kind for kernel in launched].count("backward_fold") == 6


@cases(
    memcheck(Case((70, 70), 300, heads=3, dim=128)),
    memcheck(Case(300, 140, heads=4, kv_heads=2, causal=True)),
    Case(400, 400, heads=1, dim=128, window=(70, 33)),
    Case(300, 520, heads=1, window=(20, 0)),
    Case(150, 290, heads=1, dim=256, window=(100, None)),
    Case(1, 1, dim=8),
    Case(50, 70, dim=72, value_dim=40, storage="sliced"),
    Case(50, 70, dim=40, value_dim=104, storage="by_head"),
    Case((50, 3), (70, 9), dim=200, value_dim=136, storage="sliced"),
    Case(90, 90, dim=96, storage="fused", scale=-0.2),
    Case(90, 140, heads=4, kv_heads=2, dim=128, alibi=True, window=(40, 40)),
    *at_every_dim(Case((1031,) * 2, 1031, heads=3, kv_heads=3), gpu),
    *at_every_dim(Case((1500, 77, 900), (1500, 700, 333), heads=4, kv_heads=2, causal=True, dtype="float16"), gpu),
    *at_every_dim(Case(1500, 1700, heads=2, window=(300, 50), softcap=20.0, alibi=True), gpu),
)
def test_options(case):
    check(case)


@cases(
    memcheck(Case((40, 0, 150), (90, 5, 0), heads=4, kv_heads=2, causal=True, sinks=(0.5, -3.0, 4.0))),
    Case(70, 30, heads=3, dim=256, causal=True, sinks=(1.0, 100.0, 1e4)),
    Case(20, 9, causal=True, sinks=(-np.inf, 0.0)),
    gpu(Case((599,) * 3, 599, heads=16, kv_heads=2, window=(127, 0), sinks=(0.0, 3.0, 6.0))),
)
def test_sinks_and_the_gradient_of_lse(case):
    check(case, dlse=True)


def test_sinks_in_the_type_of_the_inputs():
    problem = Problem.of(Case(30, 30, heads=3, sinks=(0.5, 2.0, -1.0)))
    gradients = problem.check(sinks=problem.arguments["sinks"].astype(problem.arguments["q"].dtype))
    assert gradients["dsinks"].dtype == gradients["dq"].dtype


@cases(
    memcheck(Case((0, 70, 40, 0), (138, 42, 40, 72), heads=2, dim=256)),
    memcheck(Case((0, 1, 0, 1), (0, 3, 0, 5), heads=9, kv_heads=3, causal=True, scale=1.0)),
    memcheck(Case((137, 49), (137, 49), causal=True, unowned=(0, 212))),
    memcheck(Case((20, 9), (30, 9), dim=128, unowned=(70, 3))),
    Case((20, 9), (30, 9), dim=256, unowned=(130, 3)),
    Case(34, 1, heads=4, dim=128, causal=True),
    Case(300, 20, heads=1, dim=192, value_dim=128, causal=True),
    Case((0, 0), 5),
    Case((5, 5), 0),
    Case((0, 0), (0, 0), packed=True),
    gpu(Case((0, 1208, 840, 0), (2538, 1742, 840, 3072), heads=4, dim=256)),
    gpu(Case((137, 349), (137, 349), heads=16, kv_heads=16, causal=True, unowned=(0, 212))),
)
def test_what_nothing_attends_gets_zeros(case):
    check(case)


@cases(
    memcheck(Case(9, (32, 140, 0), dim=128, capacity=300)),
    Case((9, 70), (48, 96), dim=256, capacity=130, causal=True),
    Case((70, 9), (130, 40), dim=64),
)
def test_junk_changes_no_bit(case):
    clean, *dirty = (Problem.of(replace(case, junk=junk)) for junk in (0.0, np.nan, np.inf))
    expected = clean.check(deterministic=True)
    assert all(same_bits(problem.run(deterministic=True), expected) for problem in dirty)


@pytest.mark.parametrize("cap", [1.0, 50.0])
def test_softcap_on_large_scores(cap):
    check(Case(130, 130, heads=1, dim=128, causal=True, softcap=cap, gain=8.0))


def test_hugely_negative_scores():
    """Keys past the end score zero, which against this LSE would weigh infinitely much."""
    case = Case(1, 64, heads=16, dim=128)
    (sequence,) = case.sequences()
    sequence.q[...], sequence.k[...], sequence.k[0] = 1, -512, -480
    problem = Problem.of(case, [sequence])
    gradients = {name: array.astype(np.float32) for name, array in problem.run().items()}
    np.testing.assert_allclose(
        gradients["dv"][0, 0, 0], problem.incoming[0][0][0].astype(np.float32).sum(0), 2**-7, 1e-3
    )
    assert not gradients["dv"][0, 1:].any()
    assert np.abs(gradients["dq"]).max() < 1e-2
    assert np.abs(gradients["dk"]).max() < 1e-4


@cases(
    Case(70, 520, heads=1, dim=128),
    *at_every_dim(Case((1500, 300), (1500, 1100), heads=4, kv_heads=2, causal=True, sinks=(1.0,)), gpu),
    gpu(Case(300, 20000, heads=2, kv_heads=2, dim=128)),
)
def test_deterministic_gives_the_same_bits(device, case):
    problem = Problem.of(case)
    first = problem.check(deterministic=True)
    for interleaving in range(1, 8 if device.is_gpu else 3):
        device.seed = interleaving
        assert same_bits(problem.run(deterministic=True), first)


@pytest.mark.parametrize("boundaries", [(90, 10, 200, 5), (-7, 2**31 - 1, 0, 100), (0, 200, 0, 200)])
@pytest.mark.memcheck
def test_impossible_boundaries_neither_hang_nor_stray(boundaries):
    """The results mean nothing, and `run` checks that no other byte changes."""
    problem = Problem.of(Case((70, 70, 60), (70, 70, 60), dim=128, junk=0.0))
    problem.run(cu_seqlens_q=np.int32(boundaries), cu_seqlens_k=np.int32(boundaries), deterministic=True)


@cases(Case((128, 4), (128, 4), heads=1, dim=96), gpu(Case((128, 4), (128, 4), heads=16, kv_heads=16, dim=256)))
def test_offsets_past_32_bits(case):
    """The rows of every array lie so far apart that the last are past 2^31 elements."""
    problem = Problem.of(case)
    names, (rows, heads, dim) = ("q", "k", "v", "out", "dout", "dq", "dk", "dv"), problem.arguments["q"].shape
    stride = 2**24
    memory = fmha.DeviceArray.empty((stride * rows,), "bfloat16")
    starts = {name: memory.address + 2 * i * heads * dim for i, name in enumerate(names)}
    for name in names[:5]:
        for i, row in enumerate(problem.arguments[name]):
            transfers.upload(driver.device(), starts[name] + 2 * stride * i, row)

    def view(start, shape, strides=None):
        return fmha.DeviceArray.from_pointer(start, shape, "bfloat16", strides)

    problem.run(**{name: view(start, (rows, heads, dim), (stride, dim, 1)) for name, start in starts.items()})
    rows_of = {name: [view(starts[name] + 2 * stride * i, (heads, dim)) for i in range(rows)] for name in names[5:]}
    problem.verify({name: np.stack([row.numpy() for row in each]) for name, each in rows_of.items()})


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_a_batch_past_16_bits(packed):
    """Every sequence is a copy of the first."""
    problem, batch = Problem.of(Case(16, 16, heads=1, causal=True)), 80_000
    expected = problem.check()
    arrays = {name: problem.arguments[name].repeat(batch, 0) for name in ("dout", "q", "k", "v", "out", "lse")}
    if packed:
        arrays = {name: array.reshape((1, -1) if name == "lse" else (-1, 1, 64)) for name, array in arrays.items()}
        arrays |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), np.arange(batch + 1, dtype=np.int32) * 16)
    placed = {name: fmha.DeviceArray.from_numpy(array) for name, array in arrays.items()}
    found = fmha.attention_backward(**placed, causal=True, max_seqlen_q=16)
    for name, one in expected.items():
        assert (getattr(found, name).numpy().view(np.uint16).reshape(batch, -1) == one.view(np.uint16).ravel()).all()


def test_gradients_and_workspace_are_allocated_if_not_given():
    problem = Problem.of(Case((30, 9), (140, 9), causal=True, sinks=(1.0,), unowned=(0, 5)))
    mirror = Mirror()
    gradients = fmha.attention_backward(**mirror.place_all(problem.arguments))
    problem.verify({name: array.numpy() for name, array in gradients._asdict().items() if array is not None})
