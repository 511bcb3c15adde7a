"""The manifest: all that the build stage tells the runtime about a pack of cubins."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, TypeVar

from fmha_runtime.errors import PackError
from fmha_runtime.packs.convention import MLA_DIMS

FILE_NAME = "manifest.json"

FORMAT = 4
"""Version of the manifest's JSON. Each adds fields whose defaults describe the packs before it, so all are read."""

CONVENTION = 1
"""Never raised: a parameter's name has one meaning for ever, and a new meaning gets a new name."""

ParameterKind = Literal["tensor_map", "pointer", "int32", "int64", "float32"]
AXES = ("dim", "head", "row", "batch")
PARAMETER_BYTES = {"tensor_map": 128, "pointer": 8, "int32": 4, "int64": 8, "float32": 4}
MOST_AUX = 4
MOST_AUX_AXES = 4


@dataclass(frozen=True)
class Spec:
    """What a kernel is compiled for. Everything else about a call is a run-time value."""

    kind: str
    """`forward`, `decode`, `combine`, ...: names the kernel's source and its parameters."""
    arch: str
    dtype: str
    """Of the queries."""
    kv_dtype: str
    head_dim: int
    value_dim: int
    biased: bool = False
    """Scores are transformed before the softmax: softcap, ALiBi, or a scale that is not positive."""
    variant: str | None = None
    general: bool = False
    """Also takes a bias, a mask and dropout. Such a kernel is biased too."""
    sparse: bool = False
    """Takes lists of blocks, and no call without them."""

    @property
    def values_in_keys(self) -> bool:
        """MLA: the kernel takes its values from the first columns of its keys."""
        return self.head_dim == MLA_DIMS[0]


@dataclass(frozen=True)
class Parameter:
    """One kernel parameter. A tensor map also has `axes`, `box` and `swizzle`."""

    name: str
    kind: ParameterKind
    size: int
    axes: tuple[str, ...] = ()
    """Innermost first, from `dim`, `head`, `row` and `batch`."""
    box: tuple[int, ...] = ()
    """The most elements that one copy moves along each axis."""
    swizzle: int = 0
    """Bytes."""


@dataclass(frozen=True)
class Kernel:
    """One cubin and how to launch it."""

    spec: Spec
    symbol: str
    file: str
    size: int
    sha256: str
    threads: int
    cluster: int
    shared_bytes: int
    tile_q: int
    tile_k: int
    parameters: tuple[Parameter, ...]
    waits_for_predecessor: bool
    """The kernel relies on global memory only after `griddepcontrol.wait`, so it may overlap the launch before."""
    aux_dtypes: tuple[str, ...] = ()
    aux_ranks: tuple[int, ...] = ()
    """Of the arrays that its variant reads."""
    variant_digest: str = ""
    """Of what its variant computes. Kernels of one variant are used together only if these are equal."""
    group_rows: int = 0
    """In each group of a forward kernel's tile. With zero, they are those of the box of `q`."""
    blocks_per_sm: int = 1
    """That an SM has registers for."""

    def has(self, name: str) -> bool:
        """Whether it has a parameter of that name, or whose path ends so."""
        return any(f".{parameter.name}".endswith(f".{name}") for parameter in self.parameters)


def dumps(kernels: Iterable[Kernel]) -> str:
    """The manifest's text. Kernels share most parameters, so each is written once and then named by its position."""
    positions: dict[Parameter, int] = {}
    records = [
        {**asdict(kernel), "parameters": [positions.setdefault(p, len(positions)) for p in kernel.parameters]}
        for kernel in kernels
    ]
    tables = {"parameters": [_briefly(parameter) for parameter in positions], "kernels": records}
    parts = [f'"format": {FORMAT}', f'"convention": {CONVENTION}']
    parts += [f'"{name}": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]" for name, rows in tables.items()]
    return "{\n" + ",\n".join(parts) + "\n}\n"


def _briefly(parameter: Parameter) -> dict[str, Any]:
    """Without its defaults: a process's first call waits for the manifest to be read."""
    return {name: value for name, value in asdict(parameter).items() if value}


def loads(text: str | bytes) -> tuple[Kernel, ...]:
    """The kernels of a manifest. Anything but a whole, well-typed one of a known version is a PackError."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise PackError(f"the manifest is not JSON: {error}") from None
    _require(isinstance(document, dict), "the manifest is not a JSON object")
    for name, newest in (("format", FORMAT), ("convention", CONVENTION)):
        found = document.get(name)
        _require(type(found) is int and found > 0, f"the manifest's {name} is {found!r}; need a version's number")
        _require(found <= newest, f"the manifest's {name} is {found}; upgrade fmha-aot, which reads up to {newest}")
    _require(
        len(document) == 4 and all(isinstance(document.get(name), list) for name in ("parameters", "kernels")),
        "a manifest holds format, convention and the lists parameters and kernels, and nothing else",
    )
    parameters = [_parameter(record) for record in document["parameters"]]
    kernels = tuple(_kernel(record, parameters) for record in document["kernels"])
    _require(len({kernel.spec for kernel in kernels}) == len(kernels), "the manifest lists a specialization twice")
    return kernels


_Record = TypeVar("_Record", Spec, Parameter, Kernel)
_PLAIN_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)
_HASH = re.compile(r"[0-9a-f]{64}")
_FITS: dict[str, Callable[[Any], bool]] = {
    "str": lambda value: type(value) is str,
    "str | None": lambda value: value is None or type(value) is str,
    "bool": lambda value: type(value) is bool,
    "int": lambda value: type(value) is int and 0 <= value < 2**31,
    "ParameterKind": lambda value: type(value) is str and value in PARAMETER_BYTES,
    "Spec": lambda value: type(value) is Spec,
    "tuple[str, ...]": lambda value: type(value) is tuple and all(type(item) is str for item in value),
    "tuple[int, ...]": lambda value: type(value) is tuple and all(type(item) is int for item in value),
    "tuple[Parameter, ...]": lambda value: type(value) is tuple,
}
_CHECKS = {kind: {field.name: _FITS[str(field.type)] for field in fields(kind)} for kind in (Spec, Parameter, Kernel)}


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise PackError(complaint)


def _record(kind: type[_Record], record: Any, **parsed: Any) -> _Record:
    """A JSON object as one of the dataclasses, whose annotations say what each field may hold."""
    _require(isinstance(record, dict), f"a {kind.__name__} in the manifest is not a JSON object")
    values: dict[str, Any] = {name: tuple(value) if type(value) is list else value for name, value in record.items()}
    values |= parsed
    checks = _CHECKS[kind]
    for name, value in values.items():
        if name not in checks or not checks[name](value):
            raise PackError(f"a {kind.__name__} in the manifest cannot have {name} = {value!r:.80}")
    try:
        return kind(**values)
    except TypeError:
        raise PackError(f"a {kind.__name__} in the manifest lacks {sorted(checks.keys() - values)}") from None


def _parameter(record: Any) -> Parameter:
    parameter = _record(Parameter, record)
    axes, box = parameter.axes, parameter.box
    sound = parameter.size == PARAMETER_BYTES[parameter.kind]
    if parameter.kind == "tensor_map":
        sound &= axes[:1] == ("dim",) and len(set(axes).intersection(AXES)) == len(axes) == len(box)
        sound &= all(1 <= extent <= 256 for extent in box) and parameter.swizzle in (0, 32, 64, 128)
    if not sound:
        raise PackError(f"the manifest has an impossible {parameter}")
    return parameter


def _kernel(record: Any, table: list[Parameter]) -> Kernel:
    _require(isinstance(record, dict), "a Kernel in the manifest is not a JSON object")
    positions = record.get("parameters")
    _require(
        type(positions) is list
        and set(map(type, positions)) == {int}
        and min(positions) >= 0
        and max(positions) < len(table),
        "a Kernel's parameters must be positions in the manifest's list of parameters",
    )
    parameters = tuple(map(table.__getitem__, positions))
    kernel = _record(Kernel, record, spec=_record(Spec, record.get("spec")), parameters=parameters)
    _require(_PLAIN_NAME.fullmatch(kernel.file), f"{kernel.file!r} is not the name of a file in the pack's own folder")
    _require(_PLAIN_NAME.fullmatch(kernel.symbol), f"{kernel.symbol!r} is not a kernel's symbol")
    _require(_HASH.fullmatch(kernel.sha256), f"{kernel.symbol} has no SHA-256")
    _require(kernel.threads and kernel.cluster and kernel.blocks_per_sm, f"{kernel.symbol} has no threads")
    _require(len(kernel.aux_dtypes) == len(kernel.aux_ranks), f"{kernel.symbol} needs a dtype and a rank for each aux")
    return kernel
