"""Block-sparse attention, in both passes."""

import random
from dataclasses import replace

import numpy as np
import pytest

import fmha_runtime as fmha
from fmha_runtime.gpu import driver
from tests.kernels import gradients, test_backward_variants, test_random, test_variants, variants
from tests.kernels.arrays import lay_out
from tests.kernels.case import Case
from tests.kernels.checker import call, cases, check, gpu, memcheck, run

pytestmark = [pytest.mark.ampere, pytest.mark.usefixtures("variant_pack", "device")]

CASES = [
    memcheck(Case((150, 150), 300, blocks="bh")),
    memcheck(Case(260, 390, heads=1, dim=128, blocks="", causal=True, two_lists=True, sinks=(1.0,))),
    Case(300, 520, heads=1, blocks="h", block_size=256, window=(200, 40), dtype="float16", seed=2),
    Case((130, 7), (300, 100), capacity=400, unused=3, blocks="b", heads=1, causal=True),
    Case(20, 0, blocks=""),
    gpu(Case((1100,) * 3, 1500, heads=6, kv_heads=2, dim=128, blocks="bh", causal=True, two_lists=True)),
    gpu(Case(1700, 1700, heads=4, kv_heads=4, dim=80, blocks="h", storage="by_head")),
]


@cases(*CASES, memcheck(Case((140, 140), (400, 90), page_size=16, blocks="bh")), Case(5, 300, page_size=1, blocks="h"))
def test_forward(case):
    check(case)


@cases(*CASES)
def test_backward(case):
    gradients.check(case, dlse=True)


@cases(Case(130, 520, heads=1, blocks="", window=(300, 0)), gpu(Case(200, 12000, dim=128, blocks="h")))
def test_deterministic_gives_the_same_bits(case):
    problem = gradients.Problem.of(case)
    assert gradients.same_bits(problem.check(deterministic=True), problem.run(deterministic=True))


@pytest.mark.parametrize("batch", range(8))
def test_mixtures(device, arch, batch):
    for seed in range(12 if device.is_gpu else 1):
        rng, longest = random.Random(1000 * batch + seed), 600 if device.is_gpu else 270
        options = test_random.for_both_passes(rng, longest)
        size = len(options["len_q"])
        options |= {"len_q": (rng.randint(1, longest),) * size, "packed": False, "unowned": (0, 0), "scale": None}
        options |= {"len_k": options["len_k"] if options["capacity"] else rng.randint(1, longest)}
        options |= {"softcap": None, "alibi": False, "blocks": rng.choice(["", "b", "h", "bh"])}
        if arch != "sm_90a" or driver.device().card.preferred_family:
            options |= {name: min(options[name], 128) for name in ("dim", "value_dim")}
        case = Case(**options, two_lists=rng.random() < 0.5, block_size=rng.choice([None, None, 256]))
        check(case)
        problem = gradients.Problem.of(case)
        problem.verify(problem.run(deterministic=rng.random() < 0.5), with_slack=True)


@pytest.mark.parametrize("variant", [variants.bias, variants.document])
def test_with_a_variant(variant):
    case = Case(270, 270, heads=1, dim=128, blocks="", causal=True, seed=3)
    test_variants.check(variant, case)
    test_backward_variants.check(variant, case)


def test_a_block_that_is_listed_twice_counts_once():
    case = Case(100, 300, blocks="")
    once, twice = ({"block_counts": np.int32([n]), "block_indices": np.int32([[2, 0, 2]])} for n in (2, 3))
    assert run(case, **once) == run(case, **twice)


BAD = [("counts", -1), ("counts", 5), ("counts", 2**31 - 1), ("indices", -1), ("indices", 3), ("indices", -(2**31))]


def spoilt(arguments, name, value):
    """The second block of queries of the first head gets a bad list."""
    lists = {key: np.array(arguments[key]) for key in ("block_counts", "block_indices")}
    lists["block_counts"][0, 0, 1] = max(lists["block_counts"][0, 0, 1], 1)
    lists[f"block_{name}"][(0, 0, 1, 0)[: 3 + (name == "indices")]] = value
    return lists


@pytest.mark.memcheck
@pytest.mark.parametrize(("name", "value"), BAD)
def test_a_bad_list_spoils_only_its_own_queries(name, value):
    case = Case(140, 300, blocks="h")
    arguments, _ = lay_out(case, case.sequences())
    out, lse = (np.array(result) for result in call(arguments))
    out[0, 128:, 0], lse[0, 0, 128:] = np.nan, np.nan
    for found, expected in zip(call(arguments | spoilt(arguments, name, value)), (out, lse), strict=True):
        np.testing.assert_array_equal(found.astype("f4"), expected.astype("f4"))


@pytest.mark.memcheck
@pytest.mark.parametrize("deterministic", [False, True])
@cases(Case(140, 300, blocks="h", kv_heads=2), Case(140, 300, blocks="h", kv_heads=2, dim=256))
def test_a_bad_list_spoils_only_its_own_dq(arch, case, deterministic):
    problem = gradients.Problem.of(case if arch == "sm_90a" else replace(case, dim=min(case.dim, 128)))
    right = problem.run(deterministic=True)
    found = problem.run(deterministic=deterministic, **spoilt(problem.arguments, "indices", 77))
    right["dq"][0, 128:, 0] = np.nan
    np.testing.assert_allclose(found["dq"].astype("f4"), right["dq"].astype("f4"), atol=0.01)
    for name in ("dk", "dv"):
        assert np.isfinite(found[name].astype("f4")).all()
        np.testing.assert_array_equal(found[name][:, :, 1].astype("f4"), right[name][:, :, 1].astype("f4"))


@pytest.mark.parametrize(("name", "value"), BAD[::3])
def test_checked_mode_names_a_bad_list(monkeypatch, name, value):
    monkeypatch.setenv("FMHA_AOT_CHECK", "1")
    case = Case(140, 300, blocks="h")
    check(case)
    with pytest.raises(fmha.ArgumentError, match=f"block_{name}.* -1"):
        run(case, **spoilt(lay_out(case, case.sequences())[0], name, value))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"block_indices": None}, "only one of block_counts and block_indices"),
        ({"block_counts": None}, "block_indices was given without block_counts"),
        ({"block_size": 64}, "block_size is 64"),
        ({"block_size": 192}, "need a multiple of 128"),
        ({"block_size": 256}, r"block_counts has shape .* \(1, 2, 1\)"),
        ({"block_counts": np.zeros(2, np.int64)}, "block_counts has dtype int64"),
        ({"num_splits": 2}, "given with num_splits"),
        ({"batch_invariant": True}, "given with batch_invariant"),
    ],
)
def test_refusals(changes, complaint):
    with pytest.raises(fmha.FmhaError, match=complaint):
        run(Case(140, 300, blocks="h"), **changes)
