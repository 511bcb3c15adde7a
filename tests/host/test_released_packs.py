"""Which kernels serve a call when packs of several ages are installed, and what released kernels are given.

frozen/convention-1.json is the manifest of one real kernel of each kind, as release 508bbcf built it, and
frozen/convention-1-arguments.json has what that release gave them. Never edit either: a name has one meaning
for ever. tests/kernels/test_released.py runs such kernels.
"""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import pytest

import fmha_runtime as fmha
from fmha_runtime.packs import catalog, manifest
from tests.host.frozen.calls import arguments_of, call_what_needs
from tests.interpreter.driver import Driver

FROZEN = Path(__file__).parent / "frozen"
RELEASED = manifest.loads((FROZEN / "convention-1.json").read_text())


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a pack of each list of kernels, ahead of the shipped one. Each cubin is stood in for by its name."""

    def install(*packs, capability=(9, 0)):
        folders = [tmp_path / f"pack{i}" for i in range(len(packs))]
        for folder, kernels in zip(folders, packs, strict=True):
            folder.mkdir()
            stand_ins = []
            for kernel in kernels:
                image = f"{folder.name}/{kernel.file}".encode()
                (folder / kernel.file).write_bytes(image)
                identity = {"size": len(image), "sha256": hashlib.sha256(image).hexdigest(), "symbol": folder.name}
                stand_ins.append(replace(kernel, **identity))
            (folder / manifest.FILE_NAME).write_text(manifest.dumps(stand_ins))
        monkeypatch.setattr(catalog, "pack_folders", lambda: dict.fromkeys([*folders, catalog.shipped_folder()], ""))
        return Driver(capability=capability, executes=False).installed()

    return install


def origins(cu):
    """The kind of each launch since this was last asked, and its pack."""
    found = [(x.kernel.spec.kind, x.kernel.symbol if "pack" in x.kernel.symbol else "wheel") for x in cu.launches]
    cu.launches.clear()
    return found


def shipped(kind, dim=128):
    wanted = manifest.Spec(kind, "sm_90a", "bfloat16", "bfloat16", dim, dim)
    return next(kernel for kernel in catalog.Pack.read(catalog.shipped_folder()).kernels if kernel.spec == wanted)


def respecified(kernel, **changes):
    return replace(kernel, spec=replace(kernel.spec, **changes))


def rows(dim, length=300):
    return fmha.DeviceArray.empty((2, length, 2, dim), "bfloat16")


def backward(dim, **options):
    fmha.attention_backward(*[rows(dim)] * 5, fmha.DeviceArray.empty((2, 2, 300), "float32"), **options)


@pytest.mark.parametrize(("arch", "capability"), [("sm_90a", (9, 0)), ("sm_100f", (10, 0))])
def test_released_kernels_get_the_values_that_they_were_built_for(install, arch, capability):
    frozen = json.loads((FROZEN / "convention-1-arguments.json").read_text())
    kernels = [kernel for kernel in RELEASED if kernel.spec.arch == arch]
    with install(RELEASED, capability=capability) as cu:
        for kernel in kernels:
            operands = call_what_needs(kernel.spec)
            launch = next(launch for launch in reversed(cu.launches) if launch.kernel.spec == kernel.spec)
            assert launch.kernel.symbol == "pack0"
            assert arguments_of(launch, operands) == frozen[kernel.file]
    assert kernels


@pytest.mark.parametrize("lacking", ["sinks.logits.address", "scoring.softcap", "results.lse.address"])
def test_a_kernel_that_lacks_a_parameter_serves_only_calls_without_it(install, lacking):
    kernel = respecified(shipped("forward"), head_dim=112, value_dim=112, biased=True)
    stripped = replace(kernel, parameters=tuple(each for each in kernel.parameters if each.name != lacking))
    with install([stripped]) as cu:
        options = {"sinks": fmha.DeviceArray.empty((2,), "float32"), "softcap": 3.0, "return_lse": True}
        fmha.attention(*[rows(112)] * 3, num_splits=1)
        fmha.attention(*[rows(112)] * 3, num_splits=1, **options)
    assert origins(cu) == [("forward", "pack0"), ("forward", "wheel")]


def test_a_kernel_with_an_unknown_parameter_is_passed_over(install):
    kernel = shipped("forward")
    later = replace(kernel, parameters=(*kernel.parameters, manifest.Parameter("scoring.flavour", "int32", 4)))
    with install([later, replace(respecified(later, variant="mine"), file="mine.cubin")]) as cu:
        fmha.attention(*[rows(128)] * 3, num_splits=1)
        with pytest.raises(fmha.MissingKernelError, match=r"mine\.cubin was passed over: .* scoring\.flavour"):
            fmha.attention(*[rows(128)] * 3, variant="mine")
    assert origins(cu) == [("forward", "wheel")]


def test_calls_with_lengths_prefer_kernels_that_guard_them_and_a_released_variant_goes_on(install):
    variant = next(kernel for kernel in RELEASED if kernel.spec.variant and kernel.spec.kind == "forward")
    with install(RELEASED) as cu:
        arrays, lengths = [rows(variant.spec.head_dim)] * 3, fmha.DeviceArray.empty((2,), "int32")
        options = {"variant": variant.spec.variant, "aux": [fmha.DeviceArray.empty((1, 1, 1, 1), "bfloat16")]}
        fmha.attention(*arrays, seqlens_k=lengths, num_splits=1)
        fmha.attention(*arrays, seqlens_k=lengths, num_splits=1, **options)
        with pytest.raises(fmha.MissingKernelError, match=r"(?s)no parameter q_offsets.*fmha-aot build"):
            fmha.attention(*arrays, q_offsets=lengths, **options)
    assert origins(cu) == [("forward", "wheel"), ("forward", "pack0")]


def test_kernels_that_share_a_workspace_come_from_one_pack(install):
    own = [respecified(shipped("backward"), head_dim=dim, value_dim=dim) for dim in (96, 112)]
    with install([own[0], shipped("backward_prepare")], [own[1]]) as cu:
        for dim, pack in ((96, "pack0"), (128, "wheel"), (112, "wheel")):
            backward(dim)
            assert origins(cu) == [("backward_prepare", pack), ("backward", pack)]


def test_two_builds_of_one_variant_are_never_mixed(install):
    def built(digest, *kinds):
        return [replace(respecified(shipped(kind), variant="mine"), variant_digest=digest) for kind in kinds]

    with install(built("edited", "forward"), built("", "forward", "backward", "backward_prepare")) as cu:
        fmha.attention(*[rows(128)] * 3, variant="mine", num_splits=1)
        with pytest.raises(fmha.MissingKernelError, match=r"(?s)another mine than those in .*pack0.*--kind backward"):
            backward(128, variant="mine")
    assert origins(cu) == [("forward", "pack0")]
