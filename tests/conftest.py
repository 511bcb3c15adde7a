"""Chooses what the tests run on: the GPU if there is one, or else the interpreter beneath a stand-in driver."""

import functools
import os
import re
from types import SimpleNamespace

# Read when NumPy and JAX start: the interpreter's products are too small for threads, and tests share the GPU.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import pytest
from hypothesis import HealthCheck, settings

from fmha_runtime import DriverError, driver
from tests.interpreter.driver import Driver

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

CAPABILITIES = {"hopper": (9, 0), "blackwell": (10, 0)}
ON_BOTH = {
    *("test_forward", "test_extremes", "test_memory", "test_large", "test_decode", "test_paged", "test_fp8"),
    *("test_properties", "test_merge", "test_interop", "test_examples", "test_agreement"),
}
"""Modules whose tests hold for both architectures. With no GPU they run twice."""
HOPPER_ONLY = re.compile("fp8_cache|kv_dtype|values_in_keys")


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


def pytest_generate_tests(metafunc):
    if not has_gpu() and "device" in metafunc.fixturenames and metafunc.definition.path.stem in ON_BOTH:
        metafunc.parametrize("device", CAPABILITIES, indirect=True, scope="module")


def suits_blackwell(item):
    module = item.path.stem
    return module.startswith("test_blackwell") or (module in ON_BOTH and not HOPPER_ONLY.search(item.name))


def can_run(item):
    needs_card = item.get_closest_marker("gpu") is not None
    if has_gpu():
        on_blackwell = driver.device().card.arch == "sm_100f" and (needs_card or "device" in item.fixturenames)
    else:
        on_blackwell = hasattr(item, "callspec") and item.callspec.params.get("device") == "blackwell"
    return (has_gpu() or not needs_card) and (suits_blackwell(item) or not on_blackwell)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)


@pytest.fixture(scope="module")
def device(request):
    """`device.is_gpu` says which it is. The stand-in also has `launches`, `memory`, `seed` and `failures`."""
    if has_gpu():
        yield SimpleNamespace(is_gpu=True)
    else:
        with Driver(capability=CAPABILITIES[getattr(request, "param", "hopper")]).installed() as stand_in:
            yield stand_in
