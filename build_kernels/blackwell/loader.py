"""The warp that fetches queries, keys and values, in the order in which the tensor cores use them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from cutlass import Int32

from build_kernels.attention.work import Work
from build_kernels.blackwell.buffers import BlackwellArguments, Buffers
from build_kernels.blackwell.cluster import Cluster
from build_kernels.blackwell.steps import Step, steps
from build_kernels.device.pipeline import Barrier
from build_kernels.device.queue import Queue
from build_kernels.device.shared import LINE, Tile
from build_kernels.device.threads import elected
from build_kernels.device.tma import TensorMap
from build_kernels.device.tracing import Value, either, maximum, operands, ptx, when
from build_kernels.feeds.boxes import fetch
from build_kernels.feeds.pages import check_pages, first_page


@dataclass(frozen=True)
class PairedMap(TensorMap):
    """Its loads may signal a barrier in the other block of a pair."""

    def load(self, tile: Tile, place: tuple[Int32, Int32, Int32], barrier: Barrier, first_row: Value = 0) -> None:
        copy = "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes.cta_group::2"
        for panel in range(tile.panels):
            column = self.first_column + panel * tile.panel_columns
            inputs = tile.line(first_row, panel), barrier.address, self.address, column, *place
            ptx(f"{copy} [$0], [$2, {operands(3, 4)}], [$1];", *inputs)


def _source(cluster: Cluster, source: TensorMap, first_column: Value = 0) -> TensorMap:
    source.warm()
    return PairedMap(source.address, first_column=first_column) if cluster.paired else source


class Loader:
    def __init__(self, buffers: Buffers, queue: Queue, arguments: BlackwellArguments) -> None:
        self._buffers, self._queue, self._arguments, cluster = buffers, queue, arguments, buffers.cluster
        self._q, self._k = _source(cluster, arguments.q), _source(cluster, arguments.k)
        self._v = _source(cluster, arguments.v, cluster.rank * buffers.v_tile.columns)
        self._queries = [buffers.queries.writer(group) for group in range(buffers.groups)]
        self._cache = buffers.cache.writer()
        self._ragged, self._delivered = buffers.ragged.writer(), buffers.ragged.reader()

    def run(self) -> None:
        for ahead, behind in steps(self._queue):
            self._buffers.in_order(partial(self._for_scores, ahead), partial(self._for_output, behind))
        for end in (*self._queries, self._cache):
            end.drain()

    def _for_scores(self, step: Step) -> None:
        with when(step.exists):
            buffers, work = self._buffers, step.work
            counted = self._arguments.order.counter != 0
            self._queue.report_progress(step.tile, step.tiles, only_if=counted)
            cache, rows, first_key = self._arguments.cache, buffers.tile_k, step.first_key(buffers.tile_k)
            check_pages(cache, step.slot.address, work, first_key, rows, first_page(cache, work, first_key, rows))
            stage = self._cache.acquire()
            own_first = first_key + buffers.cluster.rank * buffers.k_tile.rows
            fetch(buffers.k_tile.at(stage.address), self._k, cache, work, own_first, self._cache.barrier(stage))
            with when(step.first):
                self._load_queries(work)

    def _load_queries(self, work: Work) -> None:
        tile, packing = self._buffers.q_tile, self._arguments.packing
        rows = [work.q_row + self._buffers.row_group(g) * packing.group_tokens for g in range(len(self._queries))]
        with when(elected()):  # their stages are still in use
            for row in rows:
                self._q.prefetch(tile, (work.head, row, work.q_batch))
        for end, row in zip(self._queries, rows, strict=True):
            stage = end.acquire()
            end.barrier(stage).expect(packing.heads * packing.group_tokens * (tile.panels * LINE))
            with when(elected()):
                self._q.load(tile.at(stage.address), (work.head, row, work.q_batch), end.barrier(stage))

    def _for_output(self, step: Step) -> None:
        """A weight of zero times a junk value may be NaN, so the rows past a sequence's end are cleared on the way."""
        with when(step.exists):
            work, cache, stage = step.work, self._arguments.cache, self._cache.acquire()
            tile, first_key = self._buffers.v_tile.at(stage.address), step.first_key(self._buffers.tile_k)
            load = partial(fetch, tile, self._v, cache, work, first_key)

            def load_and_clear() -> None:
                load(self._ragged.barrier(self._ragged.acquire()))
                with self._delivered.stage():
                    tile.clear_from(maximum(work.length - first_key, 0))
                self._cache.release(stage)

            ragged = (work.length - first_key < tile.rows) & (cache.has_junk != 0)
            either(ragged, load_and_clear, lambda: load(self._cache.barrier(stage)))
