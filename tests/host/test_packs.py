"""Manifests, damaged packs, and the choice of a kernel."""

import json
import shlex
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fmha_runtime as fmha
from fmha_runtime.packs import cards, catalog, manifest
from fmha_runtime.packs.cards import Card
from fmha_runtime.packs.catalog import Catalog, Pack
from tests.host.toy import SPECS, called, qkv, write_pack

HOPPER = Card("H100", (9, 0), 132, 50 << 20, 227 << 10)
PLAIN = SPECS[1]


def edited(folder, edit):
    document = json.loads((folder / "manifest.json").read_text())
    edit(document)
    return json.dumps(document)


def test_a_manifest_survives_a_round_trip(toy_pack):
    kernels = Pack.read(toy_pack).kernels
    assert [kernel.spec for kernel in kernels] == SPECS
    assert manifest.loads(manifest.dumps(kernels)) == kernels
    assert manifest.loads(manifest.dumps([])) == ()


def test_a_manifest_may_have_a_byte_order_mark(toy_pack):
    kernels, path = Pack.read(toy_pack).kernels, toy_pack / "manifest.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Pack.read(toy_pack).kernels == kernels


BAD_MANIFESTS = {
    "format is 5; upgrade": lambda d: d.update(format=5),
    "format is True": lambda d: d.update(format=True),
    "convention is None": lambda d: d.pop("convention"),
    "nothing else": lambda d: d.update(extra=1),
    "cannot have threads = '384'": lambda d: d["kernels"][0].update(threads="384"),
    "cannot have colour": lambda d: d["kernels"][0]["spec"].update(colour=1),
    r"lacks \['size'\]": lambda d: d["kernels"][0].pop("size"),
    "must be positions": lambda d: d["kernels"][0].update(parameters=[-1]),
    "positions in": lambda d: d["kernels"][1].update(parameters=list(map(float, d["kernels"][0]["parameters"]))),
    "'../toy0.cubin' is not the name of a file": lambda d: d["kernels"][0].update(file="../toy0.cubin"),
    "'/toy0.cubin' is not the name of a file": lambda d: d["kernels"][0].update(file="/toy0.cubin"),
    "'..' is not the name of a file": lambda d: d["kernels"][0].update(file=".."),
    "no SHA-256": lambda d: d["kernels"][0].update(sha256=""),
    "twice": lambda d: d["kernels"].append(d["kernels"][0]),
    "impossible.*size=8": lambda d: d["parameters"][0].update(size=8),
    "impossible.*box": lambda d: d["parameters"][1].update(box=[64, 1]),
}


@pytest.mark.parametrize("message", BAD_MANIFESTS)
def test_a_bad_manifest_is_refused(toy_pack, message):
    with pytest.raises(fmha.PackError, match=message):
        manifest.loads(edited(toy_pack, BAD_MANIFESTS[message]))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@given(st.data(), JSON)
def test_any_change_to_a_manifest_is_read_or_refused(toy_pack, data, junk):
    def plant(node):
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if node[key] and isinstance(node[key], (dict, list)) and data.draw(st.integers(0, 4)):
            return plant(node[key])
        node[key] = junk

    try:
        kernels = manifest.loads(edited(toy_pack, plant))
    except fmha.PackError:
        return
    assert manifest.loads(manifest.dumps(kernels)) == kernels


def link_outside(path):
    outside = path.rename(path.parent.parent / "outside.cubin")
    path.symlink_to(outside)


DAMAGE = {
    "has 10 bytes": lambda path: path.write_bytes(path.read_bytes()[:10]),
    "SHA-256": lambda path: path.write_bytes(path.read_bytes().swapcase()),
    "cannot read": lambda path: path.unlink(),
    "leads out of its pack": link_outside,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_cubin_never_reaches_the_driver(cu, toy_pack, message):
    path = toy_pack / "toy1.cubin"
    whole = path.read_bytes()
    DAMAGE[message](path)
    with pytest.raises(fmha.PackError, match=f"toy1.cubin.*{message}|{message}.*toy1.cubin"):
        fmha.attention(**qkv())
    assert not called(cu, "cuLibraryLoadData")
    fmha.attention(**qkv(), softcap=30.0)
    path.unlink(missing_ok=True)
    path.write_bytes(whole)
    fmha.attention(**qkv())
    assert [launch.kernel.symbol for launch in cu.launches] == ["toy4", "toy1"]


@pytest.mark.parametrize("text", [b"{", b"\xff", b"[" * 100_000], ids=["short", "binary", "deep"])
def test_a_broken_pack_is_named_and_the_others_work(cu, toy_pack, tmp_path, monkeypatch, text):
    broken = write_pack(tmp_path / "broken")
    (broken / "manifest.json").write_bytes(text)
    monkeypatch.setattr(catalog, "pack_folders", lambda: {broken: "user", toy_pack: "shipped"})
    with pytest.warns(RuntimeWarning, match="broken is unusable"):
        fmha.attention(**qkv())
    with pytest.raises(fmha.PackError, match="broken is unusable"):
        fmha.attention(**qkv("float16"))
    assert len(cu.launches) == 1


def test_a_pack_is_only_read(cu, toy_pack):
    before = {path: path.stat().st_mtime_ns for path in [toy_pack, *toy_pack.iterdir()]}
    fmha.preload()
    assert before == {path: path.stat().st_mtime_ns for path in [toy_pack, *toy_pack.iterdir()]}


@pytest.mark.parametrize(
    ("wanted", "symbol"),
    [
        ({"head_dim": 8, "value_dim": 64}, "toy1"),
        ({"head_dim": 72}, "toy2"),
        ({"value_dim": 136}, "toy3"),
        ({"biased": True}, "toy4"),
        ({"head_dim": 576, "value_dim": 512}, "toy5"),
        ({"kv_dtype": "float8_e4m3fn"}, "toy6"),
    ],
)
def test_the_most_exact_kernel_is_found(toy_pack, wanted, symbol):
    assert Catalog.read([toy_pack]).find(replace(PLAIN, **wanted), HOPPER).symbol == symbol


def test_exactness_comes_before_the_order_of_packs(toy_pack, tmp_path):
    own = write_pack(tmp_path / "own", [PLAIN, replace(PLAIN, head_dim=80, value_dim=80)])
    assert Catalog.read([toy_pack, own]).find(replace(PLAIN, head_dim=80), HOPPER).spec.head_dim == 80
    assert [Catalog.read(order).find(PLAIN, HOPPER).file for order in ([own, toy_pack], [toy_pack, own])] == [
        "toy0.cubin",
        "toy1.cubin",
    ]


def test_an_mla_kernel_serves_nothing_else(tmp_path):
    with pytest.raises(fmha.MissingKernelError):
        Catalog.read([write_pack(tmp_path / "mla", [SPECS[5]])]).find(PLAIN, HOPPER)


@pytest.mark.parametrize(
    ("capability", "arch", "runs"),
    [
        ((9, 0), "sm_90a", True),
        ((10, 0), "sm_90a", False),
        ((10, 3), "sm_100f", True),
        ((10, 3), "sm_100a", False),
        ((10, 0), "sm_103f", False),
        ((12, 0), "sm_100f", False),
        ((9, 0), "hopper", False),
    ],
)
def test_a_card_runs_its_own_family(capability, arch, runs):
    assert cards.runs(capability, arch) is runs


def test_a_missing_kernel_comes_with_the_line_that_builds_it(cu):
    with pytest.raises(fmha.MissingKernelError, match=r"\n +fmha-aot build .*sm_90a .*float16 .*--head-dim 64"):
        fmha.attention(**qkv("float16"))
    assert "a b; $(c)" in shlex.split(catalog.build_line(replace(PLAIN, variant="a b; $(c)")))
