"""Work dealt by shares.

All tiles of keys are laid end to end and each team of blocks takes an equal share, cutting tiles of queries where it
must. The blocks of a team read the same keys at the same time, for different heads.
"""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Boolean, Int32

from build_kernels.attention.results import Cut
from build_kernels.attention.sequences import Sequence, Snapshot, Walk
from build_kernels.attention.units import START_COST, Keys, Units
from build_kernels.device.arithmetic import divide, divide_up
from build_kernels.device.threads import follow_previous_launch
from build_kernels.device.tracing import Variable, maximum, minimum, repeat, when, where

SPARE_SHARE = 24
"""A share may be one part in this many larger than need be. Memory is as busy with a few blocks idle."""

MOST_PARTED = 1 << 22
"""A total below this, times the number of teams, fits in 32 bits."""


@dataclass(frozen=True)
class Line:
    """Each `span` of the work is shared by so many `teams`. Every team pays for its first start alike."""

    span: Int32
    teams: Int32

    @classmethod
    def shared(cls, total: Int32, teams: Int32, units: Int32, least_share: Int32) -> Line:
        """If the units are equal, and few teams are then left idle, each team gets whole units or a part of one."""
        share = maximum(divide_up(maximum(total - START_COST, 0), teams), least_share)
        (mean, uneven), (each, idle) = divide(total, units), divide(teams, units)
        whole = divide_up(share, maximum(mean, 1)) * maximum(mean, 1)
        share = where(whole - share <= share // SPARE_SHARE, whole, share)
        in_parts = (uneven == 0) & (idle * SPARE_SHARE <= teams) & (mean >= each * least_share) & (total < MOST_PARTED)
        return cls(where(in_parts, mean, share), where(in_parts, each, 1))

    def start(self, team: Int32) -> Int32:
        return START_COST + divide(team * self.span, self.teams)[0]

    def team_at(self, position: Int32) -> Int32:
        return divide((position - START_COST + 1) * self.teams - 1, self.span)[0]


def by_guessed_shares(units: Units) -> None:
    """Works the first share out while the launch before is ending, and again if that changed a length."""
    stale = Variable(True)
    with repeat(lambda: stale.value):
        snapshot = Snapshot(units.arguments.sequences)
        by_shares(units, snapshot)
        stale.value = ~snapshot.holds()


def by_shares(units: Units, snapshot: Snapshot | None = None) -> None:
    """Block `b` has two places for partial rows: `b` to continue a cut unit, and `blocks + b` to begin one."""
    arguments, block, blocks = units.arguments, units.block, units.blocks
    team, sequences = arguments.order.team, snapshot or arguments.sequences
    (crews, _), (teams, _), (own_team, member) = (divide(x, team) for x in (arguments.packing.slabs, blocks, block))
    rows = units.shape.tile_q

    def is_current() -> Boolean:
        return snapshot.holds() if snapshot else Boolean(True)

    def all_keys(sequence: Sequence) -> Keys:
        return units.keys(sequence, 0, sequence.queries.length)

    def cost(index: Int32) -> Int32:
        sequence = sequences[index]
        return units.count(sequence) * crews * (START_COST + all_keys(sequence).tiles)

    walk = Walk(sequences.count, cost)
    total = walk.total()
    line = Line.shared(total, teams, arguments.sequences.batch * crews, arguments.order.least_share)
    position, limit = Variable(line.start(own_team)), minimum(line.start(own_team + 1), total)
    uncut = Variable(True)
    walk.skip_to(position.value)
    with repeat(lambda: position.value < limit):
        index, stop = walk.find(position.value)
        sequence = snapshot.shared(index) if snapshot else sequences[index]
        keys = all_keys(sequence)
        start = stop - units.count(sequence) * crews * (START_COST + keys.tiles)
        number, _ = divide(position.value - start, START_COST + keys.tiles)
        origin = start + number * (START_COST + keys.tiles) + START_COST
        begin, end = maximum(position.value - origin, 0), minimum(limit - origin, keys.tiles)
        tile, crew = divide(number, crews)
        unit = units.unit(sequence, crew * team + member, tile)
        slot = block + where(begin == 0, blocks, 0)
        units.look_ahead(unit, keys, begin)
        current = is_current()
        with when((begin < end) & current):
            units.put(unit, keys, begin, end, where(end - begin < keys.tiles, slot * rows, -1))
            with when((begin == 0) & (end < keys.tiles)):
                pieces = 1 + line.team_at(origin + keys.tiles - 1) - own_team
                units.record(block, unit.cut(pieces, slot * rows, (block + team) * rows))
                uncut.value = False
        position.value = where(current, origin + keys.tiles, limit)
    with when(uncut.value & is_current()):
        follow_previous_launch()
        units.record(block, Cut.unused())
