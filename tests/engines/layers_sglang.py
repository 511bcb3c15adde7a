"""SGLang's own registry, pools, batches and layers drive our back end. `ci/engines` runs this."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.engines import importable  # noqa: F401

# isort: split
from sglang.srt import plugins
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import get_context, get_parallel

from fmha_runtime import ArgumentError
from tests.adapters import plain
from tests.engines import models, traffic

pytestmark = pytest.mark.usefixtures("torch_device")

HEADS, KV_HEADS, DIM, DRAFTS = 4, 2, 64, 3
SLOTS, FP8 = 4 * traffic.ROOM, torch.float8_e4m3fn


@pytest.fixture
def start(tmp_path):
    """Makes the back end from as much of a model runner as it needs."""
    with contextlib.ExitStack() as stack:

        def start(pool, layers, model="llama", **arguments):
            torch.manual_seed(0)
            plugins.load_plugins()
            stack.enter_context(get_context().override_server_args(speculative_num_draft_tokens=DRAFTS, **arguments))
            stack.enter_context(get_parallel().override(attn_cp_size=1, attn_dcp_size=1, dcp_enabled=False))
            models.config_of(model).save_pretrained(tmp_path)
            requests = memory_pool.ReqToTokenPool(3, traffic.ROOM, "cpu", False)
            requests.req_to_token[1:] = traffic.slots(traffic.pages(pool.page_size))
            runner = SimpleNamespace(
                model=torch.nn.ModuleList(layers),
                model_config=ModelConfig(str(tmp_path)),
                dtype=torch.bfloat16,
                kv_cache_dtype=pool.dtype,
                kv_cache_dtype_str="fp8_e4m3" if pool.dtype == FP8 else "auto",
                page_size=pool.page_size,
                is_draft_worker=False,
                use_mla_backend=model == "deepseek",
                req_to_token_pool=requests,
                token_to_kv_pool=pool,
            )
            if hasattr(pool, "layer_router"):
                from sglang.srt.mem_cache.kv.alloc.runner_ids import RunnerIds

                runner.runner_ids = RunnerIds(
                    req_to_token=requests.req_to_token,
                    token_to_kv_pool_allocator=None,
                    token_to_kv_pool=pool,
                    page_size=pool.page_size,
                    device="cpu",
                )
            backend = ATTENTION_BACKENDS["fmha_aot"](runner)
            stack.enter_context(forward_context(ForwardContext(attn_backend=backend)))
            backend.init_cuda_graph_state(4, 4 * DRAFTS)
            return backend

        yield start


def pool_of(page_size=1, dtype=torch.bfloat16, dim=DIM):
    return memory_pool.MHATokenToKVPool(SLOTS, page_size, dtype, KV_HEADS, dim, 1, "cpu", False)


def prepare(backend, batch, in_graph=False):
    """A graph has one more request, which is padding."""
    mode = {(1,): ForwardMode.DECODE, (DRAFTS,): ForwardMode.TARGET_VERIFY}.get(tuple(set(batch.counts)))
    padding = int(in_graph and mode is not None)
    lengths = batch.starts if mode == ForwardMode.TARGET_VERIFY else batch.lengths
    lengths = torch.tensor(lengths + [backend.get_cuda_graph_seq_len_fill_value()] * padding)
    slots = batch.pick(backend.req_to_token_pool.req_to_token[1:]).long()
    slots = torch.nn.functional.pad(slots, (0, padding * batch.counts[0]))
    prepared = ForwardBatch(
        forward_mode=mode or ForwardMode.EXTEND,
        batch_size=len(lengths),
        input_ids=torch.zeros_like(slots),
        req_pool_indices=torch.tensor([1 + request for request in batch.requests] + [0] * padding),
        seq_lens=lengths,
        seq_lens_cpu=lengths,
        seq_lens_sum=int(lengths.sum()),
        out_cache_loc=slots,
    )
    if backend.runner_ids:
        backend.runner_ids.bind_own_plan(prepared)
    if mode is None:
        prepared.extend_seq_lens, prepared.extend_seq_lens_cpu = plain.integers("cpu", *batch.counts), batch.counts
        prepared.extend_prefix_lens_cpu = batch.starts
    if padding:
        backend.init_forward_metadata_out_graph(prepared)
        backend.init_forward_metadata_in_graph(prepared)
    else:
        backend.init_forward_metadata(prepared)
    return prepared


def rows(prepared, batch, *arrays):
    return [torch.cat((batch.pick(x), x[0, : len(prepared.out_cache_loc) - sum(batch.counts)])) for x in arrays]


def check_decoder(backend, layer, in_graph=False, cached=lambda x: x, **options):
    q, k, v = (traffic.numbers(heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    q, k, v = map(cached, (q, k, v))
    keywords = {"sinks": options["sinks"]} if "sinks" in options else {}
    for batch in traffic.batches():
        prepared = prepare(backend, batch, in_graph)
        out = layer(*rows(prepared, batch, q.flatten(2), k, v), prepared, **keywords)
        traffic.assert_attends(out[: sum(batch.counts)], batch, q, k, v, causal=True, scale=0.2, **options)


@pytest.mark.parametrize(("page_size", "in_graph"), [(1, False), (1, True), (16, True)])
def test_prompts_decodes_and_drafts(start, page_size, in_graph):
    layer = RadixAttention(HEADS, DIM, 0.2, KV_HEADS, 0)
    check_decoder(start(pool_of(page_size), [layer]), layer, in_graph)


def test_a_graph_always_reads_the_same_memory(start):
    backend, seen = start(pool_of(), []), set()
    for batch in list(traffic.batches([(20, 1, 3), (1, 1, 1), (1, 1, 1)]))[1:]:
        prepare(backend, batch, in_graph=True)
        (step,) = backend.forward_metadata.steps
        seen.add((step.page_table.data_ptr(), step.page_table.shape, step.seqlens_k.data_ptr(), step.max_seqlen_k))
    assert len(seen) == 1


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_window_with_a_pool_of_its_own_softcap_and_sinks(start, in_graph):
    pool = SWAKVPool(SLOTS, SLOTS, 1, torch.bfloat16, KV_HEADS, DIM, [1], [0], "cpu")
    pool.register_mapping(torch.nn.functional.pad(1 + torch.randperm(SLOTS), (1, 0)))
    full = RadixAttention(HEADS, DIM, 0.2, KV_HEADS, 0)
    windowed = RadixAttention(HEADS, DIM, 0.2, KV_HEADS, 1, logit_cap=1.5, sliding_window_size=7)
    backend = start(pool, [full, windowed])
    check_decoder(backend, full, in_graph)
    check_decoder(backend, windowed, in_graph, window=(7, 0), softcap=1.5, sinks=torch.arange(4.0).bfloat16())


def test_an_fp8_cache_with_scales(start):
    layer = RadixAttention(HEADS, DIM, 0.2, KV_HEADS, 0)
    layer.k_scale, layer.v_scale = torch.tensor(0.5), torch.tensor(0.25)
    check_decoder(start(pool_of(dtype=FP8), [layer]), layer, cached=lambda x: x.to(FP8).bfloat16())


def test_an_encoder(start):
    layer = RadixAttention(HEADS, DIM, DIM**-0.5, KV_HEADS, 0, attn_type=AttentionType.ENCODER_ONLY)
    batch, (q, k, v) = next(traffic.batches()), (traffic.numbers(heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    prepared = prepare(start(pool_of(), [layer], "bert"), batch)
    traffic.assert_attends(layer(*rows(prepared, batch, q, k, v), prepared), batch, q, k, v)


def scatter(cache, slots, latent, rope, **_):
    cache[slots] = torch.cat((latent, rope), -1)


@pytest.fixture
def latent_pool():
    """torch stands in for the Triton kernels that write it."""
    names = [name for name in vars(memory_pool) if name.startswith("set_mla_kv_buffer")]
    with mock.patch.multiple(memory_pool, **dict.fromkeys(names, scatter)):
        yield memory_pool.MLATokenToKVPool(SLOTS, 1, torch.bfloat16, 512, 64, 1, "cpu", False)


def test_mla_over_the_latent_cache(start, latent_pool):
    layer = RadixAttention(HEADS, 576, 0.05, 1, 0, v_head_dim=512)
    backend, q, k = start(latent_pool, [layer], "deepseek"), traffic.numbers(HEADS, 576), traffic.numbers(1, 576)
    for batch in traffic.batches():
        prepared = prepare(backend, batch, in_graph=True)
        (queries, q_rope), (latent, k_rope) = (x.split(512, 2) for x in rows(prepared, batch, q, k))
        out = layer(queries, latent, latent, prepared, q_rope=q_rope, k_rope=k_rope)
        traffic.assert_attends(out[: sum(batch.counts)], batch, q, k, k[..., :512], causal=True, scale=0.05)


def test_mla_over_expanded_keys_in_chunks(start, latent_pool):
    layer = RadixAttention(HEADS, 192, 0.07, HEADS, 0, v_head_dim=128)
    backend, (q, k, v) = start(latent_pool, [layer], "deepseek"), (traffic.numbers(HEADS, d) for d in (192, 192, 128))
    batch = list(traffic.batches())[1]
    prepared, prefixes = prepare(backend, batch), traffic.Batch(batch.requests, [0, 0], batch.starts)
    prepared.mha_return_lse = True
    new, new_lse = layer(*rows(prepared, batch, q, k, v), prepared, save_kv_cache=False)

    prepared.attn_attend_prefix_cache, prepared.prefix_chunk_idx = True, 0
    prepared.prefix_chunk_cu_seq_lens, prepared.prefix_chunk_max_seq_lens = [plain.integers("cpu", 0, 1, 21)], [20]
    old, old_lse = layer(batch.pick(q), prefixes.pick(k), prefixes.pick(v), prepared, save_kv_cache=False)
    share = (new_lse - old_lse).sigmoid()[..., None]
    traffic.assert_attends((share * new + (1 - share) * old).bfloat16(), batch, q, k, v, causal=True, scale=0.07)


@pytest.mark.parametrize(
    ("arguments", "dim", "message"),
    [
        ({"speculative_algorithm": "NGRAM"}, DIM, "NGRAM speculation"),
        ({"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 4}, DIM, "trees of draft tokens"),
        ({}, 36, "head dim.*36"),
    ],
)
def test_what_we_lack_is_refused_at_the_start(start, arguments, dim, message):
    with pytest.raises(ArgumentError, match=message):
        start(pool_of(dim=dim), [RadixAttention(HEADS, dim, 1.0, KV_HEADS, 0)], **arguments)
