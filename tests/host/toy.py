"""Kernels with no code, a recipe that hands them every operand, and helpers to read back what they were given."""

import hashlib
import struct
import time

import fmha_runtime as fmha
from fmha_runtime.arrays import dlpack
from fmha_runtime.gpu import driver
from fmha_runtime.packs import manifest
from fmha_runtime.packs.manifest import Kernel, Parameter, Spec
from fmha_runtime.recipes.steps import Address, Recipe, Step, Tiles
from tests.interpreter import tensor_map

POINTERS = ("out", "lse", "sinks", "seqlens_k", "page_table", "v_descale", "workspace")
PARAMETERS = (
    Parameter("rows", "int32", 4),
    *(Parameter(name, "tensor_map", 128, manifest.AXES, (64, 1, 128, 1), 128) for name in "qkv"),
    *(Parameter(name, "pointer", 8) for name in POINTERS),
    Parameter("scale", "float32", 4),
    Parameter("out_stride", "int64", 8),
)
SPECS = [
    Spec("combine", "sm_90a", "bfloat16", "bfloat16", 256, 256),
    Spec("forward", "sm_90a", "bfloat16", "bfloat16", 64, 64),
    Spec("forward", "sm_90a", "bfloat16", "bfloat16", 192, 128),
    Spec("forward", "sm_90a", "bfloat16", "bfloat16", 256, 256),
    Spec("forward", "sm_90a", "bfloat16", "bfloat16", 256, 256, biased=True),
    Spec("forward", "sm_90a", "bfloat16", "bfloat16", 576, 512),
    Spec("forward", "sm_90a", "bfloat16", "float8_e4m3fn", 256, 256),
    Spec("forward", "sm_90a", "float8_e4m3fn", "float8_e4m3fn", 256, 256),
    Spec("forward", "sm_100f", "bfloat16", "bfloat16", 64, 64),
]
SPLIT_BYTES = 1000


def write_pack(folder, specs=SPECS):
    folder.mkdir()
    kernels = []
    for i, spec in enumerate(specs):
        image = repr(spec).encode()
        (folder / f"toy{i}.cubin").write_bytes(image)
        identity = f"toy{i}", f"toy{i}.cubin", len(image), hashlib.sha256(image).hexdigest()
        kernels.append(Kernel(spec, *identity, 384, 1, 200_000, 128, 128, PARAMETERS, spec.kind == "combine"))
    (folder / manifest.FILE_NAME).write_text(manifest.dumps(kernels))
    return folder


def recipe(problem, card, catalog):
    """One launch; with `num_splits`, a second and a workspace."""
    q, k, v, out = (problem.operands[name] for name in ("q", "k", "v", "out"))
    if not q.size:
        return Recipe(())
    spec = Spec(
        "forward",
        card.arch,
        q.dtype,
        k.dtype,
        int(q.shape[3]),
        int(v.shape[3]),
        biased=problem.settings["softcap"] is not None,
        variant=problem.settings["variant"],
    )
    arguments = {
        **{name: Tiles(name, problem.operands[name], {"row": 16} if name == "v" else {}) for name in "qkv"},
        **{name: Address(name) for name in POINTERS},
        **{"rows": q.shape[0] * q.shape[1], "scale": problem.settings["scale"], "out_stride": out.strides[1]},
    }
    first = Step(catalog.find(spec, card), card.sms, arguments)
    if not problem.settings["num_splits"]:
        return Recipe((first,))
    second = Step(catalog.find(SPECS[0], card), 1, {**arguments, "workspace": Address("workspace", 64)})
    return Recipe((first, second), SPLIT_BYTES * problem.settings["num_splits"], zeroed_bytes=64)


def received(launch):
    """A launch's parameters as numbers and decoded tensor maps."""
    formats = {"int32": "<i", "int64": "<q", "float32": "<f", "pointer": "<Q"}
    return {
        p.name: tensor_map.decode(raw) if p.kind == "tensor_map" else struct.unpack(formats[p.kind], raw)[0]
        for p, raw in zip(PARAMETERS, launch.parameters.values(), strict=True)
    }


def empty(*shape, dtype="bfloat16", device=None):
    return fmha.DeviceArray.empty(shape, dtype, device=device)


def view(array, shape=None, strides=None, offset=0, dtype=None):
    """`offset` is in bytes."""
    return fmha.DeviceArray.from_pointer(array.address + offset, shape or array.shape, dtype or array.dtype, strides)


def qkv(dtype="bfloat16", device=None):
    shapes = {"q": (2, 5, 4, 64), "k": (2, 7, 2, 64), "v": (2, 7, 2, 64)}
    return {name: empty(*shape, dtype=dtype, device=device) for name, shape in shapes.items()}


def called(cu, name):
    return [call[1:] for call in cu.calls if call[0] == name]


class Producer:
    """An array of an unknown library. `edit` changes the DLTensor that it exports."""

    def __init__(self, array, versioned=True, edit=None):
        self.array, self.versioned, self.edit, self.streams = array, versioned, edit, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream, **options):
        if options and not self.versioned:
            raise TypeError("unexpected keyword argument 'max_version'")
        self.streams.append(stream)
        capsule = self.array.__dlpack__(stream=-1, **options)
        if self.edit:
            self.edit(dlpack.unpack(capsule)[0])
        return capsule


def wait_until(condition):
    """For what another thread brings about."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def new_stream(ordinal=0):
    with driver.device(ordinal).current():
        return int(driver.call("cuStreamCreate", 1))
