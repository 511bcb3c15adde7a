"""SGLang's back end."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.runtime_context import get_exec, get_spec
from torch import Tensor

from fmha_runtime.engines import attend_packed, refuse, rounds_queries, window
from fmha_runtime.packs.convention import MLA_DIMS
from fmha_runtime.sglang import limits
from fmha_runtime.sglang.pools import pool_of
from fmha_runtime.sglang.tables import Reader, Tables

_LARGEST_FP8 = torch.finfo(torch.float8_e4m3fn).max


class FmhaBackend(AttentionBackend):
    requires_eager_metadata = True
    """How much of a table is copied depends on lengths on the host, so no graph may record the copy."""

    forward_metadata: Tables

    def __init__(self, runner: Any) -> None:
        limits.check_engine(runner)
        # Models reach the cache through these.
        self.token_to_kv_pool, self.req_to_token_pool = runner.token_to_kv_pool, runner.req_to_token_pool
        self.runner_ids, self.kv_cache_dtype = getattr(runner, "runner_ids", None), runner.kv_cache_dtype

        self._pool, self._page_size, self._is_latent = pool_of(runner), runner.page_size, runner.use_mla_backend
        self._reader = Reader(runner, self._pool, get_spec().speculative_num_draft_tokens or 0)
        self._is_invariant = get_exec().deterministic.enable_deterministic_inference
        limits.check_layers(runner, self._pool, self._is_invariant)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self.forward_metadata = self._reader.read(forward_batch)
        self.init_forward_metadata_in_graph(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._reader.reserve(max_bs)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        refuse({"prefills captured whole in a graph": forward_batch.forward_mode.is_extend_without_speculative()})
        self.forward_metadata = self._reader.read_for_graph(forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        if self._pool.has_window_pool and forward_batch.out_cache_loc is not None:
            self.forward_metadata.window_slots = self._pool.window_slots(forward_batch.out_cache_loc)

    def forward_extend(
        self,
        q: Tensor,
        k: Any,
        v: Any,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Any:
        """A layer that reads another's cache has no `k` or `v`. The `others` show first as SGLang warms up."""
        refuse({f"a model that passes {name}": value is not None for name, value in others.items()})
        tables, heads = self.forward_metadata, layer.tp_q_head_num
        if save_kv_cache and k is not None:
            self._write(layer, forward_batch, k, k_rope, v)

        causal = layer.attn_type == AttentionType.DECODER
        options = {"scale": layer.scaling, "softcap": layer.logit_cap, "sinks": sinks, "causal": causal}
        options["batch_invariant"] = self._is_invariant
        if layer.sliding_window_size not in (None, -1):
            options["window"] = window(layer.sliding_window_size, causal)
        if (out := getattr(forward_batch, "_attn_output", None)) is not None:
            options["out"] = out.view(-1, heads, layer.v_head_dim)
        if q_rope is None:
            q = q.reshape(-1, heads, layer.qk_head_dim)
        else:
            q = q.view(-1, heads, layer.v_head_dim)
            options["q_rope"] = q_rope.view(-1, heads, layer.qk_head_dim - layer.v_head_dim)

        if self._is_latent and layer.qk_head_dim != MLA_DIMS[0]:
            return self._attend_expanded(q, k.to(q.dtype), v.to(q.dtype), forward_batch, options)
        if not tables.queries or tables.has_prefix or self._is_latent or k is None or self.kv_cache_dtype != q.dtype:
            return self._attend_cached(q, layer, options).flatten(1)
        return attend_packed(q, k, v, tables.queries, tables.queries, **options).flatten(1)  # faster than pages of 1

    forward_decode = forward_extend

    def _write(self, layer: Any, batch: Any, k: Tensor, k_rope: Tensor | None, v: Tensor) -> None:
        if not self._is_latent:
            self._pool.write(layer, batch, self.forward_metadata.window_slots, k, v)
        elif k_rope is None:
            self._pool.write_latent(layer, batch, k[..., : layer.v_head_dim], k[..., layer.v_head_dim :])
        else:
            self._pool.write_latent(layer, batch, k, k_rope)

    def _attend_cached(self, q: Tensor, layer: Any, options: dict[str, Any]) -> Tensor:
        keys, values = (cache.view(-1, self._page_size, *cache.shape[1:]) for cache in self._pool.read(layer))
        if self._is_latent:  # it is written unscaled
            values = keys[..., : layer.v_head_dim]
        elif keys.dtype == torch.float8_e4m3fn:
            options |= {"k_descale": layer.k_scale, "v_descale": layer.v_scale}
            if rounds_queries(q.dtype, keys.dtype, options["sinks"]):
                q = q.clamp(-_LARGEST_FP8, _LARGEST_FP8).to(keys.dtype)
        return self.forward_metadata.steps[self._pool.is_in_window_pool(layer)].attend(q, keys, values, **options)

    def _attend_expanded(self, q: Tensor, k: Tensor, v: Tensor, batch: Any, options: dict[str, Any]) -> Any:
        """MLA's prefill. The keys are the new tokens', or all tokens', or those of one chunk of the prefixes."""
        tables = self.forward_metadata
        assert tables.queries
        if batch.attn_attend_prefix_cache:
            chunk = batch.prefix_chunk_idx
            keys = batch.prefix_chunk_cu_seq_lens[chunk], batch.prefix_chunk_max_seq_lens[chunk]
            options["causal"] = False
        else:
            keys = tables.keys if batch.mha_one_shot else tables.queries
        if not batch.mha_return_lse:
            return attend_packed(q, k, v, tables.queries, keys, **options)
        out, lse = attend_packed(q, k, v, tables.queries, keys, return_lse=True, **options)
        return out, lse.T.contiguous()
