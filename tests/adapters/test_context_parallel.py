"""Attention over several processes gives what one gives."""

import itertools

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist

import fmha_runtime as fmha
from fmha_runtime.torch import attention, context_parallel_attention, shard, unshard
from fmha_runtime.torch.parallel import pairs
from fmha_runtime.torch.parallel.order import Order
from fmha_runtime.torch.parallel.ranks import Ranks
from tests.adapters.processes import run_together

WAYS = list(itertools.product(("ring", "all_to_all"), ("contiguous", "balanced")))


def near(found, expected, what):
    """Both are rounded, and a ring's parts once more."""
    error = (found.float() - expected.float()).norm() / expected.float().norm()
    assert error < 6e-3, f"{what}: {error}"


def compare(device, tokens, heads, kv_heads, ways, **options):
    torch.manual_seed(0)
    lead, dim = ((), 0) if "cu_seqlens" in options else ((1 + (device == "cuda"),), 1)
    *whole, dout = (torch.randn(*lead, tokens, n, 64).bfloat16().to(device) for n in (heads, kv_heads, kv_heads, heads))
    whole = [x.requires_grad_() for x in whole]
    sinks = [options["sinks"]] if "sinks" in options else []
    single = {f"{name}_{side}" if "seqlen" in name else name: x for name, x in options.items() for side in "qk"}
    expected = attention(*whole, **single)
    expected = expected, *torch.autograd.grad(expected, [*whole, *sinks], dout)
    for method, order in ways:
        *shares, own_dout = (shard(x.detach(), order=order, dim=dim).requires_grad_() for x in (*whole, dout))
        out = context_parallel_attention(*shares, method=method, order=order, **options)
        gradients = torch.autograd.grad(out, [*shares, *sinks], own_dout)
        found = [unshard(x.detach(), order=order, dim=dim) for x in (out, *gradients[:3])]
        found += [unshard(x[None], dim=0).sum(0) for x in gradients[3:]]
        for name, *both in zip(("out", "dq", "dk", "dv", "dsinks"), found, expected, strict=False):
            near(*both, f"{name} by {method} in {order} order, with {sorted(options)}")


def every_option(device):
    size, is_gpu = dist.get_world_size(), device == "cuda"
    tokens, heads, kv_heads = (24 * 171, 12, 2) if is_gpu else (8 * size, size, 1)
    sinks = torch.linspace(-1, 3, heads, device=device, requires_grad=True)
    slopes = torch.linspace(0.001, 0.05, heads, device=device)
    bounds = (
        (torch.tensor([0, 1, 1, 7, 8, 15, 16]) * tokens // 16 - torch.tensor([0, 0, 0, 3, 0, 0, 1])).int().to(device)
    )
    mixtures = [
        {"causal": True, "sinks": sinks},
        {"window": (tokens // 5, tokens // 7), "softcap": 3.0, "alibi_slopes": slopes},
        {"cu_seqlens": bounds, "max_seqlen": tokens, "causal": True, "sinks": sinks},
    ]
    mixtures += [
        {},
        {"causal": True, "window": (100, 0), "scale": 0.2},
        {"cu_seqlens": bounds, "window": (900, 50)},
    ] * is_gpu
    for options in mixtures:
        compare(device, tokens, heads, kv_heads, WAYS, **options)
    if is_gpu:
        compare(device, tokens, heads, heads, WAYS, causal=True)
    refusals(device)


def refusals(device):
    q = torch.zeros(1, 3, 1, 64, dtype=torch.bfloat16, device=device)
    for keys, options, complaint in [
        (q, {"method": "tree"}, "method is 'tree'"),
        (q, {"order": "balanced"}, "need a multiple of"),
        (q, {"dropout": 0.1}, "no option dropout"),
        (q, {"softcap": -1.0}, "softcap is -1"),
        (q[:, :2], {}, "the same share"),
        *[(q, {"method": "all_to_all"}, "q has 1 heads")] * (dist.get_world_size() > 1),
    ]:
        with pytest.raises(fmha.FmhaError, match=complaint):
            context_parallel_attention(q, keys, keys, **options)
    whole = torch.arange(4.0 * dist.get_world_size(), device=device)[None].requires_grad_()
    again = unshard(shard(whole, order="balanced"), order="balanced")
    assert torch.equal(again, whole)
    assert torch.autograd.grad(again.sum(), whole)[0].sum() == 4 * dist.get_world_size()


@pytest.mark.parametrize("size", [2, *(pytest.param(size, marks=pytest.mark.gpu) for size in (3, 4))])
def test_over_gloo(device, tmp_path, size):
    run_together(every_option, size, tmp_path, on_gpu=device.is_gpu)


def alone(device):
    sent = [torch.randn(1000, 7, device=device).T, torch.randn(5, device=device).bfloat16()]
    assert all(map(torch.equal, sent, Ranks.of(None).pass_on(sent)()))
    every_option(device)


@pytest.mark.gpu
def test_over_nccl_with_one_rank(tmp_path):
    run_together(alone, 1, tmp_path, on_gpu=True, backend="nccl")


def peak_memory(device):
    """In units of a share of q."""
    q, k, v, dout = torch.randn(4, 1, 4096, 8, 128, dtype=torch.bfloat16, device=device)
    operands = [x.clone().requires_grad_() for x in (q, k, v)]
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(context_parallel_attention(*operands, order="balanced"), operands, dout)
    assert (torch.cuda.max_memory_allocated() - before) / q.nbytes < 24


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 6])
def test_memory_follows_the_share(tmp_path, size):
    run_together(peak_memory, size, tmp_path, on_gpu=True)


@pytest.mark.parametrize("name", ["contiguous", "balanced"])
@pytest.mark.parametrize("window", [(None, None), (None, 0), (0, 0), (3, 0), (4, 9), (11, None)])
@pytest.mark.parametrize("size", [1, 3, 8])
def test_the_pairs_cover_what_is_seen_once(name, window, size):
    order = Order.of(name, size, 8 * size)
    lead = np.subtract.outer(*[np.arange(8 * size)] * 2)
    is_seen = (lead <= (np.inf if window[0] is None else window[0])) & (
        -lead <= (np.inf if window[1] is None else window[1])
    )
    counts = np.zeros(is_seen.shape, int)
    for rank in range(size):
        for distance, step in enumerate(pairs.steps(order, rank, window, False)):
            for pair in step:
                sides = (rank, pair.queries), ((rank - distance) % size, pair.keys)
                rows = [[order.starts(own)[i] + j for i in each for j in range(order.length)] for own, each in sides]
                assert is_seen[np.ix_(*rows)].any()
                counts[np.ix_(*rows)] += is_seen[np.ix_(*rows)] if pair.starts else 1
    assert (counts == is_seen).all()


def test_a_window_shortens_the_ring():
    assert len(pairs.steps(Order.of("contiguous", 8, 800), 5, (150, 0), False)) == 3
