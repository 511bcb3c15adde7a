"""The backward pass on `mma.sync`: a persistent kernel that holds a tile of keys while queries pass.

Warps          All schedule, copy and compute. In the first half of a step each makes patches of P and dS, transposed.
               In the second, half of them add to blocks of dV and half to blocks of dK, and all make a part of dQ.
Shared memory  K and V, the ring of Q and dO with their statistics, and one tile with P and dS side by side.

Reads of shared memory bound it, and square blocks need the fewest for their products. So P and dS change hands.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from cutlass import Int32, Int64

from build_kernels.ampere.backward_tuning import BackwardTuning, width
from build_kernels.ampere.mma import Part, Strips, multiply, own_rows
from build_kernels.ampere.sums import Sender
from build_kernels.attention.backward.arguments import PassArguments
from build_kernels.attention.backward.changed_weights import ChangedWeights
from build_kernels.attention.backward.schedule import Geometry, Scheduler, Step, Work
from build_kernels.attention.backward.weights import Share, Weights
from build_kernels.attention.backward.workspace import statistics_of
from build_kernels.attention.bias import Staging
from build_kernels.attention.changes import Custom
from build_kernels.attention.results import store_row
from build_kernels.device.arithmetic import pack
from build_kernels.device.fragments import WARP_ROWS, Fragment, Rows, thread_columns
from build_kernels.device.memory import Array
from build_kernels.device.outlet import Desk
from build_kernels.device.shared import SharedMemory, Tile
from build_kernels.device.threads import WARP, follow_previous_launch, sync_block, thread_index, uniform, warp_index
from build_kernels.device.tracing import Value, afresh, loop, when, where
from build_kernels.feeds.chunks import Copier, Ring, commit, copy, land
from build_kernels.feeds.rows import RowSource
from build_kernels.limits import statistic_planes
from build_kernels.small.prepare import sum_sink_terms
from fmha_runtime.packs.manifest import Spec

DQ_ROWS = 32
"""Of a warp's part."""


@dataclass(frozen=True)
class BackwardArguments(PassArguments):
    q_rows: RowSource
    k_rows: RowSource
    v_rows: RowSource
    dout_rows: RowSource
    dk: Array
    dv: Array
    sum_columns: Int32


class Kernel:
    Arguments, cluster = BackwardArguments, 1

    def __init__(self, spec: Spec, tuning: BackwardTuning) -> None:
        self.spec, self.tuning, self.width = spec, tuning, width(spec)
        self.threads, self.blocks_per_sm = WARP * tuning.warps, tuning.blocks
        self.tile_q, self.tile_k, self.geometry = tuning.tile, tuning.held, Geometry(True, tuning.held, tuning.tile)
        self.memory = memory = SharedMemory()
        self.desk, self.planes = Desk.reserve(memory, Work), statistic_planes(spec)
        self.statistics = memory.reserve(4 * self.planes * tuning.tile * tuning.stages)
        self.k, self.v = (Ring.reserve(memory, Tile(tuning.held, self.width, spec.dtype)) for _ in range(2))
        passing = Tile(tuning.tile, self.width, spec.dtype)
        self.q, self.dout = (Ring.reserve(memory, passing, tuning.stages) for _ in range(2))
        self.exchange = Ring.reserve(memory, Tile(tuning.held, 2 * tuning.tile, spec.dtype))
        self.staging = Staging(memory, tuning.warps, tuning.span) if tuning.stages_bias else None
        self.shared_bytes = memory.bytes

    def run(self, arguments: BackwardArguments, custom: Custom) -> None:
        follow_previous_launch()
        with when(warp_index() == 0):
            sum_sink_terms(arguments.shape, arguments.dsinks, self.spec.dtype)
        scheduler = Scheduler(arguments.shape, arguments.order, self.geometry, custom)
        for work in scheduler.fill(self.desk):
            Warp(self, arguments, custom, work).run()

    def statistics_at(self, index: Value, query: Int32) -> Int32:
        """Of the patch that starts at a query of a step. Each patch's planes lie together."""
        stage = index % self.tuning.stages
        return self.memory.address(self.statistics + 4 * self.planes * (stage * self.tuning.tile + query))


class Warp:
    """One warp's part in a piece of work."""

    def __init__(self, kernel: Kernel, arguments: BackwardArguments, custom: Custom, work: Callable[[], Work]) -> None:
        self.kernel, self.arguments, self.custom, self.work = kernel, arguments, custom, work
        spec, tuning, warp = kernel.spec, kernel.tuning, warp_index()
        self.copier, self.warp = Copier(kernel.threads), warp

        bands = tuning.held // tuning.rows
        first_row, self.spans = warp % bands * tuning.rows, (warp // bands * tuning.span, tuning.warps // bands)
        patches = replace(kernel.geometry, passing=tuning.span)
        self.share = Share(patches, first_row, tuning.rows, own_rows(first_row, tuning.rows), thread_columns())
        self.weigher = (
            ChangedWeights(self.share, arguments, spec, custom, kernel.staging and kernel.staging.of_warp(warp >> 2))
            if spec.biased or custom
            else Weights(self.share, arguments, custom, early=1)
        )

        rows, half = min(tuning.held, 64), tuning.warps // 2
        bands = tuning.held // rows
        self.total, self.gives_dk = Strips(rows, kernel.width * bands // half), warp >= half
        self.first_row, self.first_column = warp % bands * rows, warp % half // bands * self.total.columns

    def run(self) -> None:
        kernel, work, lists = self.kernel, self.work(), self.custom.lists
        self.total.fill(work.blank)
        with when(uniform(work.count) > 0):
            for ring, source in ((kernel.k, self.arguments.k_rows), (kernel.v, self.arguments.v_rows)):
                self.copier.start_run(ring[0], source, (work.held_batch, work.held_row, work.held_head), work.used)
            self.fetch(0, work.listed(0, kernel.tuning.tile, lists) if lists else work.start, 0)
            self.weigher.begin(work)
            for step in work.steps(kernel.tuning.tile, lists):
                self.step(step)
        self.write()

    def step(self, step: Step) -> None:
        tuning, (first, sharers) = self.kernel.tuning, self.spans
        land()
        if tuning.stages > 1:
            self.fetch_next(step)
        for query in loop(first, tuning.tile, sharers * tuning.span):
            self.patch(step, query)
        sync_block()
        self.add_to_total(step)
        if tuning.stages == 1:
            sync_block()
            self.fetch_next(step)
        self.send_dq(step)

    def fetch_next(self, step: Step) -> None:
        with when(~step.is_last):
            work, index, tile, lists = self.work(), step.index + 1, self.kernel.tuning.tile, self.custom.lists
            position, head = (work.listed(index, tile, lists), 0) if lists else step.following(work.heads, tile)
            self.fetch(index, position, head)

    def fetch(self, index: Value, position: Int32, head: Value) -> None:
        kernel, arguments, work, tuning = self.kernel, self.arguments, self.work(), self.kernel.tuning
        place = work.passing_batch, work.passing_row + position, work.passing_head + head
        for ring, source in ((kernel.q, arguments.q_rows), (kernel.dout, arguments.dout_rows)):
            self.copier.start_run(ring[index], source, place, work.length - position)
        query, slot = 4 * afresh(thread_index()), work.slot + head * work.head_slots
        target = kernel.statistics_at(index, query & -tuning.span) + 4 * (query & (tuning.span - 1))
        with when(query < tuning.tile):
            for statistic in statistics_of(self.custom):
                first = arguments.shape.workspace.statistic(statistic, slot, position)
                copy(target + 4 * statistic.plane * tuning.span, first + Int64(4 * query))
        commit()

    def patch(self, step: Step, query: Int32) -> None:
        """Leaves P and dS of a span of the step's queries in shared memory."""
        kernel, weigher, spec, tuning = self.kernel, self.weigher, self.kernel.spec, self.kernel.tuning
        scores, dweights = (Strips(tuning.rows, tuning.span) for _ in range(2))

        def product(result: Strips, held: Ring, passing: Ring, depth: int) -> None:
            left, right = Part(held[0], self.share.first_row), Part(passing[step.index], query)
            result.fill(0.0)
            multiply(result, left.as_left(), right.as_right(), depth, spec.dtype)

        def rounded(rows: Rows) -> list[Fragment]:
            fragments = [Fragment(tuning.span, spec.dtype) for _ in range(tuning.rows // WARP_ROWS)]
            for i, fragment in enumerate(fragments):
                fragment.write(rows[2 * i : 2 * i + 2])
            return fragments

        def hand_over(weights: Rows, dscores: Rows | None) -> None:
            assert dscores
            kept = rounded(weights)
            weigher.drop(kept[0])
            for fragments, column in ((kept, query), (rounded(dscores), tuning.tile + query)):
                Part(kernel.exchange[0], self.share.first_row, column).store(fragments)

        weigher.request(self.share.held(scores, dweights), self.work, replace(step, position=step.position + query))
        weigher.fetch(kernel.statistics_at(step.index, query))
        product(scores, kernel.k, kernel.q, spec.head_dim)
        product(dweights, kernel.v, kernel.dout, spec.value_dim)
        weigher.weigh()
        weigher.finish(hand_over)

    def add_to_total(self, step: Step) -> None:
        kernel, tile = self.kernel, self.kernel.tuning.tile
        q, dout = kernel.q[step.index], kernel.dout[step.index]
        left = Part(kernel.exchange[0], self.first_row, where(self.gives_dk, tile, 0))
        right = Part(q.at(where(self.gives_dk, q.address, dout.address)), 0, self.first_column)
        multiply(self.total, left.as_left(), right.as_right(down=True), tile, kernel.spec.dtype)

    def send_dq(self, step: Step) -> None:
        kernel, tuning = self.kernel, self.kernel.tuning
        rows = min(tuning.tile, DQ_ROWS)
        bands = tuning.tile // rows
        dq = Strips(rows, min(kernel.width * bands // tuning.warps, 64))
        row, stride = self.warp % bands * rows, tuning.warps // bands * dq.columns
        sender = Sender(self.arguments, kernel.geometry, self.arguments.sum_columns, tuning.warps)
        with sender.in_turn(self.work, step, self.custom):
            for column in loop(self.warp // bands * dq.columns, self.arguments.shape.head_dim, stride):
                left, right = Part(kernel.exchange[0], 0, tuning.tile + row), Part(kernel.k[0], 0, column)
                dq.fill(0.0)
                multiply(dq, left.as_left(down=True), right.as_right(down=True), tuning.held, kernel.spec.dtype)
                sender.add(dq.read(), row, column)

    def write(self) -> None:
        arguments, work, general = self.arguments, self.work(), self.custom.general

        def own(of_dk: Value, of_dv: Value) -> Value:
            return where(self.gives_dk, of_dk, of_dv)

        array = Array(
            *(own(*(getattr(x, field.name) for x in (arguments.dk, arguments.dv))) for field in fields(Array))
        )
        factor = own(arguments.scoring.scale, general.dropout.gain if general else 1.0)
        columns = own(arguments.shape.head_dim, arguments.shape.value_dim) - self.first_column
        rows = self.total.read()
        for row, values in zip(own_rows(self.first_row, 8 * len(rows)), rows, strict=True):
            words = pack([value * factor for value in values], self.kernel.spec.dtype)
            address = array.at(work.held_batch, work.held_row + row, work.result_head) + 2 * self.first_column
            store_row(address, words, where(row < work.rows, columns, 0), thread_columns())
