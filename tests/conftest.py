"""Chooses what the tests run on: the GPU if there is one, or else the interpreter beneath a stand-in driver."""

import functools
import os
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


@functools.cache
def has_gpu():
    """FMHA_AOT_TEST_DEVICE=interpreter hides the GPU."""
    if os.environ.get("FMHA_AOT_TEST_DEVICE") == "interpreter":
        return False
    try:
        return driver.call("cuDeviceGetCount") > 0
    except DriverError:
        return False


def pytest_collection_modifyitems(config, items):
    if not has_gpu():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture(scope="module")
def device():
    """`device.is_gpu` says which it is. The stand-in also has `launches`, `memory`, `seed` and `failures`."""
    if has_gpu():
        yield SimpleNamespace(is_gpu=True)
    else:
        with Driver().installed() as stand_in:
            yield stand_in
