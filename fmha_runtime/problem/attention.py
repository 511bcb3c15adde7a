"""The rules for attention's arguments: layouts and settings in, a Problem or a refusal out."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fmha_runtime.dtypes import FP8, HALVES, ITEM_BYTES
from fmha_runtime.errors import ArgumentError
from fmha_runtime.packs.convention import LEAST_BLOCK, MLA_DIMS, MOST_OFFSET, WIDEST_TILE
from fmha_runtime.problem.blocks import block_lists
from fmha_runtime.problem.layout import Layout
from fmha_runtime.problem.options import AUX, Form, Pass, options_of, read_settings
from fmha_runtime.problem.rules import (
    LIMIT,
    batched,
    broadcast,
    expect_contiguous_end,
    expect_dtype,
    expect_given,
    expect_shape,
    result,
    rows,
)
from fmha_runtime.problem.sizes import ceil_div, least

WIDEST_HEAD = 512

_SMALLEST_TILE = 64
_DENSE, _PACKED = "(batch, seq, heads, dim)", "(tokens, heads, dim)"


@dataclass(frozen=True)
class Problem:
    """What to compute. `operands` has the arrays that the call has, under their argument names:

    q, q_rope, k, v, out             (batch, row, head, dim); packed has a batch of 1, paged has pages for a batch
    lse                              (batch, head, row); packed has a batch of 1
    sinks                            (head,)
    alibi_slopes                     (batch, head)
    q_descale, k_descale, v_descale  (batch, kv head)
    cu_seqlens_q, cu_seqlens_k       (batch + 1,)
    seqlens_q, seqlens_k, q_offsets  (batch,)
    bias, mask                       (batch, head, row, key)
    page_table                       (batch, page)
    key_indices                      (batch, row, index); packed has a batch of 1
    block_counts, block_indices      (batch, head, block of queries), and the latter (..., index); so are `full_*`
    """

    operands: Mapping[str, Layout]
    results: Mapping[str, Layout]
    """The operands that are written, as the caller sees them."""
    settings: Mapping[str, Any]
    """As `read_settings` gives them, but `window` includes `causal`, and `scale` is never None."""
    needs: frozenset[str]
    """The `parameter` of each option that is in use."""
    batch: int
    max_len_q: int
    max_len_k: int
    """Hints: they steer the plan, and no kernel relies on them."""
    allocated: tuple[str, ...]
    """The results that are ours to allocate, so that rows outside every sequence must be written too."""

    @property
    def key_rows(self) -> int:
        """The most keys that the arrays can hold for one sequence."""
        return _key_rows(self.operands)

    @property
    def most_seen_keys(self) -> int:
        """By one query, whatever the hints."""
        return self.operands["key_indices"].shape[2] if self.has("key_indices") else self.key_rows

    @property
    def group(self) -> int:
        """The query heads that share each KV head."""
        return int(self.operands["q"].shape[2]) // int(self.operands["k"].shape[2])

    @property
    def values_in_keys(self) -> bool:
        """MLA: V starts at K's address and has K's strides."""
        return self.operands["k"].shape[3] == MLA_DIMS[0]

    @property
    def is_general(self) -> bool:
        return self.has("bias", "mask") or self.settings["dropout"] is not None

    @property
    def is_sparse(self) -> bool:
        return self.has("block_counts")

    @property
    def block_size(self) -> int:
        return self.settings["block_size"] or LEAST_BLOCK

    @property
    def scores_shape(self) -> tuple[int, int, int, int]:
        return _scores_shape(self.operands, self.batch)

    def has(self, *names: str) -> bool:
        """Whether the call has any of these operands."""
        return any(name in self.operands for name in names)


def attention_problem(arrays: Mapping[str, Layout], given: Mapping[str, Any], which: Pass = Pass.FORWARD) -> Problem:
    settings = read_settings(which, given)
    needs = _needs(which, arrays, settings)
    q, k, v = _inputs(arrays)
    operands = {"q": q, "k": k, "v": v}
    batch = _sequences(arrays, operands)
    _latent(arrays, operands)
    _biases(arrays, operands, batch)
    _general(arrays, operands, batch, settings["dropout"])
    operands |= block_lists(arrays, settings, _scores_shape(operands, batch))
    _aux(arrays, operands, settings["variant"])
    results = _results(arrays, operands, settings.get("return_lse", False))

    slots, has_lengths = _key_rows(operands), "cu_seqlens_k" in arrays or "seqlens_k" in arrays
    max_len_q = _longest("max_seqlen_q", settings, q.shape[1], "cu_seqlens_q" in arrays or "seqlens_q" in arrays)
    max_len_k = _longest("max_seqlen_k", settings, slots, has_lengths)
    if slots >= LIMIT:
        raise ArgumentError(f"page_table has room for {slots} keys a sequence; need fewer than 2^30")
    if "q_offsets" in arrays and slots + q.shape[1] > MOST_OFFSET:
        raise ArgumentError(f"q_offsets was given with {q.shape[1]} queries and {slots} keys; need at most 2^28 in all")
    if "q_offsets" in arrays and settings["top_left"]:
        raise ArgumentError("q_offsets was given with top_left; need one or the other")
    tiles = ceil_div(q.shape[1], _SMALLEST_TILE)
    if (batch + tiles if "cu_seqlens_q" in arrays else batch * tiles) * q.shape[2] >= LIMIT:
        raise ArgumentError(
            f"q has {batch} sequences and {q.shape[2]} heads; over all of them, "
            f"the tiles of {_SMALLEST_TILE} queries must be fewer than 2^30"
        )
    if settings.get("fp8_weights") and q.dtype != FP8:
        raise ArgumentError(f"fp8_weights was given, but q is {q.dtype}; it applies to {FP8} alone")
    if settings["causal"]:
        settings["window"] = settings["window"][0], 0
    if settings["scale"] is None:
        settings["scale"] = 1 / math.sqrt(k.shape[3])
    return Problem(
        operands=operands,
        results=results,
        settings=settings,
        needs=needs,
        batch=batch,
        max_len_q=max_len_q,
        max_len_k=max_len_k,
        allocated=tuple(name for name in results if name not in arrays),
    )


def _needs(which: Pass, arrays: Mapping[str, Layout], settings: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(
        option.parameter
        for name, option in options_of(which).items()
        if option.parameter and (settings[name] != option.default if option.form is Form.SETTING else name in arrays)
    )


def _key_rows(operands: Mapping[str, Layout]) -> int:
    pages = operands["page_table"].shape[1] if "page_table" in operands else 1
    return operands["k"].shape[1] * pages


def _scores_shape(operands: Mapping[str, Layout], batch: int) -> tuple[int, int, int, int]:
    return batch, operands["q"].shape[2], operands["q"].shape[1], _key_rows(operands)


def _inputs(arrays: Mapping[str, Layout]) -> tuple[Layout, Layout, Layout]:
    expect_given(arrays, "qkv")
    if "page_table" in arrays and "cu_seqlens_k" in arrays:
        raise ArgumentError("cu_seqlens_k was given with page_table; a paged cache takes its lengths from seqlens_k")
    expect_dtype("q", arrays["q"], (*HALVES, FP8))
    expect_dtype("k", arrays["k"], tuple(dict.fromkeys((arrays["q"].dtype, FP8))))
    expect_dtype("v", arrays["v"], (arrays["k"].dtype,))
    for name, lengths in (("q", "cu_seqlens_q"), ("k", "cu_seqlens_k"), ("v", "cu_seqlens_k")):
        if len(arrays[name].shape) != (3 if lengths in arrays else 4):
            wanted = f"{_PACKED}, since {lengths} is given" if lengths in arrays else f"{_DENSE}, or {lengths}"
            raise ArgumentError(f"{name} has shape {arrays[name].shape}; need {wanted}")
    dim, value_dim = int(arrays["q"].shape[-1]), int(arrays["v"].shape[-1])
    if "q_rope" in arrays:
        if (dim, value_dim) != (MLA_DIMS[1],) * 2:
            raise ArgumentError(
                f"q_rope was given, and q and v have head dims {dim} and {value_dim}; need 512 for both"
            )
        dim = MLA_DIMS[0]
    heads, kv_heads = int(arrays["q"].shape[-2]), int(arrays["k"].shape[-2])
    step, widest = (16, WIDEST_TILE) if arrays["k"].dtype == FP8 else (8, WIDEST_HEAD)
    for name, extent in (("q", dim), ("v", value_dim)):
        if (extent % step or not 0 < extent <= widest) and (dim, value_dim) != MLA_DIMS:
            raise ArgumentError(
                f"{name} has head dim {extent}; need a multiple of {step} up to {widest}, or 576 with 512"
            )
    expect_shape("k", arrays["k"], (*arrays["k"].shape[:-1], dim), "q's head dim")
    expect_shape("v", arrays["v"], (*arrays["k"].shape[:-1], value_dim), "k's rows and heads")
    q, k, v = (rows(name, arrays[name]) for name in "qkv")
    if not heads or not kv_heads or heads % kv_heads:
        raise ArgumentError(f"q has {heads} heads and k has {kv_heads}; need q's to be a multiple of k's")
    if dim == MLA_DIMS[0] and not k.is_empty and v.strides != k.strides:
        raise ArgumentError("at head dims 576/512, v must be the view k[..., :512]; its strides differ from k's")
    return q, k, v


def _sequences(arrays: Mapping[str, Layout], operands: dict[str, Layout]) -> int:
    """Adds the arrays that say where sequences lie, and returns how many there are."""
    batch, source = operands["q"].shape[0], "q"
    if "cu_seqlens_q" in arrays:
        shape = arrays["cu_seqlens_q"].shape
        if len(shape) != 1 or not 0 < shape[0] <= LIMIT:
            raise ArgumentError(f"cu_seqlens_q has shape {shape}; need (batch + 1,)")
        batch, source = shape[0] - 1, "cu_seqlens_q"
    shapes: dict[str, tuple[int, ...]] = {"cu_seqlens_q": (batch + 1,), "cu_seqlens_k": (batch + 1,)}
    shapes |= dict.fromkeys(("seqlens_q", "seqlens_k", "q_offsets"), (batch,))
    if "page_table" in arrays:
        shapes["page_table"] = (batch, *(arrays["page_table"].shape[-1:] or (1,)))
        if not int(operands["k"].shape[1]):
            raise ArgumentError("k has pages of 0 rows; need 1 or more")
        if "seqlens_k" not in arrays:
            raise ArgumentError("page_table was given without seqlens_k, which says how much of it is used")
    elif "cu_seqlens_k" not in arrays and operands["k"].shape[0] != batch:
        raise ArgumentError(f"k has a batch of {operands['k'].shape[0]}; need {batch}, as {source} has")
    for name, shape in shapes.items():
        if name in arrays:
            layout = operands[name] = arrays[name]
            expect_dtype(name, layout, ("int32",))
            expect_shape(name, layout, shape, f"{source}'s batch of {batch}")
            expect_contiguous_end(name, layout)
    return batch


def _latent(arrays: Mapping[str, Layout], operands: dict[str, Layout]) -> None:
    """Adds the arrays that only MLA takes."""
    q = arrays["q"]
    if "q_rope" in arrays:
        expect_dtype("q_rope", arrays["q_rope"], (q.dtype,))
        expect_shape("q_rope", arrays["q_rope"], (*q.shape[:-1], MLA_DIMS[0] - MLA_DIMS[1]), "q's rows and heads")
        operands["q_rope"] = rows("q_rope", arrays["q_rope"])
    if "key_indices" in arrays:
        indices, dim = arrays["key_indices"], operands["k"].shape[3]
        if dim != MLA_DIMS[0]:
            raise ArgumentError(f"key_indices was given, and k has head dim {dim}; need MLA's 576")
        if "alibi_slopes" in arrays:
            raise ArgumentError("key_indices was given with alibi_slopes; need one or the other")
        expect_dtype("key_indices", indices, ("int32",))
        expect_shape("key_indices", indices, (*q.shape[:-2], *(indices.shape[-1:] or (1,))), "q's rows")
        expect_contiguous_end("key_indices", indices)
        if indices.shape[-1] >= LIMIT:
            raise ArgumentError(f"key_indices has {indices.shape[-1]} keys for a token; need fewer than 2^30")
        operands["key_indices"] = batched(indices, 3)


def _biases(arrays: Mapping[str, Layout], operands: dict[str, Layout], batch: int) -> None:
    """Adds sinks, slopes and descales."""
    q, k = operands["q"], operands["k"]
    if "sinks" in arrays:
        expect_dtype("sinks", arrays["sinks"], ("float32", q.dtype) if q.dtype in HALVES else ("float32",))
        expect_shape("sinks", arrays["sinks"], (q.shape[2],), "q's heads")
        operands["sinks"] = arrays["sinks"]
    if "alibi_slopes" in arrays:
        slopes = arrays["alibi_slopes"]
        if slopes.shape[-1:] != (q.shape[2],):
            raise ArgumentError(f"alibi_slopes has shape {slopes.shape}; need ({q.shape[2]},) or {batch, q.shape[2]}")
        expect_dtype("alibi_slopes", slopes, ("float32",))
        operands["alibi_slopes"] = broadcast("alibi_slopes", slopes, (batch, q.shape[2]))
    for scaled in "qkv":
        name, dtype = f"{scaled}_descale", operands[scaled].dtype
        if name in arrays:
            if dtype != FP8:
                raise ArgumentError(f"{name} was given, but {scaled} is {dtype}; descales apply to {FP8} alone")
            expect_dtype(name, arrays[name], ("float32",))
            operands[name] = broadcast(name, arrays[name], (batch, k.shape[2]))


def _general(arrays: Mapping[str, Layout], operands: dict[str, Layout], batch: int, dropout: float | None) -> None:
    """Adds the bias, the mask and dropout's seed."""
    dtypes = {
        "bias": (operands["q"].dtype, "float32") if operands["q"].dtype in HALVES else ("float32",),
        "mask": ("bool",),
    }
    for name in filter(arrays.__contains__, dtypes):
        if "cu_seqlens_q" in arrays or "cu_seqlens_k" in arrays:
            raise ArgumentError(f"{name} was given with packed sequences; need dense queries, and dense or paged keys")
        expect_dtype(name, arrays[name], dtypes[name])
        operands[name] = broadcast(name, arrays[name], _scores_shape(operands, batch))
        if not all(0 <= stride < LIMIT // 2 for stride in operands[name].strides[2:]):
            raise ArgumentError(f"{name} has strides {arrays[name].strides}; need the last two from 0 to below 2^29")
    if seed := arrays.get("dropout_seed"):
        expect_dtype("dropout_seed", seed, ("int64", "uint64", "int32", "uint32"))
        if seed.span != (0, 8) or seed.size * ITEM_BYTES[seed.dtype] != 8:
            raise ArgumentError(
                f"dropout_seed has shape {seed.shape}; need one integer of 64 bits, or two of 32 together"
            )
        operands["dropout_seed"] = seed
    elif dropout:
        raise ArgumentError("dropout was given without dropout_seed, an array on the GPU that holds 64 random bits")
    if operands["k"].shape[3] == MLA_DIMS[0] and (dropout or "bias" in arrays or "mask" in arrays):
        raise ArgumentError("at head dims 576/512 there is no bias, mask or dropout")


def _aux(arrays: Mapping[str, Layout], operands: dict[str, Layout], variant: str | None) -> None:
    """Adds `aux`. Which arrays a variant needs is checked against its kernel."""
    if variant is not None and "key_indices" in arrays:
        raise ArgumentError("key_indices was given with variant; need one or the other")
    for name in filter(arrays.__contains__, AUX):
        layout = operands[name] = arrays[name]
        if variant is None:
            raise ArgumentError("aux was given without variant")
        if not all(0 < extent < LIMIT for extent in layout.shape):
            raise ArgumentError(f"{name} has shape {layout.shape}; need every extent from 1 to below 2^30")


def _results(arrays: Mapping[str, Layout], operands: dict[str, Layout], return_lse: bool) -> dict[str, Layout]:
    *batch, tokens, heads, _ = arrays["q"].shape
    dtype = "bfloat16" if arrays["q"].dtype == FP8 else arrays["q"].dtype
    results = {"out": result(arrays, "out", (*batch, tokens, heads, arrays["v"].shape[-1]), dtype)}
    operands["out"] = rows("out", results["out"])
    if return_lse or "lse" in arrays:
        results["lse"] = result(arrays, "lse", (*batch, heads, tokens), "float32")
        operands["lse"] = batched(results["lse"], 3)
    return results


def _longest(name: str, settings: Mapping[str, Any], room: int, is_ragged: bool) -> int:
    """Only lengths that lie on the device can be below the arrays' extent, so other calls need no hint."""
    hint = settings[name]
    if hint is not None and hint < 0:
        raise ArgumentError(f"{name} is {hint}; need 0 or more")
    return least(room, hint) if is_ragged and hint is not None else room
