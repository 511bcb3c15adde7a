"""The units of work of a backward pass, and the order in which blocks take them.

Blocks draw tickets from a counter. Tickets run through sections of a few heads, and within a section from the longest
tile to the shortest. A block only ever waits for earlier tickets, which running blocks hold, so it never waits in vain.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from cutlass import Boolean, Float32, Int32

from build_kernels.attention.backward.arguments import Order, Shape
from build_kernels.attention.backward.workspace import BASE, Entry, Ledger
from build_kernels.attention.changes import Custom
from build_kernels.attention.lists import Lists
from build_kernels.attention.masks import Window, tiles_in
from build_kernels.attention.sequences import Walk
from build_kernels.attention.tickets import in_sections
from build_kernels.device.arithmetic import divide, divide_up
from build_kernels.device.memory import Record, fetch_add, load
from build_kernels.device.outlet import Outlet
from build_kernels.device.pipeline import Cursor
from build_kernels.device.queue import Queue
from build_kernels.device.threads import WARP, across, any_lane, lane_index, uniform
from build_kernels.device.tracing import (
    Registers,
    Value,
    Variable,
    ceil_div,
    either,
    loop,
    maximum,
    minimum,
    repeat,
    when,
    where,
)


@dataclass(frozen=True)
class Geometry:
    """Which side is held, and the rows in a tile of each."""

    holds_keys: bool
    held: int
    passing: int

    def window(self, window: Window) -> Window:
        """What a held row meets of the passing side."""
        return replace(window, left=window.right, right=window.left) if self.holds_keys else window

    def origin(self, work: Work) -> Value:
        """The passing position at which the first chunk starts."""
        return work.diagonal - work.position if self.holds_keys else 0


@dataclass(frozen=True)
class Step:
    index: Int32
    position: Int32
    """Of the passing tile in its sequence."""
    head: Int32
    """Counted from the work's first."""
    is_last: Boolean

    def following(self, heads: Int32, tile: int) -> tuple[Int32, Int32]:
        """The next step's position and head."""
        wraps = self.head + 1 == heads
        return self.position - where(wraps, tile, 0), where(wraps, 0, self.head + 1)


@dataclass(frozen=True)
class Work(Record):
    """One held tile against the passing tiles that it meets, from the last to the first, each for `heads` heads."""

    rows: Int32
    """That get a gradient. At least one; zero ends the queue."""
    used: Int32
    """How many of them take part in attention."""
    count: Int32
    """Of steps. It may be zero."""
    heads: Int32
    start: Int32
    """The first step's position or, with lists, its index in them."""
    length: Int32
    """Of the passing side."""
    diagonal: Int32
    """Of the first held row."""
    position: Int32
    """Of the first held row in its sequence."""
    sequence: Int32
    held_head: Int32
    result_head: Int32
    held_row: Int32
    held_batch: Int32
    passing_head: Int32
    passing_row: Int32
    """Of the sequence's first."""
    passing_batch: Int32
    slot: Int32
    """Of the first query head's first tile."""
    head_slots: Int32
    blank: Float32
    """What its gradients start from."""

    def steps(self, tile: int, lists: Lists | None) -> Iterator[Step]:
        """A loop on the GPU."""
        count, heads = uniform(self.count), uniform(self.heads)
        if lists:
            for index in loop(0, count):
                yield Step(index, self.listed(index, tile, lists), Int32(0), index + 1 == count)
            return
        position, head = Variable(uniform(self.start)), Variable(0)
        for index in loop(0, count):
            yield (step := Step(index, position.value, head.value, index + 1 == count))
            position.value, head.value = step.following(heads, tile)

    def listed(self, index: Value, tile: int, lists: Lists) -> Int32:
        """A step's position. With lists, a piece of work has one head."""
        return uniform(lists.tile(self.start - index)) * tile


def each_work(queue: Queue) -> Iterator[Callable[[], Work]]:
    """A loop on the GPU over each piece of work. Reading it afresh wherever it is needed saves registers."""
    cursor = Cursor(queue.ring)
    with repeat(lambda: queue.take(cursor) > 0):
        yield partial(Work.read, cursor.latest.address)
        cursor.latest.free.arrive()


class Scheduler:
    def __init__(self, shape: Shape, order: Order, geometry: Geometry, custom: Custom) -> None:
        self._shape, self._order, self._geometry = shape, order, geometry
        self._ranged, self._lists = custom.has_ranges, custom.lists
        self._heads = shape.kv_heads * order.shares * order.query_cuts if geometry.holds_keys else shape.heads

    def fill(self, outlet: Outlet) -> Iterator[Callable[[], Work]]:
        """A loop on the GPU that puts work. The next ticket is drawn when the body is done."""
        batch, heads = self._shape.batch, self._heads
        side = batch.keys if self._geometry.holds_keys else batch.queries
        walk = Walk(batch.count, lambda number: self._tiles(batch[number]) * heads)
        ticket, number, head, tile = (Variable(0) for _ in range(4))

        def packed() -> None:
            number.value, end = walk.find(ticket.value)
            with when(number.value < batch.count):
                tiles = self._tiles(batch[number.value])
                head.value, tile.value = self._place(ticket.value - end + tiles * heads, heads, tiles)

        def dense() -> None:
            tiles, number.value = ceil_div(side.rows, self._geometry.held), batch.count
            with when(ticket.value < batch.batch * heads * tiles):
                overall, tile.value = self._place(ticket.value, batch.batch * heads, tiles)
                number.value, head.value = overall // heads, overall % heads

        def more() -> Boolean:
            with when(outlet.leads()):
                ticket.value = fetch_add(self._order.counter, 1)
            ticket.value = outlet.from_leader(ticket.value)
            either(side.cu_seqlens != 0, packed, dense)
            return number.value < batch.count

        with repeat(more):
            yield partial(Work.read, outlet.put(self._work(batch[number.value], head.value, tile.value)))
        outlet.close()

    def _rows(self, entry: Entry) -> Int32:
        return entry.key_rows if self._geometry.holds_keys else entry.query_rows

    def _tiles(self, entry: Entry) -> Int32:
        return ceil_div(self._rows(entry), self._geometry.held)

    def _place(self, ticket: Int32, heads: Int32, tiles: Int32) -> tuple[Int32, Int32]:
        """The head and the tile. With a causal mask, the first tile of keys is longest, and the last of queries."""
        head, tile = in_sections(ticket, heads, tiles, self._order.section_tiles)
        return head, tiles - 1 - tile if self._geometry.holds_keys else tile

    def _work(self, entry: Entry, head: Int32, tile: Int32) -> Work:
        shape, geometry, group = self._shape, self._geometry, self._shape.heads // self._shape.kv_heads
        if geometry.holds_keys:
            held, passing, heads = entry.keys, entry.queries, group // self._order.shares
            share, run = divide(head, self._order.query_cuts)
            held_head, passing_head = share // self._order.shares, share * heads
        else:
            held, passing, heads = entry.queries, entry.keys, Int32(1)
            share, held_head, passing_head = head, head, head // group
        position = tile * geometry.held
        slot, head_slots = shape.workspace.slots(shape.batch, entry, shape.heads)
        work = Work(
            rows=minimum(self._rows(entry) - position, geometry.held),
            used=minimum(held.length - position, geometry.held),
            count=0,
            heads=heads,
            start=0,
            length=passing.length,
            diagonal=position - entry.shift if geometry.holds_keys else position + entry.shift,
            position=position,
            sequence=entry.index,
            held_head=held_head,
            result_head=head,
            held_row=held.start + position,
            held_batch=held.batch,
            passing_head=passing_head,
            passing_row=passing.start,
            passing_batch=passing.batch,
            slot=slot + share * heads * head_slots,
            head_slots=head_slots,
            blank=shape.batch.blank(entry),
        )
        view = geometry.window(shape.window).of_any(work.diagonal, work.used, work.length, geometry.origin(work))
        first, end = tiles_in(view, work.used, geometry.passing)
        if geometry.holds_keys:
            each = divide_up(ceil_div(work.length, geometry.passing), self._order.query_cuts)
            first, end = maximum(first, run * each), minimum(end, (run + 1) * each)
        first, end = self._narrowed(work, first, end)
        if lists := self._lists:
            row = lists.row(entry.index, share, tile)
            listed, count = lists.between(row, first, end)
            blank = where(lists.is_bad(row), shape.batch.poison, work.blank)
            return replace(work, count=count, start=listed + count - 1, blank=blank)
        return replace(work, count=maximum(end - first, 0) * heads, start=(end - 1) * geometry.passing)

    def _narrowed(self, work: Work, first: Int32, end: Int32) -> tuple[Int32, Int32]:
        """Drops the passing tiles at both ends that, as the ledgers show, a mask or a variant's `key_range` hides."""
        tiles = Registers(2, Int32)
        tiles.assign([first, end])
        with when(self._ranged):
            tiles.assign(self._expected(work, first, end))
        return tiles[0], tiles[1]

    def _expected(self, work: Work, first: Int32, end: Int32) -> tuple[Int32, Int32]:
        workspace, geometry = self._shape.workspace, self._geometry
        lowest, highest = Variable(end), Variable(first)

        def include(wanted: Boolean, low: Int32, high: Int32) -> None:
            lowest.value = minimum(lowest.value, where(wanted, low, end))
            highest.value = maximum(highest.value, where(wanted, high, first))

        if geometry.holds_keys:
            for head in loop(0, work.heads):
                for tile in loop(first + lane_index(), end, WARP):
                    ledger = Ledger.read(workspace.ledger(work.slot + head * work.head_slots + tile))
                    include(ledger.expects(work.position // geometry.held), tile, tile + 1)
        else:
            last = (work.position + work.used - 1) // workspace.tile_q
            for tile in loop(work.position // workspace.tile_q + lane_index(), last + 1, WARP):
                ledger = Ledger.read(workspace.ledger(work.slot + tile))
                low, high = ledger.first * workspace.tile_k, (ledger.first + ledger.expected) * workspace.tile_k
                include(ledger.expected > 0, low // geometry.passing, ceil_div(high, geometry.passing))
        return maximum(across(WARP, minimum, lowest.value), first), minimum(across(WARP, maximum, highest.value), end)


class ExtremesScheduler(Scheduler):
    """For the pass that holds queries and adds up extreme rows' weights. Nearly always there are none."""

    def fill(self, outlet: Outlet) -> Iterator[Callable[[], Work]]:
        any_extreme = load(self._shape.workspace.extremes) != 0
        with when(any_extreme):
            yield from super().fill(outlet)
        with when(~any_extreme):
            outlet.close()

    def _narrowed(self, work: Work, first: Int32, end: Int32) -> tuple[Int32, Int32]:
        first, end = super()._narrowed(work, first, end)
        found = Variable(False)
        for row in loop(lane_index(), work.used, WARP):
            found.value |= load(self._shape.workspace.statistic(BASE, work.slot, work.position + row), Float32) != 0.0
        return first, where(any_lane(found.value), end, first)
