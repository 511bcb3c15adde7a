"""Attention for Hugging Face transformers: `register()`, then `attn_implementation="fmha_aot"`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from fmha_runtime.errors import ArgumentError
from fmha_runtime.torch.handover import obstacle
from fmha_runtime.torch.lenient import readable
from fmha_runtime.transformers import closures, documents, models
from fmha_runtime.transformers.calls import Dense, Options
from fmha_runtime.transformers.masks import Mask, make_mask, mask_of
from fmha_runtime.transformers.models import NAME
from fmha_runtime.transformers.patterns import Pattern

__all__ = ["NAME", "register"]


def register() -> None:
    """Makes `attn_implementation="fmha_aot"` known to every model."""
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, make_mask)
    models.screen()
    closures.label_when_compiled()


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    deterministic: bool | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """The attention function. Inputs are (batch, heads, seq, dim), and the output is (batch, seq, heads, dim)."""
    if keywords.get("block_table") is not None:
        raise ArgumentError("the model asks for block_table, and fmha_aot lacks paged continuous batching; use sdpa")
    mask, bias = attention_mask, position_bias
    if isinstance(mask, Mask):
        mask = mask if query.device == mask.pattern.device else mask.on(query.device)
        if mask.pattern.is_key is not None and key.shape[2] != mask.pattern.slots:
            slots = f"{key.shape[2]} keys, and attention_mask has {mask.pattern.slots}"
            raise ArgumentError(f"a layer has {slots}; need the same number")
    elif mask is None:
        mask = _implied_mask(module, query, key, keywords.get("is_causal"))
        position_ids = position_ids if mask.pattern.right == 0 else None
    else:  # the model has had its say in it
        mask, bias = _spelt_mask(query, key, attention_mask, bias)
        position_ids = cu_seq_lens_q = indices = None

    dtype = value.dtype
    if dtype is torch.float32 or query.dtype is not dtype or key.dtype is not dtype:
        dtype = _half_dtype(module, value)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)

    layer: Options = {} if scaling is None else {"scale": scaling}
    if softcap:
        layer["softcap"] = softcap
    if (sinks := s_aux if sinks is None else sinks) is not None:
        layer["sinks"] = sinks if sinks.dtype is dtype else sinks.float()
    if bias is not None:
        layer["bias"] = bias if bias.dtype is dtype else bias.float()
    if dropout:
        layer["dropout"] = dropout
    if deterministic:
        layer["deterministic"] = True

    reason = _obstacle(query, key, value, layer, has_mask=mask.call.has_mask or indices is not None)
    if cu_seq_lens_q is not None:
        mask = documents.by_bounds(
            mask,
            module,
            query,
            cu_seq_lens_q,
            keywords,
            is_spelt=bool(reason) or bias is not None or indices is not None,
        )
    elif position_ids is not None and mask.pattern.queries > 1 and not mask.has_documents:
        mask = documents.by_positions(mask, module, query, position_ids)
    if indices is not None:
        mask = mask_of(mask.pattern.among(indices))
    if reason:
        return mask.handed_over(reason).run(query, key, value, layer), None

    dim, value_dim, call = key.shape[3], value.shape[3], mask.call_for(layer)
    if dim % 8 or value_dim % 8 or not query.stride()[3] == key.stride()[3] == value.stride()[3] == 1:
        out = call.run(readable(query), readable(key), readable(value), {"scale": dim**-0.5, **layer})
        return out[..., :value_dim].contiguous(), None
    return call.run(query, key, value, layer), None


def _obstacle(query: Tensor, key: Tensor, value: Tensor, layer: Options, *, has_mask: bool) -> str | None:
    if "sinks" in layer and layer["sinks"].ndim != 1:
        return "each query has a sink of its own"
    trains, has_bias = torch.is_grad_enabled(), "bias" in layer
    if trains and has_bias and "softcap" in layer and layer["bias"].requires_grad:
        return "a layer with a softcap learns its bias"
    trains = trains and (query.requires_grad or key.requires_grad or value.requires_grad)
    is_general = has_bias or "dropout" in layer or has_mask
    return obstacle(query.device, value.dtype, (key.shape[3], value.shape[3]), is_general, trains)


def _implied_mask(module: torch.nn.Module, query: Tensor, key: Tensor, is_causal: bool | None) -> Mask:
    """A model that makes no mask is causal or not. As for eager and sdpa, `sliding_window` is then only a hint."""
    pattern = _whole(query, key)
    if getattr(module, "is_causal", True) if is_causal is None else is_causal:
        pattern.right = 0
        return Mask(pattern, Dense({"causal": True}))
    return Mask(pattern, Dense({}))


def _spelt_mask(query: Tensor, key: Tensor, given: Tensor, bias: Tensor | None) -> tuple[Mask, Tensor | None]:
    """A tensor says which keys are seen if it is boolean, and otherwise is added to the scores."""
    pattern = _whole(query, key)
    if given.dtype is torch.bool:
        pattern.overlay = given
    else:
        bias = given if bias is None else bias + given
    return mask_of(pattern), bias


def _whole(query: Tensor, key: Tensor) -> Pattern:
    (batch, _, queries, _), slots = query.shape, key.shape[2]
    return Pattern(batch, queries, slots, slots - queries, query.device)


def _half_dtype(module: torch.nn.Module, value: Tensor) -> torch.dtype:
    """Norms and adapters that are kept in float32 widen the inputs of a 16-bit model."""
    if value.dtype != torch.float32:
        return value.dtype
    if torch.is_autocast_enabled(value.device.type):
        return torch.get_autocast_dtype(value.device.type)
    return next((x.dtype for x in module.parameters() if x.dtype in (torch.bfloat16, torch.float16)), value.dtype)
