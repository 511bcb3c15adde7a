"""What people write to ask for kernels, and how impossible requests are refused."""

import codecs
import contextlib
import re
import shlex
from dataclasses import replace

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from build_kernels import tuning
from build_kernels.compiler import keys
from build_kernels.hopper.tuning import FRUGAL
from build_kernels.lists import listing, spelling
from build_kernels.lists.spelling import RequestError, name_of
from build_kernels.packing import builder
from fmha_runtime.commands.cli import main
from fmha_runtime.packs import catalog
from fmha_runtime.packs.cards import TARGETS, Card
from fmha_runtime.packs.catalog import Catalog, Pack, build_line
from fmha_runtime.packs.manifest import Kernel, Spec
from fmha_runtime.packs.names import ARCHITECTURES, capability_of, cards_of

FP8 = "float8_e4m3fn"
D80 = Spec("forward", "sm_90a", "bfloat16", "bfloat16", 80, 80)
quick = settings(derandomize=True, deadline=None, max_examples=60)


def specs(**table):
    return [request.spec for request in listing.from_document({"kernels": [table]}).requests]


def dry_run(folder, *arguments):
    return CliRunner().invoke(main, ["build", *arguments, "--dry-run", "--out", str(folder)])


def test_a_table_is_the_product_of_its_lists():
    found = specs(dtype=["bf16", "fp16"], head_dim=[80, "192/128"], biased=[False, True])
    assert {spec for spec in found if spec.kind == "forward"} == {
        Spec("forward", "sm_90a", dtype, dtype, *dims, biased)
        for dtype in ("bfloat16", "float16")
        for dims in ((80, 80), (192, 128))
        for biased in (False, True)
    }


@pytest.mark.parametrize(
    "table",
    [
        *({"dtype": name} for name in ("BF16", "bfloat16", "torch.bfloat16", " Bfloat16 ")),
        *({"arch": name} for name in ("sm90", "SM_90A", "9.0a", "9.0", 9.0, 90, "sm_90", "compute_90a", "Hopper")),
        {"kind": "Forward", "KV-dtype": "bf16", "value_dim": "80", "biased": "no"},
        {"head_dim": " 80 / 80"},
    ],
)
def test_ordinary_spellings(table):
    assert specs(**{"head_dim": 80} | table)[0] == D80


@pytest.mark.parametrize(
    ("arch", "names"),
    [
        ("sm_90a", ["GH200", "H800", "H20", "h100", "H100-SXM5-80GB", "NVIDIA H200 NVL", "9.0+PTX", "sm 90 a"]),
        ("sm_100f", ["gb200", "GB300", "B100", "NVIDIA B300 SXM6 AC", "Blackwell", "sm_103a", "sm100", 10.0, 10.3]),
        ("sm_86", ["RTX A6000", "rtx3090", "NVIDIA GeForce RTX 4090", "RTX 6000 Ada Generation"]),
        ("sm_120", ["sm_120", "NVIDIA RTX PRO 6000 Blackwell Server Edition", "DGX Spark"]),
    ],
)
def test_a_card_names_its_architecture(arch, names):
    assert {name: spelling.arch(name) for name in names} == dict.fromkeys(names, arch)


@pytest.mark.parametrize(
    ("capability", "names"),
    [
        ("7.5", ["Tesla T4"]),
        ("8.7", ["Jetson AGX Orin", "sm_87"]),
        ("11.0", ["Thor", "sm_110a"]),
    ],
)
def test_a_card_with_no_kernels_is_told_so_and_offered_nothing(capability, names):
    for name in names:
        with pytest.raises(RequestError, match=f"capability {capability}, which is not supported") as refusal:
            spelling.arch(name)
        assert "Did you mean" not in str(refusal.value)


def test_the_table_of_cards_agrees_with_the_runtime_and_the_tunings():
    for capabilities in ARCHITECTURES.values():
        for capability, cards in capabilities.items():
            assert {capability_of(name) for name in cards} == {capability}
    assert all(cards_of(arch) for arch in TARGETS)
    assert set(tuning.KINDS["forward"].modules) == set(TARGETS)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--head-dim 80 96", "--head-dim 80,96"),
        ("--head-dim=80 96, 112 --dtype bf16 fp16 --biased", "--head-dim 80,96,112 --dtype bf16,fp16 --biased"),
        ("--head-dim 576/512", "--head-dim 576/512 --kind decode"),
        ("--head-dim 576 --value-dim 512", "--head-dim 576/512 --kind decode"),
        ("--head-dim 80 --kind fwd BWD", "--head-dim 80 --kind forward,backward"),
        ("--head-dim 80 --tuning order=PAIRED Tile-K=64", "--head-dim 80 --tuning order=paired,tile_k=64"),
        ("--head-dim 80 --arch GB200 --tuning pair=1", "--head-dim 80 --arch sm_100f --tuning pair=true"),
    ],
)
def test_commands_as_people_type_them(tmp_path, typed, meant):
    found, expected = (dry_run(tmp_path, *arguments.split()) for arguments in (typed, meant))
    assert (found.exit_code, found.output) == (0, expected.output)


def test_a_tuning_in_a_file_is_spelt_as_freely():
    table = {"head_dim": 80, "tuning": {"ORDER": "Paired", "tile-k": "64"}}
    found = listing.from_document({"kernels": [table]}).requests[0].tuning
    assert (found.order, found.tile_k) == ("paired", 64)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_another_encoding_is_named_as_the_cause(tmp_path, encoding):
    (tmp_path / "list.toml").write_bytes("[[kernels]]\nhead_dim = 80  # größe\n".encode(encoding))
    with pytest.raises(RequestError, match=r"list\.toml: .*; save the list as UTF-8"):
        listing.read(tmp_path / "list.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_from_windows(tmp_path, encoding):
    (tmp_path / "list.toml").write_bytes("# größe\r\n[[kernels]]\r\nhead_dim = 80\r\n".encode(encoding))
    assert listing.read(tmp_path / "list.toml").requests[0].spec == D80


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (b"", "needs a [[kernels]] table"),
        (b"[[kernel]]\nhead_dim = 80", "Did you mean kernels?"),
        (b"kernels = [80]", "as a [[kernels]] table"),
        (b"[[kernels]]\nheaddim = 80", "Did you mean head_dim?"),
        (b"[[kernels]]\nhead_dim = 80\nHEAD-DIM = 96", "given twice"),
        (b"[[kernels]]\ndtype = 'bf16'", "head_dim needs a value"),
        (b"[[kernels]]\nhead_dim = 80\ndtype = []", "dtype needs a value"),
        (b"[[kernels]]\nhead_dim = 80.5", "whole number"),
        (b"[[kernels]]\nhead_dim = 192/128", "line 2"),
        ("[[kernels]]\nhead_dim =\xa080\n".encode(), r"'head_dim =\xa080'"),
        (b"[[kernels]]\nhead_dim = '192/128'\nvalue_dim = 64", "contradicts"),
        (b"[[kernels]]\nhead_dim = 80\ntuning = 64", "tuning is a table"),
        (b"[[kernels]]\nhead_dim = 80\n[[kernels]]\nhead_dim = 80\ntuning.tile_k = 64", "listed twice"),
        (b"[[kernels]]\nhead_dim = 80\n[[exceptions]]\nonly = '*'\nfinding = 'spills'", "measurement"),
        (b"[[kernels]]\nhead_dim = 80\n[[exceptions]]\nonly='*'\nfinding='parameters'\nmeasurement='x'", "finding"),
        (codecs.BOM_UTF8 + b"\n\xff", "line 2 is not UTF-8"),
        pytest.param(b"a = " + b"[" * 100_000, "", id="nested"),
        pytest.param(b"#" * (2**20 + 1), "at most", id="long"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, reason):
    (tmp_path / "list.toml").write_bytes(text)
    with pytest.raises(RequestError, match=r"list\.toml: .*" + re.escape(reason)):
        listing.read(tmp_path / "list.toml")


def test_an_absurd_matrix_is_refused_without_being_expanded():
    with pytest.raises(RequestError, match=f"that is {10**12} kernels"):
        specs(head_dim=[64] * 10**4, value_dim=[64] * 10**4, dtype=["bf16"] * 10**4)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--head-dim 80 --dtype bfloat", "Did you mean bfloat16?"),
        ("--head-dim 80 --arch sm_75", "not supported"),
        ("--head-dim 80 --arch MI300X", "unknown arch 'MI300X'. fmha-aot runs only on A100"),
        ("--head-dim 80 list.toml", "not both"),
        ("--head-dim 80 --biased true", "'true' is neither a list's file nor the value of an option"),
        ("--head-dim 80 --tuning tile_k=true", "tile_k takes a value such as"),
        ("--head-dim 80 --kind fowrard", "Did you mean forward?"),
        ("--head-dim 80 --tuning tilek=64", "Did you mean tile_k?"),
        ("--head-dim 80 --tuning tile_k=wide", "tile_k takes a value such as"),
        ("--head-dim 80 --tuning tile_k", "key=value"),
        ("--head-dim 256 --tuning stages=8", "shared memory"),
        ("--head-dim -8", "whole number"),
        ("--dtype bf16", "--head-dim 80"),
        ("list.toml --head-dim 80", "not both"),
        ("absent.toml", "cannot read absent.toml"),
        ("--only head_dim=8", "no kernel of the list matches"),
        ("--only dim=64", "Did you mean head_dim?"),
        ("--head-dim 80 --wheel-name ../up", "a wheel's name"),
    ],
)
def test_a_bad_request_is_refused_with_its_reason(tmp_path, arguments, reason):
    result = CliRunner().invoke(main, ["build", *arguments.split(), "--out", str(tmp_path / "pack")])
    assert (result.exit_code, reason in result.output) == (1, True), result.output
    assert not (tmp_path / "pack").exists()


@pytest.mark.parametrize(
    ("arguments", "nearest"),
    [
        ("--head-dim 75", "--head-dim 80"),
        ("--head-dim 0", "--head-dim 16"),
        ("--head-dim 4096", "--head-dim 256"),
        ("--head-dim 576 --dtype fp8", "decode --arch sm_90a --dtype bfloat16 --head-dim 576 --value-dim 512"),
        ("--head-dim 64 --kind decode --arch b200", "forward --arch sm_100f --dtype bfloat16 --head-dim 64"),
        ("--head-dim 300/128", "--head-dim 304 --value-dim 128"),
        ("--head-dim 64 --dtype fp32", "--dtype bfloat16 --head-dim 64"),
        ("--head-dim 64 --dtype fp16 --kv-dtype bf16", "--dtype float16 --head-dim 64"),
    ],
)
def test_the_nearest_kernel_is_offered_and_works(tmp_path, arguments, nearest):
    line = dry_run(tmp_path, *arguments.split()).output.strip().partition("The nearest that works: ")[2]
    assert line.endswith(nearest)
    assert dry_run(tmp_path, *shlex.split(line)[2:]).exit_code == 0


@pytest.mark.parametrize("arguments", ["--head-dim 64 --kind decode", "--head-dim 576/512"])
def test_no_other_architecture_is_offered(tmp_path, arguments):
    result = dry_run(tmp_path, "--arch", "B200", *arguments.split())
    assert (result.exit_code, "kernel for sm_100f" in result.output, "sm_90a" in result.output) == (1, True, False)


@quick
@given(
    st.dictionaries(st.sampled_from(["tile_q", "tile_k", "stages"]), st.integers(-4, 300) | st.integers(), min_size=1)
)
def test_a_tuning_is_taken_or_the_nearest_is_offered(overrides):
    try:
        found = listing.from_document({"kernels": [{"head_dim": 128, "tuning": overrides}]})
    except RequestError as error:
        offered = spelling.pairs(str(error).partition("The nearest tuning that works: ")[2])
        overrides = {knob: int(value) for knob, value in offered.items()}
        found = listing.from_document({"kernels": [{"head_dim": 128, "tuning": overrides}]})
    assert {knob: getattr(found.requests[0].tuning, knob) for knob in overrides} == overrides


@quick
@given(
    kind=st.sampled_from(["forward", "decode"]),
    dtypes=st.sampled_from([("bfloat16",) * 2, ("float16",) * 2, (FP8, FP8), ("bfloat16", FP8)]),
    dims=st.tuples(*[st.sampled_from(range(8, 257, 8))] * 2),
    biased=st.booleans(),
)
def test_a_missing_kernels_line_builds_one_that_serves(tmp_path_factory, kind, dtypes, dims, biased):
    wanted, folder = Spec(kind, "sm_90a", *dtypes, *dims, biased), tmp_path_factory.getbasetemp() / "unused"
    (spec, *_) = specs(kind=kind, dtype=dtypes[0], kv_dtype=dtypes[1], head_dim="{}/{}".format(*dims), biased=biased)
    result = dry_run(folder, *shlex.split(build_line(wanted))[2:])
    assert re.search(rf"^{name_of(spec)} +to build", result.output, re.MULTILINE), result.output
    assert ("has no kernel of its own" in result.output) == (spec != wanted)
    kernel = Kernel(spec, "symbol", "file", 0, "", 1, 1, 0, 0, 0, (), False)
    assert Catalog((Pack(folder, (kernel,)),)).find(wanted, Card("H100", (9, 0), 132, 0, 227 << 10)) == kernel
    assert not folder.exists()


VALUES = st.recursive(
    st.sampled_from([64, "192/128", "bf16", "sm90", "forward", True])
    | st.text(max_size=8)
    | st.integers()
    | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["tile_k", "x"]), inner),
    max_leaves=4,
)


@settings(quick, max_examples=300)
@given(st.dictionaries(st.sampled_from([*spelling.FIELDS, "tuning"]), VALUES, max_size=2))
def test_any_table_gives_plain_names_or_a_refusal(table):
    with contextlib.suppress(RequestError):
        assert all(re.fullmatch(r"[a-z0-9_+-]+", name_of(spec)) for spec in specs(**{"head_dim": 64} | table))


@pytest.mark.parametrize(
    ("patterns", "dims"),
    [
        (["head_dim=192"], {(192, 128), (192, 192)}),
        (["head-dim=192/128, dtype=BF16"], {(192, 128)}),
        (["D192v128"], {(192, 128)}),
        (["*-d64", "value_dim=192"], {(64, 64), (192, 192)}),
    ],
)
def test_filters(patterns, dims):
    whole = listing.from_document({"kernels": [{"head_dim": [64, 192, "192/128"]}]})
    assert {(request.spec.head_dim, request.spec.value_dim) for request in whole.only(patterns).requests} == dims


def test_a_filter_brings_companions():
    whole = listing.from_document({"kernels": [{"head_dim": [64, 256], "kind": ["forward", "backward"]}]})
    chosen = [request.spec for request in whole.only(["kind=backward,head_dim=256"]).requests]
    assert set(chosen) == {chosen[0], *tuning.KINDS["backward"].sources["sm_90a"].companions(chosen[0])}


def test_names_tell_specializations_apart():
    changes = {"kind": "decode", "arch": "sm_100f", "dtype": FP8, "kv_dtype": FP8, "head_dim": 96, "value_dim": 96}
    changes |= {"biased": True, "variant": "biased"}
    assert len({name_of(D80), *(name_of(replace(D80, **{field: value})) for field, value in changes.items())}) == 9


def test_the_shipped_pack_is_the_shipped_list():
    listed = listing.read(catalog.shipped_folder() / "kernels.toml")
    assert listed.notes == ()
    assert {kernel.spec for kernel in Pack.read(catalog.shipped_folder()).kernels} == {r.spec for r in listed.requests}


def test_the_forward_is_keyed_on_its_own_sources_alone():
    modules = keys.texts(tuning.KINDS["forward"].modules["sm_90a"])
    assert {
        "build_kernels.compiler.compile",
        "build_kernels.hopper.forward",
        "build_kernels.attention.softmax",
    } <= modules.keys()
    assert not [name for name in modules if re.search("backward|blackwell|builder|cli", name)]


def test_no_key_covers_a_module_that_cannot_change_a_cubin():
    sources = {module for kind in tuning.KINDS.values() for module in kind.modules.values()}
    covered = {name for module in sources for name in keys.texts(module)}
    constants = {"fmha_runtime.dtypes", "fmha_runtime.packs", "fmha_runtime.packs.convention"}
    assert {name for name in covered if name.startswith("fmha_runtime")} == constants
    assert not [name for name in covered if name.startswith(("build_kernels.lists", "build_kernels.packing"))]


def test_the_dsl_is_pinned_alike_everywhere():
    pins = re.findall(rf"{builder.DSL}==([\d.]+)", (keys.ROOT / "pyproject.toml").read_text())
    assert pins == [builder.DSL_VERSION] * 2


@pytest.mark.parametrize("page", ["building.md", "packs.md"])
def test_the_docs_ask_for_what_can_be_built(tmp_path, page):
    text = (keys.ROOT / "docs" / page).read_text()
    requests = [shlex.split(line, comments=True) for line in re.findall(r"^fmha-aot build (.*)", text, re.MULTILINE)]
    if tables := re.findall(r"```toml\n(.*?)```", text, re.DOTALL):
        (tmp_path / "list.toml").write_text("".join([*tables, "[[kernels]]\nhead_dim = 64\n"]))
        requests.append([str(tmp_path / "list.toml")])
    assert {dry_run(tmp_path, *arguments).exit_code for arguments in requests} == {0}


def test_the_docs_explain_every_tuning_key():
    text = (keys.ROOT / "docs" / "packs.md").read_text()
    shipped = listing.read(keys.ROOT / "artifacts" / "kernels.toml")
    assert not {knob for request in shipped.requests for knob in vars(request.tuning) if f"`{knob}`" not in text}


@pytest.mark.parametrize(
    ("cache", "dim", "overrides", "shrunk"),
    [(FP8, 128, {"tile_q": 128}, FRUGAL), ("bfloat16", 96, {"tile_k": 128}, {"stages": 2})],
)
def test_decodes_defaults_make_just_enough_room_for_an_override(cache, dim, overrides, shrunk):
    spec = Spec("decode", "sm_90a", "bfloat16", cache, dim, dim)
    assert tuning.tuning_for(spec, overrides) == replace(tuning.tuning_for(spec, {}), **overrides, **shrunk)
    with pytest.raises(ValueError, match="shared memory"):
        tuning.tuning_for(spec, {**overrides, "stages": 8})


def test_the_order_gives_way_to_tiles_that_need_its_registers():
    spec = Spec("forward", "sm_90a", "bfloat16", "bfloat16", 256, 256)
    assert tuning.tuning_for(spec, {}).order == "overlapped"
    assert tuning.tuning_for(spec, {"tile_q": 192, "tile_k": 16}).order == "paired"
