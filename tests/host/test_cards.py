"""Which kernels each card gets, and what it is refused."""

import json

import pytest
from click.testing import CliRunner

import fmha_runtime as fmha
from build_kernels.lists import listing
from build_kernels.lists.spelling import RequestError
from fmha_runtime.commands.cli import main
from fmha_runtime.packs import catalog
from tests.host.toy import empty
from tests.interpreter import machine
from tests.interpreter.cards import shared_bytes
from tests.interpreter.driver import Driver
from tests.interpreter.errors import Fault

A100, A10, L4, H100, B200, RTX5090, SPARK = (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0), (12, 1)
FP8 = "float8_e4m3fn"


def recording(capability):
    return Driver(capability=capability, executes=False).installed()


def prefill(dim=128, dtype="bfloat16", **options):
    fmha.attention(*[empty(1, 200, 1, dim, dtype=dtype)] * 3, **options)


def decode(dim=128, cache_dtype="bfloat16"):
    fmha.attention(empty(1, 1, 4, dim), *[empty(1, 99, 1, dim, dtype=cache_dtype)] * 2)


def backward(dim=128, **options):
    q = empty(1, 9, 1, dim)
    fmha.attention_backward(q, q, q, q, q, empty(1, 1, 9, dtype="float32"), **options)


def mla():
    k = empty(1, 9, 1, 576)
    v = fmha.DeviceArray.from_pointer(k.address, (1, 9, 1, 512), k.dtype, k.strides)
    fmha.attention(empty(1, 1, 16, 576), k, v)


def chosen(capability, *calls):
    with recording(capability) as stand_in:
        for call in calls:
            call()
    kernels = [launch.kernel for launch in stand_in.launches]
    return [kernel.spec.arch for kernel in kernels if kernel.spec.kind in ("forward", "decode", "backward")]


@pytest.mark.parametrize(
    ("capability", "archs"),
    [
        (A100, ["sm_80"] * 4),
        (A10, ["sm_80"] * 3 + ["sm_86"]),
        (L4, ["sm_80"] * 3 + ["sm_86"]),
        (H100, ["sm_90a"] * 4),
        (B200, ["sm_100f"] * 2 + ["sm_100"] * 2),
        (RTX5090, ["sm_120"] * 4),
        (SPARK, ["sm_120"] * 4),
    ],
)
def test_each_card_gets_its_own_kernels(capability, archs):
    assert chosen(capability, prefill, decode, backward, lambda: backward(256)) == archs


@pytest.mark.parametrize("written", ["ampere", " Ampere\n"])
def test_the_family_can_be_preferred(monkeypatch, written):
    monkeypatch.setenv("FMHA_AOT_FAMILY", written)
    assert chosen(H100, prefill, decode, backward, mla) == ["sm_90"] * 3 + ["sm_90a"]


def test_an_unknown_family_is_named(monkeypatch):
    monkeypatch.setenv("FMHA_AOT_FAMILY", "amper")
    with pytest.raises(fmha.ArgumentError, match="FMHA_AOT_FAMILY is 'amper'; need one of ampere"):
        chosen(H100, prefill)


@pytest.mark.parametrize("capability", [A100, L4, B200, RTX5090])
@pytest.mark.parametrize(
    ("call", "name"),
    [
        (mla, "MLA"),
        (lambda: decode(cache_dtype=FP8), "an fp8 cache"),
        (lambda: prefill(320), "a head dim over 256"),
        (lambda: backward(512), "a head dim over 256"),
    ],
)
def test_what_a_card_lacks_is_refused_by_name(capability, call, name):
    with recording(capability) as stand_in, pytest.raises(fmha.MissingKernelError, match=f"{name}.* Hopper"):
        call()
    assert not stand_in.launches


@pytest.mark.parametrize("capability", [A100, L4, RTX5090])
def test_fp8_is_refused_by_name(capability):
    with pytest.raises(fmha.MissingKernelError, match="fp8 needs"):
        chosen(capability, lambda: prefill(dtype=FP8))


@pytest.mark.parametrize("capability", [(7, 5), (8, 7), (11, 0)])
def test_other_cards_are_refused(capability):
    with pytest.raises(fmha.MissingKernelError, match=r"fmha-aot needs 8\.0"):
        chosen(capability, prefill)


@pytest.mark.parametrize("capability", [A100, L4, B200, RTX5090])
def test_preload_leaves_nothing_to_load(capability):
    with recording(capability) as stand_in:
        fmha.preload(dtype="bfloat16", head_dim=256)
        stand_in.calls.clear()
        for call in (prefill, decode, backward):
            call(256)
        prefill(256, mask=empty(200, 200, dtype="bool"))
    assert "cuLibraryLoadData" not in [name for name, *_ in stand_in.calls]


def built(**table):
    return listing.from_document({"kernels": [{"head_dim": 128, **table}]}).requests[0].spec


@pytest.mark.parametrize(
    ("table", "arch"),
    [
        *(({"arch": name}, "sm_80") for name in ("A100-SXM4-80GB", "ampere", "8.0")),
        *(({"arch": name}, "sm_86") for name in ("A10G", "RTX 3090 Ti", "L4", "NVIDIA L40S", "rtx4090", "sm_89")),
        *(({"arch": name}, "sm_120") for name in ("GeForce RTX 5090", "RTX PRO 6000 Blackwell", "sm_120a", "GB10")),
        ({"arch": "H100", "family": "Ampere"}, "sm_90"),
        ({"arch": "B200", "kind": "backward"}, "sm_100"),
    ],
)
def test_cards_are_built_for_by_name(table, arch):
    assert built(**table).arch == arch


def test_a_family_is_not_built_for_another_card():
    with pytest.raises(RequestError, match="hopper family has no kernels for sm_80"):
        built(arch="A100", family="hopper")


def test_a_card_alone_is_a_part_of_the_shipped_list():
    shipped = listing.read(catalog.shipped_folder() / "kernels.toml")
    own = shipped.only(["arch=RTX 4090"]).requests
    assert {request.spec.arch for request in own} == {"sm_80", "sm_86"}
    assert 4 * len(own) < len(shipped.requests)


def test_list_takes_a_card():
    (pack,) = json.loads(CliRunner().invoke(main, ["list", "--json", "--arch", "RTX 4090"]).output)["packs"]
    assert {kernel["arch"] for kernel in pack["kernels"]} == {"sm_80", "sm_86"}
    assert max(kernel["shared_bytes"] for kernel in pack["kernels"]) <= shared_bytes(L4)
    assert "sm_120, of the Ampere family: RTX PRO" in CliRunner().invoke(main, ["list"]).output


@pytest.mark.parametrize(
    ("name", "capability", "complaint"),
    [
        ("forward-sm_90-bf16-d64.", A100, "lacks .*elect.sync.*griddepcontrol"),
        ("forward-sm_90a-bf16-d64.", B200, "lacks .*wgmma"),
        ("backward-sm_80-bf16-d256.", L4, "cannot have .* bytes of shared memory"),
    ],
)
def test_the_interpreter_holds_a_kernel_to_its_card(name, capability, complaint):
    pack = catalog.Pack.read(catalog.shipped_folder())
    (kernel,) = (kernel for kernel in pack.kernels if kernel.file.startswith(name))
    text, parameters = (
        (pack.folder / kernel.file).with_suffix(".ptx").read_text(),
        [bytes(p.size) for p in kernel.parameters],
    )
    with pytest.raises(Fault, match=complaint):
        machine.Launch(text, None, parameters, 1, kernel.threads, kernel.shared_bytes, capability=capability)
