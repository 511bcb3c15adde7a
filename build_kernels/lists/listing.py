"""A list of kernels to build, as artifacts/kernels.toml, a user's file or the command's flags give it."""

from __future__ import annotations

import itertools
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from build_kernels.limits import SLOWDOWNS
from build_kernels.lists import filters, spelling, variant_file
from build_kernels.lists.request import Request, padded, with_companions
from build_kernels.lists.spelling import RequestError, name_of
from build_kernels.variant import Variant
from fmha_runtime.packs.cards import DEFAULT_ARCH, TARGETS
from fmha_runtime.packs.convention import MLA_DIMS
from fmha_runtime.packs.manifest import Spec

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_KERNELS = 1000
MAX_FILE_BYTES = 2**20

Table = Mapping[str, Any]


@dataclass(frozen=True)
class Waiver:
    """An entry of `[[exceptions]]`: a slowdown that some kernels are allowed."""

    covers: filters.Filter
    finding: str


@dataclass(frozen=True)
class Listing:
    requests: tuple[Request, ...]
    waivers: tuple[Waiver, ...]
    notes: tuple[str, ...]
    """Where what is built is not quite what was asked for."""
    left_out: tuple[Request, ...] = ()
    """By `only`."""

    def excuses(self, spec: Spec, finding: str) -> bool:
        return any(waiver.finding == finding and waiver.covers(spec) for waiver in self.waivers)

    def only(self, patterns: Sequence[str]) -> Listing:
        """The kernels that any of the patterns matches, and their companions. Each pattern must match some."""
        chosen: set[Spec] = set()
        for pattern in patterns:
            matches = filters.parse(pattern)
            found = [request for request in self.requests if matches(request.spec)]
            if not found:
                example = name_of(self.requests[0].spec)
                raise RequestError(f"no kernel of the list matches {pattern!r:.80}; their names are like {example}")
            chosen |= {request.spec for request in with_companions(found)}
        return replace(
            self,
            requests=tuple(request for request in self.requests if request.spec in chosen),
            left_out=tuple(request for request in self.requests if request.spec not in chosen),
        )


def read(path: Path) -> Listing:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise RequestError(f"a list has at most {MAX_FILE_BYTES} bytes")
        return from_document(_parsed(data), path.parent)
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path}: {error}") from None


def _parsed(data: bytes) -> Table:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise RequestError(f"line {number} is not UTF-8 text; save the list as UTF-8") from None
    if "\0" in text:
        raise RequestError("the file has zero bytes in it, as UTF-16 has; save the list as UTF-8")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1]
        raise RequestError(f"this is not TOML: {error}: {line!r:.80}") from None


def from_document(document: Table, folder: Path = Path()) -> Listing:
    """The product of each `kernels` table's lists, and the companions of those kernels. Paths start at `folder`."""
    document = spelling.keyed(document, ["kernels", "exceptions"])
    tables = [spelling.keyed(table, [*spelling.FIELDS, "tuning"]) for table in _tables(document, "kernels")]
    if not tables:
        raise RequestError("the list needs a [[kernels]] table")
    count = sum(math.prod(map(len, _axes(table).values())) for table in tables)
    if count > MAX_KERNELS:
        raise RequestError(
            f"that is {count} kernels, and one build makes at most {MAX_KERNELS}. List fewer head dims: "
            "each runs on the next larger kernel"
        )
    variants = _variants(tables, folder)
    requests: dict[Spec, Request] = {}
    notes = []
    for table in tables:
        overrides = _overrides(table.get("tuning", {}))
        for wanted in _specs(table):
            spec = padded(wanted)
            if spec != wanted:
                notes.append(f"{name_of(wanted)} has no kernel of its own, and runs on {name_of(spec)}")
            request = replace(Request.checked(spec, overrides), variant=variants.get(spec.variant))
            if requests.setdefault(spec, request).tuning != request.tuning:
                raise RequestError(f"{name_of(spec)} is listed twice with different tunings; a pack holds one of each")
    waivers = tuple(map(_waiver, _tables(document, "exceptions")))
    return Listing(with_companions(requests.values()), waivers, tuple(notes))


def _tables(document: Table, name: str) -> list[Table]:
    found = document.get(name, [])
    tables = found if isinstance(found, list) else [found]
    if not all(isinstance(table, dict) for table in tables):
        raise RequestError(f"write each entry of {name} as a [[{name}]] table")
    return tables


def _overrides(table: object) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise RequestError(f"tuning is a table, such as {{ tile_k = 64 }}; got {table!r:.80}")
    return spelling.keyed(table, [spelling.key(name) for name in table])


def _axes(table: Table) -> dict[str, list[object]]:
    axes = {name: value if isinstance(value, list) else [value] for name, value in table.items() if name != "tuning"}
    for name in ("head_dim", *axes):
        if not axes.get(name):
            raise RequestError(f"{name} needs a value, or a list of one or more")
    return axes


def _specs(table: Table) -> Iterator[Spec]:
    axes = {name: [spelling.FIELDS[name](value) for value in values] for name, values in _axes(table).items()}
    for values in itertools.product(*axes.values()):
        fields = spelling.split_head_dims(dict(zip(axes, values, strict=True)))
        fields.setdefault("value_dim", fields["head_dim"])
        is_mla = (fields["head_dim"], fields["value_dim"]) == MLA_DIMS
        fields.setdefault("kind", "decode" if is_mla else "forward")
        arch, family = fields.get("arch", DEFAULT_ARCH), fields.pop("family", None)
        fields["arch"] = _in_family(arch, family, fields["kind"].startswith("backward") or fields.get("sparse", False))
        if fields["arch"] is None:
            raise RequestError(f"the {family} family has no kernels for {arch}")
        fields.setdefault("dtype", "bfloat16")
        fields.setdefault("kv_dtype", fields["dtype"])
        fields["biased"] = fields.get("biased") or fields.get("general", False)
        yield Spec(**fields)


def _in_family(arch: str, family: str | None, is_beyond_blackwell: bool) -> str | None:
    """The target that a family has for the same cards. A card's own is the default, if it has such a kernel."""
    target = TARGETS[arch]
    if family is None:
        return target.twin if target.family == "blackwell" and is_beyond_blackwell else arch
    return arch if family == target.family else target.twin if family == "ampere" else None


def _variants(tables: Sequence[Table], folder: Path) -> dict[str | None, Variant]:
    files = [str(file) for table in tables for file in _axes(table).get("variant", ())]
    found: dict[str | None, Variant] = {}
    for file in dict.fromkeys(files):
        new = variant_file.read(file, folder)
        if found.setdefault(new.name, new).digest != new.digest:
            raise RequestError(f"two different variants are called {new.name}; rename the file of one")
    return found


def _waiver(table: Table) -> Waiver:
    names = ["only", "finding", "measurement"]
    table = spelling.keyed(table, names)
    if not all(isinstance(table.get(name), str) and table[name].strip() for name in names):
        raise RequestError("an [[exceptions]] table needs the strings only, finding and measurement")
    if table["finding"] not in SLOWDOWNS:
        raise spelling.unknown("finding", table["finding"], SLOWDOWNS)
    return Waiver(filters.parse(table["only"]), table["finding"])
