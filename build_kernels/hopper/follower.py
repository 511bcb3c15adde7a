"""MLA's output is too wide for one warpgroup. So the leader makes the weights, and a follower takes half the columns.

The leader sends each tile's weights, with the factors by which their rows' output must first be rescaled. At the end of
a piece of work it sends what its joiner has prepared.
"""

from __future__ import annotations

from collections.abc import Sequence

from cutlass import Float32, Int32

from build_kernels.attention.joins import Joiner
from build_kernels.attention.results import Writer
from build_kernels.attention.work import Work
from build_kernels.device.fragments import Accumulator, Fragment, thread_columns, thread_rows
from build_kernels.device.pipeline import Cursor
from build_kernels.device.relay import Relay, receive, send
from build_kernels.device.threads import any_lane
from build_kernels.device.tracing import Registers, loop, when
from build_kernels.feeds.cache import Reader
from build_kernels.hopper import wgmma
from build_kernels.hopper.buffers import Buffers, HopperArguments
from build_kernels.hopper.tuning import RELAYED_FLOATS

ROWS = 2
"""Of one thread."""


class Leader:
    def __init__(self, relay: Relay) -> None:
        self._cursor, self.factors = Cursor(relay.ring), Registers(ROWS)
        self.factors.assign([1.0] * ROWS)

    def send_weights(self, weights: Fragment) -> None:
        send(self._cursor, list(weights), list(self.factors))
        self.factors.assign([1.0] * ROWS)

    def send_prepared(self, prepared: Sequence[Float32]) -> None:
        send(self._cursor, prepared)


def follow(buffers: Buffers, arguments: HopperArguments) -> None:
    assert buffers.relay
    relay, values = Cursor(buffers.relay.ring), Reader(buffers.keys, arguments.gathering.is_on != 0)
    weights = Fragment(buffers.tuning.tile_k, buffers.types.weights)
    output = Accumulator(buffers.spec.value_dim - buffers.first_key_column, widest=buffers.widest_product)
    places = [arguments.packing.place(0, row) for row in thread_rows()]
    writer = Writer(
        arguments.results, arguments.sinks, buffers.types.out, places, thread_columns(), buffers.first_key_column
    )
    for slot, tiles in buffers.queue.slots():
        for tile in loop(0, tiles):
            words, factors = receive(relay, (len(weights), Int32), (ROWS, Float32))
            weights.assign(words)
            with when(any_lane((factors[0] < 1.0) | (factors[1] < 1.0)), rare=True):
                output.scale(factors)
            own = values.next().part(0, output.columns)
            wgmma.multiply(output, weights, wgmma.Operand(own, down=True), accumulate=tile > 0)
            wgmma.wait(output)
            values.release()
        (prepared,) = receive(relay, (RELAYED_FLOATS, Float32))
        Joiner(writer, arguments).write(Work.read(slot), output, prepared)
