"""Every shipped kernel of the forward pass runs a small ragged case."""

from dataclasses import replace

import numpy as np
import pytest

from fmha_runtime.gpu import driver
from fmha_runtime.gpu.launch import Launcher
from fmha_runtime.packs import catalog
from fmha_runtime.packs.cards import family_of
from fmha_runtime.problem.sizes import ceil_div
from fmha_runtime.recipes.kernels import SMALLER_TILES, TINY_HEADS
from tests.cards import changed
from tests.kernels.case import Case
from tests.kernels.checker import check

pytestmark = pytest.mark.every_card


def many_heads(case):
    """With so many that the tiny kernels take it."""
    times = ceil_div(TINY_HEADS * driver.device().card.sms, case.heads * np.broadcast(case.len_q, case.len_k).size)
    return replace(case, heads=case.heads * times, kv_heads=case.kv_heads * times)


def case_for(kernel):
    """One sequence ends just past a tile, on both sides; another has rows that see no key."""
    spec = kernel.spec
    if spec.kind == "combine":
        return Case((2, 1), (400, 9), dtype=spec.dtype, capacity=400, num_splits=3, sinks=(5.0,))
    case = Case(
        (kernel.tile_q + (69 if kernel.tile_q == 192 else 5), 9),  # or else two lower tiles would do
        (2 * kernel.tile_k + 37, 3),
        heads=1,
        dim=spec.head_dim,
        value_dim=spec.value_dim,
        dtype=spec.dtype,
        kv_dtype=spec.kv_dtype,
        values_in_keys=spec.values_in_keys,
        causal=True,
        softcap=4.0 if spec.biased else None,
        alibi=spec.biased,
    )
    if spec.sparse:
        return replace(case, len_q=133, len_k=300, heads=2, blocks="h")
    if spec.general:
        return replace(case, len_q=kernel.tile_q + 5, len_k=2 * kernel.tile_k + 37, bias="qk", mask="k", dropout=0.1)
    if spec.kind == "narrow":
        return replace(case, len_k=(2 * kernel.tile_k - 7, 3))
    if spec.kind in ("low", "small"):
        return replace(case, len_q=(kernel.tile_q - 5, 9), len_k=(2 * kernel.tile_k - 7, 3))
    if spec.kind == "tiny":
        return many_heads(replace(case, len_q=(21, 9), len_k=(31, 3)))
    if spec.kind == "fp8_weights":
        return replace(case, fp8_weights=True)
    return replace(case, len_q=(3, 4), heads=3, page_size=16) if spec.kind == "decode" else case


def pytest_generate_tests(metafunc):
    shipped = catalog.Pack.read(catalog.shipped_folder()).kernels
    kinds = ("forward", *SMALLER_TILES, "tiny", "fp8_weights", "decode", "combine")
    kernels = [kernel for kernel in shipped if kernel.spec.kind in kinds]
    metafunc.parametrize("kernel", kernels, ids=[kernel.file.partition(".")[0] for kernel in kernels])


@pytest.fixture
def launched(monkeypatch):
    kernels, launch = [], Launcher.launch

    def recording(self, *arguments):
        launch(self, *arguments)
        kernels.extend(self.kernels)

    monkeypatch.setattr(Launcher, "launch", recording)
    return kernels


def test_kernel(device, launched, kernel):
    with changed(preferred_family=family_of(kernel.spec)):
        check(case_for(kernel))
    assert kernel in launched
