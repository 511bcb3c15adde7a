"""Which kernels serve a problem."""

from __future__ import annotations

from dataclasses import replace

from fmha_runtime.dtypes import FP8
from fmha_runtime.packs.cards import Card
from fmha_runtime.packs.catalog import Catalog
from fmha_runtime.packs.manifest import Kernel, Spec
from fmha_runtime.problem.attention import Problem
from fmha_runtime.problem.sizes import round_up

SMALL_KINDS = (
    *("bounds", "mask", "bias", "block_marks", "block_lists", "combine", "merge"),
    *("backward_prepare", "backward_fold", "backward_finish"),
)
"""One kernel of each of these serves every head dim."""

GUARD = "poison"
"""The parameter of the kernels that are right on corrupt lengths, on any descale and on scores of any size."""

STRETCHES = "order.stretch_tiles"
"""That of the kernels which can put tiles and pieces of keys at fixed positions."""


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
    return catalog.find(spec, card, problem.needs, wants)


def small_spec(kind: str, arch: str, dtype: str = "bfloat16") -> Spec:
    return Spec(kind, arch, dtype, dtype, 128, 128)
