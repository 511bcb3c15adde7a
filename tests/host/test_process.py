"""Importing, forking, exiting, and machines that cannot run the kernels."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import fmha_runtime as fmha
from tests.host.toy import qkv

PRELUDE = """
import os, pathlib, sys
import fmha_runtime as fmha, fmha_runtime.api.public
from tests.host import toy
from tests.interpreter.driver import Driver

fmha.packs.catalog.pack_folders = lambda: [pathlib.Path(sys.argv[1])]
fmha.api.forward.forward_recipe = toy.recipe
installation = Driver(executes=False).installed()
cu = installation.__enter__()

def in_child(work):
    sys.stdout.flush()
    if os.fork():
        return os.wait()
    try:
        work()
        print("child launched", len(cu.launches), flush=True)
    except fmha.DriverError as error:
        print(error, flush=True)
    os._exit(0)
"""


def python(source, *arguments):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", source, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=120)
    assert (run.returncode, run.stderr) == (0, "")
    return run.stdout


def test_importing_loads_no_framework_and_no_driver():
    source = "import sys; from fmha_runtime import attention; "
    modules = python(source + "print(*{name.partition('.')[0] for name in sys.modules})").split()
    assert not {"torch", "jax", "cupy", "cutlass", "numpy", "click", "build_kernels"} & set(modules)
    assert python(source + "print('cuda.bindings' in sys.modules)") == "False\n"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engines_plugin_imports_next_to_nothing(engine):
    source = f"import sys, typing, importlib; old = {{*sys.modules}}; import fmha_runtime.{engine}"
    new = python(f"{source}; print(*sys.modules.keys() - old)").split()
    assert set(new) <= {"__future__", "fmha_runtime", "fmha_runtime.errors", f"fmha_runtime.{engine}"}


def test_a_fork_works_before_the_first_use_and_is_explained_after(toy_pack):
    source = """
        in_child(lambda: fmha.attention(**toy.qkv()))
        arrays = {**toy.qkv(), "out": toy.empty(2, 5, 4, 64)}
        with fmha.gpu.driver.device().current():
            fmha.attention(**arrays)
            in_child(lambda: fmha.attention(**arrays))
            fmha.attention(**arrays)
        print("parent launched", len(cu.launches))
    """
    before, after, parent = python(PRELUDE + textwrap.dedent(source), toy_pack).splitlines()
    assert (before, parent) == ("child launched 1", "parent launched 2")
    assert "forked" in after and "spawn" in after


def test_exit_with_live_arrays_plans_and_capsules_is_clean(toy_pack):
    source = "arrays = toy.qkv(); out = fmha.attention(**arrays); plan = fmha.plan(**arrays); c = out.__dlpack__()"
    assert python(PRELUDE + source, toy_pack) == ""


def test_with_no_driver_the_error_says_so(cu):
    cu.failures["cuInit"] = RuntimeError("Failed to dlopen libcuda.so.1")
    with pytest.raises(fmha.DriverError, match=r"no NVIDIA driver.*libcuda"):
        fmha.preload()


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"count": 0}, "no GPU is usable: .*NO_DEVICE"),
        ({"version": 11080}, "supports CUDA 11.8; need 12.0"),
        ({"capability": (7, 5)}, "compute capability 7.5; fmha-aot needs"),
        ({"capability": (11, 0)}, "compute capability 11.0"),
    ],
)
def test_an_unusable_machine_is_explained(install, facts, message):
    cu = install(**facts)
    with pytest.raises(fmha.FmhaError, match=message):
        fmha.attention(**qkv())
    assert not cu.launches
