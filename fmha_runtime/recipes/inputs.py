"""The arguments through which a forward kernel finds and scores its queries, keys and values."""

from __future__ import annotations

import math

from fmha_runtime.problem.attention import Problem
from fmha_runtime.recipes import arguments as common
from fmha_runtime.recipes.arguments import Arguments, nested
from fmha_runtime.recipes.dealing import has_key_lengths
from fmha_runtime.recipes.steps import Address, Tiles
from fmha_runtime.recipes.tiling import Tiling, box_rows

LEAST_BOX_ROWS = 8
"""TMA takes as long over a smaller box, so rows are gathered instead."""


def inputs(tiling: Tiling) -> Arguments:
    problem = tiling.problem
    return {
        **_queries(tiling),
        **_cache(tiling),
        **({} if tiling.kernel.has("q") else common.row_sources(problem.operands, *"qkv")),
        **nested("picks", _picks(problem)),
        "packing.heads": tiling.heads,
        "packing.group_tokens": tiling.group_tokens,
        "packing.slabs": tiling.slabs,
        "packing.slabs_per_kv_head": tiling.slabs_per_kv_head,
        "packing.heads_per_kv_head": problem.group,
        **nested("sequences", common.sequences(problem)),
        **nested("window", common.window(problem)),
        **nested("scoring", common.scoring(problem)),
        **common.scalars(problem),
        **nested("sinks", common.sinks(problem)),
        **common.aux(problem, tiling.kernel),
    }


def _queries(tiling: Tiling) -> Arguments:
    operands, box = tiling.problem.operands, {"head": tiling.heads, "row": tiling.group_tokens}
    rope = "q_rope" if "q_rope" in operands else "q"
    return {
        **{name: Tiles(name, operands[name], box) for name in ("q", "out")},
        "q_rope": Tiles(rope, operands[rope], box),
        "rope_column": 0 if rope == "q_rope" else operands["v"].shape[3],
    }


def _cache(tiling: Tiling) -> Arguments:
    problem, operands = tiling.problem, tiling.problem.operands
    pages, page_size = operands.get("page_table"), 1
    if pages:
        page_size = int(operands["k"].shape[1])
    copy_rows = math.gcd(page_size, box_rows(tiling.kernel, "k")) if tiling.kernel.has("k") else 1
    has_small_pages = pages is not None and copy_rows < LEAST_BOX_ROWS
    gathers = problem.has("key_indices") or (has_small_pages and tiling.kernel.has("gathering.is_on"))
    if gathers:
        copy_rows = 1
    box = {"head": 1, "row": copy_rows} if pages else {"head": 1}
    arguments: Arguments = {
        "cache.page_table": Address("page_table"),
        "cache.table_stride": 4 * pages.strides[0] if pages else 0,
        **nested("cache.page_size", common.divisor(page_size)),
        "cache.copy_rows": copy_rows,
        "cache.read_once": int(tiling.query_tiles == 1 and tiling.heads == problem.group),
        "cache.has_junk": int(has_key_lengths(problem) or operands["k"].is_empty),
        "cache.pages": operands["k"].shape[0],
        "cache.reach": common.reaches(problem)[0] + (copy_rows - 1),
        "gathering.is_on": int(gathers),
    }
    for name in "kv":
        arguments[name] = Tiles(name, operands[name], box)
        arguments |= nested(f"gathering.{name}", common.row_source(operands if gathers else {}, name))
    return arguments


def _picks(problem: Problem) -> Arguments:
    return {
        **common.lists(problem.operands, "key_indices"),
        "count": problem.most_seen_keys,
        **nested("window", common.window(problem)),
    }
