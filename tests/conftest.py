"""Chooses what the tests run on: the GPU if there is one, or else the interpreter beneath a stand-in driver."""

import functools
import gc
import os
from types import SimpleNamespace

# Read when NumPy and JAX start: the interpreter's products are too small for threads, and tests share the GPU.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import pytest
from hypothesis import HealthCheck, settings

from fmha_runtime import DriverError
from fmha_runtime.gpu import driver
from fmha_runtime.packs.manifest import Kernel
from fmha_runtime.recipes import dealing
from tests.interpreter.driver import Driver
from tests.kernels import variants

gc.set_threshold(50_000, 20, 20)  # decoded kernels and the frameworks are millions of objects to look through
dealing.SHORT_RUN = dealing.LEAST_SHARE  # so that cases which are quick to check are cut as long ones are
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

NAMES = {"sm_90a": "hopper", "sm_100f": "blackwell"}
CAPABILITIES = {"sm_90a": (9, 0), "sm_100f": (10, 0)}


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
    config.addinivalue_line("filterwarnings", "ignore:The sm_100f .* have not run on hardware:RuntimeWarning")


def architectures(node):
    """Those that a test holds for, by its marks; with none, Hopper. With no GPU it runs as each."""
    marked = {"hopper": ["sm_90a"], "blackwell": ["sm_100f"], "any_card": list(NAMES)}
    names = [mark.name for mark in node.iter_markers() if mark.name in marked]
    return marked["hopper" if "hopper" in names or not names else names[0]]


def pytest_generate_tests(metafunc):
    archs = architectures(metafunc.definition)
    if not has_gpu() and "device" in metafunc.fixturenames and archs != ["sm_90a"]:
        metafunc.parametrize("device", archs, indirect=True, scope="module", ids=NAMES.get)


def can_run(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if not item.get_closest_marker("gpu") and "device" not in item.fixturenames:
        return True
    if item.get_closest_marker("gpu") and not has_gpu():
        return False
    arch = driver.device().card.arch if has_gpu() else parameters.get("device", "sm_90a")
    if isinstance(kernel := parameters.get("kernel"), Kernel):
        return kernel.spec.arch == arch
    return arch in architectures(item)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)


@pytest.fixture(scope="module")
def device(request):
    """`device.is_gpu` says which it is. The stand-in also has `launches`, `memory`, `seed` and `failures`."""
    if has_gpu():
        yield SimpleNamespace(is_gpu=True)
    else:
        with Driver(capability=CAPABILITIES[getattr(request, "param", "sm_90a")]).installed() as stand_in:
            yield stand_in


@pytest.fixture
def arch(device):
    return driver.device().card.arch


@pytest.fixture(scope="module")
def variant_pack():
    """Installs the example variants and the tests' own. Name it before `device`."""
    with variants.installed(variants.build_pack()):
        yield
