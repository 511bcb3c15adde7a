"""What sparse kernels need: the caller's lists of blocks checked, and made into lists of each kernel's tiles."""

from __future__ import annotations

from fmha_runtime.errors import ArgumentError
from fmha_runtime.packs.cards import Card
from fmha_runtime.packs.catalog import Catalog
from fmha_runtime.packs.manifest import Kernel
from fmha_runtime.problem.attention import Problem
from fmha_runtime.problem.options import BLOCK_LISTS
from fmha_runtime.problem.rules import LIMIT
from fmha_runtime.problem.sizes import ceil_div, round_up
from fmha_runtime.recipes.arguments import Arguments, nested, numbers
from fmha_runtime.recipes.kernels import small_spec
from fmha_runtime.recipes.steps import Address, Recipe, Step

_SCRATCH = "sparse"
"""Stands for the part of the workspace that follows the other kernels'."""


class Sparse:
    """`lists` gives a kernel's arguments, and `around` adds the launches that make them to a recipe."""

    def __init__(self, problem: Problem, card: Card, catalog: Catalog) -> None:
        self._problem, self._card, self._catalog = problem, card, catalog
        self._steps: list[Step] = []
        self._made: dict[tuple[int, int, bool], Arguments] = {}
        if problem.is_sparse:
            given = [problem.operands[name] for names in BLOCK_LISTS for name in names if problem.has(name)]
            batch, heads, *sides = problem.scores_shape
            self._varies = [any(layout.strides[axis] for layout in given) for axis in (0, 1)]
            self._batch, self._heads = (
                n if varies else 1 for n, varies in zip((batch, heads), self._varies, strict=True)
            )
            self._query_blocks, self._key_blocks = (ceil_div(rows, problem.block_size) for rows in sides)
            self._slab_bytes = self._query_blocks * (self._key_blocks + 1)
            self._bytes = round_up(self._batch * self._heads * self._slab_bytes, 128)
            self._mark()

    def lists(self, name: str, kernel: Kernel, *, holds_keys: bool = False) -> Arguments:
        if not self._problem.is_sparse:
            return {}
        key = kernel.tile_q, kernel.tile_k, holds_keys
        if key not in self._made:
            self._made[key] = self._list(kernel, holds_keys)
        return nested(name, self._made[key])

    def around(self, recipe: Recipe) -> Recipe:
        return recipe.amid(Recipe(tuple(self._steps), self._bytes), (), _SCRATCH) if self._steps else recipe

    def _mark(self) -> None:
        operands = self._problem.operands
        arguments: Arguments = {
            "heads": self._heads,
            "query_blocks": self._query_blocks,
            "key_blocks": self._key_blocks,
        }
        for which, (counts, indices) in zip(("first", "second"), BLOCK_LISTS, strict=True):
            given = nested("counts", numbers(operands, counts)) | nested("indices", numbers(operands, indices))
            layout = operands.get(indices)
            given |= {"index_stride": 4 * layout.strides[3] if layout else 0, "width": layout.shape[3] if layout else 0}
            arguments |= nested(which, given)
        self._launch("block_marks", self._query_blocks, arguments)

    def _list(self, kernel: Kernel, holds_keys: bool) -> Arguments:
        def side(rows: int, tile: int, stride: int) -> dict[str, int]:
            return {"tiles": ceil_div(rows, tile), "block_tiles": self._problem.block_size // tile, "stride": stride}

        *_, query_rows, key_rows = self._problem.scores_shape
        queries, keys = side(query_rows, kernel.tile_q, self._key_blocks + 1), side(key_rows, kernel.tile_k, 1)
        held, passing = (keys, queries) if holds_keys else (queries, keys)
        address, slab_words = Address(_SCRATCH, self._bytes), held["tiles"] * (passing["tiles"] + 1)
        if (words := self._batch * self._heads * slab_words) >= 2 * LIMIT - 1:
            raise ArgumentError(f"block_counts makes {words} pairs of tiles over all its heads; need fewer than 2^31")
        self._bytes = self._bytes + round_up(4 * (words + 1), 128)  # a kernel may look one word past a list's end
        arguments = nested("held", held) | nested("passing", passing) | {"slab_bytes": self._slab_bytes}
        fault = -1 if holds_keys else self._key_blocks
        self._launch("block_lists", held["tiles"], arguments | {"words": address, "fault": fault})
        return {
            "address": address,
            "batch_stride": self._heads * slab_words * self._varies[0],
            "head_stride": slab_words * self._varies[1],
            "row_stride": passing["tiles"] + 1,
        }

    def _launch(self, kind: str, slab_rows: int, arguments: Arguments) -> None:
        kernel, rows = (
            self._catalog.find(small_spec(kind, self._card.arch), self._card),
            self._batch * self._heads * slab_rows,
        )
        arguments = arguments | {"marks": Address(_SCRATCH), "rows": rows}
        self._steps.append(Step(kernel, ceil_div(rows, kernel.tile_q), arguments))
