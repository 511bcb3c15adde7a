"""The launches of `attention`: which kernels run, and their arguments."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial, reduce

from fmha_runtime.errors import ArgumentError
from fmha_runtime.packs.cards import Card
from fmha_runtime.packs.catalog import Catalog
from fmha_runtime.packs.convention import CUT_BYTES, WIDEST_TILE
from fmha_runtime.problem.attention import Problem
from fmha_runtime.problem.rules import LIMIT
from fmha_runtime.problem.sizes import ceil_div, least, most, round_up
from fmha_runtime.recipes import arguments as common
from fmha_runtime.recipes.arguments import Arguments, nested
from fmha_runtime.recipes.bounds import with_ordered_bounds
from fmha_runtime.recipes.dealing import (
    GOOD_PIECE,
    MOST_ROUNDS,
    Dealing,
    is_self_attention,
)
from fmha_runtime.recipes.general import General
from fmha_runtime.recipes.inputs import inputs
from fmha_runtime.recipes.kernels import SMALLER_TILES, attention_kernel, small_spec
from fmha_runtime.recipes.sparse import Sparse
from fmha_runtime.recipes.steps import Address, Fill, Recipe, Step
from fmha_runtime.recipes.tiling import Tiling

DECODE_ROWS = 64
"""Sequences with no more query rows than this for a KV head go to the decode kernel."""

ANY_LENGTH = (1 << 31) - 1
_COUNTER_BYTES = 128
_MINUS_INFINITY = 0xFF800000
_COMBINE_BLOCKS = 8
"""For each SM: twice what it holds at once, since about half of the records of cuts go unused."""
_EXCESSES = "partials.excesses"
"""Stretches are joined with them. Otherwise only a variant or a bias makes scores so large that pieces need them."""


def forward_recipe(problem: Problem, card: Card, catalog: Catalog) -> Recipe:
    if problem.operands["out"].is_empty:
        return Recipe(())
    general = General(problem, card, catalog)
    value_dim, slices = int(problem.operands["v"].shape[3]), []
    if problem.values_in_keys or value_dim <= WIDEST_TILE:
        slices.append(_attention(problem, card, catalog, general.arguments))
    else:
        for first in range(0, value_dim, WIDEST_TILE):
            recipe = _attention(_sliced(problem, min(value_dim - first, WIDEST_TILE)), card, catalog, general.arguments)
            slices.append(recipe.moved({name: Address(name, 2 * first) for name in ("v", "out")}))
    recipe = general.around(replace(recipe := reduce(Recipe.then, slices), fills=recipe.fills + _unused_rows(problem)))
    return with_ordered_bounds(recipe, problem, card, catalog)


def _sliced(problem: Problem, columns: int) -> Problem:
    """With fewer columns of values."""
    narrower = {name: replace(x := problem.operands[name], shape=(*x.shape[:3], columns)) for name in ("v", "out")}
    return replace(problem, operands={**problem.operands, **narrower})


def _unused_rows(problem: Problem) -> tuple[Fill, ...]:
    """No kernel visits the rows past `seqlens_q`. In results that are ours to allocate, they see no key."""
    blanks = {"out": Fill(Address("out"), 0, item_bytes=2), "lse": Fill(Address("lse"), 0, _MINUS_INFINITY)}
    names = problem.allocated if problem.has("seqlens_q") else ()
    return tuple(replace(blanks[name], count=problem.operands[name].size) for name in names)


def _attention(problem: Problem, card: Card, catalog: Catalog, general: Arguments) -> Recipe:
    def tiling(kind: str, longest: int) -> Tiling:
        return Tiling.best(problem, attention_kernel(problem, kind, card, catalog), 0, longest)

    longest, settings, is_latent = problem.max_len_q, problem.settings, problem.values_in_keys
    short = max(DECODE_ROWS // problem.group, int(not is_latent))
    is_custom = settings["variant"] is not None or problem.is_general or problem.is_sparse
    decodes = short and not settings["batch_invariant"] and not is_custom and card.arch != "sm_100f"
    make = partial(_recipe, card=card, catalog=catalog, general=general)
    is_widened = problem.operands["q"].dtype != problem.operands["k"].dtype
    has_decode_alone = (is_latent or is_widened) and settings["variant"] is not None and not problem.is_sparse
    if has_decode_alone or (decodes and longest <= short):
        return make(tiling("decode", longest))
    if problem.is_sparse:
        sparse, listed = Sparse(problem, card, catalog), tiling("forward", longest)
        lists = sparse.lists("lists", listed.kernel) | sparse.lists("sum_lists", listed.kernel)
        return sparse.around(make(listed, general=general | lists))
    prefill = _smallest(tiling("forward", longest), catalog)
    could_mix = problem.has("cu_seqlens_q") and problem.batch > 1 and not is_self_attention(problem)
    could_mix = could_mix and problem.operands["q"].shape[1] != problem.batch * longest  # or all are as long
    if not (could_mix and decodes and prefill.query_tiles > 1 and settings["num_splits"] is None):
        return make(prefill)
    # A server's mixed batch: each kernel takes the sequences that suit it. They use the workspace in turn.
    long = make(Tiling.best(problem, prefill.kernel, short + 1, longest), lengths=(short + 1, ANY_LENGTH))
    brief = make(tiling("decode", short), lengths=(0, short), is_first=False)
    return Recipe(long.steps + brief.steps, most(long.workspace_bytes, brief.workspace_bytes), long.zeroed_bytes)


def _smallest(whole: Tiling, catalog: Catalog) -> Tiling:
    """With the smallest tiles of which it takes no more."""
    if whole.problem.settings["batch_invariant"] or whole.kernel.spec.kind != "forward":
        return whole
    twins = filter(None, (catalog.twin(whole.kernel, replace(whole.kernel.spec, kind=kind)) for kind in SMALLER_TILES))
    tilings = (replace(whole, kernel=twin) for twin in sorted(twins, key=lambda twin: twin.tile_q * twin.tile_k))
    return next((x for x in tilings if x.query_tiles <= whole.query_tiles and x.key_tiles <= whole.key_tiles), whole)


def _recipe(
    tiling: Tiling,
    card: Card,
    catalog: Catalog,
    general: Arguments,
    lengths: tuple[int, int] = (0, ANY_LENGTH),
    *,
    is_first: bool = True,
) -> Recipe:
    """One attention launch, and `combine` after it if it splits keys. Only the first finds the counter cleared."""
    problem, dealing = tiling.problem, Dealing.of(tiling, card)
    counts = dealing.counts and is_first
    partials = _Partials.of(tiling, dealing)
    order: Arguments = {
        "shortest": lengths[0],
        "longest": lengths[1],
        "counter": Address("workspace") if counts else 0,
        "section_tiles": dealing.section_tiles,
        "splits": dealing.splits,
        "team": dealing.team,
        "least_share": dealing.least_share,
        "partial_tiles": dealing.partial_tiles,
        "most_rounds": MOST_ROUNDS,
        "good_piece": GOOD_PIECE,
        "starts_at_diagonal": int(problem.has("alibi_slopes") and not problem.settings["batch_invariant"]),
        "stretch_tiles": dealing.stretch_tiles,
        "first_carry": partials.first_carry,
    }
    results, workspace_bytes = _results(tiling, partials, dealing)
    arguments = inputs(tiling) | general | results | nested("order", order)
    attention = Step(tiling.kernel, dealing.blocks * tiling.kernel.cluster, arguments)
    if not partials.cuts:
        return Recipe((attention,), workspace_bytes if dealing.carries else 4 * counts, 4 * counts)
    clears_its_cuts = dealing.team or (dealing.partial_tiles and not counts)
    zeroed_bytes = 0 if clears_its_cuts else _COUNTER_BYTES + partials.cuts * CUT_BYTES
    combine = _combine(tiling, card, catalog, partials.cuts, results, in_order=bool(dealing.stretch_tiles))
    return Recipe((attention, combine), workspace_bytes, zeroed_bytes)


@dataclass(frozen=True)
class _Partials:
    """The records of cuts, and the partial rows: how many, and how far apart those of two tokens and two pieces lie."""

    cuts: int = 0
    rows: int = 0
    token_rows: int = 0
    piece_rows: int = 0
    first_carry: int = 0

    @classmethod
    def of(cls, tiling: Tiling, dealing: Dealing) -> _Partials:
        (batch, tokens, heads, _), tile_q = tiling.problem.operands["out"].shape, tiling.kernel.tile_q
        if dealing.team:
            return cls(dealing.blocks, 2 * dealing.blocks * tile_q, tiling.heads, dealing.team * tile_q)
        if dealing.partial_tiles or dealing.carries:
            cuts, each = dealing.partial_tiles, tiling.piece_rows
            return cls(cuts, (cuts + dealing.blocks * dealing.carries) * each, tiling.heads, each, cuts * each)
        if dealing.splits == 1:
            return cls(token_rows=heads)
        cuts, rows = tiling.most_units * dealing.splits, dealing.splits * batch * tokens * heads
        if rows >= LIMIT or cuts >= LIMIT:
            raise ArgumentError(f"num_splits={dealing.splits} makes {rows} partial rows; need fewer than 2^30")
        return cls(cuts, rows, heads, batch * tokens * heads)


def _results(tiling: Tiling, partials: _Partials, dealing: Dealing) -> tuple[Arguments, int]:
    """The workspace holds the counter, the cuts, and the partial rows' log-sum-exps and values."""
    operands, cuts, partial_rows = tiling.problem.operands, partials.cuts, partials.rows
    value_dim = operands["out"].shape[3]
    lses = _COUNTER_BYTES + cuts * CUT_BYTES
    excesses = lses + 4 * partial_rows
    may_be_huge = tiling.kernel.spec.variant is not None or tiling.problem.has("bias")
    has_excesses = dealing.carries or (may_be_huge and tiling.kernel.has(_EXCESSES))
    is_used = dealing.carries or bool(cuts)
    values = round_up(excesses + 4 * partial_rows * has_excesses, 128)
    places = {"cuts": _COUNTER_BYTES, "lses": lses, "values": values}
    results: Arguments = {
        **nested("out", common.vectors(operands, "out")),
        **nested("lse", common.numbers(operands, "lse")),
        "value_dim": value_dim,
        **{f"partials.{name}": Address("workspace", offset) if is_used else 0 for name, offset in places.items()},
        _EXCESSES: Address("workspace", excesses) if has_excesses and is_used else 0,
        "partials.token_rows": partials.token_rows,
        "partials.piece_rows": partials.piece_rows,
    }
    margin = 4 * tiling.kernel.spec.value_dim * dealing.carries  # a carry is read as wide as the kernel's tile
    return nested("results", results), values + 4 * value_dim * partial_rows + margin


def _combine(tiling: Tiling, card: Card, catalog: Catalog, cuts: int, results: Arguments, *, in_order: bool) -> Step:
    out = tiling.problem.operands["out"]
    # A kernel with that parameter also reads the whole record of a cut, which overlapping slabs need.
    needs = [_EXCESSES] if results[f"results.{_EXCESSES}"] or tiling.problem.group % tiling.heads else []
    kernel = catalog.find(
        small_spec("combine", card.arch, out.dtype), card, [*needs, "in_order"] if in_order else needs
    )
    warps = least(tiling.longest, tiling.tokens) * tiling.heads * ceil_div(out.shape[3], kernel.tile_k)
    per_cut = most(least(ceil_div(warps, kernel.tile_q), _COMBINE_BLOCKS * card.sms // cuts), 1)
    arguments = {**results, "heads": tiling.heads, "blocks_per_cut": per_cut, "in_order": int(in_order)}
    return Step(kernel, cuts * per_cut, arguments)
