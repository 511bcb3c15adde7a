"""Dropout follows torch's generator, and both passes drop the same weights however they are run."""

from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch.utils.checkpoint import checkpoint

from fmha_runtime.torch import scaled_dot_product_attention
from tests.adapters.plain import normal

KEYS, SHARE = 64, 0.25


@pytest.fixture
def inputs(torch_device):
    """The values are the identity, so the output is the weights."""
    torch.manual_seed(0)
    torch.compiler.reset()
    values = torch.eye(KEYS, dtype=torch.bfloat16, device=torch_device)[None, None]
    return tuple(x.requires_grad_() for x in (*(normal(torch_device, 1, 1, n, 64) for n in (30, KEYS)), values))


def layer(q, k, v):
    return scaled_dot_product_attention(q, k, v, dropout_p=SHARE) * 1


def dropped(function, inputs):
    """Also checks the weights that were kept, and that the backward pass had the same."""
    q, k, v = inputs
    q.grad = k.grad = None  # a graph's next replay overwrites them
    v.grad, dout = None, torch.eye(30, KEYS).to(v)[None, None]
    weights = function(*inputs)
    is_dropped, found = weights == 0, weights.detach().clone()
    weights.backward(dout)
    expected = (q.float() @ k.float().mT / 8).softmax(-1).masked_fill(is_dropped, 0) / (1 - SHARE)
    for each in (found, v.grad.mT[:, :, :30]):
        torch.testing.assert_close(each.float(), expected, rtol=0.02, atol=0)
    assert abs(is_dropped.float().mean() - SHARE) < 0.05
    return is_dropped


WAYS = {
    "eager": lambda inputs: layer,
    "checkpoint": lambda inputs: partial(checkpoint, layer, use_reentrant=False),
    "reentrant checkpoint": lambda inputs: partial(checkpoint, layer, use_reentrant=True),
    "compiled": lambda inputs: torch.compile(layer, backend="aot_eager", fullgraph=True),
    "compiled checkpoint": lambda inputs: torch.compile(WAYS["checkpoint"](inputs), backend="aot_eager"),
}
ON_A_GPU = {
    "inductor": lambda inputs: torch.compile(WAYS["checkpoint"](inputs), fullgraph=True),
    "graph": lambda inputs: torch.cuda.make_graphed_callables(layer, inputs),
    "compiled graph": lambda inputs: torch.compile(layer, mode="reduce-overhead", fullgraph=True),
}


@pytest.mark.parametrize("way", [*WAYS, *(pytest.param(way, marks=pytest.mark.gpu) for way in ON_A_GPU)])
def test_each_call_drops_other_weights_and_a_seed_repeats_them(inputs, handovers, way):
    function = (WAYS | ON_A_GPU)[way](inputs)
    for _ in range(3 * (way in ON_A_GPU)):  # until the graphs are replayed
        dropped(function, inputs)
    torch.manual_seed(1)
    first, second = dropped(function, inputs), dropped(function, inputs)
    torch.manual_seed(1)
    has_own_generator = way == "compiled checkpoint" and inputs[0].is_cuda  # torch seeds it once, at the first call
    assert has_own_generator or torch.equal(dropped(function, inputs), first)
    assert not torch.equal(first, second)
    assert not handovers()
