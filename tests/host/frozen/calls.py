"""The calls whose arguments are frozen beside this file."""

import struct

import fmha_runtime as fmha
from tests.interpreter import tensor_map

FORMATS = {"int32": "<i", "int64": "<q", "float32": "<f", "pointer": "<Q"}
CHOICES = ("order.section_tiles", "order.least_share", "blocks_per_cut", "cache.page_size")
"""Any value of these is right, in these calls."""


def call_what_needs(spec):
    """Returns the call's arrays by name."""

    def empty(*shape, dtype=spec.dtype):
        return fmha.DeviceArray.empty(shape, dtype)

    length = 1 if spec.kind == "decode" else 300
    arrays = {"q": empty(2, length, 2, spec.head_dim), "k": empty(2, 256, 1, spec.head_dim)}
    arrays |= {"v": empty(2, 256, 1, spec.value_dim), "out": empty(2, length, 2, spec.value_dim)}
    arrays |= {"lse": empty(2, 2, length, dtype="float32"), "sinks": empty(2, dtype="float32")}
    options = {"window": (100, 3), "scale": 0.25}
    extra = {"aux": empty(2, 2, 300, 256, dtype="bfloat16")} if spec.variant else {}
    options |= {"variant": spec.variant, "aux": [extra["aux"]]} if spec.variant else {}
    if spec.kind == "merge":
        extra = dict(
            zip(("merged", "merged lse"), fmha.merge_states([arrays["out"]] * 2, [arrays["lse"]] * 2), strict=True)
        )
    elif spec.kind.startswith("backward"):
        arrays["dout"] = empty(*arrays["out"].shape)
        extra |= fmha.attention_backward(**arrays, **options)._asdict()
    else:
        fmha.attention(**arrays, **options, num_splits=2 if spec.kind == "combine" else 1)
    return {name: array for name, array in (arrays | extra).items() if array is not None}


def arguments_of(launch, arrays):
    """An address is given by its array's name. Where things lie in the workspace is the runtime's choice."""
    names = {array.address: name for name, array in arrays.items()} | {0: "null"}
    found = {}
    for parameter in launch.kernel.parameters:
        raw = launch.parameters[parameter.name]
        if parameter.kind == "tensor_map":
            decoded = tensor_map.decode(raw)
            found[parameter.name] = [names[decoded.address], *decoded.dims, *decoded.strides, *decoded.box]
        elif not parameter.name.startswith(CHOICES):
            (value,) = struct.unpack(FORMATS[parameter.kind], raw)
            found[parameter.name] = names.get(value, "workspace") if parameter.kind == "pointer" else value
    return found
