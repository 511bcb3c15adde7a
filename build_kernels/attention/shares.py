"""Work dealt by shares.

All tiles of keys are laid end to end and each team of blocks takes an equal share, cutting tiles of queries where it
must. The blocks of a team read the same keys at the same time, for different heads.
"""

from __future__ import annotations

from cutlass import Boolean, Int32

from build_kernels.attention.results import Cut
from build_kernels.attention.sequences import Sequence, Snapshot, Walk
from build_kernels.attention.units import START_COST, Keys, Units
from build_kernels.device.arithmetic import divide, divide_up
from build_kernels.device.threads import follow_previous_launch
from build_kernels.device.tracing import Variable, maximum, minimum, repeat, when, where

SPARE_SHARE = 24
"""A share may be one part in this many larger than need be. Memory is as busy with a few blocks idle."""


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
    share = maximum(divide_up(maximum(total - START_COST, 0), teams), arguments.order.least_share)
    mean = maximum(divide(total, arguments.sequences.batch * crews)[0], 1)
    even = divide_up(share, mean) * mean  # cuts nothing if all lengths are equal
    share = where(even - share <= share // SPARE_SHARE, even, share)
    position = Variable(START_COST + own_team * share)  # every team pays for its first start alike
    limit = minimum(position.value + share, total)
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
                units.record(
                    block, unit.cut(1 + divide_up(keys.tiles - end, share), slot * rows, (block + team) * rows)
                )
                uncut.value = False
        position.value = where(current, origin + keys.tiles, limit)
    with when(uncut.value & is_current()):
        follow_previous_launch()
        units.record(block, Cut.unused())
