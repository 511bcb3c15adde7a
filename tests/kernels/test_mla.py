"""Multi-head latent attention: head dims 576/512, one KV head, V a view of K."""

from dataclasses import replace

import numpy as np
import pytest

import fmha_runtime as fmha
from fmha_runtime.api import cache
from tests.kernels.arrays import lay_out
from tests.kernels.case import FP8, Case
from tests.kernels.checker import call, cases, check, gpu, memcheck, run

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("device")]


def mla(len_q, len_k, heads, **options):
    return Case(len_q, len_k, heads, dim=576, value_dim=512, values_in_keys=True, scale=192**-0.5, **options)


@cases(
    memcheck(mla(1, (200, 0, 7), 16, page_size=16)),
    mla(2, (130, 1), 16, page_size=64, causal=True),
    mla((1, 3), (70, 40), 5, page_size=1, causal=True),
    mla(1, 70, 128, page_size=64),
    mla(1, 300, 16, capacity=300, num_splits=3, sinks=(6.0,)),
    memcheck(mla((2, 1), (150, 40), 16, page_size=16, splits_q=True, causal=True, gain=6)),
    memcheck(mla(1, (150, 9), 16, page_size=16, kv_dtype=FP8)),
    mla(1, 70, 16, page_size=3, kv_dtype=FP8, splits_q=True),
    gpu(mla(2, (3001, 515, 0), 128, page_size=64, causal=True, kv_dtype=FP8, softcap=20.0, dtype="float16")),
    gpu(mla(1, (4000,) * 70, 128, page_size=1, splits_q=True, gain=6)),
    gpu(mla(1, (8191, 1, 300, 2048), 16, page_size=64)),
    gpu(mla(2, (3001, 515), 128, page_size=16, causal=True)),
    gpu(mla(1, tuple(range(0, 400, 2)), 16, page_size=32)),
)
def test_mla(case):
    check(case)


@cases(
    memcheck(mla((2, 1, 1), (300, 20, 0), 16, page_size=16, picks=100)),
    mla(3, 90, 5, picks=70, causal=True, window=(60, 0), sinks=(2.0,)),
    mla(1, 200, 16, page_size=64, picks=40, kv_dtype=FP8),
    mla(1, 9, 16, picks=0),
    gpu(mla(1, (9000, 100, 30000), 128, page_size=64, picks=2048, splits_q=True)),
    gpu(mla((300, 1), (5000, 4000), 64, picks=2048, causal=True)),
    gpu(mla(2, (9000,) * 40, 128, page_size=64, picks=512, kv_dtype=FP8)),
)
def test_tokens_that_list_their_keys(case):
    check(case)


@pytest.mark.memcheck
@pytest.mark.parametrize("key", [90, 2**31 - 1])
def test_a_listed_key_past_the_end_spoils_its_token_alone(key, monkeypatch):
    case = mla(2, 90, 16, page_size=16, picks=20)
    arguments, _ = lay_out(case, case.sequences())
    arguments["key_indices"][0, 1, 7] = key
    (out, lse), (right,) = call(arguments), run(case)
    assert np.isnan(out[0, 1].astype(np.float32)).all() and np.isnan(lse[0, :, 1]).all()
    assert np.array_equal(out[0, 0], right.out[0])
    monkeypatch.setenv("FMHA_AOT_CHECK", "1")
    cache.forget()
    with pytest.raises(fmha.ArgumentError, match=f"key_indices has {key} for sequence 0, which has 90 keys"):
        call(arguments)
    cache.forget()


def test_nan_in_unused_slots_changes_no_bit():
    case = mla(1, 107, 16, page_size=256)
    assert run(case) == check(replace(case, junk=0.0))
