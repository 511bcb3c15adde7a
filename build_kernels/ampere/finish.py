"""The launch after the backward pass, which rounds the sums of dQ. A warp takes eight rows of one slot.

Warps past the last slot write it again.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass

from cutlass import Float32, Int32, Int64

from build_kernels.ampere.sums import SQUARE, square_at
from build_kernels.attention.backward.arguments import Order, Shape
from build_kernels.attention.backward.workspace import Ledger
from build_kernels.attention.scores import Scoring
from build_kernels.device.arithmetic import divide, pack
from build_kernels.device.memory import Array, load_words, store
from build_kernels.device.shared import LINE
from build_kernels.device.threads import WARP, block_index, follow_previous_launch, lane_index, thread_index
from build_kernels.device.tracing import Registers, loop, minimum, when, where
from fmha_runtime.packs.manifest import Spec

WARPS = 4


@dataclass(frozen=True)
class FinishArguments:
    shape: Shape
    scoring: Scoring
    order: Order
    dq: Array
    sum_columns: Int32


class Kernel:
    Arguments = FinishArguments
    threads, cluster, shared_bytes = WARPS * WARP, 1, 0
    tile_q, tile_k = WARPS * SQUARE, 4 * SQUARE

    def __init__(self, spec: Spec, tuning: object) -> None:
        self.dtype = spec.dtype

    def run(self, arguments: FinishArguments) -> None:
        shape, workspace, lane = arguments.shape, arguments.shape.workspace, lane_index()
        slot, square = divide(block_index() * WARPS + (thread_index() >> 5), workspace.tile_q // SQUARE)
        first_row, slot = square * SQUARE, minimum(slot, workspace.tiles * shape.heads - 1)
        follow_previous_launch()
        ledger, row = Ledger.read(workspace.ledger(slot)), first_row + (lane >> 2)
        blank = where(ledger.first < 0, shape.batch.poison, 0.0)
        with when(row < ledger.rows):
            target = arguments.dq.at(ledger.batch, ledger.row + row, ledger.head)
            for column in loop(SQUARE * (lane & 3), shape.head_dim, self.tile_k):
                total = Registers(SQUARE)
                total.assign([blank] * SQUARE)
                for chain in loop(0, where(ledger.expected > 0, 1 << arguments.order.chain_bits, 0)):
                    own = workspace.in_chain(slot, chain, shape.heads)
                    evens = square_at(workspace, arguments.sum_columns, own, first_row, column) + Int64(
                        16 * (lane >> 2)
                    )
                    pairs = zip(*(load_words(evens + odd * LINE, 4, Float32) for odd in (0, 1)), strict=True)
                    total.assign(map(operator.add, total, (value for pair in pairs for value in pair)))
                store(target + Int64(2 * column), pack([x * arguments.scoring.scale for x in total], self.dtype))
