"""The backward pass on Hopper: a persistent kernel that holds 128 keys while queries pass, or the other way round.

Warps          0 schedules and loads. 1 and 2 send parts of dQ to their sums, and 3 finishes sums that are complete.
               Two warpgroups compute 64 held rows each.
Pipelines      work    loader -> senders, groups      K, V, Q, dO    loader -> groups
               dS      groups -> groups               dQ             one group -> its sender
Shared memory  those rings, and the offsets and deltas of passing queries. dK and dV go from registers to memory.

With keys held, the scores come out transposed, so P and dS are left operands of dV and dK just as they lie in registers.
Only dQ sums over both groups' rows, and needs dS in shared memory. It runs one step late, so neither group waits for
the other, and one's exponentials fall under the other's products.

Wide heads leave registers for fewer gradients, and take further passes: for dV, and with queries held for dQ.
"""

from __future__ import annotations

from dataclasses import make_dataclass, replace
from functools import partial
from typing import Any

from cutlass import Int32

from build_kernels.device.backward.arguments import PassArguments
from build_kernels.device.backward.loader import Feed, Loader, Statistics
from build_kernels.device.backward.prepare import sum_sink_terms
from build_kernels.device.backward.rows import store_row
from build_kernels.device.backward.schedule import Geometry, Step, Work, WorkQueue
from build_kernels.device.backward.sums import PART_BYTES, PARTS, SIDE, Finisher, Sender, stage_part
from build_kernels.device.backward.weights import BiasedWeights, Share, Weights
from build_kernels.device.memory import Array
from build_kernels.device.pipeline import Cursor, Ring, Turns
from build_kernels.device.shared import SharedMemory, Tile, publish_to_async_units
from build_kernels.device.softmax import Rows
from build_kernels.device.threads import WARPGROUP, Role, follow_previous_launch, run_roles, sync_warp, uniform
from build_kernels.device.tracing import Value, either, when, where
from build_kernels.hopper import wgmma
from build_kernels.hopper.backward_tuning import BackwardTuning
from build_kernels.hopper.wgmma import Accumulator, Fragment, Operand
from fmha_runtime.manifest import Spec

GROUPS = 2
WARPS = 4 * GROUPS


class Kernel:
    threads, cluster = WARPGROUP * (1 + GROUPS), 1

    def __init__(self, spec: Spec, tuning: BackwardTuning) -> None:
        self.spec, self.tuning, gives = spec, tuning, tuning.gradients(spec)
        self.Arguments = make_dataclass("Arguments", [(g, Array) for g in gives], bases=(PassArguments,), frozen=True)
        self.geometry = geometry = Geometry(spec.kind != "backward_dq", GROUPS * wgmma.ROWS, tuning.tile)
        sides = [("k", "v"), ("q", "dout")][:: 1 if geometry.holds_keys else -1]
        self.tile_k, self.tile_q = (geometry.held, geometry.passing)[:: 1 if geometry.holds_keys else -1]
        self.first, self.second = (f"d{name}" if f"d{name}" in gives else None for name in sides[0])
        """The gradients that are given of the two held arrays."""
        self.sums_dq = "dq" in gives and geometry.holds_keys
        self.memory = memory = SharedMemory()

        def feeds(names: tuple[str, ...], rows: int, stages: tuple[int, int]) -> list[Feed]:
            tiles = (Tile(rows, columns, spec.dtype) for columns in (spec.head_dim, spec.value_dim))
            return [Feed(memory, *feed, readers=WARPS) for feed in zip(names, tiles, stages, strict=True)]

        self.queue = WorkQueue(memory, readers=WARPS + PARTS * self.sums_dq)
        held = feeds(sides[0], geometry.held, (tuning.held_stages, int(bool(self.first))))
        self.tiles = {feed.name: feed.tile for feed in held}
        self.held = held[: 1 + bool(self.first)]
        self.passing = feeds(sides[1], geometry.passing, (tuning.first_stages, tuning.second_stages))
        self.tiles |= {feed.name: feed.tile for feed in self.passing}
        if self.sums_dq:
            self.dscores = Tile(geometry.held, geometry.passing, spec.dtype)
            self.dscores_ring = Ring(memory, tuning.ds_stages, self.dscores.bytes, readers=WARPS, writers=WARPS)
            self.parts = Ring(memory, tuning.dq_stages, PART_BYTES, readers=1, writers=4, copies=PARTS)
            self.finisher = Finisher(memory, geometry.passing, spec.dtype, tuning.discards)
        self.statistics = Statistics(memory, self.passing[0]) if geometry.holds_keys else None
        self.shared_bytes = memory.bytes

    def run(self, arguments: Any) -> None:
        if self.sums_dq:
            self.finisher.initialise()
        self.memory.initialise()
        follow_previous_launch()

        def finish() -> None:
            if self.sums_dq:
                self.finisher.run(arguments, arguments.dq)

        def helper(warp: Int32) -> None:
            with when(warp == 0):
                loader = Loader(self.geometry, self.held, self.passing, self.statistics, self.tuning.lookahead)
                loader.run(arguments, self.queue)
            if self.sums_dq:
                with when((warp > 0) & (warp <= PARTS)):
                    Sender(self.parts, self.geometry, self.tuning.lazy).run(arguments, self.queue, warp - 1)
            if self.spec.kind == "backward":
                with when(warp == 3):
                    sum_sink_terms(arguments.shape, arguments.dsinks, self.spec.dtype)
            finish()

        def compute(group: Int32) -> None:
            Group(self, arguments, group).run()
            finish()

        run_roles([Role(helper, self.tuning.helper_registers)], compute, GROUPS)


class Group:
    """A warpgroup that computes."""

    def __init__(self, kernel: Kernel, arguments: Any, group: Int32) -> None:
        self.kernel, self.arguments, self.group, spec = kernel, arguments, group, kernel.spec
        self.first_row = group * wgmma.ROWS
        rows = [self.first_row + row for row in wgmma.thread_rows()]
        self.share = Share(kernel.geometry, self.first_row, wgmma.ROWS, rows, wgmma.thread_columns())
        self.weigher = (BiasedWeights if spec.biased else Weights)(self.share, arguments)
        self.turns = Turns(group, GROUPS if kernel.tuning.turns else 1)
        self.held, self.passing = ([Cursor(feed.ring) for feed in side] for side in (kernel.held, kernel.passing))
        self.weights, self.dscores = (Fragment(kernel.geometry.passing, spec.dtype) for _ in range(2))
        self.first = Accumulator(spec.head_dim) if kernel.first else None
        self.second = Accumulator(spec.value_dim) if kernel.second else None
        self.in_registers = [Fragment(feed.tile.columns, spec.dtype) for feed in kernel.held[::-1][: kernel.tuning.in_registers]][::-1]
        self.in_registers = [None] * (len(kernel.held) - len(self.in_registers)) + self.in_registers
        if kernel.sums_dq:
            self.dscores_in, self.dscores_out = (Cursor(kernel.dscores_ring) for _ in range(2))
            self.parts = Cursor(kernel.parts, group)

    def run(self) -> None:
        kernel, totals = self.kernel, [total for total in (self.first, self.second) if total]
        for address in kernel.queue.addresses():
            self.work = partial(Work.read, address)
            for total in totals:
                total.assign([0.0] * len(total))
            busy = uniform(self.work().count) > 0
            with when(busy):
                self.weigher.begin(self.work())
                for which, cursor in enumerate(self.held):
                    cursor.next_full()
                    if fragment := self.in_registers[which]:
                        fragment.load(self.held_rows(which))
                for step in self.work().steps(kernel.geometry.passing):
                    self.step(step)
                for total in totals:
                    wgmma.wait(total)
                if not kernel.tuning.drains:
                    self.release_passing(True)
            self.write(kernel.second, self.second, 1.0)
            if kernel.sums_dq:
                with when(busy):
                    if kernel.tuning.order != 3:
                        self.send_dq(self.start_dq(), later=0, last=True)
                    else:
                        self.held[0].latest.free.arrive()
            self.write(kernel.first, self.first, self.arguments.scoring.scale)

    def step(self, step: Step) -> None:
        kernel, weigher, turns = self.kernel, self.weigher, self.kernel.tuning.turns
        self.turns.take()
        scores = Accumulator.blank(kernel.geometry.passing)
        if kernel.sums_dq and kernel.tuning.order == 2:

            def with_dq() -> None:
                dq = self.start_dq()
                self.start_product(0, scores)
                self.send_dq(dq, later=1)

            either(step.index > 0, with_dq, lambda: self.start_product(0, scores))
        else:
            self.start_product(0, scores)
        if not kernel.tuning.drains:
            wgmma.wait_for_older(later=1)
            self.release_passing(step.index > 0, behind=0)
        dweights = self.start_product(1, Accumulator.blank(kernel.geometry.passing)) if self.first else None
        if turns == 1:
            self.turns.give()
        wgmma.wait(scores, later=int(bool(dweights)))
        if not kernel.sums_dq:
            self.held[0].latest.free.arrive(only_if=step.is_last)
        if kernel.statistics:
            weigher.numbers.passing = kernel.statistics.addresses(self.passing[0].latest)
        weigher.weigh(scores, self.work, step)
        if dweights:
            wgmma.wait(dweights)
            self.held[1].latest.free.arrive(only_if=step.is_last)
            if not self.second:
                self.passing[1].latest.free.arrive()
        if turns == 2:
            self.turns.give()
        weigher.finish(scores, dweights and dweights.read(), self.work, step, self.round)
        if turns == 3:
            self.turns.give()
        if not self.first:
            self.passing[1].next_full()
        if not kernel.sums_dq:
            self.start_second()
            self.start_first()
            if not self.first:
                self.passing[0].latest.free.arrive()
        elif kernel.tuning.order == 2:
            self.start_second()
            self.share_dscores()
            self.start_first()
        elif kernel.tuning.order != 3:
            either(step.index > 0, partial(self.products, with_dq=True), partial(self.products, with_dq=False))
        else:
            self.share_dscores()
            self.start_second()
            dq = self.start_dq()
            self.start_first()
            self.send_dq(dq, later=1)
        if kernel.tuning.drains:
            for total in (self.first, self.second):
                if total:
                    wgmma.wait(total)
            self.release_passing(True)

    def products(self, *, with_dq: bool) -> None:
        """This step's dV and dK, behind the last step's dQ."""
        dq = self.start_dq() if with_dq else None
        if self.kernel.tuning.order == 1:
            self.share_dscores(publish=not dq)
            self.start_second()
            if dq:
                self.send_dq(dq, later=1, both=True)
            self.start_first()
            return
        self.start_second()
        self.start_first()
        self.share_dscores(publish=not dq)
        if dq:
            self.send_dq(dq, later=2, both=True)

    def round(self, weights: Rows, dscores: Rows | None) -> None:
        if self.second:
            self.weights.write(weights)
        if dscores:
            self.dscores.write(dscores)

    def held_tile(self, which: int) -> Tile:
        return self.kernel.held[which].tile.at(self.held[which].latest.address)

    def held_rows(self, which: int) -> Tile:
        tile = self.held_tile(which)
        return tile.at(tile.line(self.first_row))

    def passing_tile(self, which: int) -> Tile:
        return self.kernel.passing[which].tile.at(self.passing[which].latest.address)

    def start_product(self, which: int, product: Accumulator) -> Accumulator:
        """The scores from the first arrays, or the gradient of the weights from the second."""
        if which == 0:
            self.previous = self.passing[0].latest
        self.passing[which].next_full()
        left = self.in_registers[which] or Operand(self.held_rows(which))
        wgmma.multiply(product, left, Operand(self.passing_tile(which)))
        return product

    def start_first(self) -> None:
        if self.first:
            wgmma.multiply(self.first, self.dscores, Operand(self.passing_tile(0), down=True), accumulate=True)

    def start_second(self) -> None:
        if self.second:
            wgmma.multiply(self.second, self.weights, Operand(self.passing_tile(1), down=True), accumulate=True)

    def release_passing(self, only_if: Value, behind: int | None = None) -> None:
        """Frees the tiles that the products into the held gradients have read."""
        if self.first:
            (self.passing[0].latest if behind is None else self.previous).free.arrive(only_if)
        if self.second:
            self.passing[1].latest.free.arrive(only_if)

    def share_dscores(self, publish: bool = True) -> None:
        stage = self.dscores_out.next_free()
        tile = self.kernel.dscores.at(stage.address)
        self.dscores.store(tile.at(tile.line(self.first_row)))
        if publish:
            publish_to_async_units()
            sync_warp()
            stage.full.arrive()

    def start_dq(self) -> Accumulator:
        """This group's part: half the tile's queries, or half the head's columns."""
        dscores, keys = self.kernel.dscores.at(self.dscores_in.next_full().address), self.held_tile(0)
        panels = (self.group, 0) if dscores.panels > 1 else (0, self.group)
        left, right = (replace(t, columns=SIDE).at(t.line(0, p)) for t, p in zip((dscores, keys), panels, strict=True))
        dq = Accumulator.blank(SIDE)
        wgmma.multiply(dq, Operand(left, down=True), Operand(right, down=True))
        return dq

    def send_dq(self, dq: Accumulator, later: int, *, last: bool = False, both: bool = False) -> None:
        wgmma.wait(dq, later=later)
        self.dscores_in.latest.free.arrive()
        if last:
            self.held[0].latest.free.arrive()
        stage = self.parts.next_free()
        stage_part(stage.address, list(dq))
        publish_to_async_units()
        sync_warp()
        if both:
            self.dscores_out.latest.full.arrive()
        stage.full.arrive()

    def write(self, name: str | None, total: Accumulator | None, factor: Value) -> None:
        if not (name and total):
            return
        work, shape, array = self.work(), self.arguments.shape, getattr(self.arguments, name)
        width = shape.value_dim if name == "dv" else shape.head_dim
        for row, values in zip(self.share.rows, total.read(), strict=True):
            address = array.at(work.held_batch, work.held_row + row, work.held_head)
            scaled = [value * factor for value in values]
            store_row(address, scaled, self.kernel.spec.dtype, where(row < work.rows, width, 0))
