"""dK and dV of wide heads in one pass, though a warpgroup has registers for only one of them.

Both groups hold the same 64 keys. The leader makes the weights and dV, and relays the weights in float32 to the
follower, which makes dP, dS and dK. So no product is repeated, and one's arithmetic falls under the other's products.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cutlass import Float32, Int32

from build_kernels.attention.backward.schedule import Step
from build_kernels.attention.changes import Custom
from build_kernels.device.fragments import Accumulator
from build_kernels.device.pipeline import Cursor
from build_kernels.device.relay import receive, send
from build_kernels.hopper import wgmma
from build_kernels.hopper.backward_group import Group

if TYPE_CHECKING:
    from build_kernels.hopper.backward import Kernel


class _Partner(Group):
    def __init__(self, kernel: Kernel, arguments: Any, custom: Custom) -> None:
        super().__init__(kernel, arguments, custom, Int32(0))
        assert kernel.relay and kernel.statistics
        self.relay, self.statistics = Cursor(kernel.relay.ring), kernel.statistics


class Leader(_Partner):
    PRODUCTS = (0,)
    second: Accumulator

    def step(self, step: Step) -> None:
        weigher, (queries, douts), scores = self.weigher, self.passing, Accumulator(self.kernel.geometry.passing)
        weigher.request(self.share.held(scores, None), self.work, step)
        queries.next_full()
        self.start_product(scores, 0)
        weigher.fetch(self.statistics.address(queries.latest))
        wgmma.wait(scores)
        self.held[0].latest.free.arrive(only_if=step.is_last)
        weigher.weigh()
        weigher.finish(self.round)
        douts.next_full()
        self.start_second()
        send(self.relay, list(scores))
        queries.latest.free.arrive()
        wgmma.wait(self.second)
        douts.latest.free.arrive()


class Follower(_Partner):
    PRODUCTS = (1,)
    first: Accumulator

    def step(self, step: Step) -> None:
        weigher, (queries, douts) = self.weigher, self.passing
        weights, dweights = (Accumulator(self.kernel.geometry.passing) for _ in range(2))
        weigher.request(self.share.held(weights, dweights), self.work, step)
        douts.next_full()
        self.start_product(dweights, 1)
        weigher.locate(self.statistics.address(queries.next_full()))
        wgmma.wait(dweights)
        self.held[1].latest.free.arrive(only_if=step.is_last)
        douts.latest.free.arrive()
        weights.assign(*receive(self.relay, (len(weights), Float32)))
        weigher.finish(self.round)
        self.start_first()
        wgmma.wait(self.first)
        queries.latest.free.arrive()
