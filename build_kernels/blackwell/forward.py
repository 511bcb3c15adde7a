"""Attention on Blackwell: one persistent kernel, with scores and output in tensor memory.

Warps          0 schedules, 1 loads, 2 issues the products and 3 stores. Warps 4 to 7 correct and finish the output.
               Each further warpgroup does the softmax of a group of 128 rows, a row to a thread.
Pipelines      queries  loader -> MMA             scores   MMA -> softmax          output   MMA -> correction
               cache    loader -> MMA (K and V)   weights  softmax -> MMA          staging  correction -> store
               ragged   loader -> loader          notes    softmax -> correction   work     scheduler -> all
Tensor memory  V up to 128 wide: two groups' scores and outputs. The weights overwrite their scores.
               Wider: one group's. The weights go through shared memory.
Shared memory  Q, the ring of K and V, two panels of finished output, the notes, and a kilobyte of barriers and work.

In a pair, both blocks work out the same schedule and take different rows, and only the leader issues products.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from cutlass import Float32, Int32

from build_kernels.attention.changes import Custom
from build_kernels.attention.schedule import schedule
from build_kernels.attention.scorer import Scorer
from build_kernels.attention.scores import Held
from build_kernels.attention.softmax import Softmax
from build_kernels.attention.units import Shape
from build_kernels.attention.work import Work
from build_kernels.blackwell import mma
from build_kernels.blackwell.buffers import BlackwellArguments, Buffers, thread_row
from build_kernels.blackwell.correction import WHOLE_ROW, run_correction, run_store
from build_kernels.blackwell.loader import Loader
from build_kernels.blackwell.steps import Step, steps
from build_kernels.blackwell.tensor_memory import Region, TensorMemory
from build_kernels.blackwell.tuning import NOTE_BYTES, ROWS, BlackwellTuning
from build_kernels.device.fragments import Rows
from build_kernels.device.memory import store
from build_kernels.device.pipeline import Stage
from build_kernels.device.queue import Queue, QueueOutlet
from build_kernels.device.roles import Role, run_roles
from build_kernels.device.shared import SharedMemory, Tile
from build_kernels.device.threads import WARP, WARPGROUP
from build_kernels.device.tracing import Registers, Variable, either, loop, when
from fmha_runtime.packs.manifest import Spec

MMA_WARP = 2


class Kernel:
    Arguments = BlackwellArguments

    def __init__(self, spec: Spec, tuning: BlackwellTuning) -> None:
        self.spec, self.tuning = spec, tuning
        self.memory = memory = SharedMemory()
        self.buffers = buffers = Buffers(memory, spec, tuning)
        self.threads, self.cluster = WARPGROUP * (2 + buffers.groups), tuning.cluster
        self.tile_q, self.tile_k = ROWS * buffers.groups * self.cluster, tuning.tile_k
        users = [MMA_WARP, *range(WARPGROUP // WARP, self.threads // WARP)]
        self.tensor_memory = TensorMemory(memory, buffers.cluster, buffers.tensor_columns, users)
        self.queue = Queue(memory, readers=self.threads // WARP - 1, record=Work)
        self.shared_bytes = memory.bytes
        self.tiles = {"q": buffers.q_tile, "k": buffers.k_tile, "v": buffers.v_tile, "out": buffers.out_tile}

    def run(self, arguments: BlackwellArguments, custom: Custom) -> None:
        buffers, queue, tuning = self.buffers, self.queue, self.tuning
        shape = Shape(self.tile_q // ROWS, self.tile_q, self.tile_k, self.spec.biased, self.cluster)
        self.memory.initialise()
        with self.tensor_memory.allocated() as allocation:
            helpers = [
                lambda: schedule(arguments, shape, QueueOutlet(queue), custom),
                lambda: Loader(buffers, queue, arguments).run(),
                lambda: Issuer(buffers, allocation).run(queue),
                lambda: run_store(buffers, queue, arguments),
            ]
            roles = [
                Role.of_warps(helpers, tuning.helper_registers),
                Role(lambda _: run_correction(buffers, queue, arguments, allocation), tuning.correction_registers),
            ]
            run_roles(roles, lambda group: Group(self, arguments, custom, allocation, group).run(), buffers.groups)


class Issuer:
    """The warp that issues the products. While one group does its softmax, the tensor cores work for the other."""

    def __init__(self, buffers: Buffers, allocation: Region) -> None:
        self._buffers, self._allocation, self._groups = buffers, allocation, range(buffers.groups)
        self._cache, self._key_stage, self._value_stage = buffers.cache.reader(), Variable(0), Variable(0)
        self._queries = [buffers.queries.reader(group) for group in self._groups]
        self._scores = [buffers.scores.writer(group) for group in self._groups]
        self._weights = [buffers.weights.pipeline.reader(group) for group in self._groups]
        self._output = [buffers.output.writer(group) for group in self._groups]

    def run(self, queue: Queue) -> None:
        for ahead, behind in steps(queue):
            with when(self._buffers.cluster.rank == 0):
                for group in self._groups:
                    self._buffers.in_order(partial(self._score, group, ahead), partial(self._weigh, group, behind))

    def _score(self, group: int, step: Step) -> None:
        buffers, queries = self._buffers, self._queries[group]
        with when(step.exists), self._shared(group, self._key_stage, buffers.k_tile) as keys:
            with when(step.first):
                queries.acquire()
            with self._scores[group].stage():
                scores = buffers.scores_in(self._allocation, group)
                mma.multiply(buffers.cluster, scores, buffers.q_tile.at(queries.latest.address), keys)
            with when(step.last):
                queries.release(queries.latest)

    def _weigh(self, group: int, step: Step) -> None:
        buffers, allocation = self._buffers, self._allocation
        with (
            when(step.exists),
            self._shared(group, self._value_stage, buffers.v_tile) as values,
            self._output[group].stage(),
            self._weights[group].stage() as stage,
        ):
            weights = buffers.weights.operand(stage, buffers.scores_in(allocation, group))
            output = buffers.output_in(allocation, group)
            mma.multiply(buffers.cluster, output, weights, values, down=True, add=step.tile > 0)

    @contextmanager
    def _shared(self, group: int, index: Variable, tile: Tile) -> Iterator[Tile]:
        """A tile of K or V, which the first group acquires and the last releases."""
        if group == self._groups[0]:
            index.value = self._cache.acquire().index
        stage = Stage(self._buffers.cache.ring, index.value)
        yield tile.at(stage.address)
        if group == self._groups[-1]:
            self._cache.release(stage)


class Row(Registers):
    """One thread's scores."""

    def read(self) -> Rows:
        return [list(self)]

    def write(self, rows: Rows) -> None:
        self.assign(rows[0])


class Group:
    """A warpgroup that does the softmax."""

    def __init__(
        self, kernel: Kernel, arguments: BlackwellArguments, custom: Custom, allocation: Region, group: Int32
    ) -> None:
        self._buffers = buffers = kernel.buffers
        self._queue, self._region = kernel.queue, buffers.scores_in(allocation, group)
        self._scores, self._notes = buffers.scores.reader(group), buffers.notes.writer(group)
        self._weights = buffers.weights.pipeline.writer(group)
        self._row, row_group = Row(kernel.tile_k), buffers.row_group(group)
        held, places = Held(self._row, 1, WHOLE_ROW, kernel.tile_k), [arguments.packing.place(row_group, thread_row())]
        self._scorer = Scorer(held, places, kernel.spec, arguments, custom, row_group)
        self._softmax = Softmax(self._row, 1, 1, self._put)

    def run(self) -> None:
        softmax, slack = self._softmax, self._buffers.weights.slack
        for work, tiles in self._queue:
            scale = self._scorer.begin(work)
            for tile in loop(0, tiles):
                self._take_scores(work, tile)
                either(tile == 0, partial(softmax.begin, scale), partial(softmax.follow, self._note, slack))
            (total,) = softmax.totals()
            self._note([total.value, total.reference])
        self._weights.drain()

    def _take_scores(self, work: Work, tile: Int32) -> None:
        self._drop = partial(self._scorer.drop, work=lambda: work, step=tile)
        self._scorer.fetch(lambda: work, tile)
        with self._scores.stage():
            self._row.assign(self._region.load())
        self._scorer.apply(lambda: work, tile)

    def _put(self, weights: Rows) -> None:
        self._buffers.weights.put(self._weights, weights[0], self._region, thread_row(), self._drop)

    def _note(self, numbers: Sequence[Float32]) -> None:
        with self._notes.stage() as stage:
            store(stage.address + thread_row() * NOTE_BYTES, numbers)
