"""The `list` and `check` commands, and a user's way from a missing kernel to a right answer."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import fmha_runtime as fmha
from fmha_runtime.commands import trials
from fmha_runtime.commands.cli import main
from fmha_runtime.packs import catalog, manifest
from fmha_runtime.packs.catalog import Pack
from tests.interpreter.driver import Driver

CHECKOUT = Path(__file__).parents[2]
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "cutlass", "build_kernels"]))
"""


@pytest.fixture
def pack(tmp_path, monkeypatch):
    """The only pack that this process finds: the shipped Hopper kernels for bf16 at head dim 128."""
    shipped, folder = Pack.read(catalog.shipped_folder()), tmp_path / "small"
    wanted = manifest.Spec("forward", "sm_90a", "bfloat16", "bfloat16", 128, 128)
    kernels = [kernel for kernel in shipped.kernels if replace(kernel.spec, kind="forward") == wanted]
    kernels = [kernel for kernel in kernels if kernel.spec.kind not in ("mask", "bias")]  # those serve general kernels
    folder.mkdir()
    for kernel in kernels:
        shutil.copy(shipped.folder / kernel.file, folder)
        shutil.copy((shipped.folder / kernel.file).with_suffix(".ptx"), folder)
    (folder / manifest.FILE_NAME).write_text(manifest.dumps(kernels))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.delenv("FMHA_AOT_PATH", raising=False)
    monkeypatch.setattr(catalog, "shipped_folder", lambda: folder)
    catalog.installed.cache_clear()
    yield Pack.read(folder)
    catalog.installed.cache_clear()


def run(*arguments, code=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def python(*arguments, code=0, **variables):
    environment = os.environ | variables
    done = subprocess.run([sys.executable, *arguments], cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def bare(*arguments, code=0):
    """The command where there is no GPU, no framework and no build stage."""
    program = WITHOUT_EXTRAS + "from fmha_runtime.commands.cli import main; main()"
    return python("-c", program, *arguments, code=code, CUDA_VISIBLE_DEVICES="")


def test_the_commands_need_no_extras():
    assert all(f"  {name} " in bare("--help") for name in ("build", "list", "check", "bench"))
    assert "(shipped)" in bare("list")
    assert "Nothing was launched" in bare("check")
    assert "Nothing was launched" in bare("check", "--require-gpu", code=1)
    assert "[build] extra" in bare("build", code=1)


@pytest.mark.parametrize(("command", "option"), [("build", "--dry-run"), ("bench", "--help")])
def test_lazy_commands_have_their_own_options(command, option):
    assert option in run(command, "--help")
    assert "No such option" in run(command, "--no-such-thing", code=2)


def test_list(pack):
    lines = run("list").splitlines()
    assert lines[0] == f"{pack.folder} (shipped)"
    assert len(lines) == 3 + len(pack.kernels)
    assert ["forward", "sm_90a", "bfloat16", "128"] in [line.split()[:4] for line in lines]
    (listed,) = json.loads(run("list", "--json"))["packs"]
    assert [(k["kind"], k["sha256"]) for k in listed["kernels"]] == [(k.spec.kind, k.sha256) for k in pack.kernels]


def test_check_launches_each_kernel_and_compares(pack):
    with Driver().installed() as stand_in:
        output = run("check", "--require-gpu")
    assert "ok: forward, sm_90a, bfloat16, head dim 128/128" in output
    assert {"forward", "decode"} <= {launch.kernel.spec.kind for launch in stand_in.launches}


def test_check_fails_on_a_wrong_answer(pack, monkeypatch):
    monkeypatch.setattr(trials, "attention", lambda *arrays, **options: fmha.attention(*arrays, **options, scale=0.1))
    with Driver().installed():
        assert "FAILED: forward, sm_90a, bfloat16" in run("check", code=1)


def test_check_fails_on_nan(pack, monkeypatch):
    monkeypatch.setattr(trials, "_download", lambda array: np.full(array.shape, np.nan))
    with Driver().installed():
        assert "error nan" in run("check", code=1)


def test_check_names_a_damaged_cubin(pack):
    (pack.folder / pack.kernels[0].file).write_bytes(bytes(pack.kernels[0].size))
    with Driver().installed():
        assert f"FAILED: {pack.folder / pack.kernels[0].file}" in run("check", code=1)


def test_check_fails_on_a_card_with_no_kernel(pack):
    with Driver(capability=(8, 0)).installed() as stand_in:
        assert "nothing was launched" in run("check", code=1)
    assert not stand_in.launches


@pytest.mark.skipif(not find_spec("cutlass"), reason="needs the DSL")
def test_a_missing_kernels_line_works_when_pasted(pack):
    with Driver().installed(), pytest.raises(fmha.MissingKernelError) as refusal:
        q = fmha.DeviceArray.from_numpy(np.zeros((1, 200, 2, 72), np.float16))
        fmha.attention(q, q, q)
    command, *arguments = shlex.split(str(refusal.value).splitlines()[-1])
    assert command == "fmha-aot"
    python("-m", "fmha_runtime", *arguments)
    catalog.installed.cache_clear()
    with Driver().installed() as stand_in:
        q = fmha.DeviceArray.from_numpy(np.full((1, 200, 2, 72), 0.5, np.float16))
        assert (fmha.attention(q, q, q).numpy() == 0.5).all()
        assert stand_in.launches[0].kernel.spec.head_dim == 80
        assert "ok: forward, sm_90a, float16, head dim 80/80" in run("check")
