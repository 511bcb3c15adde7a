"""Attention on `mma.sync`: one persistent kernel for prefill and decode.

Warps          All schedule, copy and compute. In prefill each has a group of 16 or 32 rows. In decode they share 16
               rows, and each takes a part of every tile's keys. An SM holds several blocks, so that one's softmax and
               waits fall under another's products. For tiny sequences a block is one warp.
Shared memory  Q, the rings of K and V, and a kilobyte for the work and its rows' places.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from cutlass import Boolean, Int32

from build_kernels.ampere.loader import AmpereArguments, Loader, Places, PlaceTable
from build_kernels.ampere.mma import Part, Squares, Strips, in_registers, multiply
from build_kernels.ampere.pool import pool
from build_kernels.ampere.tuning import ForwardTuning
from build_kernels.attention.bias import Staging
from build_kernels.attention.changes import Custom
from build_kernels.attention.joins import Joiner
from build_kernels.attention.results import Writer
from build_kernels.attention.schedule import FOR_LONG_QUERIES, schedule
from build_kernels.attention.scorer import Scorer
from build_kernels.attention.scores import Held
from build_kernels.attention.softmax import Softmax
from build_kernels.attention.units import Shape
from build_kernels.attention.work import Work
from build_kernels.device.fragments import ROW_LANES, Columns, Fragment, thread_columns
from build_kernels.device.outlet import Desk
from build_kernels.device.shared import SharedMemory, Tile
from build_kernels.device.threads import WARP, uniform, warp_index
from build_kernels.device.tracing import Value, either, loop, when, where
from build_kernels.feeds.chunks import Copier, Ring
from fmha_runtime.packs.manifest import Spec


class Kernel:
    Arguments, cluster = AmpereArguments, 1

    def __init__(self, spec: Spec, tuning: ForwardTuning) -> None:
        self.spec, self.tuning, self.is_decode = spec, tuning, spec.kind == "decode"
        self.threads, self.blocks_per_sm = WARP * tuning.warps, tuning.blocks
        self.tile_q, self.tile_k, self.group_rows = tuning.tile_q(spec), tuning.tile_k, tuning.rows
        self.always_zero = FOR_LONG_QUERIES if self.is_decode else ("order.team",)
        memory = SharedMemory()
        self.desk, self.table = Desk.reserve(memory, Work), PlaceTable(memory)
        self.queries = Ring.reserve(memory, Tile(self.tile_q, spec.head_dim, spec.dtype))
        self.keys, self.values = (
            Ring.reserve(memory, Tile(self.tile_k, columns, spec.dtype), tuning.stages)
            for columns in (spec.head_dim, spec.value_dim)
        )
        self.staging = Staging(memory, tuning.warps, self.tile_k) if tuning.stages_bias else None
        self.shared_bytes = max(memory.bytes, self.queries.offset + tuning.pool_bytes(spec))

    def run(self, arguments: AmpereArguments, custom: Custom) -> None:
        groups = self.tile_q // self.group_rows
        shape = Shape(groups, self.tile_q, self.tile_k, self.spec.biased, takes_shares=self.is_decode)
        self.table.fill(arguments.packing)
        schedule(arguments, shape, self.desk.doing(lambda slot: Warp(self, arguments, custom, slot).run()), custom)


class Warp:
    """One warp's part in the piece of work at `slot`."""

    def __init__(self, kernel: Kernel, arguments: AmpereArguments, custom: Custom, slot: Int32) -> None:
        spec, tuning, warp = kernel.spec, kernel.tuning, warp_index()
        self.kernel, self.arguments, self.work = kernel, arguments, partial(Work.read, slot)
        self.loader = Loader(
            arguments, Copier(kernel.threads), slot, kernel.keys, kernel.values, spec.biased, custom.lists
        )
        self.group: Value = 0 if kernel.is_decode else warp
        self.first_key: Value = 8 * warp if kernel.is_decode else 0
        self.period = 8 * tuning.warps if kernel.is_decode else 8
        self.scores = Strips(tuning.rows, tuning.tile_k * 8 // self.period)
        self.weights = [Fragment(self.scores.columns, spec.dtype) for _ in self.scores.each]
        self.output = Strips(tuning.rows, spec.value_dim)
        self.places = Places(kernel.table, arguments.packing, self.group, tuning.rows // 8)

        columns = Columns(thread_columns().first + self.first_key, self.period)
        held = Held(self.scores, len(self.places), columns, tuning.tile_k)
        staging = kernel.staging and kernel.staging.of_warp(warp >> 2)
        self.scorer = Scorer(held, self.places, spec, arguments, custom, self.group, staging=staging)
        pairs = zip(self.scores.each, self.weights, strict=True)
        self.softmaxes = [Softmax(scores, 2, ROW_LANES, weights.write) for scores, weights in pairs]

    def run(self) -> None:
        kernel, loader, dtype = self.kernel, self.loader, self.kernel.spec.dtype
        loader.begin(kernel.queries[0], kernel.table, kernel.group_rows)
        scale, takes = self.scorer.begin(self.work()), self.taker()
        queries = self.held_queries() if kernel.tuning.holds_queries else None
        self.output.fill(0.0)
        for step in loop(0, uniform(self.work().tiles)):
            keys, is_taken = self.own_part(loader.keys(step)), takes(step)
            for weights in self.weights:
                weights.forget()
            with when(is_taken):
                self.scorer.request(self.work, step)
                self.scorer.fetch(self.work, step)
                self.scores.fill(0.0)
                multiply(self.scores, queries or self.queries(), keys.as_right(), kernel.spec.head_dim, dtype)
                self.scorer.apply(self.work, step)
                either(step == 0, partial(self.begin_softmax, scale), self.update_softmax)
                self.scorer.drop(self.weights[0], self.work, step)
            values = self.own_part(loader.values(step))
            with when(is_taken):
                multiply(
                    self.output, in_registers(self.weights), values.as_right(down=True), self.scores.columns, dtype
                )
        self.finish()

    def taker(self) -> Callable[[Int32], Value]:
        """A function that says whether this warp takes a step. It skips those that none of its rows sees."""
        if self.kernel.is_decode:
            return lambda step: Boolean(True)
        work, tokens = self.work(), self.arguments.packing.group_tokens
        first, end = self.arguments.window.of_any(work.diagonal + self.group * tokens, tokens, work.length)
        after = uniform(first - work.first_key - self.kernel.tile_k)
        before = uniform(where(self.group * tokens < work.tokens, end - work.first_key, 0))

        def takes(step: Int32) -> Value:
            start = self.loader.start(self.work(), step)
            start = uniform(start) if self.kernel.spec.biased or self.kernel.spec.sparse else start
            return (step == 0) | ((start > after) & (start < before))

        return takes

    def own_part(self, tile: Tile) -> Part:
        return Part(tile, self.first_key, period=self.period)

    def queries(self) -> Squares:
        return Part(self.kernel.queries[0], self.group * self.kernel.group_rows).as_left()

    def held_queries(self) -> Squares:
        self.loader.land()
        spec, square = self.kernel.spec, self.queries()
        fragments = [Fragment(spec.head_dim, spec.dtype) for _ in self.scores.each]
        for strip, fragment in enumerate(fragments):
            fragment.assign(word for step in range(fragment.steps) for word in square(strip, step))
        return in_registers(fragments)

    def begin_softmax(self, scale: Value) -> None:
        for softmax in self.softmaxes:
            softmax.begin(scale)

    def update_softmax(self) -> None:
        for softmax, output in zip(self.softmaxes, self.output.each, strict=True):
            softmax.update(output.scale)

    def finish(self) -> None:
        kernel, arguments, first_column = self.kernel, self.arguments, 0
        totals, output = [total for softmax in self.softmaxes for total in softmax.totals()], self.output
        if kernel.is_decode:
            columns = kernel.tuning.pooled_columns(kernel.spec)
            totals, output = pool(kernel.queries[0].address, kernel.tuning.warps, columns, totals, output)
            first_column = warp_index() * columns
        places = list(self.places)
        writer = Writer(arguments.results, arguments.sinks, kernel.spec.dtype, places, thread_columns(), first_column)
        joiner = Joiner(writer, arguments)
        joiner.write(self.work(), output, joiner.prepare(self.work(), totals))
