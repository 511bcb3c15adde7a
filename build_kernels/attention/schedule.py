"""The scheduler: it decides what its block computes, by `tickets` or by `shares`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from build_kernels.attention.arguments import ForwardArguments
from build_kernels.attention.changes import Custom
from build_kernels.attention.picks import Picks
from build_kernels.attention.shares import by_guessed_shares, by_shares
from build_kernels.attention.tickets import Tickets
from build_kernels.attention.units import Shape, Units
from build_kernels.attention.work import Work
from build_kernels.device.outlet import Outlet
from build_kernels.device.threads import WARP, follow_previous_launch
from build_kernels.device.tracing import either, when

FOR_LONG_QUERIES = ("order.partial_tiles", "order.stretch_tiles")
"""A decode kernel does without these, where a forward kernel can take such calls. Back to back, a short decode takes a
fifth longer once its code and that of `combine` pass 128 KiB, even if most of it never runs."""


def schedule(
    arguments: ForwardArguments,
    shape: Shape,
    outlet: Outlet,
    custom: Custom,
    prefetch: Callable[[Work], None] | None = None,
    picks: Picks | None = None,
) -> None:
    """Puts all of the block's work, and closes the outlet.

    Given `prefetch`, it gets ahead of the launch before: it works its share out from lengths that it checks later, and
    prefetches for its first work. That takes more registers.
    """
    units = Units(arguments, shape, outlet, custom, prefetch, picks)
    order, sequences = arguments.order, arguments.sequences
    tables = sequences.queries.cu_seqlens | sequences.keys.cu_seqlens | sequences.q_offsets
    tables |= sequences.seqlens_q | sequences.seqlens_k
    guessed = (order.team != 0) & (sequences.count <= WARP) & bool(prefetch)
    records_cuts = (order.splits > 1) | (order.partial_tiles != 0)
    with when(((tables != 0) & ~guessed) | records_cuts | bool(custom or custom.lists)):
        follow_previous_launch()  # or else the first work can be made ready beforehand
    if shape.takes_shares:
        either(order.team == 0, Tickets(units).run, partial(by_guessed_shares if prefetch else by_shares, units))
    else:
        Tickets(units).run()
    outlet.close()
