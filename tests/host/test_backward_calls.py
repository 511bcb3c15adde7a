"""What `attention_backward` refuses, what it plans, and which kernels can be built for it. Nothing is run."""

import itertools

import pytest

import fmha_runtime as fmha
from build_kernels.lists import listing
from build_kernels.tuning import KINDS, tuning_for
from fmha_runtime.packs.manifest import Spec
from tests.host.toy import empty
from tests.interpreter.driver import Driver


@pytest.fixture
def cu():
    with Driver(executes=False, sms=132).installed() as stand_in:
        yield stand_in


def good(rows=40, heads=4, kv_heads=2, dim=64, batch=2):
    queries = {name: empty(batch, rows, heads, dim) for name in ("dout", "q", "out")}
    keys = {name: empty(batch, rows, kv_heads, dim) for name in "kv"}
    return {**queries, **keys, "lse": empty(batch, heads, rows, dtype="float32")}


def kinds(**arguments):
    return [kernel.spec.kind for kernel in fmha.plan_backward(**arguments)._launcher.kernels]


REFUSALS = {
    "lse is None": lambda a: {"lse": None},
    "dout has shape": lambda a: {"dout": empty(2, 41, 4, 64)},
    "dout has dtype float16": lambda a: {"dout": empty(2, 40, 4, 64, dtype="float16")},
    "lse has shape": lambda a: {"lse": empty(2, 40, 4, dtype="float32")},
    "dlse has dtype bfloat16": lambda a: {"dlse": empty(2, 4, 40)},
    "dk has shape": lambda a: {"dk": empty(2, 40, 4, 64)},
    "dq overlaps q": lambda a: {"dq": a["q"]},
    "dsinks was asked for without sinks": lambda a: {"dsinks": empty(4, dtype="float32")},
    "k has dtype float8_e4m3fn": lambda a: {"k": empty(2, 40, 2, 64, dtype="float8_e4m3fn")},
    "deterministic is 'yes'": lambda a: {"deterministic": "yes"},
    "workspace has 16 bytes": lambda a: {"workspace": empty(16, dtype="uint8")},
    "aux was given without variant": lambda a: {"aux": (empty(1, dtype="int32"),)},
    "--kind backward .*--variant absent": lambda a: {"variant": "absent"},
}


@pytest.mark.parametrize("complaint", REFUSALS)
def test_refusals_launch_nothing(cu, complaint):
    arguments = good()
    with pytest.raises(fmha.FmhaError, match=complaint):
        fmha.attention_backward(**arguments | REFUSALS[complaint](arguments))
    assert not cu.launches
    fmha.attention_backward(**arguments)
    assert len(cu.launches) == 2


def test_wide_heads_take_more_passes(cu):
    assert kinds(**good(dim=128)) == ["backward_prepare", "backward"]
    assert kinds(**good(dim=136)) == ["backward_prepare", "backward", "backward_dq"]
    assert kinds(**good(dim=168)) == ["backward_prepare", "backward", "backward_dq"]
    assert kinds(**good(dim=168), softcap=30.0) == ["backward_prepare", "backward", "backward_dv", "backward_dq"]


def test_packed_rows_with_no_sequence_are_planned(cu):
    q, lse = fmha.DeviceArray.empty((5, 1, 64), "bfloat16"), fmha.DeviceArray.empty((1, 5), "float32")
    bounds = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), fmha.DeviceArray.empty((1,), "int32"))
    assert fmha.attention_backward(q, q, q, q, q, lse, **bounds).dq.shape == q.shape


def test_query_heads_are_shared_out_only_if_the_card_would_idle(cu):
    assert "backward_fold" in kinds(**good(rows=2048, heads=8, kv_heads=1, batch=1))
    assert "backward_fold" not in kinds(**good(rows=2048, heads=8, kv_heads=1, batch=32))


@pytest.mark.parametrize(("dim", "row_bytes"), [(64, 4 * 64 + 9), (128, 4 * 128 + 9), (256, 9)])
def test_the_workspace_is_linear_in_the_tokens(cu, dim, row_bytes):
    """Beside the shares of dK and dV, which at most three tiles of keys for each SM make."""
    for rows, shares in ((1024, 2), (4096, 4), (16384, 0), (65536, 0)):
        size = fmha.plan_backward(**good(rows, 1, 1, dim, 1)).workspace_bytes
        assert size <= rows * (row_bytes + shares * 4 * dim)


def test_every_head_dim_has_a_tuning_for_each_of_its_kernels():
    dims = range(16, 257, 16)
    for head_dim, value_dim, biased, variant in itertools.product(dims, dims, (False, True), (None, "some")):
        spec = Spec("backward", "sm_90a", "bfloat16", "bfloat16", head_dim, value_dim, biased, variant)
        main = tuning_for(spec, {})
        others = {other.kind: tuning_for(other, {}) for other in KINDS["backward"].sources[spec.arch].companions(spec)}
        assert others.get("backward_dv", main).tile == main.tile


@pytest.mark.parametrize(
    ("kind", "knob", "greedy"),
    [
        ("forward", "kept", {"tile_k": 144}),
        ("backward", "first_kept", {"helper_registers": 72}),
    ],
)
def test_columns_kept_in_registers_give_way_to_overrides(kind, knob, greedy):
    spec = Spec(kind, "sm_90a", "bfloat16", "bfloat16", 128, 128)
    assert getattr(tuning_for(spec, {}), knob) > 0
    assert getattr(tuning_for(spec, greedy), knob) == 0
    with pytest.raises(ValueError, match=f"{knob} is a multiple of 16 up to 128"):
        tuning_for(spec, {knob: 24})


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90a"])
@pytest.mark.parametrize("flags", [{}, {"biased": True}, {"general": True}, {"sparse": True}, {"variant": "some"}])
def test_every_card_has_tunings_at_every_head_dim(arch, flags):
    dims = range(16, 257, 16)
    for kind, head_dim, value_dim in itertools.product(("forward", "backward"), dims, dims):
        spec = Spec(kind, arch, "float16", "float16", head_dim, value_dim, **{"biased": "general" in flags} | flags)
        assert all(tuning_for(each, {}) for each in (spec, *KINDS[kind].sources[arch].companions(spec)))


def test_building_the_main_kernel_builds_all_that_a_call_launches():
    requests = listing.from_document({"kernels": [{"kind": "backward", "head_dim": 224, "biased": True}]}).requests
    wanted = {f"backward{suffix}" for suffix in ("", "_dv", "_dq", "_prepare", "_fold")}
    assert {request.spec.kind for request in requests} == wanted
