"""Documents in a compiled graph. Their number sets the shape of `cu_seqlens_*`, and is not known while tracing.

So the graph holds a table with room for the most that there can be, and operators cut it to size as they run. They
read the host's memory, which is why the compiler is told to keep them out of its CUDA graphs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fmha_runtime
from fmha_runtime.torch.routes import draw_seed
from fmha_runtime.transformers.calls import Call, Options, tokens
from fmha_runtime.transformers.patterns import Pattern, is_capturing
from fmha_runtime.transformers.sequences import table_options, tabulate

_TAGS = (torch.Tag.cudagraph_unsafe,)


@dataclass
class Compiled(Call):
    table: Tensor
    sizes: Tensor
    """On the host: the number of sequences, and the length of the longest."""
    window: list[int]

    @classmethod
    def of(cls, pattern: Pattern) -> Compiled:
        """For a pattern that has `begins`, and no holes."""
        most = pattern.batch * pattern.most_sequences
        table, sizes = _find_sequences(pattern.begins, pattern.is_key, pattern.is_query(), most)
        return cls(table, sizes, [-1 if side is None else side for side in (pattern.left, pattern.right)])

    def run(self, query: Tensor, key: Tensor, value: Tensor, layer: Options) -> Any:
        out, _ = _attend(
            tokens(query),
            tokens(key),
            tokens(value),
            layer.get("sinks"),
            self.table,
            self.sizes,
            draw_seed(query.device) if "dropout" in layer else None,
            window=self.window,
            scale=layer.get("scale"),
            softcap=layer.get("softcap"),
            dropout=layer.get("dropout", 0.0),
            deterministic=layer.get("deterministic", False),
        )
        return out.unflatten(0, (query.shape[0], query.shape[2]))


@torch.library.custom_op("fmha_aot::find_sequences", mutates_args=(), tags=_TAGS)
def _find_sequences(begins: Tensor, is_key: Tensor | None, is_query: Tensor | None, most: int) -> tuple[Tensor, Tensor]:
    table = tabulate(begins, is_key, is_query, most)
    if is_capturing(begins.device):
        return table, torch.tensor([most, begins.shape[1]], device="cpu")
    return table, torch.stack((begins.sum(), table[:2].diff().max())).cpu()


@_find_sequences.register_fake
def _table_shapes(begins: Tensor, is_key: Tensor | None, is_query: Tensor | None, most: int) -> tuple[Tensor, Tensor]:
    return tabulate(begins, is_key, is_query, most), torch.empty(2, dtype=torch.int64, device="cpu")


def _sequence_options(table: Tensor, sizes: Tensor) -> Options:
    count, longest = sizes.tolist()
    return {**table_options(table, count), "max_seqlen_q": longest, "max_seqlen_k": longest}


@torch.library.custom_op("fmha_aot::attend_to_sequences", mutates_args=(), tags=_TAGS)
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    table: Tensor,
    sizes: Tensor,
    seed: Tensor | None,
    *,
    window: list[int],
    scale: float | None,
    softcap: float | None,
    dropout: float,
    deterministic: bool,
) -> tuple[Tensor, Tensor]:
    options = {"sinks": sinks, "window": window, "scale": scale, "softcap": softcap, **_sequence_options(table, sizes)}
    out, lse = fmha_runtime.attention(q, k, v, dropout=dropout, dropout_seed=seed, return_lse=True, **options)
    return out, lse


@_attend.register_fake
def _result_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> tuple[Tensor, Tensor]:
    rows, heads, _dim = q.shape
    return q.new_empty(rows, heads, v.shape[-1]), q.new_empty(heads, rows, dtype=torch.float32)


@torch.library.custom_op("fmha_aot::attend_to_sequences_backward", mutates_args=(), tags=_TAGS)
def _differentiate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    table: Tensor,
    sizes: Tensor,
    seed: Tensor | None,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    *,
    window: list[int],
    scale: float | None,
    softcap: float | None,
    dropout: float,
    deterministic: bool,
) -> list[Tensor]:
    """The gradients of `q`, `k` and `v`, and of `sinks` if there are any."""
    options = {"sinks": sinks, "window": window, "scale": scale, "softcap": softcap, **_sequence_options(table, sizes)}
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    found = fmha_runtime.attention_backward(
        dout.contiguous(), q, k, v, out, lse, dropout=dropout, dropout_seed=seed, deterministic=deterministic, **options
    )
    return [found.dq, found.dk, found.dv] + ([] if sinks is None else [found.dsinks])


@_differentiate.register_fake
def _gradient_shapes(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *_: Any, **options: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v, sinks) if x is not None]


def _remember(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Options, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)
    ctx.options = keyword_only_inputs


def _backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
    """`lse` goes nowhere, so `dlse` is zero."""
    dq, dk, dv, *dsinks = _differentiate(*ctx.saved_tensors, dout, **ctx.options)
    return dq, dk, dv, dsinks[0] if dsinks else None, None, None, None


_attend.register_autograd(_backward, setup_context=_remember)
