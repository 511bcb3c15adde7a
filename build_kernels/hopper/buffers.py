"""The forward kernel's parameters, and the shared memory through which its warps pass tiles."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Int32

from build_kernels.attention.bias import Staging
from build_kernels.attention.picks import Picks
from build_kernels.attention.softmax import CoarseSoftmax, Softmax
from build_kernels.attention.work import Work
from build_kernels.device.queue import Queue
from build_kernels.device.relay import Relay
from build_kernels.device.shared import SharedMemory, Tile
from build_kernels.device.threads import WARP, WARPGROUP
from build_kernels.device.tma import TensorMap
from build_kernels.feeds.boxes import BoxedArguments
from build_kernels.feeds.cache import CacheLoader, Feed, Fencer
from build_kernels.feeds.convert import Converter
from build_kernels.feeds.queries import QueryLoader
from build_kernels.feeds.rows import Gathering
from build_kernels.hopper import wgmma
from build_kernels.hopper.tuning import RELAYED_FLOATS, ForwardTuning
from build_kernels.limits import forward_types
from fmha_runtime.dtypes import FP8
from fmha_runtime.packs.manifest import Spec

GROUP_WARPS = WARPGROUP // WARP


@dataclass(frozen=True)
class HopperArguments(BoxedArguments):
    gathering: Gathering


@dataclass(frozen=True)
class LatentArguments(HopperArguments):
    """Those of MLA."""

    q_rope: TensorMap
    rope_column: Int32
    """Where, in `q_rope`, lie the queries' columns past the values' width."""
    picks: Picks


def picks_of(arguments: HopperArguments) -> Picks | None:
    return arguments.picks if isinstance(arguments, LatentArguments) else None


class Buffers:
    """For MLA, `values` holds the keys' first columns and `keys` the rest, of which a follower takes its values."""

    def __init__(self, spec: Spec, tuning: ForwardTuning) -> None:
        self.spec, self.tuning, self.types = spec, tuning, forward_types(spec)
        self.softmax = CoarseSoftmax if self.types.weights == FP8 else Softmax
        self.groups = tuning.tile_q // wgmma.ROWS
        self.threads = WARPGROUP * tuning.warpgroups(spec)
        self.widest_product = 256 if self.threads < 512 else 128
        self.memory = memory = SharedMemory(
            constant_start=not (spec.variant or spec.general)
        )  # with it, variants spill
        self.converters: list[Converter] = []
        self.fencer: Fencer | None = None
        query_tile = Tile(wgmma.ROWS, spec.head_dim, spec.dtype)
        self.q_loader = QueryLoader(memory, query_tile, tuning.q_stages, self.groups, readers=GROUP_WARPS)
        key_columns, value_columns = tuning.columns(spec)
        self.first_key_column = spec.head_dim - key_columns
        self.k_loader, self.keys = self._feed(key_columns, spec.dtype, is_keys=True)
        self.v_loader, self.values = self._feed(value_columns, self.types.weights, is_keys=False)
        self.queue = Queue(memory, readers=self.threads // WARP - 1, record=Work)
        self.staging = Staging(memory, GROUP_WARPS * self.groups, tuning.tile_k) if tuning.stages_bias else None
        self.relay = Relay(memory, [tuning.tile_k // 4, RELAYED_FLOATS]) if spec.values_in_keys else None

    def _feed(self, columns: int, dtype: str, *, is_keys: bool) -> tuple[CacheLoader, Feed]:
        """The loader of a cache, and the feed that brings it to the tensor cores as `dtype`."""
        tuning, tile = self.tuning, Tile(self.tuning.tile_k, columns, self.spec.kv_dtype)
        has_follower, is_direct = (
            is_keys and self.spec.values_in_keys,
            dtype == tile.dtype and (is_keys or dtype != FP8),
        )
        readers = GROUP_WARPS * (self.groups + has_follower)
        loader = CacheLoader(
            self.memory,
            tile,
            tuning.stages,
            readers if is_direct else GROUP_WARPS,
            leads=is_keys,
            clears=has_follower or not is_keys,
            prefetches=tuning.prefetchers > is_keys,
            spare_registers=tuning.helper_registers - 40,
            first_column=self.first_key_column if is_keys else 0,
        )
        if tile.dtype != FP8:
            return loader, loader
        if is_direct:  # the warpgroup that converts V has time for it
            self.fencer = Fencer(self.memory, loader)
            return loader, self.fencer
        self.converters.append(Converter(self.memory, loader, dtype, tuning.wide_stages, readers))
        return loader, self.converters[-1]
