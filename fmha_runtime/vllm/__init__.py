"""Attention for vLLM: `--attention-backend CUSTOM`.

vLLM calls `register` in every process, whichever back end it is to use, so this module imports nothing else of ours.
"""

from __future__ import annotations


def register() -> None:
    """Takes vLLM's one slot for a plugin's back end, unless another plugin has."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.Backend")


def __getattr__(name: str) -> type:
    """vLLM wants one class for MLA and another for the rest, so `Backend` depends on the model being built."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    if config and config.model_config and config.model_config.use_mla:
        from fmha_runtime.vllm.latent import FmhaLatentBackend

        return FmhaLatentBackend
    from fmha_runtime.vllm.ordinary import FmhaBackend

    return FmhaBackend
