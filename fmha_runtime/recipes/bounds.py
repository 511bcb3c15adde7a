"""The launch before any over packed sequences. The others then read its copies of the bounds, which are in order."""

from __future__ import annotations

from fmha_runtime.packs.cards import Card
from fmha_runtime.packs.catalog import Catalog
from fmha_runtime.problem.attention import Problem
from fmha_runtime.problem.sizes import ceil_div, round_up
from fmha_runtime.recipes.arguments import Arguments
from fmha_runtime.recipes.kernels import small_spec
from fmha_runtime.recipes.steps import Address, Recipe, Step


def with_ordered_bounds(recipe: Recipe, problem: Problem, card: Card, catalog: Catalog) -> Recipe:
    packed = [name for name in ("cu_seqlens_q", "cu_seqlens_k") if problem.has(name)]
    if not (packed and recipe.steps):
        return recipe
    start, each = round_up(recipe.workspace_bytes, 16), 4 * (problem.batch + 1)
    copies = {name: Address("workspace", start + i * each) for i, name in enumerate([*packed, "seqlens_k"])}
    arguments: Arguments = {
        "queries.given": Address("cu_seqlens_q"),
        "queries.ordered": copies.get("cu_seqlens_q", 0),
        "queries.rows": problem.operands["q"].shape[1],
        "keys.given": Address("cu_seqlens_k"),
        "keys.ordered": copies.get("cu_seqlens_k", 0),
        "keys.rows": problem.key_rows,
        "batch": problem.batch,
        "seqlens_k": Address("seqlens_k"),
        "lengths": copies["seqlens_k"],
        "cleared": Address("workspace"),
        "cleared_words": ceil_div(recipe.zeroed_bytes, 4),
    }
    first = Step(catalog.find(small_spec("bounds", card.arch), card), 1, arguments)
    return Recipe((first, *recipe.moved(copies).steps), start + len(copies) * each, fills=recipe.fills)
