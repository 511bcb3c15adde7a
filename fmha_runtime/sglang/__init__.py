"""Attention for SGLang: `--attention-backend fmha_aot`.

SGLang calls `register` in every process, whichever back end it is to use, so this module imports nothing else of ours.
"""

from __future__ import annotations

from typing import Any

NAME = "fmha_aot"


def register() -> None:
    from sglang.srt import server_args
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    register_attention_backend(NAME)(_create)
    server_args.add_attention_backend_choices([NAME])
    server_args.add_deterministic_attention_backend_choices([NAME])
    server_args.add_radix_supported_deterministic_attention_backend_choices([NAME])
    server_args.add_chunked_prefix_cache_attention_backend(NAME)


def _create(runner: Any) -> Any:
    from fmha_runtime.sglang.backend import FmhaBackend

    if runner.use_mla_backend:
        _register_latent()
    return FmhaBackend(runner)


def _register_latent() -> None:
    """MLA models go by a back end's name. We take the calls that FlashAttention-3 does, and queries in two parts."""
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
    from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS

    AttentionBackendRegistry.register(NAME, AttentionBackendRegistry.get_handler("fa3"))
    FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append(NAME)
