"""SGLang's cache, whose interface changed at 1.0. Windowed layers may have a pool of their own, with other slots."""

from __future__ import annotations

from typing import Any

from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from torch import Tensor


class Pool:
    """As 0.5 has it."""

    def __init__(self, runner: Any) -> None:
        self._pool = runner.token_to_kv_pool
        self.has_window_pool = isinstance(self._pool, SWAKVPool) and self._pool.swa_layer_nums > 0

    def window_slots(self, slots: Tensor) -> Tensor:
        return self._pool.translate_loc_from_full_to_swa(slots)

    def is_in_window_pool(self, layer: Any) -> bool:
        return self.has_window_pool and self._pool.layers_mapping[layer.layer_id][1]

    def read(self, layer: Any) -> Any:
        """Keys and values, as (slots, heads, dim)."""
        return self._pool.get_kv_buffer(layer.layer_id)

    def write(self, layer: Any, batch: Any, window_slots: Tensor | None, k: Tensor, v: Tensor) -> None:
        places = memory_pool.KVWriteLoc(batch.out_cache_loc, window_slots)
        self._pool.set_kv_buffer(layer, places, k, v, layer.k_scale, layer.v_scale)

    def write_latent(self, layer: Any, batch: Any, latent: Tensor, rope: Tensor) -> None:
        self._pool.set_mla_kv_buffer(layer, batch.out_cache_loc, latent, rope)


class RoutedPool:
    """As 1.0 has it."""

    def __init__(self, runner: Any) -> None:
        from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

        self._layers, self._ids = runner.token_to_kv_pool.layer_router, runner.runner_ids
        self._window = IdSpaceKind.SLIDING_WINDOW
        self.has_window_pool = self._layers.routes_to(self._window)

    def window_slots(self, slots: Tensor) -> Tensor:
        return self._ids.ids_in(self._window, slots)

    def is_in_window_pool(self, layer: Any) -> bool:
        return bool(self.has_window_pool and self._layers.plays(layer.layer_id, self._window))

    def read(self, layer: Any) -> Any:
        return self._layers.read(layer.layer_id).kv()

    def write(self, layer: Any, batch: Any, window_slots: Tensor | None, k: Tensor, v: Tensor) -> None:
        window_locs = memory_pool.window_write_locs(self._ids, window_slots)
        places = memory_pool.KVWriteLoc.for_batch(batch, window_locs=window_locs)
        self._layers.layer(layer.layer_id).store(layer, places, k, v, layer.k_scale, layer.v_scale)

    def write_latent(self, layer: Any, batch: Any, latent: Tensor, rope: Tensor) -> None:
        self._layers.layer(layer.layer_id).store_mla(layer, memory_pool.KVWriteLoc.for_batch(batch), latent, rope)


def pool_of(runner: Any) -> Pool | RoutedPool:
    return RoutedPool(runner) if hasattr(runner, "runner_ids") else Pool(runner)
