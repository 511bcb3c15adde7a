"""Attention on Hopper: one persistent kernel for prefill and decode.

Warps          0 schedules, and 1, 2 and 3 load Q, K and V. One or two warpgroups convert a cache in fp8.
               Each further warpgroup is a `Group`, and computes 64 rows. For MLA, a follower takes half their output.
Pipelines      work    scheduler -> all           Q       loader -> one group
               K, V    loader -> [converter ->] all groups
Shared memory  the rings of Q, K and V, and a kilobyte of barriers and work. The output goes from registers to memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from cutlass import Int32

from build_kernels.attention.changes import Custom
from build_kernels.attention.schedule import FOR_LONG_QUERIES, schedule
from build_kernels.attention.units import Shape
from build_kernels.attention.work import Work
from build_kernels.device.queue import QueueOutlet
from build_kernels.device.roles import Role, run_roles
from build_kernels.device.tma import TensorMap
from build_kernels.device.tracing import either, loop, when
from build_kernels.feeds.boxes import prefetch
from build_kernels.feeds.convert import Converter
from build_kernels.feeds.rows import Gathering
from build_kernels.hopper.buffers import Buffers, HopperArguments, LatentArguments, picks_of
from build_kernels.hopper.follower import follow
from build_kernels.hopper.group import Group
from build_kernels.hopper.tuning import FOLLOWER_REGISTERS, ForwardTuning
from fmha_runtime.packs.manifest import Spec


class Kernel:
    cluster = 1

    def __init__(self, spec: Spec, tuning: ForwardTuning) -> None:
        self.Arguments = LatentArguments if spec.values_in_keys else HopperArguments
        self.spec, self.tuning = spec, tuning
        self.buffers = buffers = Buffers(spec, tuning)
        self.tile_q, self.tile_k = tuning.tile_q, tuning.tile_k
        self.threads, self.shared_bytes = buffers.threads, buffers.memory.bytes
        self.always_zero = FOR_LONG_QUERIES if spec.kind == "decode" and not (spec.variant or spec.general) else ()
        queries = buffers.q_loader.tile
        self.tiles = {"q": queries, "q_rope": queries, "k": buffers.k_loader.tile, "v": buffers.v_loader.tile}

    def run(self, arguments: HopperArguments, custom: Custom) -> None:
        buffers, tuning, picks = self.buffers, self.tuning, picks_of(arguments)
        queue, cache, gathering = buffers.queue, arguments.cache, arguments.gathering
        buffers.memory.initialise()
        ahead = partial(self._prefetch, arguments) if self.spec.kind == "decode" else None
        shape = Shape(buffers.groups, self.tile_q, self.tile_k, self.spec.biased, takes_shares=not self.spec.sparse)
        shape = replace(shape, weight_gain=buffers.softmax.GAIN)
        feeders = [
            lambda: schedule(arguments, shape, QueueOutlet(queue), custom, ahead, picks),
            lambda: buffers.q_loader.run(queue, self._query_sources(arguments), arguments.packing),
            lambda: buffers.k_loader.run(queue, cache, gathering, arguments.k, gathering.k, picks, custom.lists),
            lambda: buffers.v_loader.run(queue, cache, gathering, arguments.v, gathering.v, picks, custom.lists),
        ]
        roles = [Role.of_warps(feeders, tuning.helper_registers)]
        teams = tuning.widening_groups(self.spec)
        roles += [
            Role(partial(self._convert, buffers.converters[i::teams], gathering), tuning.helper_registers)
            for i in range(teams)
        ]
        if buffers.relay:
            roles.append(Role(lambda _: follow(buffers, arguments), FOLLOWER_REGISTERS))
        run_roles(roles, lambda group: Group(buffers, arguments, custom, group).run(), buffers.groups)

    def _query_sources(self, arguments: HopperArguments) -> list[tuple[TensorMap, range]]:
        if not isinstance(arguments, LatentArguments):
            return [(arguments.q, range(self.spec.head_dim))]
        rope = replace(arguments.q_rope, first_column=arguments.rope_column)
        return [(arguments.q, range(self.spec.value_dim)), (rope, range(self.spec.value_dim, self.spec.head_dim))]

    def _prefetch(self, arguments: HopperArguments, work: Work) -> None:
        loaders = (self.buffers.k_loader, arguments.k), (self.buffers.v_loader, arguments.v)
        with when(arguments.gathering.is_on == 0):
            prefetch([(loader.boxes(source), loader.tile) for loader, source in loaders], arguments.cache, work)

    def _convert(self, converters: Sequence[Converter], gathering: Gathering, warp: Int32) -> None:
        steps = [converter.stepper(self.tuning.helper_registers) for converter in converters]

        def run(steps: Sequence[Callable[[], None]]) -> None:
            for _, tiles in self.buffers.queue:
                for _ in loop(0, tiles):
                    for step in steps:
                        step()

        if fencer := self.buffers.fencer:
            either((gathering.is_on != 0) & (warp == 0), partial(run, [fencer.stepper(), *steps]), partial(run, steps))
        else:
            run(steps)
