"""What both of our back ends tell vLLM that they can do. vLLM itself refuses the rest, by name, as it starts."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import MultipleOf

from fmha_runtime.engines import refuse

CACHE_DTYPES = {
    "auto": None,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
}


class Abilities:
    supported_kv_cache_dtypes = tuple(CACHE_DTYPES)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


def check_engine() -> None:
    """Refuses what vLLM does not ask a back end about."""
    config = get_current_vllm_config()
    refuse(
        {
            "decode context parallelism": config.parallel_config.decode_context_parallel_size > 1,
            "a window that keeps the prompt (R-SWA)": config.model_config.rswa_window is not None,
            "a diffusion model, which is causal in some sequences only": config.model_config.is_diffusion,
        }
    )
