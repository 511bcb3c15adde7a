"""Where a tile's keys lie in a paged cache. Each lane looks up the page of one copy."""

from __future__ import annotations

import math

from cutlass import Boolean, Int32

from build_kernels.attention.arguments import Cache
from build_kernels.attention.work import Work
from build_kernels.device.memory import element, load, store
from build_kernels.device.threads import WARP, any_lane, lane_index
from build_kernels.device.tracing import Variable, loop, when, where

NO_PAGE = -1
"""Out of bounds, so TMA gives zeros."""


def first_page(cache: Cache, work: Work, first_key: Int32, rows: int) -> Int32:
    return page_of(cache, work, first_key, where(cache.page_table == 0, rows, lane_index() * cache.copy_rows), rows)


def page_of(cache: Cache, work: Work, first_key: Int32, row: Int32, rows: int) -> Int32:
    return look_up(cache, work, first_key + row, is_used(cache, work, first_key, row, rows))


def look_up(cache: Cache, work: Work, key: Int32, is_wanted: Boolean) -> Int32:
    page = Variable(NO_PAGE)
    with when(is_wanted):
        pages = element(cache.page_table, work.sequence, cache.table_stride)
        page.value = load(element(pages, cache.page_size.quotient(key)))
    return page.value


def check_pages(cache: Cache, slot: Int32, work: Work, first_key: Int32, rows: int, page: Int32) -> None:
    """Marks the work as corrupt if a tile has a page outside the pool. `page` is the tile's `first_page`."""

    def is_wrong(row: Int32, page: Int32) -> Boolean:
        return is_used(cache, work, first_key, row, rows) & is_stray(cache, page)

    with when(cache.page_table != 0):
        mine, stride = lane_index() * cache.copy_rows, WARP * cache.copy_rows
        found = Variable(is_wrong(mine, page))
        for skipped in loop(stride, rows, stride):
            found.value |= is_wrong(mine + skipped, page_of(cache, work, first_key, mine + skipped, rows))
        mark_corrupt(slot, found.value)


def mark_corrupt(slot: Int32, is_corrupt: Boolean) -> None:
    """Marks the work in `slot` of the queue, if any lane says so. A tile's barrier must then order the mark."""
    store(Work.field_address(slot, "value_scale"), [math.nan], only_if=any_lane(is_corrupt))


def is_stray(cache: Cache, page: Int32) -> Boolean:
    """Outside the pool. Such a page reads as zeros."""
    return (page < 0) | (page >= cache.pages)


def is_used(cache: Cache, work: Work, first_key: Int32, row: Int32, rows: int) -> Boolean:
    """Whether the copy that starts at this row of a tile has any key that the work needs."""
    key = first_key + row
    return (row < rows) & (key < work.length) & (key >= work.diagonal - cache.reach)
