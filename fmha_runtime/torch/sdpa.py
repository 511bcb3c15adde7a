"""torch's `scaled_dot_product_attention`, on our kernels wherever they can take the call."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._C._nn import scaled_dot_product_attention as torchs_own
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from fmha_runtime.problem.options import MOST_DROPOUT
from fmha_runtime.torch.handover import log_once, obstacle
from fmha_runtime.torch.lenient import readable
from fmha_runtime.torch.passes import LIKE_INPUTS
from fmha_runtime.torch.routes import route

_PLAIN = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Has the arguments and the meaning of torch's, which gets the calls that we cannot take."""
    reason = _misfit(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    if reason is None:
        dtype, is_general = _common_dtype(query, key, value), attn_mask is not None or dropout_p > 0
        inputs = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        reason = obstacle(query.device, dtype, (key.shape[-1], value.shape[-1]), is_general, trains)
    if reason is not None:
        log_once(reason)
        return torchs_own(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    options: dict[str, Any] = {"scale": query.shape[-1] ** -0.5 if scale is None else scale}
    if is_causal:
        options.update(causal=True, top_left=True)
    if dropout_p:
        options["dropout"] = dropout_p
    leading = None
    if not (query.ndim == key.ndim == value.ndim == 4 and query.shape[0] == key.shape[0]):
        leading = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3])
        query, key, value = (_with_four_axes(x, leading) for x in (query, key, value))
        if attn_mask is not None and attn_mask.ndim > 3:
            attn_mask = _with_four_axes(attn_mask, leading)
    if attn_mask is not None:
        options["mask" if attn_mask.dtype is torch.bool else "bias"] = attn_mask
    out = route(LIKE_INPUTS, readable(query), readable(key), readable(value), False, options).transpose(1, 2)
    if value.shape[3] % 8:
        out = out[..., : value.shape[3]]
    if query.is_contiguous():  # a caller may take views that rely on it
        out = out.contiguous()
    return out if leading is None else out.reshape(_shape_of_result(leading, out, inputs))


def _misfit(
    query: Any, key: Any, value: Any, mask: Any, dropout: float, is_causal: bool, is_grouped: bool
) -> str | None:
    """What is amiss in a call's form. If it is a mistake, torch will say so."""
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    if any(type(x) not in _PLAIN or x.is_nested for x in tensors):
        return "an argument is a nested tensor, or of a class of its own"
    if any(x.device != query.device for x in tensors):
        return "the tensors are on several devices"
    if forward_ad._current_level >= 0:
        return "forward-mode derivatives are being taken"
    if not 0 <= dropout <= MOST_DROPOUT or (is_causal and mask is not None):
        return "dropout_p is 1 or out of range, or is_causal comes with a mask"
    if min(query.ndim, key.ndim) < 2 or key.shape[:-1] != value.shape[:-1] or query.shape[-1] != key.shape[-1]:
        return "the shapes of the queries, keys and values do not agree"
    heads, kv_heads = (x.shape[-3] if x.ndim > 2 else 1 for x in (query, key))
    if 0 in (*query.shape, *value.shape) or not (kv_heads in (1, heads) or (is_grouped and heads % kv_heads == 0)):
        return "a tensor is empty, or the keys' heads do not serve the queries'"
    if mask is not None:
        scores = (*torch.broadcast_shapes(query.shape[:-3], key.shape[:-3]), *query.shape[-3:-1], key.shape[-2])
        fits = all(have in (1, want) for have, want in zip(mask.shape[::-1], scores[::-1], strict=False))
        is_cast = mask.is_floating_point() and torch.is_autocast_enabled(query.device.type)
        if (
            not fits
            or mask.ndim > len(scores)
            or not (is_cast or mask.dtype in (torch.bool, torch.float32, query.dtype))
        ):
            return "the mask has another shape or dtype than the scores"
    return None


def _common_dtype(*tensors: Tensor) -> Any:
    """After autocast. For several, a text that no kernel takes."""
    dtypes, kind = [x.dtype for x in tensors], tensors[0].device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        dtypes = [
            torch.get_autocast_dtype(kind) if x in (torch.float32, torch.bfloat16, torch.float16) else x for x in dtypes
        ]
    return dtypes[0] if dtypes[0] == dtypes[1] == dtypes[2] else "of several dtypes"


def _with_four_axes(tensor: Tensor, leading: torch.Size) -> Tensor:
    own = (1, *tensor.shape)[-3:]
    return tensor.expand(*leading, *own).reshape(-1, *own)


def _shape_of_result(leading: torch.Size, out: Tensor, inputs: tuple[Tensor, ...]) -> tuple[int, ...]:
    return (*leading, *out.shape[1:])[-max(x.ndim for x in inputs) :]


def replace_sdpa() -> ExitStack:
    """Puts `torch.nn.functional.scaled_dot_product_attention` on our kernels: for good, or until a `with` block ends.

    torch's own attention layers leave their fused path, which would not call it.
    """
    functional, undo = torch.nn.functional, ExitStack()
    undo.callback(setattr, functional, "scaled_dot_product_attention", functional.scaled_dot_product_attention)
    undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    functional.scaled_dot_product_attention = scaled_dot_product_attention
    torch.backends.mha.set_fastpath_enabled(False)
    return undo
