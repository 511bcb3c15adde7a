"""Finding users' packs, wrapping them as wheels, and going on reading the formats that were released."""

import hashlib
import json
import os
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from wheel.wheelfile import WheelFile

from fmha_runtime.commands.cli import main
from fmha_runtime.packs import catalog, discovery, manifest
from fmha_runtime.packs.cards import Card
from fmha_runtime.packs.catalog import Catalog
from fmha_runtime.packs.manifest import Kernel, Parameter, Spec
from tests.host.toy_project import CHECKOUT, Project

FROZEN = Path(__file__).parent / "frozen"
H100 = Card("H100", (9, 0), 132, 50 << 20, 227 << 10)


def spec(head_dim):
    return Spec("forward", "sm_90a", "bfloat16", "bfloat16", head_dim, head_dim)


def make_pack(folder, *head_dims):
    """Each cubin holds its own path."""
    folder.mkdir(parents=True, exist_ok=True)
    kernels = []
    for head_dim in head_dims:
        path = folder / f"d{head_dim}.cubin"
        path.write_bytes(image := bytes(path))
        path.with_suffix(".ptx").write_text("ptx")
        launch = (384, 1, 1024, 128, 128, (Parameter("out", "pointer", 8),), False)
        kernels.append(Kernel(spec(head_dim), "f", path.name, len(image), hashlib.sha256(image).hexdigest(), *launch))
    (folder / manifest.FILE_NAME).write_text(manifest.dumps(kernels))
    return folder


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A user with no packs, an empty site-packages, and a shipped pack of head dim 128."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.delenv("FMHA_AOT_PATH", raising=False)
    (tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    shipped = make_pack(tmp_path / "shipped", 128)
    monkeypatch.setattr(catalog, "shipped_folder", lambda: shipped)


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def wrap(folder, *arguments):
    return Path(run("build", "--wheel", "--out", folder, *arguments).splitlines()[-1])


def install(wheel, site):
    options = ["--quiet", "--no-index", "--disable-pip-version-check", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, wheel], check=True)
    os.utime(site, (0, 0))  # the import system's cache of a folder goes by its time


def serving(head_dim):
    """The name of the folder in which the chosen kernel was made."""
    found = Catalog.read(catalog.pack_folders())
    kernel = found.find(spec(head_dim), H100)
    return Path(os.fsdecode(found.pack_of(kernel).cubin(kernel))).parent.name


def test_the_user_folder(tmp_path, monkeypatch):
    assert discovery.user_folder() == tmp_path / ".local/share/fmha-aot/pack"
    assert discovery.added_folders() == {}
    monkeypatch.setenv("XDG_DATA_HOME", "relative")
    assert discovery.user_folder() == tmp_path / ".local/share/fmha-aot/pack"
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    assert discovery.user_folder() == tmp_path / "data/fmha-aot/pack"


def test_the_most_exact_kernel_wins_and_precedence_settles_ties(tmp_path, monkeypatch):
    assert serving(80) == "shipped"
    install(wrap(make_pack(tmp_path / "wheeled", 64, 80, 96, 128)), tmp_path / "site")
    make_pack(discovery.user_folder(), 80, 96)
    monkeypatch.setenv("FMHA_AOT_PATH", f":{make_pack(tmp_path / 'my path', 96)}::~/my path/")
    assert [serving(head_dim) for head_dim in (64, 72, 96, 128)] == ["wheeled", "pack", "my path", "wheeled"]
    origins = [pack["origin"] for pack in json.loads(run("list", "--json"))["packs"]]
    assert origins == ["FMHA_AOT_PATH", "user folder", "entry point wheeled", "shipped"]
    assert "fmha_aot_pack_wheeled" not in sys.modules


@pytest.mark.parametrize("damage", ["absent", "truncated", "newer", "escaping"])
def test_a_broken_pack_is_named_and_the_others_work(tmp_path, monkeypatch, damage):
    listing = make_pack(tmp_path / "bad", 80) / manifest.FILE_NAME
    text = listing.read_text()
    listing.unlink()
    if damage != "absent":
        newer = text.replace(f'"format": {manifest.FORMAT}', '"format": 999')
        escaping = text.replace("d80.cubin", "../good/d96.cubin")
        listing.write_text({"truncated": text[:50], "newer": newer, "escaping": escaping}[damage])
    monkeypatch.setenv("FMHA_AOT_PATH", f"{tmp_path / 'bad'}:{make_pack(tmp_path / 'good', 96)}")
    assert f"Broken: the pack in {tmp_path / 'bad'}" in run("list")
    assert len(json.loads(run("list", "--json"))["faults"]) == 1
    with pytest.warns(match=str(tmp_path / "bad")):
        catalog.installed.__wrapped__()
    assert serving(80) == "good"


@pytest.mark.parametrize("target", ["gone", "os", "a.b:c", "a b", ""])
def test_an_entry_point_that_leads_to_no_pack_is_named(tmp_path, target):
    record = tmp_path / "site/other-1.dist-info"
    record.mkdir()
    text = f"[a]\r\nx = y\r\n\r\n[{discovery.ENTRY_POINT_GROUP}]\r\n# c = d\r\nmine = {target}\r\n[z]\r\nx = y\r\n"
    (record / "entry_points.txt").write_text(text)
    assert list(discovery.added_folders().values()) == ["entry point mine"]
    found = Catalog.read(catalog.pack_folders())
    assert (len(found.packs), len(found.faults)) == (1, 1)


@pytest.mark.parametrize("content", [b"[console_scripts]\nno equals sign\n", b"[a]\nb = \xff\n", None])
def test_a_broken_distribution_hides_no_pack(tmp_path, content):
    for name in ("zebra", "mine"):
        with zipfile.ZipFile(wrap(make_pack(tmp_path / name, 80))) as archive:
            archive.extractall(tmp_path / "site")
    for name in ("a", "z"):
        (record := tmp_path / f"site/{name}-1.dist-info").mkdir()
        if content:
            (record / "entry_points.txt").write_bytes(content)
    os.utime(tmp_path / "site", (0, 0))
    assert list(discovery.added_folders().values()) == ["entry point mine", "entry point zebra"]
    assert serving(80) == "mine"


def test_only_wrapping_needs_the_wheel_package(tmp_path):
    program = "import sys; sys.modules['wheel'] = None; from fmha_runtime.commands.cli import main; main()"
    arguments = ["-c", program, "build", "--head-dim", 80, "--out", tmp_path / "pack"]
    assert "Would compile 1" in Project(CHECKOUT).python(*arguments, "--dry-run")
    assert "--wheel needs fmha-aot's [build] extra" in Project(CHECKOUT).python(*arguments, "--wheel", code=1)
    assert not (tmp_path / "pack").exists()


def test_a_wheel_is_reproducible_and_its_version_follows_its_kernels(tmp_path):
    folder = make_pack(tmp_path / "My pack; $(x)", 80)
    first = wrap(folder)
    assert first.name.startswith("fmha_aot_pack_my_pack_x-0+")
    assert first.read_bytes() == wrap(folder).read_bytes()
    with WheelFile(first) as archive:
        assert archive.testzip() is None  # which checks each member against the RECORD
        assert {member.date_time for member in archive.infolist()} == {(1980, 1, 1, 0, 0, 0)}
        packaged = {Path(name).name for name in archive.namelist() if ".dist-info" not in name}
    assert packaged == {"__init__.py", "manifest.json", "d80.cubin"}
    second = wrap(make_pack(folder, 80, 96))
    assert list(folder.glob("*.whl")) == [second] != [first]
    assert wrap(folder, "--wheel-name", "Vision==1.2").name == "fmha_aot_pack_vision-1.2-py3-none-any.whl"


def test_a_damaged_or_absent_pack_is_not_wrapped(tmp_path):
    (make_pack(tmp_path / "pack", 80) / "d80.cubin").write_text("junk")
    assert "d80.cubin" in run("build", "--wheel", "--out", tmp_path / "pack", code=1)
    assert "mistyped" in run("build", "--wheel", "--out", tmp_path / "mistyped", code=1)
    assert not list(tmp_path.rglob("*.whl"))
    assert not (tmp_path / "mistyped").exists()


def test_a_build_leaves_a_manifest_that_it_cannot_read_alone(tmp_path):
    (tmp_path / manifest.FILE_NAME).write_text('{"name": "a web extension"}')
    assert "choose another --out" in run("build", "--head-dim", 80, "--out", tmp_path, code=1)
    assert (tmp_path / manifest.FILE_NAME).read_text() == '{"name": "a web extension"}'


def test_the_current_format_is_frozen():
    """A change to what `dumps` writes needs a new FORMAT, and a new file here beside the earlier ones."""
    text = (FROZEN / f"format-{manifest.FORMAT}.json").read_text()
    written = json.loads(manifest.dumps(manifest.loads(text)))
    assert written == json.loads(text) | {"convention": manifest.CONVENTION}


def test_format_3_is_still_read():
    old, (forward, decode) = (manifest.loads((FROZEN / f"format-{n}.json").read_text()) for n in (3, 4))
    assert list(old) == [
        forward,
        replace(decode, spec=replace(decode.spec, sparse=False), group_rows=0, blocks_per_sm=1),
    ]


def test_format_2_is_still_read():
    old, (forward, decode) = (manifest.loads((FROZEN / f"format-{n}.json").read_text()) for n in (2, 3))
    assert list(old) == [forward, replace(decode, spec=replace(decode.spec, general=False))]


def test_format_1_is_still_read():
    forward, decode = manifest.loads((FROZEN / "format-1.json").read_text())
    assert forward.spec == Spec("forward", "sm_90a", "bfloat16", "bfloat16", 192, 128)
    assert decode.spec == Spec("decode", "sm_100f", "float16", "float8_e4m3fn", 64, 64, True, "prefix_lm")
    assert (forward.symbol, forward.file, forward.size, forward.sha256) == ("first", "first.cubin", 4096, "01" * 32)
    assert (forward.threads, forward.cluster, forward.shared_bytes) == (384, 2, 200704)
    assert (forward.tile_q, forward.tile_k, forward.waits_for_predecessor) == (128, 80, True)
    assert forward.parameters[0] == Parameter(
        "q", "tensor_map", 128, ("dim", "head", "row", "batch"), (64, 1, 80, 1), 128
    )
    assert [parameter.kind for parameter in forward.parameters[1:]] == ["pointer", "int32", "int64", "float32"]
    assert (decode.aux_dtypes, decode.aux_ranks) == (("int32",), (1,))
    assert decode.parameters == (forward.parameters[4], forward.parameters[0])
