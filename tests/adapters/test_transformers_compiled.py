"""Compiling a model, or capturing it in a CUDA graph, does not change its answers."""

import pytest

pytest.importorskip("torch")

import torch
import transformers
from transformers import masking_utils

from tests.adapters import architectures
from tests.adapters.plain import assert_accurate
from tests.adapters.small_models import CACHE, PADDINGS, logits_apart, models, positions_of, tokens, training_step

OTHERS = ("llama", "llama4_text", "modernbert", "gpt2", "vit")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def check_apart(family, device, logits, ids, lengths):
    positions = positions_of(device, *lengths)
    apart = (logits_apart(model, ids, positions, lengths) for model in models(family, device)[1:])
    assert_accurate(logits, *apart, f"documents of {lengths}")


@pytest.mark.parametrize(
    ("family", "use_cache", "options"),
    [
        ("llama", True, {"backend": "aot_eager", "fullgraph": True}),
        ("llama", False, {"backend": "eager", "fullgraph": True}),
        pytest.param("gemma2", True, {"backend": "eager", "fullgraph": True}, marks=pytest.mark.gpu),
        ("bert", False, {"backend": "eager", "fullgraph": True}),
        pytest.param("llama", True, {"mode": "reduce-overhead", "fullgraph": True}, marks=pytest.mark.gpu),
    ],
)
@torch.no_grad()
def test_one_compiled_model_keeps_any_documents_apart(torch_device, family, use_cache, options):
    compiled, ids = torch.compile(models(family, torch_device)[0], **options), tokens(torch_device, 1, 8)
    for lengths in ([8], [4, 4], [1, 5, 1, 1], [6, 2]):
        logits = compiled(ids, position_ids=positions_of(torch_device, *lengths), use_cache=use_cache).logits
        check_apart(family, torch_device, logits, ids, lengths)


@pytest.mark.parametrize(
    ("family", "padding"),
    [("llama", "both"), pytest.param("llama", "holes", marks=pytest.mark.gpu), ("mistral", "holes")],
)
@torch.no_grad()
def test_compiled_documents_among_padding(torch_device, family, padding):
    ours, ids = models(family, torch_device)[0], tokens(torch_device)
    mask = torch.tensor(PADDINGS[padding], device=torch_device)
    inputs = {"attention_mask": mask, "position_ids": ((mask.cumsum(1) - 1) % 6) * mask}
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(ids, **inputs).logits, ours(ids, **inputs).logits, atol=0.03, rtol=0.02)


@pytest.mark.parametrize("name", ["bert", "gemma2", "t5", *(pytest.param(x, marks=pytest.mark.gpu) for x in OTHERS)])
@pytest.mark.parametrize("way", ["compiled", "exported"])
@torch.no_grad()
def test_one_graph_serves_any_padding(torch_device, handovers, name, way):
    ours, *others = architectures.models(name, torch_device)
    inputs = architectures.batch(ours) | ({} if name == "vit" else {"use_cache": False})
    unpadded = {key: torch.ones_like(x) if key == "attention_mask" else x for key, x in inputs.items()}
    if way == "compiled":
        graph = torch.compile(ours, backend="aot_eager", fullgraph=True)
    else:
        graph = torch.export.export(ours, (), unpadded).module()
    architectures.assert_agree(*(model(**inputs)[0][:, :7] for model in (graph, *others)))
    assert not handovers()


@torch.no_grad()
def test_a_compiled_window_is_not_spelt_out_and_sdpas_still_is(torch_device):
    ids, is_spelt = tokens(torch_device, 1, 11), []

    def backend(graph, inputs):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        is_spelt.append(any(torch.is_tensor(x) and x.dtype is torch.bool and x.shape[-2:] == (11, 11) for x in values))
        return graph.forward

    ours, _, plain = models("mistral", torch_device)
    for model in (ours, plain):
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        torch.testing.assert_close(compiled(ids, use_cache=False).logits, model(ids).logits, atol=0.03, rtol=0.02)
    assert is_spelt == [False, True]


@pytest.mark.parametrize("family", ["llama", pytest.param("gpt_oss", marks=pytest.mark.gpu)])
def test_compiled_gradients_of_documents(torch_device, family):
    ours, ids = models(family, torch_device)[0], tokens(torch_device, 1, 8)
    inputs = {"input_ids": ids, "labels": ids, "position_ids": positions_of(torch_device, 5, 3), "use_cache": True}
    compiled = training_step(torch.compile(ours, backend="aot_eager"), **inputs)
    for got, (name, expected) in zip(compiled.values(), training_step(ours, **inputs).items(), strict=True):
        assert (got - expected).abs().max() <= 0.03 * expected.abs().max(), name


@pytest.mark.parametrize("padding", [None, [[1] * 18] * 2, PADDINGS["left"]], ids=["no mask", "ones", "left"])
@torch.no_grad()
def test_compiled_decode_steps_are_one_graph_until_the_cache_is_full(torch_device, padding):
    ours, ids, graphs = models("llama", torch_device)[0], tokens(torch_device), []
    mask = None if padding is None else torch.tensor(padding, device=torch_device)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def decode(forward):
        cached = transformers.StaticCache(config=ours.config, max_cache_len=18)
        ours(ids[:, :15], attention_mask=None if mask is None else mask[:, :15], **{CACHE: cached})
        for end in range(16, 19):
            made = None
            if mask is not None:
                made = masking_utils.create_masks_for_generate(
                    ours.config, ids.new_empty(2, 1, 0), mask[:, :end], cached
                )
            yield forward(ids[:, end - 1 : end].clone(), attention_mask=made, **{CACHE: cached}).logits

    torch.testing.assert_close(list(decode(torch.compile(ours, fullgraph=True, backend=backend))), list(decode(ours)))
    assert len(graphs) == 1


def captured(run):
    """The graph, and the tensor that its replays write."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        return graph, run()


@pytest.mark.gpu
@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_a_captured_model_follows_its_positions(torch_device, use_cache):
    ours, ids, positions = models("llama", torch_device)[0], tokens(torch_device, 1), positions_of(torch_device, 18)
    cache = transformers.StaticCache(config=ours.config, max_cache_len=32) if use_cache else None

    def run():
        if use_cache:
            cache.reset()
        return ours(ids, position_ids=positions, use_cache=use_cache, **{CACHE: cache}).logits

    graph, logits = captured(run)
    for lengths in ([18], [10, 8], [1] * 18):
        positions.copy_(positions_of(torch_device, *lengths))
        graph.replay()
        check_apart("llama", torch_device, logits, ids, lengths)


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_model_follows_its_padding(torch_device):
    (ours, *others), ids = models("llama", torch_device), tokens(torch_device)
    mask = torch.ones_like(ids)
    graph, logits = captured(lambda: ours(ids, attention_mask=mask, use_cache=False).logits)
    for padding in PADDINGS.values():
        mask.copy_(torch.tensor(padding))
        graph.replay()
        sees = mask.cumsum(1) > 0
        assert_accurate(logits[sees], *(model(ids, attention_mask=mask).logits[sees] for model in others), "logits")
