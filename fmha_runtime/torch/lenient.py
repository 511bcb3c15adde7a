"""What FlashAttention-2 and -3 take and `attention` does not, turned into what it does."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fmha_runtime.errors import ArgumentError, ArgumentTypeError
from fmha_runtime.problem.rules import flag, integer, real
from fmha_runtime.torch.eager import is_traced
from fmha_runtime.torch.routes import attention

_INDICES = ("cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k", "page_table")


def translated(
    *,
    softmax_scale: Any,
    causal: Any,
    window_size: Any,
    softcap: Any,
    num_splits: Any = None,
    dropout_p: Any = 0,
    attention_chunk: Any = 0,
) -> dict[str, Any]:
    """The options of `attention` that these set, as Python values. Those that are off are left out."""
    options: dict[str, Any] = {}
    if softmax_scale is not None:
        options["scale"] = _real("softmax_scale", softmax_scale)
    if causal is not None and (causal if type(causal) is bool else flag("causal", host_number("causal", causal))):
        options["causal"] = True
    left, right = _window(window_size)
    if left >= 0 or right >= 0:
        options["window"] = left, right
    if softcap is not None and not (softcap := _real("softcap", softcap)) <= 0:  # NaN goes on, to be refused
        options["softcap"] = softcap
    if num_splits is not None and (num_splits := _integer("num_splits", num_splits)) > 0:
        options["num_splits"] = num_splits
    if dropout_p is not None and (dropout_p := _real("dropout_p", dropout_p)):
        options["dropout"] = dropout_p
    if attention_chunk is not None and (attention_chunk := _integer("attention_chunk", attention_chunk)) > 0:
        options["chunk"] = attention_chunk
    return options


def host_number(name: str, value: Any) -> Any:
    """The number in a tensor or an array of one element, which on a GPU takes a wait. Anything else is left alone."""
    if isinstance(value, Tensor):
        if value.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(f"{name} needs a gradient, and only q, k and v get one; detach it")
        return value.item() if value.numel() == 1 else value
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value


def _real(name: str, value: Any) -> Any:
    """A float's range is left for `attention` to check: here that would tie a compiled graph to its value."""
    return value if isinstance(value, float) else real(name, host_number(name, value))


def _integer(name: str, value: Any) -> Any:
    return value if isinstance(value, (int, torch.SymInt)) else integer(name, host_number(name, value))


def _window(window_size: Any) -> tuple[int, int]:
    if type(window_size) is not tuple and isinstance(window_size, (Tensor, np.ndarray)):
        window_size = window_size.tolist()
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise ArgumentTypeError(f"window_size is {window_size!r:.80}; need (left, right)")
    left, right = window_size
    return _side(left), _side(right)


def _side(side: Any) -> Any:
    return -1 if side is None else _integer("a side of window_size", side)


def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`attention` with FlashAttention's leniency, which copies where it must."""
    return trimmed(attention(**adapted(q, k, v, **options)), v.shape[-1])


def adapted(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None = None, **options: Any) -> dict[str, Any]:
    """The arguments of `attention`. Its results have to be `trimmed`."""
    for name in ("max_seqlen_q", "max_seqlen_k"):
        if options.get(name) is not None:
            options[name] = _integer(name, options[name])
    for name in _INDICES:
        indices = options.get(name)
        if indices is not None and isinstance(indices, Tensor) and indices.stride()[-1:] != (1,):
            options[name] = indices.contiguous()
    if qv is not None:
        q, k, v = _with_values_as_keys(q, k, v, qv)
    dim = q.shape[-1]
    if dim % 8 or v.shape[-1] % 8:
        q, k, v = (padded(x) for x in (q, k, v))
        if options.get("scale") is None:
            options["scale"] = dim**-0.5
    if not q.stride()[-1] == k.stride()[-1] == v.stride()[-1] == 1:
        q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    options["q"], options["k"], options["v"] = q, k, v
    return options


def _with_values_as_keys(q: Tensor, k: Tensor, v: Tensor, qv: Tensor) -> tuple[Tensor, ...]:
    """`qv` adds its product with the values to the scores. Nothing is copied if keys follow values, as in MLA."""
    if qv.shape != (*q.shape[:-1], v.shape[-1]):
        raise ArgumentError(f"qv has shape {tuple(qv.shape)}; need {(*q.shape[:-1], v.shape[-1])}")
    width, is_plain = v.shape[-1], not (is_traced(q, k, v) or k.requires_grad or v.requires_grad)
    if is_plain and k.stride() == v.stride() and k.data_ptr() == v.data_ptr() + width * v.element_size():
        keys = v.as_strided((*v.shape[:-1], width + k.shape[-1]), v.stride())
    else:
        keys = torch.cat((v, k), -1)
    return torch.cat((qv, q), -1), keys, keys[..., :width]


def readable(tensor: Tensor) -> Tensor:
    """The tensor if a kernel can read its rows where they are, or else a padded copy."""
    *strides, last = tensor.stride()
    if tensor.shape[-1] % 8:
        return padded(tensor).contiguous()
    if last != 1 or any(x % 8 for x in strides) or (not is_dynamo_compiling() and tensor.storage_offset() % 8):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def padded(tensor: Tensor) -> Tensor:
    """With zeros up to a head dim that is a multiple of 8."""
    return torch.nn.functional.pad(tensor, (0, -tensor.shape[-1] % 8))


def trimmed(results: Any, value_dim: int) -> Any:
    """`out`, or `(out, lse)`, less the columns that `padded` added."""
    if not value_dim % 8:
        return results
    if isinstance(results, tuple):
        out, lse = results
        return out[..., :value_dim], lse
    return results[..., :value_dim]
