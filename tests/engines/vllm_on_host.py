"""Import this before vLLM. It then believes that the CPU is a Hopper, and torch stands in for its own kernels."""

import itertools
import sys
from unittest import mock

import torch

from tests.engines import importable  # noqa: F401

sys.modules["vllm._C_stable_libtorch"] = mock.Mock()

import vllm.platforms  # noqa: E402
from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402
from vllm.platforms.interface import DeviceCapability, PlatformEnum  # noqa: E402


class Platform(NonNvmlCudaPlatform):
    _enum, device_type, dispatch_key = PlatformEnum.OOT, "cpu", "CPU"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def get_device_name(cls, device_id=0):
        return "H100"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 80 << 30

    @classmethod
    def is_pin_memory_available(cls):
        return False


vllm.platforms.current_platform = Platform()


class Unpinned(torch.overrides.TorchFunctionMode):
    """With no GPU, torch cannot pin memory."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = {name: value for name, value in (keywords or {}).items() if name != "pin_memory"}
        return arguments[0] if function is torch.Tensor.pin_memory else function(*arguments, **keywords)


def _store(cache, slots, rows, scale):
    if cache.element_size() == 1:
        cache, rows = cache.view(torch.uint8), (rows / scale).to(torch.float8_e4m3fn).view(torch.uint8)
    rows, slots = rows[: len(slots)][slots >= 0], slots[slots >= 0]
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows


def reshape_and_cache_flash(key, value, key_cache, value_cache, slots, dtype, k_scale, v_scale):
    _store(key_cache, slots, key, k_scale)
    _store(value_cache, slots, value, v_scale)


def concat_and_cache_mla(latent, rope, cache, slots, kv_cache_dtype, scale, skip_scale=False):
    _store(cache, slots, torch.cat((latent, rope), 1), 1 if skip_scale else scale)


def gather_and_maybe_dequant_cache(src_cache, dst, block_table, cu_seq_lens, scale, seq_starts, **_):
    cache = src_cache.float() * (scale if src_cache.element_size() == 1 else 1)
    for blocks, start, (a, b) in zip(block_table, seq_starts, itertools.pairwise(cu_seq_lens), strict=True):
        dst[a:b] = cache[blocks].flatten(0, 1)[start : start + b - a]


def merge_attn_states(output, prefix_output, prefix_lse, suffix_output, suffix_lse, output_lse=None, **_):
    lse = torch.logaddexp(prefix_lse, suffix_lse)
    weights = [(part - lse).exp().T[..., None] for part in (prefix_lse, suffix_lse)]
    output.copy_(weights[0] * prefix_output + weights[1] * suffix_output)
    if output_lse is not None:
        output_lse.copy_(lse)


from vllm import _custom_ops  # noqa: E402
from vllm.model_executor.layers.attention import mla_attention  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402

for kernel in (reshape_and_cache_flash, concat_and_cache_mla, gather_and_maybe_dequant_cache):
    setattr(_custom_ops, kernel.__name__, kernel)
mla_attention.merge_attn_states = merge_attn_states
mla_attention.mask_empty_context = mock.Mock()  # it gives rows with no keys the results that ours have already
registry._run_in_subprocess = lambda function: function()  # another process would have none of this
