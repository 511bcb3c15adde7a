"""The pass that holds queries and adds up the weights of those whose LSE is extreme. Nearly always it finds none."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from cutlass import Int32

from build_kernels.ampere.mma import Part, Strips, multiply, own_rows
from build_kernels.attention.backward.arguments import PassArguments
from build_kernels.attention.backward.changed_weights import ChangedWeights, RowSums
from build_kernels.attention.backward.schedule import ExtremesScheduler, Geometry, Work
from build_kernels.attention.backward.weights import Share
from build_kernels.attention.changes import Custom
from build_kernels.device.fragments import WARP_ROWS, thread_columns
from build_kernels.device.outlet import Desk
from build_kernels.device.shared import SharedMemory, Tile
from build_kernels.device.threads import WARP, follow_previous_launch, sync_block, uniform, warp_index
from build_kernels.device.tracing import when
from build_kernels.feeds.chunks import Copier, Ring, commit, land
from build_kernels.feeds.rows import RowSource
from fmha_runtime.packs.manifest import Spec

WARPS = 4


@dataclass(frozen=True)
class NormArguments(PassArguments):
    q_rows: RowSource
    k_rows: RowSource


class Kernel:
    Arguments, threads, cluster = NormArguments, WARPS * WARP, 1
    tile_q, tile_k = WARPS * WARP_ROWS, 32

    def __init__(self, spec: Spec, tuning: object) -> None:
        self.spec, self.geometry, memory = spec, Geometry(False, self.tile_q, self.tile_k), SharedMemory()
        self.desk = Desk.reserve(memory, Work)
        tiles = (Tile(rows, spec.head_dim, spec.dtype) for rows in (self.tile_q, self.tile_k))
        self.q, self.k = (Ring.reserve(memory, tile) for tile in tiles)
        self.shared_bytes = memory.bytes

    def run(self, arguments: NormArguments, custom: Custom) -> None:
        follow_previous_launch()
        if custom.has_extremes:
            scheduler = ExtremesScheduler(arguments.shape, arguments.order, self.geometry, custom)
            for work in scheduler.fill(self.desk):
                with when(uniform(work().count) > 0):
                    self._add_up(arguments, custom, work)

    def _add_up(self, arguments: NormArguments, custom: Custom, read: Callable[[], Work]) -> None:
        work, copier, first_row = read(), Copier(self.threads), warp_index() * WARP_ROWS
        share = Share(self.geometry, first_row, WARP_ROWS, own_rows(first_row, WARP_ROWS), thread_columns())
        weigher, sums = ChangedWeights(share, arguments, self.spec, custom, None), RowSums(share)
        weigher.begin(work)
        copier.start_run(self.q[0], arguments.q_rows, (work.held_batch, work.held_row, work.held_head), work.used)
        for step in work.steps(self.tile_k, custom.lists):
            place = work.passing_batch, work.passing_row + step.position, work.passing_head
            copier.start_run(self.k[0], arguments.k_rows, place, work.length - step.position)
            commit()
            scores = Strips(WARP_ROWS, self.tile_k)
            weigher.request(share.held(scores, None), read, step)
            weigher.fetch(Int32(0))
            land()
            scores.fill(0.0)
            left, right = Part(self.q[0], first_row).as_left(), Part(self.k[0]).as_right()
            multiply(scores, left, right, self.spec.head_dim, self.spec.dtype)
            weigher.finish(sums.add)
            sync_block()
        weigher.renormalise(work, sums.totals())
