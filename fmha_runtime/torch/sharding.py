"""The ways in which the operators run on DTensors with no transfer: by batch, by heads, or whole on every rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from fmha_runtime.problem.options import BLOCK_LISTS, DIFFERENTIABLE, Option
from fmha_runtime.torch import operators
from fmha_runtime.torch.passes import Arguments

_BATCH, _HEADS = range(2)

_AXES: dict[str, tuple[int | None, int | None]] = {
    **dict.fromkeys(("q", "q_rope", "k", "v", "out", "dout"), (-4, -2)),
    **dict.fromkeys(("lse", "dlse", *(counts for counts, _ in BLOCK_LISTS)), (-3, -2)),
    **dict.fromkeys(("bias", "mask", *(indices for _, indices in BLOCK_LISTS)), (-4, -3)),
    **dict.fromkeys(("alibi_slopes", "q_descale", "k_descale", "v_descale"), (-2, -1)),
    **dict.fromkeys(("seqlens_q", "seqlens_k", "q_offsets"), (-1, None)),
    "sinks": (None, -1),
    "page_table": (-2, None),
    "key_indices": (-3, None),
}
"""Those of the batch and of the heads. An array that lacks one, or is broadcast along it, is whole on every rank."""


def distributed(arguments: Arguments) -> Arguments:
    """With plain tensors taken to be the same on every rank, but for a seed, which must differ between shards."""
    q = arguments["q"]
    mesh, plain = q.device_mesh, {name: x for name, x in arguments.items() if type(x) in (Tensor, torch.nn.Parameter)}
    lifted = {name: DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim) for name, x in plain.items()}
    if "dropout_seed" in plain:
        seed, shard = plain["dropout_seed"], 0
        for axis, placement in enumerate(q.placements):
            shard = shard * mesh.size(axis) + mesh.get_local_rank(axis) * placement.is_shard()
        placements = [Shard(0) if placement.is_shard() else Replicate() for placement in q.placements]
        lifted["dropout_seed"] = DTensor.from_local(seed + shard, mesh, placements)
    return arguments | lifted


def _placement(name: str, which: int | None, arguments: Arguments) -> Any:
    if which is None or (which == _BATCH and name in ("k", "v") and "page_table" in arguments):
        return Replicate()
    if name == "dropout_seed":
        return Shard(0)
    shape, axis = arguments[name].shape, _AXES.get(name, (None, None))[which]
    return Replicate() if axis is None or -axis > len(shape) or shape[axis] == 1 else Shard(len(shape) + axis)


def _ways(arguments: Arguments) -> list[int | None]:
    """A variant would see the indices of a shard's batch and heads, and a seed that all share would drop alike."""
    q, seed, kv_heads = arguments["q"], arguments.get("dropout_seed"), arguments["k"].shape[-2]
    if "variant" in arguments or (seed is not None and not seed.is_sharded()):
        return [None]
    shards = math.prod(q.mesh.size(i) for i, placement in enumerate(q.placements) if placement.is_shard(q.ndim - 2))
    by_batch = "cu_seqlens_q" not in arguments and "cu_seqlens_k" not in arguments and q.shape[0] > 1
    by_heads = shards > 1 and q.shape[-2] % shards == 0 and (kv_heads == 1 or kv_heads % shards == 0)
    return [None, *[_BATCH] * by_batch, *[_HEADS] * by_heads]


def _outputs(which: int | None, arguments: Arguments) -> list[Any]:
    rank = arguments["q"].ndim
    return (
        [Replicate()] * 2
        if which is None
        else [Shard(0)] * 2
        if which == _BATCH
        else [Shard(rank - 2), Shard(rank - 3)]
    )


def _gradients(which: int | None, arguments: Arguments) -> list[Any]:
    def gradient(name: str) -> Any:
        if not operators.has_gradient(name, arguments):
            return Replicate()
        placement = _placement(name, which, arguments)
        return Partial() if which is not None and placement.is_replicate() else placement

    return list(map(gradient, DIFFERENTIABLE))


def _strategies(options: Sequence[Option], results: Any, *values: Any) -> list[tuple[list[Any], list[Any]]]:
    arguments = operators.by_name(options, values)
    names = [o.name if o.schema.startswith("Tensor") and o.name in arguments else None for o in options[: len(values)]]
    return [
        (results(which, arguments), [name and _placement(name, which, arguments) for name in names])
        for which in _ways(arguments)
    ]


register_sharding(torch.ops.fmha_aot.attention.default)(partial(_strategies, operators.FORWARD, _outputs))
register_sharding(torch.ops.fmha_aot.attention_backward.default)(partial(_strategies, operators.BACKWARD, _gradients))
