"""Turns what people write for a specialization's fields into the manifest's values, and names kernels."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import PurePath
from typing import Any

from build_kernels import tuning
from fmha_runtime.errors import ArgumentError, FmhaError
from fmha_runtime.packs import names
from fmha_runtime.packs.cards import FAMILIES
from fmha_runtime.packs.manifest import Spec


class RequestError(FmhaError, ValueError):
    """What was asked for cannot be built. Nothing was compiled."""


_DTYPES = {
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float8_e4m3fn": ("fp8", "f8", "e4m3", "fp8e4m3", "float8", "float8e4m3", "e4m3fn", "fp8e4m3fn"),
    "float32": ("fp32", "f32", "float"),
}
_KINDS = {"fwd": "forward", "prefill": "forward", "bwd": "backward"}
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def unknown(what: str, value: object, choices: Iterable[str]) -> RequestError:
    """A refusal that offers the nearest choice."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(value).lower()[:80], choices, n=1, cutoff=0.5)
    guess = f" Did you mean {nearest[0]}?" if nearest else ""
    return RequestError(f"unknown {what} {value!r:.80}.{guess} The choices: {', '.join(choices) or 'none'}")


def key(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def keyed(table: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The table under its keys' own spellings."""
    found = {key(name): value for name, value in table.items()}
    for name in found:
        if name not in known:
            raise unknown("key", name, known)
    if len(found) < len(table):
        raise RequestError(f"a key is given twice among {', '.join(table)}")
    return found


def pairs(text: str) -> dict[str, str]:
    """`a=1,b=true,c=x` as a table."""
    table = {}
    for item in text.split(","):
        name, equals, value = map(str.strip, item.partition("="))
        if not equals or name in table:
            raise RequestError(f"expected key=value pairs between commas, each key once; got {text!r:.80}")
        table[name] = value
    return table


def name_of(spec: Spec) -> str:
    """What a kernel is called in messages, filters and file names: `forward-sm_90a-bf16-d192v128-biased`."""
    of_queries, of_keys = (_DTYPES.get(name, (name,))[0] for name in (spec.dtype, spec.kv_dtype))
    dtypes = of_queries if of_keys == of_queries else f"{of_queries}-kv{of_keys}"
    dims = f"d{spec.head_dim}" if spec.value_dim == spec.head_dim else f"d{spec.head_dim}v{spec.value_dim}"
    suffix = ("-general" if spec.general else "-biased" * spec.biased) + "-sparse" * spec.sparse
    suffix += f"+{spec.variant}" if spec.variant else ""
    return f"{spec.kind}-{spec.arch}-{dtypes}-{dims}{suffix}"


def dtype(value: object) -> str:
    plain = re.sub(r"^(torch|jnp|np|numpy)\.", "", str(value).strip().lower())
    letters = re.sub(r"[\s._-]", "", plain)
    for name, others in _DTYPES.items():
        if letters in (name.replace("_", ""), *others):
            return name
    raise unknown("dtype", value, _DTYPES)


def arch(value: object) -> str:
    try:
        return names.arch_named(str(value))
    except ArgumentError as error:
        raise RequestError(str(error)) from None


def family(value: object) -> str:
    if key(str(value)) not in FAMILIES:
        raise unknown("family", value, FAMILIES)
    return key(str(value))


def kind(value: object) -> str:
    written = key(str(value))
    name = _KINDS.get(written, written)
    if name not in tuning.KINDS:
        raise unknown("kind", value, tuning.KINDS)
    return name


def dimension(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(value).strip()):
        raise RequestError(f"a head dim is a whole number such as 128, or a pair such as 192/128; got {value!r:.80}")
    return int(str(value))


def head_dims(value: object) -> tuple[int, int | None]:
    """`192/128` gives the values' head dim too."""
    of_keys, slash, of_values = str(value).partition("/")
    return dimension(of_keys), dimension(of_values) if slash else None


def split_head_dims(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Shares what `head_dims` gave between Spec's two fields."""
    split = dict(fields)
    if "head_dim" in fields:
        head_dim, value_dim = fields["head_dim"]
        split["head_dim"] = head_dim
        if value_dim is not None and split.setdefault("value_dim", value_dim) != value_dim:
            raise RequestError(f"head_dim {head_dim}/{value_dim} contradicts value_dim {fields['value_dim']}")
    return split


def truth(name: str, value: object) -> bool:
    if key(str(value)) not in _TRUTHS:
        raise RequestError(f"{name} is true or false; got {value!r:.80}")
    return _TRUTHS[key(str(value))]


def variant(value: object) -> str:
    """The name that a variant's file gives it."""
    return PurePath(str(value)).name.removesuffix(".py")


def knob(name: str, value: object, default: object) -> object:
    """A tuning key's value, of its default's type."""
    text = key(str(value))
    if isinstance(default, bool):
        if text in _TRUTHS:
            return _TRUTHS[text]
    elif isinstance(default, int):
        if re.fullmatch(r"-?[0-9]{1,99}", str(value).strip()):
            return int(str(value))
    elif isinstance(value, str):
        return text
    raise RequestError(f"{name} takes a value such as {name}={str(default).lower()}; got {value!r:.80}")


FIELDS: dict[str, Callable[[object], Any]] = {
    "kind": kind,
    "arch": arch,
    "family": family,
    "dtype": dtype,
    "kv_dtype": dtype,
    "head_dim": head_dims,
    "value_dim": dimension,
    "biased": partial(truth, "biased"),
    "general": partial(truth, "general"),
    "sparse": partial(truth, "sparse"),
    "variant": variant,
}
"""How each of Spec's fields is read, and the family, which decides among a card's architectures."""
