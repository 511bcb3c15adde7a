"""Who runs a cell: this library in each of its modes, and the peers with their best settings."""

from __future__ import annotations

import importlib
import importlib.util
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fmha_runtime as fmha
from fmha_runtime.commands.bench.cells import Cell
from fmha_runtime.commands.bench.inputs import Inputs
from fmha_runtime.commands.bench.report import OURS

Call = Callable[[], Sequence[Tensor]]
"""Runs a cell once. Returns the output, or the gradients of q, k and v."""

FA3_MODULES = ("flash_attn_interface", "fa3_fwd_interface")


@dataclass(frozen=True)
class Contender:
    """`prepare` does all that is not timed. It, or the first call, raises an error to refuse a cell."""

    name: str
    prepare: Callable[[Inputs], Call]
    peer: bool = False
    compiles: bool = False
    """Its first call builds kernels, and keeps them on disk."""


def _ours(inputs: Inputs, **mode: Any) -> Call:
    q, k, v, dout, options = inputs.q, inputs.k, inputs.v, inputs.dout, inputs.options
    if dout is None:
        return lambda: [fmha.attention(q, k, v, **options, **mode)]
    out, lse = fmha.attention(q, k, v, **options, return_lse=True)

    def backward() -> list[Tensor]:
        gradients = fmha.attention_backward(dout, q, k, v, out, lse, **options, **mode)
        return [gradients.dq, gradients.dk, gradients.dv]

    return backward


MODES: dict[str, Callable[[Inputs], Call]] = {
    OURS: _ours,
    "paged16": lambda inputs: _ours(inputs.paged(16)),
    "paged64": lambda inputs: _ours(inputs.paged(64)),
    "paged256": lambda inputs: _ours(inputs.paged(256)),
    "invariant": partial(_ours, batch_invariant=True),
    "fp8_weights": partial(_ours, fp8_weights=True),
    "deterministic": partial(_ours, deterministic=True),
}


def _peer(name: str, forward: Callable[[Inputs], Callable[[], Tensor]], *, has_sinks: bool = False) -> Contender:
    """A peer's backward pass is reached through autograd."""

    def prepare(inputs: Inputs) -> Call:
        if inputs.cell.sinks and not has_sinks:
            raise NotImplementedError("no sinks")
        if inputs.dout is None:
            call = forward(inputs)
            return lambda: [call()]
        q, k, v = (operand.detach().requires_grad_() for operand in (inputs.q, inputs.k, inputs.v))
        out = forward(replace(inputs, q=q, k=k, v=v))()
        return lambda: torch.autograd.grad(out, (q, k, v), inputs.dout, retain_graph=True)

    return Contender(name, prepare, peer=True)


def _sdpa(inputs: Inputs, backend: SDPBackend) -> Callable[[], Tensor]:
    cell = inputs.cell
    q, k, v = (operand.transpose(1, 2) for operand in (inputs.q, inputs.k, inputs.v))

    def call() -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=cell.causal, enable_gqa=cell.heads != cell.kv_heads
            ).transpose(1, 2)

    return call


def _boundaries(inputs: Inputs) -> list[Any]:
    dense = {"max_seqlen_q": inputs.q.shape[1], "max_seqlen_k": inputs.k.shape[1]}
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    return [inputs.options.get(name, dense.get(name)) for name in names]


def _cudnn(inputs: Inputs) -> Callable[[], Tensor]:
    """SDPA takes no boundaries, so ragged cells call the operator beneath it."""
    cell = inputs.cell
    if cell.window or cell.dtype == "float8_e4m3fn":
        raise NotImplementedError("no window or fp8 through torch")
    if not cell.ragged:
        return _sdpa(inputs, SDPBackend.CUDNN_ATTENTION)
    inputs = inputs.packed()
    arguments = (inputs.q, inputs.k, inputs.v, None, *_boundaries(inputs), True, 0.0, cell.causal, False)
    return lambda: torch.ops.aten._cudnn_attention_forward(*arguments)[0]


def _fa2(inputs: Inputs) -> Callable[[], Tensor]:
    """SDPA takes no boundaries and no window, so such cells call the operator beneath it."""
    cell = inputs.cell
    if cell.dtype == "float8_e4m3fn":
        raise NotImplementedError("no fp8")
    if not cell.ragged and not cell.window:
        return _sdpa(inputs, SDPBackend.FLASH_ATTENTION)
    inputs = inputs.packed() if cell.ragged else inputs
    arguments = (inputs.q, inputs.k, inputs.v, *_boundaries(inputs), 0.0, cell.causal, False)
    window = {"window_size_left": cell.window - 1, "window_size_right": 0} if cell.window else {}
    return lambda: torch.ops.aten._flash_attention_forward(*arguments, **window)[0]


def _flex(inputs: Inputs) -> Callable[[], Tensor]:
    """Compiled, with its block mask made beforehand."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    array, (batch, length) = inputs.options["aux"][0], inputs.q.shape[:2]
    q, k, v = (operand.transpose(1, 2) for operand in (inputs.q, inputs.k, inputs.v))

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Any:
        return (array[b, i] == array[b, j]) & (j <= i)

    options: dict[str, Any] = {"score_mod": lambda score, b, h, i, j: score + array[b, h, i, j]}
    if inputs.cell.variant == "document":
        options = {"block_mask": create_block_mask(visible, batch, None, length, length, device=q.device)}
    compiled: Any = torch.compile(flex_attention, dynamic=False, mode="max-autotune-no-cudagraphs")
    return lambda: compiled(q, k, v, **options).transpose(1, 2)


def fa3_module() -> ModuleType:
    """FlashAttention-3's own build, or else the forward-only one."""
    for name in FA3_MODULES:
        if importlib.util.find_spec(name):
            return importlib.import_module(name)
    raise ModuleNotFoundError("not installed")


def _fa3(inputs: Inputs, **extra: Any) -> Callable[[], Tensor]:
    fa3, cell, (q, k, v) = fa3_module(), inputs.cell, (inputs.q, inputs.k, inputs.v)
    options = {name: value for name, value in inputs.options.items() if name.endswith("_descale")}
    options.update(extra, causal=cell.causal, window_size=inputs.options.get("window", (-1, -1)))
    if cell.values_in_keys:
        options["qv"], q, k = q[..., : cell.value_dim], q[..., cell.value_dim :], k[..., cell.value_dim :]
    if cell.phase == "decode":
        lengths = inputs.options.get("seqlens_k")
        return partial(fa3.flash_attn_with_kvcache, q, k, v, cache_seqlens=lengths, num_splits=0, **options)
    if cell.ragged:
        return partial(fa3.flash_attn_varlen_func, q, k, v, *_boundaries(inputs), **options)
    return partial(fa3.flash_attn_func, q, k, v, **options)


def _fa3_scheduled(inputs: Inputs) -> Callable[[], Tensor]:
    """A server works out FlashAttention-3's schedule once for all its layers, so that is not timed."""
    cell = inputs.cell
    sizes = (len(cell.lengths), 1, max(cell.lengths), cell.heads, cell.kv_heads, cell.head_dim)
    return _fa3(inputs, scheduler_metadata=fa3_module().get_scheduler_metadata(*sizes, inputs.options["seqlens_k"]))


def has_fa4() -> bool:
    """Without importing it. FlashAttention-2 has the same top package."""
    package = importlib.util.find_spec("flash_attn")
    return bool(package and PathFinder.find_spec("flash_attn.cute", package.submodule_search_locations or []))


def _fa4(inputs: Inputs) -> Callable[[], Tensor]:
    cell, (q, k, v) = inputs.cell, (inputs.q, inputs.k, inputs.v)
    if not has_fa4():
        raise ModuleNotFoundError("not installed")
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    fa4 = importlib.import_module("flash_attn.cute")
    options = {"causal": cell.causal, "window_size": inputs.options.get("window", (None, None))}
    options |= {"learnable_sink": inputs.options.get("sinks"), "num_splits": int(cell.phase != "decode")}
    if cell.dtype == "float8_e4m3fn" or cell.values_in_keys:
        raise NotImplementedError("no fp8 or MLA on Hopper")
    if not cell.ragged:
        return lambda: fa4.flash_attn_func(q, k, v, **options)[0]
    if cell.phase == "decode":
        options["seqused_k"] = inputs.options["seqlens_k"]
    else:
        options |= {name: value for name, value in inputs.options.items() if "seqlen" in name}
    return lambda: fa4.flash_attn_varlen_func(q, k, v, **options)[0]


def peers_for(cell: Cell, wanted: Sequence[str]) -> list[Contender]:
    """The peers among `wanted`, which are in lower case."""
    peers = [_peer("cuDNN", _cudnn), _peer("FA2", _fa2), _peer("FA3", _fa3)]
    peers.append(replace(_peer("FA4", _fa4, has_sinks=True), compiles=has_fa4()))
    if cell.phase == "decode" and cell.ragged:
        peers.append(_peer("FA3 scheduled", _fa3_scheduled))
    if cell.variant:
        peers = [_peer("Flex", _flex)]
    return [peer for peer in peers if peer.name.split()[0].lower() in wanted]


def modes_for(cell: Cell) -> list[Contender]:
    return [Contender(name, MODES[name]) for name in (OURS, *cell.modes)]
