"""Keys or values fetched in TMA's boxes: one for each panel of a tile, or of each page in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cutlass import Int32

from build_kernels.attention.arguments import Cache, ForwardArguments
from build_kernels.attention.work import Work
from build_kernels.device.memory import racing
from build_kernels.device.pipeline import Barrier, Cursor, Signal
from build_kernels.device.shared import Tile
from build_kernels.device.threads import WARP, elected, from_lane, lane_index
from build_kernels.device.tma import TensorMap
from build_kernels.device.tracing import Registers, Value, Variable, either, loop, maximum, minimum, when
from build_kernels.feeds.junk import Clearer
from build_kernels.feeds.pages import check_pages, first_page, page_of

LEAST_PREFETCHED_ROWS = 16
"""Prefetching smaller pages would hold up the work."""


@dataclass(frozen=True)
class BoxedArguments(ForwardArguments):
    q: TensorMap
    k: TensorMap
    v: TensorMap


class Boxes:
    """Given a barrier on which it can be `delivered` a tile, it clears that tile's junk."""

    lookups, is_frugal = 1, False

    def __init__(
        self, tile: Tile, source: TensorMap, cache: Cache, delivered: Signal | None, *, checks: bool, prefetches: bool
    ) -> None:
        self._tile, self._cache, self._checks, self._prefetches = tile, cache, checks, prefetches
        self._clearer = Clearer(delivered) if delivered else None
        self._source = replace(source, policy=cache.policy)
        source.warm()

    def look_up(self, work: Work, first_key: Int32) -> list[Int32]:
        return [first_page(self._cache, work, first_key, self._tile.rows)]

    def fetch(self, cursor: Cursor, slot: Int32, work: Work, first_key: Int32, pages: Sequence[Int32]) -> None:
        tile, cache, clearer, (page,) = self._tile, self._cache, self._clearer, pages
        if self._checks:
            check_pages(cache, slot, work, first_key, tile.rows, page)
        if self._prefetches:
            with when(cache.read_once == 0):  # where memory is the limit, it only slows that down
                _prefetch([(self._source, tile)], cache, work, first_key, page)
        stage = cursor.next_free()
        ragged = (work.length - first_key < tile.rows) & (cache.has_junk != 0)
        barrier = clearer.barrier(stage, ragged) if clearer else stage.full
        fetch(tile.at(stage.address), self._source, cache, work, first_key, barrier, page)
        if clearer:
            with when(ragged):
                clearer.pass_on(stage, tile, maximum(work.length - first_key, 0))


def fetch(
    tile: Tile, source: TensorMap, cache: Cache, work: Work, first_key: Int32, barrier: Barrier, page: Value = None
) -> None:
    """`page` is this lane's first, if it has been looked up."""
    barrier.expect(tile.bytes)
    _each_box(cache, work, first_key, tile.rows, lambda place, row: source.load(tile, place, barrier, row), page)


def prefetch(sources: Sequence[tuple[TensorMap, Tile]], cache: Cache, work: Work) -> None:
    """Brings the work's first tile from each source into L2. That is coherent, so the launch before may still write."""
    with racing():
        _prefetch(sources, cache, work, work.first_key)


def _prefetch(
    sources: Sequence[tuple[TensorMap, Tile]], cache: Cache, work: Work, first_key: Int32, page: Value = None
) -> None:
    def copy(place: Any, _row: Value) -> None:
        for source, tile in sources:
            source.prefetch(tile, place)

    with when((cache.page_table == 0) | (cache.copy_rows >= LEAST_PREFETCHED_ROWS)):
        _each_box(cache, work, first_key, sources[0][1].rows, copy, page)


def _each_box(
    cache: Cache, work: Work, first_key: Int32, rows: int, copy: Callable[[Any, Value], None], page: Value = None
) -> None:
    """One lane calls `copy` with each box's place in the cache and its row in the tile."""

    def contiguous() -> None:
        with when(elected()):
            copy((work.kv_head, work.k_row + first_key, work.k_batch), 0)

    def paged() -> None:
        mine = Variable(first_page(cache, work, first_key, rows) if page is None else page)
        for first in loop(0, rows, WARP * cache.copy_rows):
            own_row = first + lane_index() * cache.copy_rows
            with when(first > 0, rare=True):
                mine.value = page_of(cache, work, first_key, own_row, rows)
            own_place = cache.page_size.remainder(first_key + own_row), mine.value
            place, lane = Registers(2, Int32), Variable(0)
            place.assign(from_lane(word, 0) for word in own_place)
            for row in loop(first, minimum(first + WARP * cache.copy_rows, rows), cache.copy_rows):
                now, lane.value = list(place), lane.value + 1
                place.assign(from_lane(word, lane.value) for word in own_place)  # arrives during the copy
                with when(elected()):
                    copy((work.kv_head, *now), row)

    either(cache.page_table == 0, contiguous, paged)
