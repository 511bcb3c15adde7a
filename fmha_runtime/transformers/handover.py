"""What the kernels cannot take goes to torch, with the mask spelt out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._nn import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from fmha_runtime.torch.handover import log_once
from fmha_runtime.transformers.calls import Call, Options
from fmha_runtime.transformers.patterns import Pattern

_MOST_SCORES = 1 << 27
"""That are held at once, where torch has no fused function."""


@dataclass
class HandedOver(Call):
    pattern: Pattern
    reason: str
    _sees: Tensor | None = None

    def run(self, query: Tensor, key: Tensor, value: Tensor, layer: Options) -> Any:
        log_once(self.reason)
        pattern, bias, group = self.pattern, layer.get("bias"), query.shape[1] // key.shape[1]
        if group > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        options = {"dropout_p": layer.get("dropout", 0.0), "scale": layer.get("scale")}
        if "softcap" in layer or "sinks" in layer:
            out = _in_blocks(query, key, value, self._mask(), layer)
        elif bias is not None:
            bias = bias.to(query.dtype).where(self._mask(), -torch.inf)
            out = scaled_dot_product_attention(query, key, value, bias, **options)
        elif pattern.is_plain():
            out = scaled_dot_product_attention(query, key, value, is_causal=pattern.right == 0, **options)
        else:
            out = scaled_dot_product_attention(query, key, value, self._mask(), **options)
            out = out.where(self._mask().any(-1, keepdim=True), 0)  # not every back end gives zeros for no key
        return out.transpose(1, 2).contiguous()

    def _mask(self) -> Tensor:
        sees = self.pattern.spelt_out() if self._sees is None else self._sees
        if not torch.compiler.is_compiling():
            self._sees = sees
        return sees


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, sees: Tensor, layer: Options) -> Tensor:
    batch, heads, queries, _ = query.shape
    sinks = layer.get("sinks", query.new_full((1,), -torch.inf))
    sinks = (sinks[:, None, None] if sinks.ndim == 1 else sinks).expand(batch, heads, queries, 1)
    bias = layer.get("bias", query.new_zeros(())).expand(batch, heads, queries, key.shape[2])
    step = max(_MOST_SCORES // max(batch * heads * key.shape[2], 1), 1)
    if queries <= step:
        return _unfused(query, sees, bias, sinks, key, value, layer)
    blocks = zip(*(rows.split(step, 2) for rows in (query, sees, bias, sinks)), strict=True)
    return torch.cat([checkpoint(_unfused, *block, key, value, layer, use_reentrant=False) for block in blocks], 2)


def _unfused(
    query: Tensor, sees: Tensor, bias: Tensor, sinks: Tensor, key: Tensor, value: Tensor, layer: Options
) -> Tensor:
    scores = (query.float() * layer.get("scale", query.shape[3] ** -0.5)) @ key.float().mT
    if softcap := layer.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    least = torch.finfo(scores.dtype).min  # as a sink, it takes all the weight of a query that sees no key
    scores = torch.cat(((scores + bias).where(sees, -torch.inf), sinks.float().clamp(min=least)), -1)
    weights = torch.nn.functional.dropout(scores.softmax(-1)[..., :-1], layer.get("dropout", 0.0))
    return weights.to(value.dtype) @ value
