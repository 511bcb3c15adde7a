"""One kernel to build, checked against the tuning table before anything is compiled."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from build_kernels import tuning
from build_kernels.lists import spelling
from build_kernels.lists.spelling import RequestError, name_of
from build_kernels.variant import Variant
from fmha_runtime.packs.catalog import build_line
from fmha_runtime.packs.convention import MLA_DIMS
from fmha_runtime.packs.manifest import Spec

_DIMS = range(8, 1025, 8)
_KNOB_VALUES = range(1, 513)
_FORWARD_KINDS = ("forward", "decode")


@dataclass(frozen=True)
class Request:
    spec: Spec
    overrides: Mapping[str, Any]
    tuning: Any
    """What `tuning_for` makes of the two."""
    variant: Variant | None = None

    @classmethod
    def checked(cls, spec: Spec, written: Mapping[str, Any]) -> Request:
        """Raises RequestError with the reason and the nearest request that works."""
        try:
            defaults = asdict(tuning.tuning_for(spec, {}))
        except ValueError as error:
            nearest = next((build_line(other) for other in _neighbours(spec) if _works(other, {})), None)
            advice = f"\nThe nearest that works: {nearest}" if nearest else ""
            raise RequestError(f"cannot build {name_of(spec)}: {error}{advice}") from None
        overrides = {}
        for knob, value in written.items():
            if knob not in defaults:
                raise spelling.unknown(f"tuning key of {spec.kind}", knob, defaults)
            overrides[knob] = spelling.knob(knob, value, defaults[knob])
        try:
            return cls(spec, overrides, tuning.tuning_for(spec, overrides))
        except ValueError as error:
            nearest = show(next(other for other in _retunings(overrides, defaults) if _works(spec, other)))
            complaint = f"cannot build {name_of(spec)} with {show(overrides)}: {error}"
            raise RequestError(f"{complaint}\nThe nearest tuning that works: {nearest}") from None


def with_companions(requests: Collection[Request]) -> tuple[Request, ...]:
    """The requests, and then with default tunings those other kernels that their calls launch."""
    found = {request.spec: request for request in requests}
    for request in requests:
        for spec in tuning.KINDS[request.spec.kind].sources[request.spec.arch].companions(request.spec):
            if spec not in found:
                found[spec] = replace(Request.checked(spec, {}), variant=request.variant if spec.variant else None)
    return tuple(found.values())


def padded(spec: Spec) -> Spec:
    """The kernel for a call's head dims. Any multiple of 8 can be called, and kernels come in coarser steps."""
    if any(dim not in _DIMS for dim in (spec.head_dim, spec.value_dim)):
        return spec
    paddings = sorted(itertools.product(range(0, 64, 8), repeat=2), key=sum)
    larger = (replace(spec, head_dim=spec.head_dim + a, value_dim=spec.value_dim + b) for a, b in paddings)
    return next((other for other in larger if _works(other, {})), spec)


def show(knobs: Mapping[str, Any]) -> str:
    """As `--tuning` takes them."""
    return ",".join(f"{knob}={value}".lower() for knob, value in knobs.items())


def _works(spec: Spec, overrides: Mapping[str, Any]) -> bool:
    try:
        tuning.tuning_for(spec, overrides)
    except ValueError:
        return False
    return True


def _neighbours(spec: Spec) -> Iterator[Spec]:
    """The other kind that serves the same calls; head dims, preferring larger ones, which can run the call; dtypes.

    Never another architecture, whose kernels would not run on the card.
    """

    def around(wanted: int) -> list[int]:
        return sorted(_DIMS, key=lambda dim: (dim < wanted, abs(dim - wanted)))

    if spec.kind in _FORWARD_KINDS:
        yield from (replace(spec, kind=kind) for kind in _FORWARD_KINDS)
        mla_head_dim, mla_value_dim = MLA_DIMS
        if spec.head_dim == mla_head_dim:
            yield replace(spec, kind="decode", value_dim=mla_value_dim)
            yield replace(spec, kind="decode", value_dim=mla_value_dim, dtype="bfloat16", kv_dtype="bfloat16")
    if spec.head_dim != spec.value_dim:
        yield replace(spec, head_dim=around(spec.head_dim)[0], value_dim=around(spec.value_dim)[0])
        yield from (replace(spec, head_dim=dim) for dim in around(spec.head_dim))
        yield from (replace(spec, value_dim=dim) for dim in around(spec.value_dim))
    yield from (replace(spec, head_dim=dim, value_dim=dim) for dim in around(spec.head_dim))
    yield from (replace(spec, dtype=dtype, kv_dtype=dtype) for dtype in (spec.dtype, "bfloat16"))
    yield replace(spec, biased=False, general=False, sparse=False)
    yield Spec(spec.kind, spec.arch, dtype="bfloat16", kv_dtype="bfloat16", head_dim=128, value_dim=128)


def _retunings(overrides: Mapping[str, Any], defaults: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """One override changed, by the smallest ratio first; then ever more of them put back to their defaults."""
    numbers = {knob: min(max(value, 1), 2**31) for knob, value in overrides.items() if type(value) is int}
    changes = [(max(new / old, old / new), knob, new) for knob, old in numbers.items() for new in _KNOB_VALUES]
    yield from ({**overrides, knob: new} for _, knob, new in sorted(changes))
    for count in range(1, len(overrides) + 1):
        for knobs in itertools.combinations(overrides, count):
            yield {**overrides, **{knob: defaults[knob] for knob in knobs}}
