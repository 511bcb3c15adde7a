"""A warpgroup that computes 64 rows of the forward pass.

A step multiplies the last tile's weights by V and Q by this tile's K, in one of the orders that `tuning` describes, and
then does this tile's softmax. Steps run on across pieces of work: one's last P V shares a step with the next's Q K.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from cutlass import Float32, Int32

from build_kernels.attention.changes import Custom
from build_kernels.attention.joins import Joiner
from build_kernels.attention.results import Writer
from build_kernels.attention.scorer import Scorer
from build_kernels.attention.scores import Held
from build_kernels.attention.work import Work
from build_kernels.device.fragments import ROW_LANES, Accumulator, Fragment, Rows, thread_columns, thread_rows
from build_kernels.device.pipeline import Cursor, Stage
from build_kernels.device.roles import Turns
from build_kernels.device.tracing import Value, Variable, either, loop, repeat, when
from build_kernels.feeds.cache import Reader
from build_kernels.hopper import wgmma
from build_kernels.hopper.buffers import Buffers, HopperArguments, picks_of
from build_kernels.hopper.follower import Leader
from build_kernels.hopper.tuning import EAGER, OVERLAPPED, STAGGERED
from fmha_runtime.dtypes import FP8


class Group:
    def __init__(self, buffers: Buffers, arguments: HopperArguments, custom: Custom, group: Int32) -> None:
        spec, tile_k, is_gathered = buffers.spec, buffers.tuning.tile_k, arguments.gathering.is_on != 0
        self.buffers, self.order = buffers, buffers.tuning.order
        self.turns = Turns(group, buffers.groups if self.order != OVERLAPPED or buffers.tuning.turns else 1)
        self.is_paired = self.order not in (OVERLAPPED, EAGER)
        self.queue, self.tiles = Cursor(buffers.queue.ring), Variable(0)
        self.q_ring = Cursor(buffers.q_loader.ring, group)
        self.keys, self.values = Reader(buffers.keys, is_gathered), Reader(buffers.values, is_gathered)
        self.key_parts = [(self.keys, buffers.first_key_column)]
        if spec.values_in_keys:  # these columns come last, since their stage is the last to be refilled
            self.key_parts.append((Reader(buffers.values, is_gathered), 0))
        self.leader = Leader(buffers.relay) if buffers.relay else None

        self.kept = Fragment(buffers.tuning.kept, spec.dtype) if buffers.tuning.kept else None
        self.scores = Accumulator(tile_k)
        self.weights = self.new_weights = Fragment(tile_k, buffers.types.weights)
        if self.order == OVERLAPPED:
            self.new_weights = Fragment(tile_k, buffers.types.weights)
        self.output = Accumulator(buffers.v_loader.tile.columns, widest=buffers.widest_product)
        self.hidden_zero = arguments.packing.heads >> 31

        places = [arguments.packing.place(group, row) for row in thread_rows()]
        held = Held(self.scores, len(places), thread_columns(), tile_k)
        staging = buffers.staging and buffers.staging.of_warp(group)
        self.scorer = Scorer(held, places, spec, arguments, custom, group, picks_of(arguments), staging)
        self.softmax = buffers.softmax(self.scores, len(places), ROW_LANES, self.take_weights)
        writer = Writer(arguments.results, arguments.sinks, buffers.types.out, places, held.columns, 0)
        self.joiner = Joiner(writer, arguments)

    def run(self) -> None:
        tiles = self.tiles
        tiles.value = self.buffers.queue.take(self.queue)
        with when(tiles.value > 0):
            self.scorer.request(self.work, 0)
            self.start_first_scores()
            self.first_softmax(later=0)
            self.keep_weights()
        with repeat(lambda: tiles.value > 0):
            self.later_steps(tiles.value)
            if self.q_ring.ring.stages > 1:
                self.q_ring.latest.free.arrive()
            finish = partial(self.finish, self.queue.latest, tiles.value > 1)
            tiles.value = self.buffers.queue.take(self.queue)
            either(tiles.value > 0, partial(finish, more=True), partial(finish, more=False))

    def later_steps(self, tiles: Int32) -> None:
        """Two fragments of weights swap roles from step to step, which saves copying one to the other."""
        swaps = self.new_weights is not self.weights
        for tile in loop(1, tiles, 1 + swaps):
            self.step(tile)
            if swaps:
                either(tile + 1 < tiles, partial(self.swapped_step, tile + 1), self.keep_weights)

    def swapped_step(self, tile: Value) -> None:
        self.weights, self.new_weights = self.new_weights, self.weights
        self.step(tile)
        self.weights, self.new_weights = self.new_weights, self.weights

    def step(self, tile: Value) -> None:
        self.scorer.request(self.work, tile)
        self.decide(tile)
        self.start_products(tile > 1, self.start_scores)
        if self.is_paired:
            self.await_output(later=len(self.key_parts))
        self.await_scores(tile, later=int(self.order == OVERLAPPED))
        self.softmax.update(self.rescale)
        self.pass_weights_on(tile)
        if self.order == OVERLAPPED:
            self.await_output(later=0)

    def finish(self, done: Stage, accumulate: Value, *, more: bool) -> None:
        """The last product of one piece of work and, if there is `more`, the first tile of the next."""
        if more:
            self.scorer.request(self.work, 0)
        self.start_products(accumulate, self.start_first_scores if more else lambda: None)
        prepared = self.joiner.prepare(Work.read(done.address), self.softmax.totals())
        if self.leader:
            self.leader.send_prepared(prepared)
        if more and self.order == OVERLAPPED:
            self.first_softmax(later=1)
        if self.order != EAGER:
            self.await_output(later=len(self.key_parts) if more and self.is_paired else 0)
        self.joiner.write(Work.read(done.address), self.output, prepared)
        done.free.arrive()
        if more and self.order != OVERLAPPED:
            self.first_softmax(later=0)
        self.keep_weights()

    def start_products(self, accumulate: Value, start_scores: Callable[[], None]) -> None:
        with self.turns.mine():
            if self.order == OVERLAPPED:
                start_scores()
            self.start_output(accumulate)
            if self.order == EAGER:
                self.await_output(later=0)
            if self.order != OVERLAPPED:
                start_scores()

    def decide(self, tile: Value) -> None:
        """In the other orders it showed no gain."""
        if self.order == OVERLAPPED:
            self.scorer.decide(tile)

    def work(self) -> Work:
        return Work.read(self.queue.latest.address)

    def start_first_scores(self) -> None:
        stage = self.q_ring.next_full()
        if self.kept:
            self.kept.load(self.buffers.q_loader.tile.at(stage.address), Fragment.place(0))
        self.start_scores()

    def start_scores(self) -> None:
        queries = self.buffers.q_loader.tile.at(self.q_ring.latest.address)
        for index, (reader, first_column) in enumerate(self.key_parts):
            keys = reader.next()
            part = wgmma.Operand(queries.part(first_column, keys.columns), kept=None if first_column else self.kept)
            wgmma.multiply(self.scores, part, wgmma.Operand(keys), accumulate=index > 0)

    def await_scores(self, tile: Value, later: int) -> None:
        self.scorer.fetch(self.work, tile)
        wgmma.wait(self.scores, later=later)
        self.keys.release()
        if self.q_ring.ring.stages == 1:  # the next queries are waiting for this very stage
            self.q_ring.latest.free.arrive(only_if=self.tiles.value == tile + 1)
        self.scorer.apply(self.work, tile)

    def first_softmax(self, later: int) -> None:
        scale = self.scorer.begin(self.work())
        self.decide(0)
        self.await_scores(0, later)
        self.softmax.begin(scale)
        self.pass_weights_on(0)

    def take_weights(self, rows: Rows) -> list[Float32] | None:
        """Sums in float16 take half the instructions. Their error is far below that of fp8 inputs."""
        self.new_weights.write(rows)
        types = self.buffers.spec.dtype, self.new_weights.dtype
        return self.new_weights.row_sums() if types == (FP8, "float16") else None

    def rescale(self, factors: Sequence[Value]) -> None:
        if self.order == OVERLAPPED:
            wgmma.wait(self.output)
        self.output.scale(factors)
        if self.leader:
            self.leader.factors.assign(factors)

    def keep_weights(self) -> None:
        """The assembler would move a plain copy in among the next products, and then serialise them."""
        if self.new_weights is not self.weights:
            self.weights.assign(word ^ self.hidden_zero for word in self.new_weights)

    def pass_weights_on(self, tile: Value) -> None:
        self.scorer.drop(self.new_weights, self.work, tile)
        if self.leader:
            self.leader.send_weights(self.new_weights)

    def start_output(self, accumulate: Value) -> None:
        values = wgmma.Operand(self.values.next(), down=self.weights.dtype != FP8)
        wgmma.multiply(self.output, self.weights, values, accumulate, lingers=self.order == STAGGERED)

    def await_output(self, later: int) -> None:
        wgmma.wait(self.output, later=later)
        self.values.release()
