"""Work dealt by tickets.

Each tile of queries has a ticket. Tickets run through sections of a few slabs, whose keys fit in L2, and within a
section from the longest tile to the shortest. Blocks draw them from `counter` or, if there is none, take them in waves,
back and forth. With `splits`, each tile is cut into that many pieces with a ticket each.

Tickets can also balance themselves. Every block adds up the launch's work from the lengths, and takes a fraction of its
share as the grain. A sequence is flat if all its tiles see about as many keys, as in a short chunk of a long prompt.
Flat sequences that are longer than the grain are cut to it, and come first; then those nearly as long; then the rest.

With fixed stretches of keys (see `joins`), a tile that is cut has a piece for each. A block that gets an uncut tile
takes its stretches one after another.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from cutlass import Boolean, Int32

from build_kernels.attention.results import Cut
from build_kernels.attention.sequences import Sequence, Walk
from build_kernels.attention.units import Keys, Unit, Units
from build_kernels.device.arithmetic import divide, divide_up
from build_kernels.device.memory import fetch_add
from build_kernels.device.tracing import Value, Variable, clamp, either, maximum, minimum, repeat, when, where

RANKS = 3
FLAT_RATIO = 2
"""The most by which a flat sequence's longest tile exceeds its shortest."""


def in_sections(ticket: Int32, slabs: Int32, tiles: Int32, section_tiles: Int32) -> tuple[Int32, Int32]:
    """A ticket's slab and tile. The odd section comes first, so that the last is whole and ends in many short tiles."""
    width = minimum(divide_up(section_tiles, tiles), slabs)
    missing = divide_up(slabs, width) * width - slabs
    first = maximum(divide(divide(ticket, tiles)[0] + missing, width)[0] * width - missing, 0)
    from_last, slab = divide(ticket - first * tiles, where(first == 0, width - missing, width))
    return first + slab, tiles - 1 - from_last


@dataclass(frozen=True)
class Pieces:
    """`count` runs of `size` tiles of keys. The first lacks `lead` tiles, and the last may lack some too."""

    size: Int32
    lead: Int32
    count: Int32


class Tickets:
    def __init__(self, units: Units) -> None:
        self._units, self._arguments = units, units.arguments
        self._order, self._sequences = units.arguments.order, units.arguments.sequences
        self._balances, self._grain = self._order.partial_tiles != 0, Variable(0)

    def run(self) -> None:
        units, order, sequences, slabs = self._units, self._order, self._sequences, self._arguments.packing.slabs
        with when(self._balances):
            self._grain.value = self._find_grain()
            with when(order.counter == 0):
                self._clear_cuts()
        places = sequences.count * where(self._balances, RANKS, 1)  # a sequence has one in each rank
        walk, wait_until_low = Walk(places, self._tickets_at), units.outlet.pacer()
        ticket, stretch = Variable(units.block), Variable(0)
        index, slab, tile, piece, splits, slot = (Variable(0) for _ in range(6))

        def walked() -> None:
            place, end = walk.find(ticket.value)
            index.value = where(place < places, self._rank_and_index(place)[1], sequences.count)
            with when(place < places):
                sequence = sequences[index.value]
                tiles, splits.value = units.count(sequence), self._cutting(sequence)[0]
                start = end - tiles * slabs * splits.value
                section_tiles = where(splits.value > order.splits, 1, order.section_tiles)  # a flat one's are alike
                part, tile.value = in_sections(ticket.value - start, slabs * splits.value, tiles, section_tiles)
                piece.value, slab.value = divide(part, slabs)
                slot.value = start + (slab.value * tiles + tile.value) * splits.value
                with when(self._balances & (end > order.partial_tiles)):
                    splits.value = 1  # there is no room, so the first piece is all

        def dense() -> None:
            tiles, parts = divide_up(sequences.queries.rows, units.tile_tokens), slabs * order.splits
            index.value, splits.value = sequences.count, order.splits
            with when(ticket.value < sequences.batch * parts * tiles):
                overall, tile.value = in_sections(ticket.value, sequences.batch * parts, tiles, order.section_tiles)
                index.value, part = divide(overall, parts)
                piece.value, slab.value = divide(part, slabs)

        def more() -> Boolean:
            for each in (slab, tile, piece, splits, slot):  # so that the last ticket's take no registers meanwhile
                each.value = 0
            either(((sequences.queries.cu_seqlens | sequences.seqlens_q) != 0) | self._balances, walked, dense)
            return index.value < sequences.count

        with repeat(more):
            unit = units.unit(sequences[index.value], slab.value, tile.value)
            queued, goes_on = self._put(unit, piece.value, splits.value, slot.value, ticket.value, stretch.value)
            stretch.value = where(goes_on, stretch.value + 1, 0)
            with when(order.counter != 0):
                wait_until_low(queued)  # a ticket drawn any sooner might be better taken by another block
                ticket.value = self._drawn(ticket.value, ~goes_on)
            with when((order.counter == 0) & ~goes_on):
                ticket.value = self._in_next_wave(ticket.value)

    def _drawn(self, held: Int32, is_wanted: Boolean) -> Int32:
        ticket = Variable(held)
        with when(is_wanted & self._units.outlet.leads()):
            ticket.value = self._units.blocks + fetch_add(self._order.counter, 1)
        return self._units.outlet.from_leader(ticket.value)

    def _in_next_wave(self, ticket: Int32) -> Int32:
        """Its mirror image."""
        return ticket + 2 * (self._units.blocks - divide(ticket, self._units.blocks)[1]) - 1

    def _clear_cuts(self) -> None:
        """With no counter a block knows its tickets, which spares the launch a memset."""
        ticket = Variable(self._units.block)
        with repeat(lambda: ticket.value < self._order.partial_tiles):
            self._units.record(ticket.value, Cut.unused())
            ticket.value = self._in_next_wave(ticket.value)

    def _find_grain(self) -> Int32:
        def cost(index: Int32) -> Int32:
            sequence, tiles = self._sequences[index], Variable(0)
            with when(self._units.takes(sequence)):
                tiles.value = self._units.count(sequence) * ((sum(self._extremes(sequence)) + 1) >> 1)
            return tiles.value

        order = self._order
        share = divide_up(Walk(self._sequences.count, cost).total() * self._arguments.packing.slabs, self._units.blocks)
        rounds = clamp(divide(share, order.good_piece)[0], 1, order.most_rounds)
        return maximum(divide_up(share, rounds), order.least_share)

    def _extremes(self, sequence: Sequence) -> tuple[Int32, Int32]:
        """The fewer and the more of the tiles of keys that a sequence's first and last tiles of queries see."""
        tokens = minimum(sequence.queries.length, self._units.tile_tokens)
        first, last = (self._units.keys(sequence, at, tokens).tiles for at in (0, sequence.queries.length - tokens))
        return minimum(first, last), maximum(first, last)

    def _cutting(self, sequence: Sequence) -> tuple[Int32, Int32]:
        """The pieces of each of a sequence's tiles, and its rank.

        A count of many is rounded down, so that the pieces of one long sequence fill whole waves.
        """
        splits, rank = Variable(self._order.splits), Variable(0)
        with when(self._balances):
            grain, (shortest, longest) = self._grain.value, self._extremes(sequence)
            is_flat = FLAT_RATIO * shortest >= longest
            pieces, _ = divide(longest + where(longest < 8 * grain, 3 * grain >> 2, 0), grain)
            splits.value = where(is_flat & (longest >= 2 * self._order.least_share), maximum(pieces, 1), 1)
            with when((splits.value > 1) & (self._order.stretch_tiles != 0)):
                splits.value = self._pieces(self._units.keys(sequence, 0, sequence.queries.length), 1).count
            rank.value = where(splits.value > 1, 0, where(is_flat & (4 * longest > grain), 1, 2))
        return splits.value, rank.value

    def _rank_and_index(self, place: Int32) -> tuple[Int32, Int32]:
        count = self._sequences.count
        rank = where(place < count, 0, where(place < 2 * count, 1, 2))
        return rank, place - rank * count

    def _tickets_at(self, place: Int32) -> Int32:
        rank, index = self._rank_and_index(place)
        sequence, tickets = self._sequences[index], Variable(0)
        with when(self._units.takes(sequence)):
            splits, own_rank = self._cutting(sequence)
            tickets.value = where(rank == own_rank, self._units.count(sequence) * splits, 0)
        return tickets.value * self._arguments.packing.slabs

    def _pieces(self, keys: Keys, splits: Value) -> Pieces:
        size, lead, count = Variable(keys.tiles), Variable(0), Variable(1)
        stretch_tiles = self._order.stretch_tiles
        with when((splits > 1) | (stretch_tiles != 0)):
            size.value = where(stretch_tiles != 0, stretch_tiles, divide_up(keys.tiles, splits))
            lead.value = where(stretch_tiles != 0, divide(keys.first // self._units.shape.tile_k, size.value)[1], 0)
            count.value = divide_up(lead.value + keys.tiles, size.value)
        return Pieces(size.value, lead.value, count.value)

    def _put(
        self, unit: Unit, piece: Int32, splits: Int32, slot: Int32, ticket: Int32, stretch: Int32
    ) -> tuple[Int32, Boolean]:
        """Queues a piece of a unit, if it has that one. Returns the tiles queued, and whether the ticket has more."""
        keys = self._units.keys_of(unit)
        pieces, index = self._pieces(keys, splits), piece + stretch
        exists = (index < pieces.count) & (piece < splits)
        goes_on = exists & (splits == 1) & (index + 1 < pieces.count)
        carry = self._order.first_carry + self._units.block * self._arguments.results.partials.piece_rows
        partial = Variable(where(goes_on, carry, -1))
        with when((splits > 1) & (pieces.count > 1)):
            queries, partials = unit.sequence.queries, self._arguments.results.partials
            token = queries.batch * self._sequences.queries.rows + queries.start + unit.position
            first = where(self._balances, slot * partials.piece_rows, token * partials.token_rows + unit.head)
            partial.value = first + piece * partials.piece_rows
            self._record_cut(unit, piece, pieces.count, first, ticket)
        start = index * pieces.size - pieces.lead
        begin, end = maximum(start, 0), minimum(start + pieces.size, keys.tiles)
        with when(exists):
            self._units.look_ahead(unit, keys, begin)
            self._units.put(unit, keys, begin, end, partial.value, carried=where(stretch > 0, carry, -1))
        return where(exists, end - begin, 0), goes_on

    def _record_cut(self, unit: Unit, piece: Int32, pieces: Int32, first: Int32, ticket: Int32) -> None:
        """Each piece's record has some of the unit's tokens, so that all are about as much work to combine."""
        partials, each = self._arguments.results.partials, divide_up(unit.tokens, pieces)
        own = replace(unit, position=unit.position + piece * each, tokens=minimum(unit.tokens - piece * each, each))
        first += piece * each * partials.token_rows
        with when(own.tokens > 0):
            self._units.record(ticket, own.cut(pieces, first, first + partials.piece_rows))
