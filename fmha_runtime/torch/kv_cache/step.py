"""One step on a cache: screen, rotate, validate, write, attend. Nothing that can refuse the call follows the write."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fmha_runtime.api import forward
from fmha_runtime.torch.kv_cache.arguments import Append, Cache
from fmha_runtime.torch.kv_cache.places import Places
from fmha_runtime.torch.kv_cache.rotary import Rotary
from fmha_runtime.torch.kv_cache.screen import Screen
from fmha_runtime.torch.kv_cache.tokens import Tokens, tokens_of
from fmha_runtime.torch.kv_cache.write import write
from fmha_runtime.torch.lenient import adapted, trimmed


def append_and_attend(q: Tensor, cache: Cache, new: Append, batch: int, options: dict[str, Any]) -> Any:
    """For real tensors that have passed `new.check`, with new keys and at least one sequence."""
    screen = Screen(q)
    queries = tokens_of(q, "cu_seqlens_q", options.get("cu_seqlens_q"), screen)
    keys = tokens_of(new.k, "cu_seqlens_k_new", new.cu_seqlens, screen)
    places = Places(cache, batch, keys.counts, screen)
    left, _ = options.get("window", (-1, -1))
    places.screen_pages(queries, left, screen)
    k, v = keys.grid, keys.as_grid(new.v)
    if new.cos is not None:
        q_grid, k = _rotated(new, places, queries, keys, screen, options)
        q = q_grid.view(q.shape)

    arguments = adapted(q, **places.arguments(screen, with_contents=False), **options)
    _validate(arguments)
    write(places, keys, k, v, screen.is_corrupt)
    if not all(_share_memory(arguments[name], given) for name, given in (("k", cache.k), ("v", cache.v))):
        arguments = adapted(q, **places.arguments(screen), **options)  # copies have to be made after the write
    return trimmed(forward.attention(**arguments), cache.v.shape[-1])


def _rotated(
    new: Append, places: Places, queries: Tokens, keys: Tokens, screen: Screen, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    is_masked = options.get("causal", False) or "window" in options or "chunk" in options
    rotary = Rotary(cos=new.cos, sin=new.sin, interleaved=new.interleaved, queries_advance=is_masked)
    if new.rotary_seqlens is not None:
        rotary.screen("rotary_seqlens", new.rotary_seqlens, queries, keys, screen)
        return rotary.apply(new.rotary_seqlens, queries, keys)
    if not rotary.covers(places.room, queries, keys):
        rotary.screen("cache_seqlens", places.starts, queries, keys, screen)
    return rotary.apply(places.starts, queries, keys)


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return bool(a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr())


def _validate(arguments: dict[str, Any]) -> None:
    if forward.why_not(**arguments):
        forward.attention(**arguments)  # raises the error, with its own type
