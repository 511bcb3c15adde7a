"""`merge_states` and lists of blocks, through both frameworks."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

import fmha_runtime as fmha
from fmha_runtime.torch import attention, block_lists, merge_states
from tests.adapters.test_context_parallel import near


def in_two_parts(attend, merge, q, k, v):
    """The first rows see none of the later keys."""
    parts = [attend(q, k[:, :20], v[:, :20], window=(None, 0), top_left=True, return_lse=True)]
    parts += [attend(q, k[:, 20:], v[:, 20:], causal=True, return_lse=True)]
    return merge([out for out, _ in parts], [lse for _, lse in parts])


@pytest.mark.parametrize("compiled", [False, True])
def test_merged_parts_have_the_gradients_of_the_whole_in_torch(torch_device, compiled):
    torch.manual_seed(0)
    *operands, dout = (torch.randn(1, 30, 2, 64).bfloat16().to(torch_device).requires_grad_() for _ in range(4))
    incoming = dout, torch.randn(1, 2, 30).to(torch_device)
    split = torch.compile(in_two_parts, backend="aot_eager", fullgraph=True) if compiled else in_two_parts
    results = split(attention, merge_states, *operands), attention(*operands, causal=True, return_lse=True)
    found, expected = ((*each, *torch.autograd.grad(each, operands, incoming)) for each in results)
    for name, *both in zip(("out", "lse", "dq", "dk", "dv"), found, expected, strict=True):
        near(*both, name)


def test_merged_parts_have_the_gradients_of_the_whole_in_jax(jax_device):
    import jax

    from fmha_runtime import jax as adapter

    *operands, dout = jax.random.normal(jax.random.key(0), (4, 1, 30, 2, 64), "bfloat16")
    incoming = dout, jax.random.normal(jax.random.key(1), (1, 2, 30))

    def results(function):
        values, pull_back = jax.vjp(function, *operands)
        return [torch.tensor(np.float32(x)) for x in (*values, *pull_back(incoming))]

    found = results(jax.jit(lambda *x: in_two_parts(adapter.attention, adapter.merge_states, *x)))
    expected = results(lambda *x: adapter.attention(*x, causal=True, return_lse=True))
    for name, *both in zip(("out", "lse", "dq", "dk", "dv"), found, expected, strict=True):
        near(*both, name)


JUNK = np.float32([[np.nan, 2.0], [np.inf, np.nan]])[..., None, None].repeat(8, -1)
LSES = np.float32([[[-np.inf, 1.0]], [[-np.inf, -np.inf]]])
"""Two packed parts of two tokens. Only the second token of the first has keys."""


def check_empty_parts(out, lse, douts, dlses):
    np.testing.assert_array_equal(out[:, 0, 0], [0, 2])
    np.testing.assert_array_equal(lse, LSES[0])
    np.testing.assert_array_equal(douts[..., 0, 0], [[0, 1], [0, 0]])
    np.testing.assert_array_equal(dlses[:, 0], [[0, 1], [0, 0]])


def test_an_empty_part_gets_zeros_in_torch(torch_device):
    outs, lses = (torch.tensor(x, device=torch_device, requires_grad=True) for x in (JUNK, LSES))
    results = merge_states(outs.unbind(), lses.unbind())
    gradients = torch.autograd.grad(results, (outs, lses), list(map(torch.ones_like, results)))
    check_empty_parts(*(x.detach().cpu().numpy() for x in (*results, *gradients)))
    with pytest.raises(fmha.ArgumentError, match="as many of each"):
        merge_states(outs.unbind(), [lses[0]])


def test_an_empty_part_gets_zeros_in_jax(jax_device):
    import jax

    from fmha_runtime.jax import merge_states

    results, pull_back = jax.vjp(lambda outs, lses: merge_states(list(outs), list(lses)), JUNK, LSES)
    check_empty_parts(*map(np.asarray, (*results, *pull_back(tuple(map(jax.numpy.ones_like, results))))))
    with pytest.raises(fmha.ArgumentError, match=r"lses\[0\] has shape"):
        merge_states(list(JUNK), list(JUNK))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_block_mask_is_read_where_it_is(torch_device, compiled):
    from torch.nn.attention.flex_attention import create_block_mask, create_mask

    def visible(batch, head, query, key):
        return (key <= query) & ((query // 128 + key // 128 + head) % 3 != 1) | (key // 128 == 0) & (key <= query)

    shape = {"B": None, "H": 2, "Q_LEN": 300, "KV_LEN": 300, "device": torch_device}
    block_mask = create_block_mask(visible, **shape)
    options = block_lists(block_mask)
    assert options["block_indices"] is block_mask.kv_indices
    torch.manual_seed(0)
    *operands, dout = (torch.randn(1, 300, 2, 64).bfloat16().to(torch_device).requires_grad_() for _ in range(4))
    attend = torch.compile(attention, backend="aot_eager", fullgraph=True) if compiled else attention
    by_head = (x.float().transpose(1, 2) for x in operands)
    exact = torch.nn.functional.scaled_dot_product_attention(*by_head, create_mask(visible, **shape)).transpose(1, 2)
    results = attend(*operands, causal=True, **options), exact
    found, expected = ((each, *torch.autograd.grad(each, operands, dout.to(each.dtype))) for each in results)
    for name, *both in zip(("out", "dq", "dk", "dv"), found, expected, strict=True):
        near(*both, name)
