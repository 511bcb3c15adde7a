"""Where in a cache each sequence of a call lies."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fmha_runtime.torch.kv_cache.arguments import Cache
from fmha_runtime.torch.kv_cache.layouts import packed_from, paged_from, take
from fmha_runtime.torch.kv_cache.screen import Screen
from fmha_runtime.torch.kv_cache.tokens import Tokens


class Places:
    """A cache whose indices are safe to use. `counts` are of each sequence's new keys, or None if there is no append.

    What only the kernels will use is left for them to judge. An append has to `screen_pages` too.
    """

    def __init__(self, cache: Cache, batch: int, counts: Tensor | int | None, screen: Screen) -> None:
        self.k, self.v, self.batch, self.room = cache.k, cache.v, batch, cache.room
        self.entries: Tensor | None = None
        """Those of a dense cache, unless they are the first `batch` in order."""
        self.table: Tensor | None = None
        """With a row for each sequence."""
        self._choose_entries(cache, screen)

        self.starts = self.ends = cache.lengths(batch)
        """Where each sequence's new keys start and end."""
        self.leftpad = cache.leftpad
        if counts is None and self.leftpad is None:
            return
        self._screen_lengths(0 if counts is None else counts, screen)
        if self.leftpad is not None:
            self._screen_leftpad(self.leftpad, screen)

    def _choose_entries(self, cache: Cache, screen: Screen) -> None:
        entries = cache.batch_idx
        if entries is not None:
            entries = screen.within("cache_batch_idx", entries, cache.entries - 1, "the cache's last entry")
        if not (self.k.shape[0] and cache.entries and self.room):  # no index would be safe
            self.k, self.v = (x.new_empty(self.batch, 0, *x.shape[2:]) for x in (self.k, self.v))
            self.room = 0
        elif cache.table is None:
            self.entries = entries
        else:
            self.table = _first(cache.table, self.batch) if entries is None else take(cache.table, entries)

    def _screen_lengths(self, counts: Tensor | int, screen: Screen) -> None:
        lengths, room = self.starts, self.room
        most = room if isinstance(counts, Tensor) else room - counts
        self.starts = screen.within("cache_seqlens", lengths, most, "for the cache to have room")
        self.ends = self.starts + counts
        if isinstance(counts, Tensor):
            screen.reject(
                self.ends > room,
                lambda i: f"cache_seqlens[{i}] is {int(lengths[i])}; need room for its new keys in {room} slots",
            )

    def _screen_leftpad(self, given: Tensor, screen: Screen) -> None:
        self.leftpad = given.clamp(min=0).minimum(self.starts)
        screen.reject(
            self.leftpad != given,
            lambda i: f"cache_leftpad[{i}] is {int(given[i])}; need 0 to {int(self.starts[i])}, its cache_seqlens",
        )

    def screen_pages(self, queries: Tokens, left: int, screen: Screen) -> None:
        """Those that are written or read. `left` is the window's side, before which pages may have been freed."""
        if (given := self.table) is None:
            return
        pages, page_size = self.k.shape[:2]
        self.table = given.clamp(0, pages - 1)
        first_slots = torch.arange(0, self.room, page_size, dtype=torch.int32, device=given.device)
        is_wrong = (self.table != given) & (first_slots < self.ends[:, None])
        if self.leftpad is not None:
            is_wrong &= first_slots + page_size > self.leftpad[:, None]
        if 0 <= left < self.room:
            earliest = (self.ends - (queries.counts + left)).minimum(self.starts)
            is_wrong &= first_slots + page_size > earliest[:, None]
        screen.reject(
            is_wrong.any(1),
            lambda i: f"the page table gives sequence {i} page {int(given[i][is_wrong[i]][0])}; the cache has {pages}",
        )

    def destinations(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Each new row's indices along the cache's first two axes. Those of a corrupt sequence are some in range."""
        slots = tokens.after(self.starts)
        if isinstance(tokens.counts, Tensor) or tokens.counts > self.room:
            slots = slots.clamp(0, self.room - 1)
        if self.entries is not None:
            return tokens.each(self.entries).long(), slots
        sequences = tokens.each(torch.arange(self.batch, device=slots.device))
        if self.table is None:
            return sequences, slots
        page_size = self.k.shape[1]
        return self.table[sequences, slots // page_size].long(), slots % page_size

    def arguments(self, screen: Screen, *, with_contents: bool = True) -> dict[str, Any]:
        """Those of `attention` that say where the keys and values are. A check of the call needs no contents."""
        k, v, leftpad = self.k, self.v, self.leftpad
        lengths = screen.marked(self.ends if leftpad is None else self.ends - leftpad)
        if self.table is not None and leftpad is not None:
            return paged_from(k, v, self.table, leftpad, lengths)
        if self.table is not None:
            return {"k": k, "v": v, "page_table": self.table, "seqlens_k": lengths}
        if self.entries is not None and leftpad is None and self.room > 0:
            return {"k": k, "v": v, "page_table": self.entries[:, None], "seqlens_k": lengths}
        if self.entries is not None:
            k, v = (take(x, self.entries) if with_contents else x.new_empty(self.batch, *x.shape[1:]) for x in (k, v))
        else:
            k, v = _first(k, self.batch), _first(v, self.batch)
        return {"k": k, "v": v, "seqlens_k": lengths} if leftpad is None else packed_from(k, v, leftpad, lengths)


def _first(tensor: Tensor, count: int) -> Tensor:
    """Spares the host a slice where it would change nothing."""
    return tensor if tensor.shape[0] == count else tensor[:count]
