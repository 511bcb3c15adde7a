"""Chooses what the tests run on: the GPU if there is one, or else the interpreter beneath a stand-in driver."""

import functools
import gc
import os
from contextlib import nullcontext
from types import SimpleNamespace

# Read when NumPy and JAX start: the interpreter's products are too small for threads, and tests share the GPU.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import pytest
from hypothesis import HealthCheck, settings

from fmha_runtime import DriverError
from fmha_runtime.gpu import driver
from fmha_runtime.packs.cards import TARGETS, Card
from fmha_runtime.packs.manifest import Kernel
from fmha_runtime.recipes import dealing
from tests import cards
from tests.interpreter.cards import shared_bytes
from tests.interpreter.driver import Driver
from tests.kernels import variants
from tests.kernels.case import Case

gc.set_threshold(50_000, 20, 20)  # decoded kernels and the frameworks are millions of objects to look through
dealing.SHORT_RUN = dealing.LEAST_SHARE  # so that cases which are quick to check are cut as long ones are
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@functools.cache
def has_gpu():
    """FMHA_AOT_TEST_DEVICE=interpreter hides the GPU."""
    if os.environ.get("FMHA_AOT_TEST_DEVICE") == "interpreter":
        return False
    try:
        return driver.call("cuDeviceGetCount") > 0
    except DriverError:
        return False


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:The sm_.* have not run on:RuntimeWarning")


def card_of(name):
    """What planning would know of it."""
    capability = cards.CAPABILITIES[name]
    return Card(name, capability, 4, 1 << 20, shared_bytes(capability))


def marks_of(node):
    return {mark.name for mark in node.iter_markers()}


def holds_for(node, name):
    """By its marks, and with none for Hopper and the Ampere family."""
    marks = marks_of(node)
    if marks & {"hopper", "blackwell"}:
        return name in marks
    if name == "blackwell":
        by_proxy = has_gpu() and name_of_gpu() != name
        return "ampere" in marks or bool(marks & {"any_card", "every_card"} and not by_proxy)
    return name == "hopper" or "fp8" not in marks


def default_cards(node):
    """With no GPU, and no card chosen. The whole suite as every card would take too long."""
    marks = marks_of(node)
    if "every_card" in marks:
        return list(cards.CAPABILITIES)
    if "blackwell" in marks:
        return ["blackwell"]
    return ["hopper", "blackwell"] if "any_card" in marks and "ampere" not in marks else ["hopper"]


def pytest_generate_tests(metafunc):
    names = default_cards(metafunc.definition)
    if not (has_gpu() or cards.CHOSEN) and "device" in metafunc.fixturenames and names != ["hopper"]:
        metafunc.parametrize("device", names, indirect=True, scope="module")


def can_run(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if not item.get_closest_marker("gpu") and "device" not in item.fixturenames:
        return True
    if item.get_closest_marker("gpu") and not has_gpu():
        return False
    name = cards.CHOSEN or (name_of_gpu() if has_gpu() else parameters.get("device", "hopper"))
    card = card_of(name)
    if isinstance(kernel := parameters.get("kernel"), Kernel):
        if not (has_gpu() or cards.CHOSEN):  # once is enough
            return kernel.spec.arch in (card.arch, TARGETS[card.arch].twin)
        return card.runs(kernel) and (kernel.spec.arch != "sm_100f" or not has_gpu() or name_of_gpu() == name)
    if isinstance(case := parameters.get("case"), Case) and card.lacks(case.spec):
        return False
    return holds_for(item, name)


def name_of_gpu():
    arch = driver.device().card.arch
    return next(name for name in cards.CAPABILITIES if card_of(name).arch == arch)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)


@pytest.fixture(scope="module")
def device(request):
    """`device.is_gpu` says which it is. The stand-in also has `launches`, `memory`, `seed` and `failures`."""
    if has_gpu():
        with cards.by_proxy(cards.CHOSEN) if cards.CHOSEN not in (None, name_of_gpu()) else nullcontext():
            yield SimpleNamespace(is_gpu=True)
    else:
        name = cards.CHOSEN or getattr(request, "param", "hopper")
        with Driver(capability=cards.CAPABILITIES[name]).installed() as stand_in:
            yield stand_in


@pytest.fixture
def arch(device):
    return driver.device().card.arch


@pytest.fixture(scope="module")
def variant_pack():
    """Installs the example variants and the tests' own. Name it before `device`."""
    with variants.installed(
        variants.build_pack(cards.target(cards.CHOSEN or (name_of_gpu() if has_gpu() else "hopper")))
    ):
        yield
