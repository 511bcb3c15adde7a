"""`torch.ops.fmha_aot.append_and_attend`: a step on a cache, as compilers and tensor subclasses see it.

It is one operator because a compiled graph would otherwise write the cache before attention could refuse the call.
"""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from fmha_runtime.torch.kv_cache.arguments import Append, Cache, count_sequences
from fmha_runtime.torch.kv_cache.step import append_and_attend

_OPTIONS = {
    **dict.fromkeys(("cu_seqlens_q", "alibi_slopes", "q_descale", "k_descale", "v_descale"), "Tensor?"),
    **dict.fromkeys(("max_seqlen_q", "num_splits"), "SymInt?"),
    **dict.fromkeys(("scale", "softcap"), "float?"),
    "causal": "bool?",
    "window": "SymInt[]?",
    "chunk": "SymInt?",
    "qv": "Tensor?",
}
_PARAMETERS = {
    "q": "Tensor",
    **{f"cache_{field.name}": "Tensor?" for field in fields(Cache)},
    **{f"new_{field.name}": "Tensor?" for field in fields(Append)},
    "cache_k": "Tensor(a!)",
    "cache_v": "Tensor(b!)",
    "new_interleaved": "bool",
    **_OPTIONS,
}
"""Each one's type in the schema."""

_SCHEMA = f"({', '.join(f'{kind} {name}' for name, kind in _PARAMETERS.items())}) -> (Tensor, Tensor)"
_CACHE_FIELDS = tuple(field.name for field in fields(Cache))
_APPEND_FIELDS = tuple(field.name for field in fields(Append))


def traced_step(q: Tensor, cache: Cache, new: Append, batch: int, options: dict[str, Any]) -> Any:
    """`append_and_attend`, through the operator."""
    cache = replace(cache, seqlens=cache.lengths(batch))
    given = {
        "q": q,
        **{f"cache_{name}": getattr(cache, name) for name in _CACHE_FIELDS},
        **{f"new_{name}": getattr(new, name) for name in _APPEND_FIELDS},
        **options,
    }
    for name in ("q_descale", "k_descale", "v_descale"):
        if isinstance(given.get(name), (int, float)):
            given[name] = q.new_full((), given[name], dtype=torch.float32)
    out, lse = _step(*[given.get(name) for name in _PARAMETERS])
    return (out, lse) if options.get("return_lse") else out


@torch.library.custom_op("fmha_aot::append_and_attend", mutates_args=("cache_k", "cache_v"), schema=_SCHEMA)
def _step(*values: Any) -> tuple[Tensor, Tensor]:
    given = dict(zip(_PARAMETERS, values, strict=True))
    cache = Cache(**{name: given[f"cache_{name}"] for name in _CACHE_FIELDS})
    new = Append(**{name: given[f"new_{name}"] for name in _APPEND_FIELDS})
    options = {name: given[name] for name in _OPTIONS if given[name] is not None}
    batch = count_sequences(given["q"], given["cu_seqlens_q"])
    out, lse = append_and_attend(given["q"], cache, new, batch, {**options, "return_lse": True})
    return out.contiguous(), lse


@_step.register_fake
def _shapes(*values: Any) -> tuple[Tensor, Tensor]:
    given = dict(zip(_PARAMETERS, values, strict=True))
    q = given["q"]
    *batch, tokens, heads, _ = q.shape
    dtype = torch.bfloat16 if q.element_size() == 1 else q.dtype
    out = q.new_empty((*batch, tokens, heads, given["cache_v"].shape[-1]), dtype=dtype)
    return out, q.new_empty((*batch, heads, tokens), dtype=torch.float32)
