"""`merge_states`: attention over several sets of keys, from the results over each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from fmha_runtime.api.calls import Array, execute
from fmha_runtime.api.structures import Operation
from fmha_runtime.errors import ArgumentError, ArgumentTypeError
from fmha_runtime.packs import catalog
from fmha_runtime.packs.cards import Card
from fmha_runtime.problem.layout import Layout
from fmha_runtime.problem.merge import merge_problem, part_names
from fmha_runtime.recipes.merge import merge_recipe
from fmha_runtime.recipes.steps import Job, fitting


def merge_states(
    outs: Sequence[Array],
    lses: Sequence[Array],
    *,
    out: Array | None = None,
    lse: Array | None = None,
    stream: Any = None,
) -> tuple[Array, Array]:
    """The `(out, lse)` of attention over all the keys, given those over disjoint parts of them.

    Parts are laid out as `attention` returns them, dense or packed. Any of them may be float32. The result has the
    kind of array and, unless `out` is given, the dtype of `outs[0]`. Where a part's LSE is -inf it counts for
    nothing, whatever its values. Streams and errors are as for `attention`.
    """
    check_parts(outs, lses)
    names = [name for names in part_names(len(outs)) for name in names]
    given = dict(zip(names, (*outs, *lses), strict=True), out=out, lse=lse, stream=stream)
    given |= execute(_operation(len(outs)), given)
    return given["out"], given["lse"]


def check_parts(outs: Any, lses: Any) -> None:
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, (list, tuple)):
            raise ArgumentTypeError(f"{name} is a {type(parts).__name__}; need a list or tuple of arrays")
    if not outs or len(outs) != len(lses):
        raise ArgumentError(f"outs has {len(outs)} parts and lses has {len(lses)}; need as many of each, and not 0")


@lru_cache(maxsize=256)
def _operation(count: int) -> Operation:
    def job(arrays: Mapping[str, Layout], settings: Mapping[str, Any], card: Card) -> Job:
        problem = merge_problem(arrays, count)
        recipe = fitting(partial(merge_recipe, problem, card), catalog.in_use())
        return Job(recipe, problem.operands, problem.results)

    outs, lses = part_names(count)
    return Operation("merge_states", outs[0], frozenset((*outs, *lses, "out", "lse")), frozenset(), frozenset(), job)
