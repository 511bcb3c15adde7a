"""The warpgroups that compute the backward pass.

With keys held, the scores come out transposed, so P and dS are left operands of dV and dK as they lie in registers.
Only dQ sums over both groups' rows, and needs dS in shared memory. It runs one step late, so neither group waits for
the other, and one's exponentials fall under the other's products.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from cutlass import Int32

from build_kernels.attention.backward.changed_weights import ChangedWeights, RowSums
from build_kernels.attention.backward.schedule import Step, each_work
from build_kernels.attention.backward.weights import Share, Weights, in_register
from build_kernels.attention.changes import Custom
from build_kernels.attention.results import store_row
from build_kernels.device.arithmetic import pack
from build_kernels.device.fragments import Accumulator, Fragment, Rows, thread_columns, thread_rows
from build_kernels.device.pipeline import Cursor, Stage
from build_kernels.device.roles import Turns
from build_kernels.device.shared import Tile, publish_to_async_units
from build_kernels.device.threads import sync_warp, uniform
from build_kernels.device.tracing import Value, Variable, either, when, where
from build_kernels.hopper import wgmma
from build_kernels.hopper.backward_sums import SIDE, place_in_part, stage_part
from build_kernels.hopper.wgmma import Operand
from build_kernels.limits import is_wide

if TYPE_CHECKING:
    from build_kernels.hopper.backward import Kernel

GROUPS = 2


class Group:
    """A warpgroup that computes the gradients of 64 held rows."""

    PRODUCTS: tuple[int, ...] = (0, 1)
    """Those of `start_product` that are its job. The second gradient follows from 0 alone, and the first needs 1."""

    def __init__(self, kernel: Kernel, arguments: Any, custom: Custom, group: Int32) -> None:
        self.kernel, self.arguments, self.group, spec = kernel, arguments, group, kernel.spec
        self.shares_rows = is_wide(spec)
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
        self.first = Accumulator(spec.head_dim >> self.shares_rows) if kernel.first and 1 in self.PRODUCTS else None
        self.second = Accumulator(spec.value_dim >> self.shares_rows) if kernel.second and 0 in self.PRODUCTS else None
        columns = kernel.tuning.first_kept, kernel.tuning.second_kept
        self.kept = [Fragment(count, spec.dtype) if count else None for count in columns]

    def run(self) -> None:
        kernel = self.kernel
        for self.work in each_work(kernel.queue):
            blank = self.work().blank
            for total in filter(None, (self.first, self.second)):
                total.assign([blank] * len(total))
            busy = uniform(self.work().count) > 0
            with when(busy):
                self.weigher.begin(self.work())
                for which in self.PRODUCTS[: len(self.held)]:
                    self.take_held(which)
                for step in self.work().steps(kernel.geometry.passing, self.lists):
                    self.step(step)
            self.write(kernel.second, self.second, self.gain)
            self.conclude(busy)
            self.write(kernel.first, self.first, self.arguments.scoring.scale)

    def take_held(self, which: int) -> None:
        stage = self.held[which].next_full()
        if fragment := self.kept[which]:
            fragment.load(self.kernel.held[which].tile.at(stage.address), Fragment.place(self.first_row))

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
        rows = Operand(held.at(held.line(self.first_row)), kept=self.kept[which])
        wgmma.multiply(product, rows, Operand(self.passing_tile(which)))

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
        # a biased kernel has no room to keep them
        self.part_place, self.dscores_place = places if kernel.spec.biased else map(in_register, places)

    def accumulate(self, step: Step) -> None:
        either(step.index > 0, partial(self.products, with_dq=True), partial(self.products, with_dq=False))
        self.dscores_out.value ^= 1

    def products(self, *, with_dq: bool) -> None:
        """This step's dV and dK, with the last step's dQ between them."""
        self.start_second()
        dq = self.start_dq() if with_dq else None
        self.start_first()
        if dq:
            self.parts.next_free()
        stage = Stage(self.kernel.dscores_ring, self.dscores_out.value)
        self.dscores.store(self.kernel.dscores.at(stage.address), self.dscores_place)
        if dq:
            wgmma.wait(dq, later=1)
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
