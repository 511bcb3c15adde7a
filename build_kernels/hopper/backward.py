"""The backward pass on Hopper: a persistent kernel that holds 128 keys while queries pass, or the other way round.

Warps          0 schedules and loads. 1 and 2 send parts of dQ to their sums, and 3 finishes sums that are complete.
               Two warpgroups compute 64 held rows each.
Pipelines      work    loader -> senders, groups      K, V, Q, dO    loader -> groups
               dS      groups -> groups               dQ             one group -> its sender
               P       one group -> the other, if each has a gradient of its own
Shared memory  those rings, and the statistics of passing queries. dK and dV go from registers to memory.

Wide heads leave registers for fewer gradients. dQ then takes a further pass, with queries held. dV takes a warpgroup of
its own (see `backward_relay`) or else a pass too. Past a head dim of 256, both groups hold the same 64 rows, and each
has half the columns of their gradient. With a variant or a bias, a pass that gives no gradient comes first, and adds up
the weights of rows whose LSE is extreme.
"""

from __future__ import annotations

from dataclasses import make_dataclass
from typing import Any

from cutlass import Int32

from build_kernels.attention.backward.arguments import PassArguments
from build_kernels.attention.backward.schedule import ExtremesScheduler, Geometry, Scheduler, Work
from build_kernels.attention.bias import Staging
from build_kernels.attention.changes import Custom
from build_kernels.device.memory import Array
from build_kernels.device.pipeline import Ring
from build_kernels.device.queue import Queue
from build_kernels.device.relay import Relay
from build_kernels.device.roles import Role, run_roles
from build_kernels.device.shared import SharedMemory, Tile
from build_kernels.device.threads import WARPGROUP, follow_previous_launch
from build_kernels.device.tma import TensorMap
from build_kernels.device.tracing import either, when
from build_kernels.hopper.backward_group import GROUPS, Group, NormingGroup, SummingGroup
from build_kernels.hopper.backward_loader import Feed, Loader, Statistics
from build_kernels.hopper.backward_relay import Follower, Leader
from build_kernels.hopper.backward_sender import Sender
from build_kernels.hopper.backward_sums import PART_BYTES, PARTS, Finisher
from build_kernels.hopper.backward_tuning import BackwardTuning, gradients, held_rows, holds_keys, is_relayed
from build_kernels.limits import statistic_planes
from build_kernels.small.prepare import sum_sink_terms
from fmha_runtime.packs.manifest import Spec

WARPS = 4 * GROUPS
KEYS, QUERIES = ("k", "v"), ("q", "dout")
"""The two arrays of each side."""


class Kernel:
    threads, cluster = WARPGROUP * (1 + GROUPS), 1

    def __init__(self, spec: Spec, tuning: BackwardTuning) -> None:
        self.spec, self.tuning, gives = spec, tuning, gradients(spec)
        fields = [(name, TensorMap) for name in (*KEYS, *QUERIES)] + [(name, Array) for name in gives]
        self.Arguments = make_dataclass("Arguments", fields, bases=(PassArguments,), frozen=True)
        self.geometry = geometry = Geometry(holds_keys(spec), held_rows(spec), tuning.tile)
        if geometry.holds_keys:
            sides, self.tile_k, self.tile_q = (KEYS, QUERIES), geometry.held, geometry.passing
        else:
            sides, self.tile_q, self.tile_k = (QUERIES, KEYS), geometry.held, geometry.passing
        self.first, self.second = (f"d{name}" if f"d{name}" in gives else None for name in sides[0])
        """The gradients that are given of the two held arrays. Only the first needs dP."""
        self.sums_dq = "dq" in gives and geometry.holds_keys
        self.memory = memory = SharedMemory()
        self.relay = Relay(memory, [geometry.passing // 2]) if is_relayed(spec) else None

        def feeds(names: tuple[str, ...], rows: int, stages: tuple[int, int]) -> list[Feed]:
            tiles = (Tile(rows, columns, spec.dtype) for columns in (spec.head_dim, spec.value_dim))
            readers = WARPS // GROUPS if self.relay and names == KEYS else WARPS
            return [Feed(memory, *feed, readers=readers) for feed in zip(names, tiles, stages, strict=True)]

        self.queue = Queue(memory, readers=WARPS + PARTS * self.sums_dq, record=Work)
        held = feeds(sides[0], geometry.held, (tuning.held_stages, int(bool(self.first))))
        self.held = held if self.first else held[:1]
        passing = feeds(sides[1], geometry.passing, (tuning.first_stages, tuning.second_stages if gives else 0))
        self.passing = passing if gives else passing[:1]
        self.tiles = {feed.name: feed.tile for feed in held + passing}
        if self.sums_dq:
            self.dscores = Tile(geometry.held, geometry.passing, spec.dtype)
            self.dscores_ring = Ring(memory, 2, self.dscores.bytes, readers=WARPS, writers=WARPS)
            self.parts = Ring(memory, 1, PART_BYTES, readers=1, writers=4, copies=PARTS)
            self.finisher = Finisher(memory, geometry.passing, spec.dtype)
        self.statistics = Statistics(memory, self.passing[0], statistic_planes(spec)) if geometry.holds_keys else None
        self.staging = Staging(memory, WARPS, geometry.passing) if tuning.stages_bias else None
        self.shared_bytes = memory.bytes

    def run(self, arguments: Any, custom: Custom) -> None:
        norms = self.spec.kind == "backward_norm"
        if norms and not custom.has_extremes:
            return follow_previous_launch()
        if self.sums_dq:
            self.finisher.initialise()
        self.memory.initialise()
        follow_previous_launch()

        def helper(warp: Int32) -> None:
            with when(warp == 0):
                scheduling = ExtremesScheduler if norms else Scheduler
                scheduler = scheduling(arguments.shape, arguments.order, self.geometry, custom)
                loader = Loader(arguments, custom, self.geometry, scheduler, self.statistics)
                loader.run(self.queue, self.held, self.passing)
            if self.spec.kind == "backward":
                with when(warp == 3):
                    sum_sink_terms(arguments.shape, arguments.dsinks, self.spec.dtype)
            if self.sums_dq:
                with when((warp > 0) & (warp <= PARTS)):
                    Sender(arguments, self.geometry, self.parts, warp - 1, custom).run(self.queue)
                self.finisher.run(arguments)

        def compute(group: Int32) -> None:
            if self.relay:
                parts = self, arguments, custom
                return either(group == 0, lambda: Leader(*parts).run(), lambda: Follower(*parts).run())
            role = NormingGroup if norms else SummingGroup if self.sums_dq else Group
            role(self, arguments, custom, group).run()
            if self.sums_dq:
                self.finisher.run(arguments)

        run_roles([Role(helper, self.tuning.helper_registers)], compute, GROUPS)
