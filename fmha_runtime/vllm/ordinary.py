"""vLLM's back end for every model but those with MLA."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops, envs
from vllm.config import CUDAGraphMode, get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)
from vllm.v1.attention.backends import utils

from fmha_runtime.engines import Layer, Step, attend_packed, placeholder, rounds_queries, window
from fmha_runtime.vllm.abilities import CACHE_DTYPES, Abilities, check_engine

_STRIDE_ORDERS = {"NHD": ((0, 2, 1, 3), (1, 0, 3, 2, 4)), "HND": ((0, 1, 2, 3), (1, 2, 0, 3, 4))}
"""Of each of vLLM's layouts, without and with an axis for layers."""


class FmhaBackend(Abilities, AttentionBackend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type:
        return FmhaImpl

    @staticmethod
    def get_builder_cls() -> type:
        return FmhaBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        """Only 0.26 asks for the shape and its order. Later releases lay out the same themselves."""
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        """We read any order, so it is the one that cache connectors want."""
        alone, layered = _STRIDE_ORDERS[utils.get_kv_cache_layout()]
        return layered if include_num_layers_dimension else alone

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


@dataclass
class Metadata:
    """vLLM's wrappers and connectors read and replace these fields, by name."""

    num_actual_tokens: int
    query_start_loc: Tensor
    max_query_len: int
    seq_lens: Tensor
    max_seq_len: int
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    is_decode: bool
    """Each sequence has one query, in this step and in any replay of it."""

    @property
    def step(self) -> Step:
        queries = () if self.is_decode else (self.query_start_loc, self.max_query_len)
        return Step(self.block_table, self.seq_lens, self.max_seq_len, *queries)


class FmhaBuilder(AttentionMetadataBuilder):
    """The kernels share their work out on the device, so there is nothing to prepare, and any batch can be captured."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        batch = common_attn_metadata
        replays_mixed = self.vllm_config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
        return Metadata(
            num_actual_tokens=batch.num_actual_tokens,
            query_start_loc=batch.query_start_loc,
            max_query_len=batch.max_query_len,
            seq_lens=batch.seq_lens,
            max_seq_len=batch.max_seq_len,
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
            causal=batch.causal,
            is_decode=batch.max_query_len == 1 and batch.num_actual_tokens == batch.num_reqs and not replays_mixed,
        )

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """It holds only the engine's own buffers, which the engine has updated."""


class FmhaImpl(AttentionImpl):
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        check_engine()
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, float(scale)
        self.kv_cache_dtype, self.kv_sharing_target_layer_name = kv_cache_dtype, kv_sharing_target_layer_name
        self.attn_type, self.alibi_slopes = attn_type, alibi_slopes
        self.sinks = sinks  # the very tensor, since it is loaded later
        self._slopes: Tensor | None = None
        self._reach = None if sliding_window is None else sliding_window - 1
        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._options = {"scale": self.scale, "softcap": logits_soft_cap, "batch_invariant": envs.VLLM_BATCH_INVARIANT}

        dtype = get_current_vllm_config().model_config.dtype
        cache_dtype = (self._has_cache and CACHE_DTYPES[kv_cache_dtype]) or dtype
        self._is_fp8 = cache_dtype == torch.float8_e4m3fn
        self.supports_quant_query_input = rounds_queries(dtype, cache_dtype, sinks)
        dtype = cache_dtype if self.supports_quant_query_input else dtype
        Layer(num_heads, num_kv_heads, head_size, head_size, dtype, cache_dtype).check(
            sinks=None if sinks is None else placeholder(tuple(sinks.shape), sinks.dtype),
            alibi_slopes=None if alibi_slopes is None else placeholder((len(alibi_slopes),), "float32"),
            **self._options,
        )

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._has_cache:
            _custom_ops.reshape_and_cache_flash(
                key, value, *self._split(kv_cache), slot_mapping, self.kv_cache_dtype, layer._k_scale, layer._v_scale
            )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """The scales of the output are only given to a back end that has offered to quantize it."""
        options = {"sinks": self.sinks, "alibi_slopes": self._slopes_on(query.device), **self._options}
        if attn_metadata is None:  # the engine is measuring its memory
            return output.zero_()
        causal = options["causal"] = self._has_cache and attn_metadata.causal
        if self._reach is not None:
            options["window"] = window(self._reach, causal)
        tokens = attn_metadata.num_actual_tokens
        q, out = query[:tokens], output[:tokens]

        if not self._has_cache:
            bounds, longest = attn_metadata.query_start_loc, attn_metadata.max_query_len
            attend_packed(q, key[:tokens], value[:tokens], (bounds, longest), (bounds, longest), out=out, **options)
            return output
        if self._is_fp8:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
            options |= {"k_descale": layer._k_scale, "v_descale": layer._v_scale}
        if q.dtype == torch.float8_e4m3fn:
            options["q_descale"] = layer._q_scale
        attn_metadata.step.attend(q, *self._split(kv_cache), out=out, **options)
        return output

    def _slopes_on(self, device: torch.device) -> Tensor | None:
        """Made in the first pass, which is never captured. Memory taken while a model loads is lost if it sleeps."""
        if self._slopes is None and self.alibi_slopes is not None:
            self._slopes = torch.tensor(self.alibi_slopes, dtype=torch.float32, device=device)
        return self._slopes

    def _split(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """A row of the cache has a key and then its value."""
        keys, values = kv_cache.transpose(1, 2).chunk(2, -1)
        return keys, values
