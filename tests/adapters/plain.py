"""Attention in plain torch operations, and the accuracy rule for it and its gradients."""

import itertools

import torch


def normal(device, *shape, dtype=torch.bfloat16):
    """The same numbers on every device, and others at each call."""
    return torch.randn(shape).to(device, dtype)


def integers(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def attention(q, k, v, *, causal=False, window=(-1, -1), scale=None, softcap=None, sinks=None, alibi_slopes=None):
    """Dense `(out, lse)`, with scores and weights rounded to the inputs' dtype."""
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q * (q.shape[-1] ** -0.5 if scale is None else scale), k)
    scores = scores.to(torch.promote_types(q.dtype, torch.float32))
    rows, keys = (torch.arange(x.shape[1], device=q.device) for x in (q, k))
    ahead = keys - (rows[:, None] + len(keys) - len(rows))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * ahead.abs()
    left, right = (1 << 30 if side is None or side < 0 else side for side in window)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    sinks = scores.new_full((q.shape[2],), -1e30) if sinks is None else sinks.to(scores.dtype)
    lse = torch.cat((scores, sinks[:, None, None].expand(*scores.shape[:3], 1)), -1).logsumexp(-1)
    return torch.einsum("bhqk,bkhd->bqhd", (scores - lse[..., None]).exp().to(v.dtype), v), lse


def packed(q, k, v, bounds_q, bounds_k, **options):
    spans = zip(itertools.pairwise(bounds_q), itertools.pairwise(bounds_k), strict=True)
    parts = [attention(q[None, a:b], k[None, c:d], v[None, c:d], **options) for (a, b), (c, d) in spans]
    return torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], 1)


def assert_accurate(got, exact, plain, name, factor=2):
    """The error is at most `factor` times the plain implementation's, plus a unit in the last place of a half."""
    assert got.shape == exact.shape, name
    error, yardstick = ((x.double() - exact.double()).abs().max().item() for x in (got, plain))
    ulp = torch.finfo(torch.bfloat16 if got.dtype == torch.bfloat16 else torch.float16).eps * exact.abs().max().item()
    assert error <= factor * yardstick + ulp, f"{name}: error {error:.3g}, against a plain {yardstick:.3g}"


def _evaluate(function, inputs, gradients):
    """The results, then each input's gradient under fixed random weights on all of them."""
    leaves = [x.detach().requires_grad_(gradients) for x in inputs]
    results = function(*leaves)
    results = list(results) if isinstance(results, tuple) else [results]
    if not gradients:
        return results, []
    weights = [torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(x) for x in results]
    return results, torch.autograd.grad(results, leaves, weights)


def check(ours, reference, *inputs, gradients=True):
    """Both functions take the inputs, and return a tensor or a tuple of them."""
    runs = [(ours, inputs), (reference, [x.double() for x in inputs]), (reference, inputs)]
    results, slopes = zip(*(_evaluate(function, arguments, gradients) for function, arguments in runs), strict=True)
    for index, three in enumerate(zip(*results, strict=True)):
        assert_accurate(*three, f"result {index}")
    for index, three in enumerate(zip(*slopes, strict=True)):
        assert_accurate(*three, f"gradient {index}", factor=3)
