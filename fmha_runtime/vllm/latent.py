"""vLLM's back end for MLA. Decodes read the latent cache, and prefills the keys and values expanded from it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend

from fmha_runtime.engines import Bounds, Layer, Step, attend_packed
from fmha_runtime.vllm.abilities import CACHE_DTYPES, Abilities, check_engine


class FmhaLatentBackend(Abilities, MLACommonBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return FmhaLatentImpl

    @staticmethod
    def get_builder_cls() -> type:
        return FmhaLatentBuilder


class FmhaLatentBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = 128
    """Up to about so many queries, reading the latent cache takes fewer products than expanding it."""

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, *rest: Any, **named: Any) -> None:
        if CACHE_DTYPES[vllm_config.cache_config.cache_dtype] == torch.float8_e4m3fn:
            self.reorder_batch_threshold = 1  # or a prompt would read its own tokens rounded. vLLM adds the drafts.
        super().__init__(kv_cache_spec, layer_names, vllm_config, *rest, **named)


class FmhaLatentImpl(MLACommonImpl):
    supports_dcp = supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        check_engine()
        super().__init__(**layer)
        self.supports_quant_query_input = False
        self._options = {"scale": self.scale, "causal": True, "batch_invariant": envs.VLLM_BATCH_INVARIANT}
        config = get_current_vllm_config()
        dtype = config.model_config.dtype
        cache_dtype = CACHE_DTYPES[self.kv_cache_dtype] or dtype
        Layer(self.num_heads, 1, self.head_size, self.kv_lora_rank, dtype, cache_dtype).check(**self._options)
        if config.attention_config.mla_prefill_backend is None:  # the layer chooses its prefill next
            expanded = Layer(self.num_heads, self.num_heads, self.qk_head_dim, self.v_head_dim, dtype, dtype)
            expanded.check(**self._options)
            register_mla_prefill_backend(MLAPrefillBackendEnum.CUSTOM, f"{__name__}.{FmhaPrefill.__name__}")
            config.attention_config.mla_prefill_backend = MLAPrefillBackendEnum.CUSTOM

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        batch, decodes = attn_metadata, attn_metadata.decode
        step = Step(decodes.block_table, decodes.seq_lens, batch.max_seq_len)
        if batch.max_query_len > 1 or batch.num_decode_tokens != batch.num_decodes:
            step.cu_seqlens_q = batch.query_start_loc[: batch.num_decodes + 1]
            step.max_seqlen_q = max(min(batch.max_query_len, batch.num_decode_tokens - batch.num_decodes + 1), 1)
        keys, options = kv_c_and_k_pe_cache.unsqueeze(2), self._options
        if keys.dtype == torch.float8_e4m3fn:
            options = {**options, "k_descale": layer._k_scale, "v_descale": layer._k_scale}
        latent, rope = q if isinstance(q, tuple) else (q, None)
        return step.attend(latent, keys, keys[..., : self.kv_lora_rank], q_rope=rope, **options), None


class FmhaPrefill(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        return self._attend(q, k, v, self._queries, self._queries, causal=True, return_lse=return_softmax_lse, out=out)

    def run_prefill_context_chunk(
        self, *, q: Tensor, k: Tensor, v: Tensor, chunk: Any = None, chunk_idx: int = 0, out: Tensor | None = None
    ) -> Any:
        """0.26 gives the index of a chunk of all sequences, and later releases a chunk of some."""
        if chunk is None:
            chunks, queries = self._prefill_metadata.chunked_context, self._queries
            keys = chunks.cu_seq_lens[chunk_idx], chunks.max_seq_lens[chunk_idx]
        else:
            queries, keys = (chunk.query_start_loc, chunk.max_query_len), (chunk.cu_seq_lens, chunk.max_seq_len)
        return self._attend(q, k, v, queries, keys, return_lse=True, out=out)

    def _attend(self, *arguments: Any, **options: Any) -> Any:
        return attend_packed(*arguments, scale=self.scale, batch_invariant=envs.VLLM_BATCH_INVARIANT, **options)

    @property
    def _queries(self) -> Bounds:
        return self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
