"""`fmha-aot build` as a process, with the real DSL, on a project of toy kernels."""

import os
import signal
import zipfile
from collections import Counter
from importlib.util import find_spec

import pytest

from fmha_runtime.packs.catalog import Pack
from tests.host.toy_project import CRASHES, LIST, LOSES_A_PARAMETER, OUTGROWS, RAISES, SPILLS, WAITS, Project

pytestmark = pytest.mark.skipif(not find_spec("cutlass"), reason="needs the DSL")

SHIPPED = {("forward", 64), ("forward", 256), ("decode", 64), ("combine", 64)}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("toy"))
    assert "[4/4] " in project.build()
    return project


@pytest.fixture
def project(built, tmp_path):
    return built.copy(tmp_path / "a project")


def stale(project):
    return {line.split()[0] for line in project.build("--dry-run").splitlines() if "to build" in line}


def test_the_list_and_its_companions_are_built_once(project):
    before = project.files()
    assert project.cubins().keys() == SHIPPED
    assert Counter(name.rpartition(".")[2] for name in before) == Counter(cubin=4, ptx=4, json=1, lock=1, toml=1)
    assert "0 compiled, 4 up to date" in project.build()
    assert project.files() == before


def test_builds_are_reproducible(built, tmp_path):
    other, temporary = Project.create(tmp_path), tmp_path / ("a long path " * 10 + "end")
    temporary.mkdir()
    other.build("--jobs", 1, PYTHONHASHSEED="7", CUTE_DSL_LINEINFO="1", TMPDIR=str(temporary))
    assert not list(temporary.glob("fmha-aot-*"))
    assert other.files() == built.files()


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("build_kernels/toy/combine.py", "2", "3", 1),
        ("build_kernels/toy/shared.py", "1000", "2000", 3),
        ("build_kernels/compiler/compile.py", "120", "121", 4),
        ("build_kernels/tuning.py", "tile_k=64", "tile_k=32", 1),
        ("build_kernels/toy/threads.py", "THREADS = 128", "THREADS = 256", 4),
        ("build_kernels/tuning.py", "UNUSED_BY_KERNELS = 1", "UNUSED_BY_KERNELS = 2", 0),
        ("build_kernels/packing/builder.py", '"4.9.0"', '"4.9.1"', 4),
        ("fmha_runtime/packs/cards.py", "import re\n", "import re  # edited\n", 0),
        ("artifacts/kernels.toml", "head_dim = 64\n", "head_dim = 64\ntuning = { tile_k = 32 }\n", 1),
    ],
)
def test_an_edit_outdates_only_the_kernels_that_it_reaches(project, file, old, new, expected):
    project.edit(file, old, new)
    before = project.files()
    assert len(stale(project)) == expected
    assert project.files() == before


def test_a_filter_rebuilds_its_kernels_and_keeps_the_others(project):
    before = project.cubins()
    project.edit("build_kernels/toy/shared.py", "1000", "2000")
    project.build("--only", "kind=forward,head_dim=256")
    assert {name for name, cubin in project.cubins().items() if cubin != before[name]} == {("forward", 256)}
    assert project.cubins().keys() == SHIPPED


def test_one_earlier_build_stays_for_processes_that_are_running(project):
    running = Pack.read(project.artifacts)
    project.edit("build_kernels/toy/combine.py", "2", "3")
    project.build()
    project.build()
    assert all(running.cubin(kernel) for kernel in running.kernels)
    project.edit("build_kernels/toy/combine.py", "3", "4")
    project.build()
    assert len(list(project.artifacts.glob("combine*.cubin"))) == 2


def test_a_kernel_that_leaves_the_list_leaves_the_pack_and_other_files_stay(project):
    project.write("artifacts/notes.0123456789ab.json", "mine")
    project.edit("artifacts/kernels.toml", "[64, 256]", "64")
    project.build()
    assert project.cubins().keys() == SHIPPED - {("forward", 256)}
    assert not list(project.artifacts.glob("*d256*"))
    assert project.files()["notes.0123456789ab.json"] == b"mine"


def test_damage_is_repaired(project):
    before = project.files()
    next(project.artifacts.glob("combine*.cubin")).write_bytes(b"junk")
    next(project.artifacts.glob("decode*.ptx")).unlink()
    assert "2 compiled, 2 up to date" in project.build()
    assert project.files() == before


def test_failures_are_named_and_the_rest_is_published(project):
    head_dims = [RAISES, CRASHES, LOSES_A_PARAMETER, OUTGROWS, 80]
    project.write("artifacts/kernels.toml", f"{LIST}[[kernels]]\nhead_dim = {head_dims}")
    reports = {part.split()[0]: part for part in project.build(code=1).split("\nFAILED ")[1:]}
    assert "RuntimeError: this kernel does not trace" in reports[f"forward-sm_90a-bf16-d{RAISES}"]
    assert "died with exit code -9" in reports[f"forward-sm_90a-bf16-d{CRASHES}"]
    assert "parameters: the cubin takes" in reports[f"forward-sm_90a-bf16-d{LOSES_A_PARAMETER}"]
    assert "takes 1025 bytes, its tuning counts 1024" in reports[f"forward-sm_90a-bf16-d{OUTGROWS}"]
    assert project.cubins().keys() == SHIPPED | {("forward", 80)}


def test_a_kernel_that_stops_compiling_keeps_its_earlier_build(project):
    before = project.files()
    project.write("build_kernels/toy/combine.py", "def broken(:\n")
    output = project.build(code=1)
    assert "combine.py" in output
    assert project.files() == before


def test_a_slow_kernel_ships_only_with_a_measurement(project):
    listed = f"{LIST}[[kernels]]\nhead_dim = {SPILLS}\n"
    project.write("artifacts/kernels.toml", listed)
    assert "d24: spills" in project.build(code=1)
    assert "d24: spills" in project.build(code=1)
    exception = '[[exceptions]]\nonly = "{}"\nfinding = "spills"\nmeasurement = "as fast as without"\n'
    project.write("artifacts/kernels.toml", listed + exception.format("head_dim=64"))
    project.build(code=1)
    project.write("artifacts/kernels.toml", listed + exception.format(f"head_dim={SPILLS}"))
    assert "spills" not in project.build()


def test_a_users_builds_add_up_in_the_user_folder(project):
    assert "will be slow" in project.build("--head-dim", SPILLS)
    project.write("mine.toml", "[[kernels]]\nhead_dim = 80\n")
    project.build("mine.toml", "--wheel")
    assert project.cubins("data/fmha-aot/pack").keys() == {("forward", SPILLS), ("forward", 80)}
    assert "(user folder)" in project.python("-m", "fmha_runtime", "list")
    assert len(list(project.root.glob("data/fmha-aot/pack/*.whl"))) == 1


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_build_leaves_the_pack_whole_and_is_resumed(project, interruption):
    before = project.cubins()
    project.edit("build_kernels/toy/shared.py", "1000", "2000")
    project.edit("artifacts/kernels.toml", "[64, 256]", f"[64, {WAITS}, 256]")
    with project.start_waiting_build("--jobs", 1) as process:
        os.killpg(process.pid, interruption)
        output, _ = process.communicate(timeout=60)  # returns once no process of the build holds the pipe
    assert process.returncode != 0
    assert "Traceback" not in output
    assert project.cubins() == before
    project.write("proceed", "")
    assert "3 compiled, 2 up to date" in project.build()
    assert [path.name for path in project.artifacts.glob("*.json")] == ["manifest.json"]


def test_two_builds_at_once_lose_nothing(project):
    with project.start_waiting_build("--head-dim", f"80,{WAITS}", "--out", "mine", "--jobs", 1) as first:
        project.build("--head-dim", "80,96", "--tuning", "tile_k=32", "--out", "mine")
        project.write("proceed", "")
        assert first.wait() == 0
    assert project.cubins("mine").keys() == {("forward", dim) for dim in (80, 96, WAITS)}


def test_a_kernel_whose_source_changes_under_it_is_built_again(project):
    project.write("artifacts/kernels.toml", f"[[kernels]]\nhead_dim = {WAITS}\n")
    with project.start_waiting_build() as process:
        project.edit("build_kernels/toy/shared.py", "1000", "2000")
        project.write("proceed", "")
        assert process.wait() == 0
    assert len(stale(project)) == 1
    project.edit("build_kernels/toy/shared.py", "2000", "1000")
    assert len(stale(project)) == 1


def test_the_cu13_back_end_is_refused(project):
    project.write("cutlass/__init__.py", "class CUDA_VERSION:\n    major = 13\n")
    output = project.build("--head-dim", 80, code=1)
    assert "uninstall nvidia-cutlass-dsl-libs-cu13" in output


def test_a_wheel_from_the_sdist_holds_the_pack_and_runs_elsewhere(built, project, tmp_path):
    project.python("-m", "build", "--no-isolation", "--outdir", tmp_path / "dist")
    (wheel,) = (tmp_path / "dist").glob("fmha_aot-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    site = Project(tmp_path / "site")
    shipped = {name: data for name, data in built.files().items() if name.endswith((".cubin", ".json"))}
    assert site.files("fmha_runtime/artifacts") == shipped
    assert {path.name.partition("-")[0] for path in site.root.iterdir()} == {
        "fmha_runtime",
        "build_kernels",
        "fmha_aot",
    }
    assert f"{site.root}/fmha_runtime/artifacts (shipped)" in site.python("-m", "fmha_runtime", "list")
    assert "say what to build" in site.build(code=1)
    project.write(
        "build_kernels/compiler/compile.py", "raise SystemExit('the checkout in the working directory was used')"
    )
    site.write("fmha-aot", "from fmha_runtime.commands.cli import main\nif __name__ == '__main__': main()")
    assert "1 compiled" in project.python(site.root / "fmha-aot", "build", "--head-dim", 80)


@pytest.mark.parametrize("hook", ["build_wheel", "build_editable"])
def test_packaging_fails_if_a_kernel_does(project, hook):
    project.edit("artifacts/kernels.toml", "256", str(RAISES))
    output = project.python("-c", f"from setuptools import build_meta; build_meta.{hook}('dist')", code=1)
    assert "this kernel does not trace" in output
    assert not list(project.root.glob("dist/*.whl"))


def test_an_editable_install_runs_the_checkouts_kernels(project, tmp_path):
    project.edit("artifacts/kernels.toml", "256", "80")
    project.python("-c", "from setuptools import build_meta; build_meta.build_editable('dist')")
    with zipfile.ZipFile(next(project.root.glob("dist/*.whl"))) as archive:
        archive.extractall(tmp_path / "site")
    program = (
        "import site; site.addsitedir('.'); site.main(); from fmha_runtime.commands.cli import main; main(['list'])"
    )
    listed = Project(tmp_path / "site").python("-S", "-c", program)  # ahead of this environment's own editable install
    assert f"{project.artifacts} (shipped)" in listed
    assert ("forward", 80) in project.cubins()


def test_an_install_can_be_for_some_cards_alone(project):
    project.edit("artifacts/kernels.toml", "256", "80")
    install = "from setuptools import build_meta; build_meta.build_editable('dist')"
    assert "no kernel of the list matches 'arch=A100'" in project.python("-c", install, code=1, FMHA_AOT_ARCH="A100")
    project.python("-c", install, FMHA_AOT_ARCH="NVIDIA H100, h200;")
    assert ("forward", 80) in project.cubins()
