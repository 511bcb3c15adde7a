"""Context parallelism: attention over a sequence of which each process holds a share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fmha_runtime.api.forward import why_not
from fmha_runtime.errors import ArgumentError, ArgumentTypeError
from fmha_runtime.problem.options import Pass, read_settings
from fmha_runtime.torch import passes
from fmha_runtime.torch.parallel import heads, ring
from fmha_runtime.torch.parallel.order import Order
from fmha_runtime.torch.parallel.ranks import Ranks
from fmha_runtime.torch.routes import autocast

_METHODS = {"ring": ring.attention, "all_to_all": heads.attention}
_OPTIONS = ("causal", "window", "scale", "softcap", "sinks", "alibi_slopes", "cu_seqlens", "max_seqlen")


def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    method: str = "ring",
    order: str = "contiguous",
    deterministic: bool = False,
    **options: Any,
) -> Tensor:
    """This rank's share of self-attention over the whole sequence, with gradients. All of `group` call it alike.

    `q`, `k` and `v` are what `shard` gives for that `order`. With `cu_seqlens`, the bounds of documents in the whole
    sequence, they are packed. Each rank gets a part of the gradient of `sinks`, as of any parameter that all hold.
    """
    if torch.compiler.is_dynamo_compiling():
        options |= {"group": group, "method": method, "order": order, "deterministic": deterministic}
        eager: Tensor = torch.compiler.disable(context_parallel_attention)(q, k, v, **options)
        return eager
    if method not in _METHODS:
        raise ArgumentError(f"method is {method!r:.80}; need {' or '.join(_METHODS)}")
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise ArgumentTypeError(f"context_parallel_attention has no option {unknown[0]}")
    for name in ("cu_seqlens", "max_seqlen"):
        options |= dict.fromkeys((f"{name}_q", f"{name}_k"), options.pop(name, None))
    q, k, v, options = autocast(q, k, v, options)
    arguments, ranks = passes.checked(q, k, v, options), Ranks.of(group)
    with torch.no_grad():  # before any transfer, which could not be taken back
        if reason := why_not(**arguments):
            raise ArgumentError(reason)
    if q.element_size() == 1 or k.element_size() == 1:
        raise ArgumentTypeError("context_parallel_attention was given fp8; need bfloat16 or float16")
    if k.shape[-3] != q.shape[-3]:
        raise ArgumentError(f"q has {q.shape[-3]} tokens and k has {k.shape[-3]}; need the same share of each")
    left, right = read_settings(Pass.FORWARD, arguments)["window"]
    options = {name: value for name, value in arguments.items() if name not in ("q", "k", "v", "causal")}
    options["window"] = left, 0 if arguments.get("causal") else right
    return _METHODS[method](
        q, k, v, ranks, Order.of(order, ranks.size, ranks.size * q.shape[-3]), deterministic, options
    )


def shard(tensor: Tensor, *, group: Any = None, order: str = "contiguous", dim: int = 1) -> Tensor:
    """This rank's share of a whole sequence, which lies along `dim`."""
    ranks = Ranks.of(group)
    return Order.of(order, ranks.size, tensor.shape[dim]).share(tensor, ranks.rank, dim)


def unshard(tensor: Tensor, *, group: Any = None, order: str = "contiguous", dim: int = 1) -> Tensor:
    """The whole sequence, on every rank. A share's gradient is the sum of those that the ranks have for it."""
    ranks = Ranks.of(group)
    layout = Order.of(order, ranks.size, ranks.size * tensor.shape[dim])
    return layout.whole(ranks.trade(tensor.expand(ranks.size, *tensor.shape)).unbind(), dim)
