"""The all-to-all method: each rank trades its tokens of all heads for all tokens of some heads, and back."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fmha_runtime.errors import ArgumentError
from fmha_runtime.torch import routes
from fmha_runtime.torch.parallel.order import Order
from fmha_runtime.torch.parallel.ranks import Ranks


def attention(
    q: Tensor, k: Tensor, v: Tensor, ranks: Ranks, order: Order, deterministic: bool, options: dict[str, Any]
) -> Tensor:
    if q.shape[-2] % ranks.size:
        raise ArgumentError(f"q has {q.shape[-2]} heads; all_to_all needs a multiple of the {ranks.size} ranks")
    if (copies := ranks.size // math.gcd(ranks.size, k.shape[-2])) > 1:
        k, v = (x.repeat_interleave(copies, -2) for x in (k, v))
    q, k, v = (order.whole(ranks.trade(torch.stack(x.chunk(ranks.size, -2))).unbind(), -3) for x in (q, k, v))
    own = {name: options[name].chunk(ranks.size, -1)[ranks.rank] for name in options.keys() & {"sinks", "alibi_slopes"}}
    out = routes.attention(q, k, v, deterministic=deterministic, **(options | own))
    return torch.cat(ranks.trade(torch.stack([order.share(out, rank, -3) for rank in range(ranks.size)])).unbind(), -2)
