"""A pack that release 508bbcf built gives right values beside today's kernels."""

import pytest

from fmha_runtime.api import cache
from fmha_runtime.packs import catalog
from tests.kernels import gradients, released, test_backward_variants, test_corrupt, test_variants, variants
from tests.kernels.case import Case
from tests.kernels.checker import cases, check, gpu

pytestmark = pytest.mark.hopper


@pytest.fixture(scope="module")
def released_pack():
    with variants.installed(released.build_pack()):
        yield


@pytest.fixture(autouse=True)
def used(released_pack, device):
    """Tells the kinds of the old pack's kernels that the test has called."""
    cache.forget()
    installed = catalog.installed()
    return lambda: {k.spec.kind for k in cache.planned_kernels() if installed.pack_of(k).folder == released.PACK}


@cases(
    Case(150, 170, dim=80, causal=True, sinks=(1.0,)),
    Case(40, 700, heads=3, dim=72),
    Case(70, 300, dim=80, num_splits=2),
    gpu(Case((2000,) * 3, 2100, heads=14, kv_heads=2, dim=80, causal=True)),
)
def test_an_exact_head_dim(used, case):
    check(case)
    assert used() == {"forward"}


@cases(
    Case(150, 170, heads=3, dim=80, causal=True, sinks=(1.0,)),
    gpu(Case(1000, 1100, heads=7, dim=80, causal=True)),
    gpu(Case(100, 9000, dim=80)),
)
def test_its_backward_pass(used, case):
    gradients.check(case, deterministic=True)
    assert used() >= {"backward_prepare", "backward"}


def test_other_head_dims_use_nothing_of_it(used):
    gradients.check(Case(70, 140, dim=128))
    assert not used()


def test_lengths_and_new_options_go_to_the_wheels_kernels(used):
    test_corrupt.expect(Case(70, (90, 70), dim=80, capacity=90), test_corrupt.setting("seqlens_k", 0, 91), {0})
    check(Case(70, 90, dim=80, causal=True, offsets=(0,)))
    assert not used()


@cases(
    Case((70, 3), (141, 130), dim=128, causal=True, sinks=(1.0,)),
    gpu(Case((3, 700, 40), (5000, 900, 3000), heads=7, dim=128, causal=True)),
)
def test_a_variant(used, case):
    test_variants.check(variants.bias, case)
    test_backward_variants.check(variants.bias, case)
    assert used() >= {"forward", "backward_prepare", "backward"}
