"""Which kernels serve a problem."""

from __future__ import annotations

from dataclasses import replace

from fmha_runtime.dtypes import FP8
from fmha_runtime.packs.cards import TARGETS, Card
from fmha_runtime.packs.catalog import Catalog
from fmha_runtime.packs.manifest import Kernel, Spec
from fmha_runtime.problem.attention import Problem
from fmha_runtime.problem.sizes import most, round_up

SMALL_KINDS = (
    *("bounds", "mask", "bias", "block_marks", "block_lists", "combine", "merge"),
    *("backward_prepare", "backward_fold", "backward_finish"),
)
"""One kernel of each of these serves every head dim."""

GUARD = "poison"
"""The parameter of the kernels that are right on corrupt lengths, on any descale and on scores of any size."""

STRETCHES = "order.stretch_tiles"
"""That of the kernels which can put tiles and pieces of keys at fixed positions."""


SMALLER_TILES = ("narrow", "low", "small")
"""Kinds that are `forward` with fewer keys in a tile, fewer queries, or both."""

TINY_TOKENS, TINY_HEADS = 32, 4
"""Where each SM has so many heads of sequences of up to so many tokens, blocks of a warp or two take them."""


def attention_kernel(problem: Problem, kind: str, card: Card, catalog: Catalog) -> Kernel:
    q, k, v = (problem.operands[name] for name in "qkv")
    settings = problem.settings
    head_dim, value_dim = (round_up(int(x.shape[3]), 64 if k.dtype == FP8 else 16) for x in (k, v))
    is_biased = settings["softcap"] is not None or problem.has("alibi_slopes") or settings["scale"] <= 0
    spec = Spec(kind, card.arch, q.dtype, k.dtype, head_dim, value_dim, is_biased, settings["variant"])
    spec = replace(spec, sparse=problem.is_sparse)
    if problem.is_general:
        spec = replace(spec, biased=True, general=True)
    is_exposed = problem.has("cu_seqlens_q", "cu_seqlens_k", "seqlens_k") or k.dtype == FP8 or spec.variant
    wants = [GUARD] if is_exposed else []
    if settings.get("batch_invariant"):  # the same choice for every layout
        wants = [GUARD, STRETCHES]
    kernel = catalog.find(spec, card, problem.needs, wants)
    if settings.get("batch_invariant"):
        return kernel
    if kind == "forward" and settings["fp8_weights"]:
        return catalog.twin(kernel, replace(kernel.spec, kind="fp8_weights"), problem.needs) or kernel
    return _tiny(problem, spec, kernel, card, catalog) or kernel


def _tiny(problem: Problem, spec: Spec, kernel: Kernel, card: Card, catalog: Catalog) -> Kernel | None:
    """A cache may be far longer at a graph's next replay, whatever the hints say now."""
    heads = problem.batch * problem.operands["q"].shape[2]
    keys = problem.max_len_k if problem.has("cu_seqlens_k") else problem.key_rows
    is_tiny = most(problem.max_len_q, keys) <= TINY_TOKENS and heads >= TINY_HEADS * card.sms
    if not is_tiny or card.preferred_family == "hopper":
        return None
    kind, dim = "backward_tiny" if spec.kind == "backward" else "tiny", round_up(max(spec.head_dim, spec.value_dim), 64)
    arch = TARGETS[kernel.spec.arch].twin or kernel.spec.arch
    return catalog.twin(kernel, replace(spec, kind=kind, arch=arch, head_dim=dim, value_dim=dim), problem.needs)


def small_spec(kind: str, arch: str, dtype: str = "bfloat16") -> Spec:
    return Spec(kind, arch, dtype, dtype, 128, 128)
