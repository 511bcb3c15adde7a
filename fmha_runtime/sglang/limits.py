"""What SGLang may ask for and we cannot do. It asks a back end nothing, so we look for ourselves as it starts."""

from __future__ import annotations

from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec

from fmha_runtime.engines import Layer, refuse, rounds_queries
from fmha_runtime.sglang.pools import Pool, RoutedPool

_CACHE_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3")
_SPECULATORS = (None, "EAGLE", "EAGLE3", "NEXTN", "STANDALONE")
"""NGRAM drafts trees, at any breadth."""


def check_engine(runner: Any) -> None:
    model, speculation, ids = runner.model_config, get_spec(), getattr(runner, "runner_ids", None)
    speculator = speculation.speculative_algorithm
    is_gemma = model.hf_config.model_type.startswith(("gemma3", "gemma4", "paligemma"))
    refuse(
        {
            f"a cache of {runner.kv_cache_dtype_str}": runner.kv_cache_dtype_str not in _CACHE_DTYPES,
            "unified memory": ids and ids.is_translating,
            "context parallelism": get_parallel().attn_cp_size > 1 or get_parallel().dcp_enabled,
            f"{speculator} speculation": speculator not in _SPECULATORS,
            "trees of draft tokens (--speculative-eagle-topk over 1)": (speculation.speculative_eagle_topk or 0) > 1,
            "a draft model (name its own with --speculative-draft-attention-backend)": runner.is_draft_worker,
            "a diffusion model": get_exec().dllm.dllm_algorithm,
            "cross-attention": model.is_encoder_decoder,
            "chunked attention": model.is_local_attention_model,
            "sparse attention": getattr(model.hf_text_config, "index_topk", None),
            "image tokens that see each other": is_gemma and model.is_multimodal,
            "a window that keeps the prompt": getattr(runner, "prefill_aware_swa", False),
        }
    )


def check_layers(runner: Any, pool: Pool | RoutedPool, batch_invariant: bool) -> None:
    for layer in runner.model.modules():
        if isinstance(layer, RadixAttention):
            keys, _ = pool.read(layer)
            refuse(
                {
                    "a cache that is not laid out as (slots, heads, dim)": keys.ndim != 3,
                    f"a softcap by {layer.logit_capping_method}": layer.logit_capping_method != "tanh",
                    "a temperature that follows the position": layer.xai_temperature_len > 0,
                    "positions encoded within attention": layer.pos_encoding_mode != "NONE",
                }
            )
            is_expanded = runner.use_mla_backend and layer.qk_head_dim != keys.shape[2]
            shape = layer.tp_q_head_num, layer.tp_k_head_num, layer.qk_head_dim, layer.v_head_dim
            cache_dtype, dtypes = runner.dtype if is_expanded else keys.dtype, [runner.dtype]
            if not runner.use_mla_backend and rounds_queries(runner.dtype, cache_dtype, None):
                dtypes.append(cache_dtype)  # only a call says whether the layer has sinks
            for dtype in dtypes:
                Layer(*shape, dtype, cache_dtype).check(
                    scale=layer.scaling, softcap=layer.logit_cap, batch_invariant=batch_invariant
                )
