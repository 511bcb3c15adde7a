"""`torch.func`, and the count of operations."""

from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch.utils.flop_counter import FlopCounterMode

from fmha_runtime.torch import attention, passes
from tests.adapters.plain import normal


@pytest.fixture
def stacks(torch_device):
    """Of two calls' q, k, v and bias."""
    torch.manual_seed(0)
    return [normal(torch_device, 2, 1, *sizes) for sizes in ((9, 2, 64), (12, 1, 64), (12, 1, 64), (2, 9, 12))]


def layer(q, k, v, bias):
    return attention(q, k, v, bias=bias, causal=True, deterministic=True)


def loss(*inputs):
    return layer(*inputs).float().square().sum()


def by_autograd(*inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(loss(*leaves), leaves)


def test_grad_is_autograds(stacks):
    inputs = [x[0] for x in stacks]
    torch.testing.assert_close(torch.func.grad(loss, (0, 1, 2, 3))(*inputs), by_autograd(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(("axes", "launches"), [((0, 0, 0, 0), 1), ((2, 1, 0, None), 1), ((0, None, None, None), 2)])
def test_vmap_is_one_call_if_the_keys_are_mapped(stacks, monkeypatch, axes, launches):
    calls = [[x[0 if axis is None else i] for x, axis in zip(stacks, axes, strict=True)] for i in range(2)]
    expected, seen, execute = torch.stack([layer(*each) for each in calls]), [], passes.execute
    monkeypatch.setattr(passes, "execute", lambda *given: seen.append(given) or execute(*given))
    inputs = [x[0] if axis is None else x.movedim(0, axis) for x, axis in zip(stacks, axes, strict=True)]
    torch.testing.assert_close(torch.vmap(layer, axes)(*inputs), expected)
    assert len(seen) == launches


def test_each_sample_gets_its_own_gradient_of_a_shared_bias(stacks):
    *mapped, bias = stacks
    found = torch.vmap(torch.func.grad(loss, (0, 1, 2, 3)), (0, 0, 0, None))(*mapped, bias[0])
    each = [by_autograd(*(x[i] for x in mapped), bias[0]) for i in range(2)]
    torch.testing.assert_close(found, tuple(map(torch.stack, zip(*each, strict=True))))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_says_whether_samples_share_their_dropout(stacks, randomness):
    twice = [x[0].expand(2, *x.shape[1:]) for x in stacks[:3]]
    first, second = torch.vmap(partial(attention, dropout=0.5), randomness=randomness)(*twice)
    assert torch.equal(first, second) == (randomness == "same")


def test_operations_are_counted_as_torch_counts_its_own(stacks):
    q, k, v = (x[0].requires_grad_() for x in stacks[:3])
    with FlopCounterMode(display=False) as counter:
        out = attention(q, k, v, causal=True)
        forward = counter.get_total_flops()
        out.sum().backward()
    product = 2 * 2 * 9 * 12 * 64
    assert (forward, counter.get_total_flops()) == (2 * product, 7 * product)
