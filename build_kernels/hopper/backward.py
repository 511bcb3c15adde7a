"""The backward pass on Hopper: a persistent kernel that holds 128 keys while queries pass, or the other way round.

Warps          0 schedules and loads. 1 and 2 send parts of dQ to their sums, and 3 finishes sums that are complete.
               Two warpgroups compute 64 held rows each.
Pipelines      work    loader -> senders, groups      K, V, Q, dO    loader -> groups
               dS      groups -> groups               dQ             one group -> its sender
Shared memory  those rings, and the statistics of passing queries. dK and dV go from registers to memory.

With keys held, the scores come out transposed, so P and dS are left operands of dV and dK as they lie in registers.
Only dQ sums over both groups' rows, and needs dS in shared memory. It runs one step late, so neither group waits for
the other, and one's exponentials fall under the other's products.

Wide heads leave registers for fewer gradients, and take further passes: for dV, and with queries held for dQ. Past a
head dim of 256, both groups hold the same 64 rows, and each has half the columns of their gradient. With a variant or a
bias, a pass that gives no gradient comes first, and adds up the weights of rows whose LSE is extreme.
"""

from __future__ import annotations

from dataclasses import make_dataclass, replace
from functools import partial
from typing import Any

from cutlass import Int32

from build_kernels.attention.backward.arguments import PassArguments
from build_kernels.attention.backward.changed_weights import ChangedWeights, RowSums
from build_kernels.attention.backward.schedule import ExtremesScheduler, Geometry, Scheduler, Step, Work, each_work
from build_kernels.attention.backward.weights import Share, Weights, kept
from build_kernels.attention.bias import Staging
from build_kernels.attention.changes import Custom
from build_kernels.attention.results import store_row
from build_kernels.device.arithmetic import pack
from build_kernels.device.fragments import Accumulator, Fragment, Rows, thread_columns, thread_rows
from build_kernels.device.memory import Array
from build_kernels.device.pipeline import Cursor, Ring, Stage
from build_kernels.device.queue import Queue
from build_kernels.device.roles import Role, Turns, run_roles
from build_kernels.device.shared import SharedMemory, Tile, publish_to_async_units
from build_kernels.device.threads import WARPGROUP, follow_previous_launch, sync_warp, uniform
from build_kernels.device.tma import TensorMap
from build_kernels.device.tracing import Value, Variable, either, when, where
from build_kernels.hopper import wgmma
from build_kernels.hopper.backward_loader import Feed, Loader, Statistics
from build_kernels.hopper.backward_sender import Sender
from build_kernels.hopper.backward_sums import PART_BYTES, PARTS, SIDE, Finisher, place_in_part, stage_part
from build_kernels.hopper.backward_tuning import BackwardTuning, gradients, held_rows, holds_keys
from build_kernels.hopper.wgmma import Operand
from build_kernels.limits import statistic_planes
from build_kernels.small.prepare import sum_sink_terms
from fmha_runtime.packs.manifest import Spec

GROUPS = 2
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

        def feeds(names: tuple[str, ...], rows: int, stages: tuple[int, int]) -> list[Feed]:
            tiles = (Tile(rows, columns, spec.dtype) for columns in (spec.head_dim, spec.value_dim))
            return [Feed(memory, *feed, readers=WARPS) for feed in zip(names, tiles, stages, strict=True)]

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
            role = NormingGroup if norms else SummingGroup if self.sums_dq else Group
            role(self, arguments, custom, group).run()
            if self.sums_dq:
                self.finisher.run(arguments)

        run_roles([Role(helper, self.tuning.helper_registers)], compute, GROUPS)


class Group:
    """A warpgroup that computes the gradients of 64 held rows."""

    def __init__(self, kernel: Kernel, arguments: Any, custom: Custom, group: Int32) -> None:
        self.kernel, self.arguments, self.group, spec = kernel, arguments, group, kernel.spec
        self.shares_rows = kernel.geometry.held == wgmma.ROWS
        self.first_row = Int32(0) if self.shares_rows else group * wgmma.ROWS
        rows = [self.first_row + row for row in thread_rows()]
        owns_rows = group == 0 if self.shares_rows else True
        self.share = Share(kernel.geometry, self.first_row, wgmma.ROWS, rows, thread_columns(), owns_rows)
        self.weigher = (
            ChangedWeights(self.share, arguments, spec, custom, kernel.staging and kernel.staging.of_warp(group))
            if spec.biased or custom
            else Weights(self.share, arguments, custom, kernel.tuning.early)
        )
        self.lists = custom.lists
        self.gain = custom.general.dropout.gain if custom.general else 1.0
        self.turns = Turns(group, GROUPS if kernel.tuning.turns else 1)
        self.held, self.passing = ([Cursor(feed.ring) for feed in side] for side in (kernel.held, kernel.passing))
        self.weights, self.dscores = (Fragment(kernel.geometry.passing, spec.dtype) for _ in range(2))
        self.first = Accumulator(spec.head_dim >> self.shares_rows) if kernel.first else None
        self.second = Accumulator(spec.value_dim >> self.shares_rows) if kernel.second else None

    def run(self) -> None:
        kernel = self.kernel
        for self.work in each_work(kernel.queue):
            blank = self.work().blank
            for total in filter(None, (self.first, self.second)):
                total.assign([blank] * len(total))
            busy = uniform(self.work().count) > 0
            with when(busy):
                self.weigher.begin(self.work())
                for cursor in self.held:
                    cursor.next_full()
                for step in self.work().steps(kernel.geometry.passing, self.lists):
                    self.step(step)
            self.write(kernel.second, self.second, self.gain)
            self.conclude(busy)
            self.write(kernel.first, self.first, self.arguments.scoring.scale)

    def step(self, step: Step) -> None:
        kernel, weigher, firsts, seconds = self.kernel, self.weigher, self.passing[0], self.passing[-1]
        scores = Accumulator(kernel.geometry.passing)
        dweights = Accumulator(kernel.geometry.passing) if self.first else None
        weigher.request(self.share.held(scores, dweights), self.work, step)
        firsts.next_full()
        with self.turns.mine():
            self.start_product(scores, 0)
            weigher.fetch(kernel.statistics.address(firsts.latest) if kernel.statistics else 0)
            if seconds is not firsts:
                seconds.next_full()
            if dweights:
                self.start_product(dweights, 1)
        wgmma.wait(scores, later=int(bool(dweights)))
        if not kernel.sums_dq:
            self.held[0].latest.free.arrive(only_if=step.is_last)
        weigher.weigh()
        if dweights:
            wgmma.wait(dweights)
            self.held[1].latest.free.arrive(only_if=step.is_last)
            if not self.second:
                seconds.latest.free.arrive()
        weigher.finish(self.round)
        self.accumulate(step)
        for total in filter(None, (self.first, self.second)):
            wgmma.wait(total)
        firsts.latest.free.arrive()
        if self.second:
            seconds.latest.free.arrive()

    def accumulate(self, step: Step) -> None:
        self.start_second()
        self.start_first()

    def conclude(self, busy: Value) -> None:
        """Comes after a piece of work's last step."""

    def round(self, weights: Rows, dscores: Rows | None) -> None:
        if self.second:
            self.weights.write(weights)
        if dscores:
            self.dscores.write(dscores)
        if self.second:
            self.weigher.drop(self.weights)

    def held_tile(self, which: int) -> Tile:
        address = self.held[which].latest.address  # a biased kernel has no room to keep its descriptors
        return self.kernel.held[which].tile.at(uniform(address) if self.kernel.spec.biased else address)

    def passing_tile(self, which: int) -> Tile:
        return self.kernel.passing[which].tile.at(self.passing[which].latest.address)

    def start_product(self, product: Accumulator, which: int) -> None:
        """The scores from the first arrays, or the gradient of the weights from the second."""
        held = self.held_tile(which)
        product.forget()
        wgmma.multiply(product, Operand(held.at(held.line(self.first_row))), Operand(self.passing_tile(which)))

    def start_first(self) -> None:
        self.start_sum(self.first, self.dscores, self.passing_tile(0))

    def start_second(self) -> None:
        if self.second:
            self.start_sum(self.second, self.weights, self.passing_tile(1))

    def start_sum(self, total: Accumulator | None, left: Fragment, right: Tile) -> None:
        if total:
            own = right.part(self.first_column(total), total.columns)
            wgmma.multiply(total, left, Operand(own, down=True), accumulate=True)

    def first_column(self, total: Accumulator) -> Value:
        return self.group * total.columns if self.shares_rows else 0

    def write(self, name: str | None, total: Accumulator | None, factor: Value) -> None:
        if not (name and total):
            return
        work, shape, array = self.work(), self.arguments.shape, getattr(self.arguments, name)
        width = (shape.value_dim if name == "dv" else shape.head_dim) - self.first_column(total)
        for row, values in zip(self.share.rows, total.read(), strict=True):
            words = pack([value * factor for value in values], self.kernel.spec.dtype)
            address = array.at(work.held_batch, work.held_row + row, work.result_head) + 2 * self.first_column(total)
            store_row(address, words, where(row < work.rows, width, 0), self.share.columns)


class NormingGroup(Group):
    """Holds queries, and only adds up their weights."""

    weigher: ChangedWeights

    def __init__(self, kernel: Kernel, arguments: Any, custom: Custom, group: Int32) -> None:
        super().__init__(kernel, arguments, custom, group)
        self.sums = RowSums(self.share)

    def round(self, weights: Rows, dscores: Rows | None) -> None:
        self.sums.add(weights, dscores)

    def conclude(self, busy: Value) -> None:
        with when(busy):
            self.weigher.renormalise(self.work(), self.sums.totals())
            self.sums.clear()


class SummingGroup(Group):
    """Also computes a part of each step's dQ: half the tile's queries, or half the head's columns.

    A warp announces a step's dS only once it has finished with the one before. So when a stage of dS is full, the
    other is free. The fences that wgmma and TMA need are left to the readers, for whom they cost less.
    """

    def __init__(self, kernel: Kernel, arguments: Any, custom: Custom, group: Int32) -> None:
        super().__init__(kernel, arguments, custom, group)
        self.dscores_in, self.dscores_out = Cursor(kernel.dscores_ring), Variable(0)
        self.parts = Cursor(kernel.parts, group)
        places = place_in_part(), Fragment.place(self.first_row)
        self.part_place, self.dscores_place = places if kernel.spec.biased else map(kept, places)  # if there is room

    def accumulate(self, step: Step) -> None:
        either(step.index > 0, partial(self.products, with_dq=True), partial(self.products, with_dq=False))
        self.dscores_out.value ^= 1

    def products(self, *, with_dq: bool) -> None:
        """This step's dV and dK, behind the last step's dQ."""
        dq = self.start_dq() if with_dq else None
        self.start_second()
        self.start_first()
        if dq:
            self.parts.next_free()
        stage = Stage(self.kernel.dscores_ring, self.dscores_out.value)
        self.dscores.store(self.kernel.dscores.at(stage.address), self.dscores_place)
        if dq:
            wgmma.wait(dq, later=2)
            stage_part(self.parts.latest.address, self.part_place, list(dq))
        sync_warp()
        stage.full.arrive()
        if dq:
            self.parts.latest.full.arrive()

    def conclude(self, busy: Value) -> None:
        with when(busy):
            dq = self.start_dq()
            wgmma.wait(dq)
            self.held[0].latest.free.arrive()
            stage_part(self.parts.next_free().address, self.part_place, list(dq))
            sync_warp()
            self.parts.latest.full.arrive()

    def start_dq(self) -> Accumulator:
        dscores, keys = self.kernel.dscores.at(self.dscores_in.next_full().address), self.held_tile(0)
        publish_to_async_units()
        panels = (self.group, 0) if dscores.panels > 1 else (0, self.group)
        left, right = (replace(t, columns=SIDE).at(t.line(0, p)) for t, p in zip((dscores, keys), panels, strict=True))
        dq = Accumulator(SIDE)
        dq.forget()
        wgmma.multiply(dq, Operand(left, down=True), Operand(right, down=True))
        return dq
