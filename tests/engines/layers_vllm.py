"""vLLM's own configuration, selector, layers and metadata drive our back end. `ci/engines` runs this."""

import contextlib
import itertools

import pytest
import torch

from tests.engines import vllm_on_host

# isort: split
import vllm
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention import selector
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec

from fmha_runtime import ArgumentError
from tests.adapters import plain
from tests.engines import models, traffic

pytestmark = pytest.mark.usefixtures("torch_device")

BLOCK, HEADS, KV_HEADS, DIM = 16, 4, 2, 64


@pytest.fixture
def start(tmp_path):
    """Starts as much of an engine as a layer needs. vLLM finds our plugin as it reads the arguments."""
    with contextlib.ExitStack() as stack:

        def start(model="llama", **arguments):
            torch.manual_seed(0)
            models.config_of(model).save_pretrained(tmp_path)
            arguments |= {"attention_backend": "CUSTOM", "skip_tokenizer_init": True, "dtype": "bfloat16"}
            config = EngineArgs(str(tmp_path), block_size=BLOCK, **arguments).create_engine_config()
            stack.enter_context(set_current_vllm_config(config))
            stack.enter_context(set_default_torch_dtype(torch.bfloat16))
            stack.enter_context(torch.no_grad())
            selector._cached_get_attn_backend.cache_clear()
            return config

        yield start


def builder_of(layer, config):
    kind = MLAAttentionSpec if isinstance(layer, MLAAttention) else AttentionSpec
    spec = kind(
        block_size=BLOCK, num_kv_heads=layer.num_kv_heads, head_size=layer.head_size, dtype=layer.kv_cache.dtype
    )
    return layer.attn_backend.get_builder_cls()(spec, [layer.layer_name], config, torch.device("cpu"))


def run(layer, config, batch, pages, *inputs, padding=0, **keywords):
    """Padding is as a graph's: tokens with slot -1, and one request that has no queries."""
    bounds = plain.integers("cpu", 0, *itertools.accumulate(batch.counts + [0] * bool(padding)))
    lengths = plain.integers("cpu", *batch.lengths, *[0] * bool(padding))
    slots = torch.nn.functional.pad(batch.pick(traffic.slots(pages)), (0, padding), value=-1)
    common = CommonAttentionMetadata(
        query_start_loc=bounds,
        query_start_loc_cpu=bounds,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(lengths),
        num_actual_tokens=len(slots),
        max_query_len=max(batch.counts),
        max_seq_len=max(batch.lengths),
        block_table_tensor=torch.nn.functional.pad(pages[batch.requests], (0, 0, 0, bool(padding))),
        slot_mapping=slots,
    )
    with vllm_on_host.Unpinned():
        metadata = builder_of(layer, config).build(0, common)
    with set_forward_context({layer.layer_name: metadata}, config, slot_mapping={layer.layer_name: slots}):
        padded = (torch.cat((batch.pick(x), x[0, :padding] * torch.nan)) for x in inputs)
        return layer(*padded, **keywords)[: sum(batch.counts)]


def as_cached(layer, x, scale):
    is_fp8 = layer.kv_cache.element_size() == 1
    return (x / scale).to(torch.float8_e4m3fn).double() * scale if is_fp8 else x


SLOPES, SINKS = [0.5, 0.25, 0.125, 0.0625], torch.tensor([0.0, 1, 2, 3]).bfloat16()
FEATURES = {
    "plain": ({}, {}),
    "window": ({"per_layer_sliding_window": 8}, {"window": (7, 0)}),
    "softcap": ({"logits_soft_cap": 1.5}, {"softcap": 1.5}),
    "alibi": ({"alibi_slopes": SLOPES}, {"alibi_slopes": torch.tensor(SLOPES)}),
    "sinks": ({"sinks": SINKS}, {"sinks": SINKS}),
}


@pytest.mark.parametrize(
    ("feature", "cache", "padding"),
    [*((feature, "auto", 0) for feature in FEATURES), ("plain", "fp8", 0), ("plain", "auto", 1), ("sinks", "fp8", 3)],
)
def test_a_decoder_layer(start, feature, cache, padding):
    config, (settings, options) = start(kv_cache_dtype=cache), FEATURES[feature]
    layer = Attention(HEADS, DIM, 0.2, KV_HEADS, cache_config=config.cache_config, prefix="0", **settings)
    layer._k_scale.fill_(0.5), layer._v_scale.fill_(0.25)
    pages, q, k, v = traffic.pages(BLOCK), *(traffic.numbers(heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    shape = layer.attn_backend.get_kv_cache_shape(1 + pages.numel(), BLOCK, KV_HEADS, DIM)
    layer.kv_cache = torch.full(shape, 255, dtype=torch.uint8) if cache == "fp8" else torch.full(shape, torch.nan)
    cached = as_cached(layer, k, 0.5), as_cached(layer, v, 0.25)
    assert (layer.query_quant is not None) == (cache == "fp8" and feature != "sinks")
    if layer.query_quant is not None:
        layer._q_scale.fill_(0.125)
        layer.query_quant.forward = layer.query_quant.forward_native
        q = as_cached(layer, q, 0.125).bfloat16()
    for batch in traffic.batches():
        out = run(layer, config, batch, pages, q, k, v, padding=padding)
        traffic.assert_attends(out, batch, q, *cached, causal=True, scale=0.2, **options)


def test_an_encoder_layer_has_a_window_on_both_sides(start):
    config, batch = start(), next(traffic.batches())
    layer = Attention(HEADS, DIM, DIM**-0.5, per_layer_sliding_window=5, attn_type="encoder_only", prefix="0")
    q, k, v = (traffic.numbers(HEADS, DIM) for _ in range(3))
    traffic.assert_attends(run(layer, config, batch, traffic.pages(BLOCK), q, k, v), batch, q, k, v, window=(4, 4))


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_an_mla_layer(start, request, tmp_path, cache):
    config, heads = start("deepseek", kv_cache_dtype=cache), 2
    init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
    request.addfinalizer(destroy_distributed_environment)
    request.addfinalizer(destroy_model_parallel)
    initialize_model_parallel()
    expand = ColumnParallelLinear(512, heads * 256, bias=False)
    expand.weight.normal_(std=512**-0.5)
    expand.quant_method.apply = lambda layer, x, bias=None: x @ layer.weight.T
    layer = MLAAttention(heads, 0.07, 128, 64, 128, None, 512, expand, cache_config=config.cache_config, prefix="0")
    layer.process_weights_after_loading(*[torch.bfloat16] * (vllm.__version_tuple__ < (0, 36)))
    layer._k_scale_float = float(layer._k_scale.fill_(0.5))
    pages = traffic.pages(BLOCK)
    layer.kv_cache = torch.zeros(1 + pages.numel(), BLOCK, 576, dtype=torch.uint8 if cache == "fp8" else None)

    q = traffic.numbers(heads, 192)
    latent, rope = (as_cached(layer, traffic.numbers(*shape), 0.5).bfloat16() for shape in ((512,), (1, 64)))
    k, v = (latent.double() @ expand.weight.double().T).unflatten(2, (heads, 256)).chunk(2, 3)
    k = torch.cat((k, rope.expand(-1, -1, heads, -1)), 3)
    for batch in traffic.batches(((20, 1, 3), (130, 1, 0), (1, 1, 1), (3, 3, 3))):
        out = run(layer, config, batch, pages, q, latent, rope, output_shape=(sum(batch.counts), heads * 128))
        traffic.assert_attends(out, batch, q, k, v, causal=True, scale=0.07)

    layer._k_scale_float = float(layer._k_scale.fill_(2.0**12))  # an fp8 cache now rounds everything to zero
    prompts = next(traffic.batches(((20, 2, 3),)))
    out = run(layer, config, prompts, pages, q, latent, rope, output_shape=(sum(prompts.counts), heads * 128))
    traffic.assert_attends(out, prompts, q, k, v, causal=True, scale=0.07)


@pytest.mark.parametrize(
    ("arguments", "dim", "message"),
    [({"kv_cache_dtype": "fp8_e5m2"}, DIM, "kv_cache_dtype not supported"), ({}, 36, "cannot serve.*head dim.*36")],
)
def test_what_we_lack_is_refused_as_the_model_is_built(start, arguments, dim, message):
    config = start(**arguments)
    with pytest.raises(ValueError, match=message):
        Attention(HEADS, dim, 1.0, cache_config=config.cache_config, prefix="0")


def test_context_parallelism_is_refused_by_name(start):
    start().parallel_config.decode_context_parallel_size = 2
    with pytest.raises((ArgumentError, ValueError), match=r"decode context parallelism|DCP"):
        Attention(HEADS, DIM, 1.0, prefix="0")


def test_another_plugin_keeps_its_slot(start, request):
    from fmha_runtime.vllm import register

    start()
    request.addfinalizer(register)
    request.addfinalizer(AttentionBackendEnum.CUSTOM.clear_override)
    register_backend(AttentionBackendEnum.CUSTOM, "another.Backend")
    register()
    assert AttentionBackendEnum.CUSTOM.get_path() == "another.Backend"
