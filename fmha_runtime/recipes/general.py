"""What a general kernel needs: a packed mask and an aligned bias before it, and the bias's gradient after it."""

from __future__ import annotations

import math
from dataclasses import replace

from fmha_runtime.dtypes import HALVES, ITEM_BYTES
from fmha_runtime.packs.cards import Card
from fmha_runtime.packs.catalog import Catalog
from fmha_runtime.packs.convention import MASK_STRIP, dropout_threshold
from fmha_runtime.problem.attention import Problem
from fmha_runtime.problem.layout import Layout
from fmha_runtime.problem.rules import broadcast
from fmha_runtime.problem.sizes import ceil_div, round_up
from fmha_runtime.recipes.arguments import Arguments, nested, numbers
from fmha_runtime.recipes.kernels import small_spec
from fmha_runtime.recipes.steps import Address, Fill, Recipe, Step

_SCRATCH = "general"
"""Stands for the part of the workspace that follows the attention kernels' own."""

_ABSENT = Layout((0, 0, 0, 0), (0, 0, 0, 0), "float32")
_TILE_COLUMNS = 128


class General:
    """`arguments` go to the attention kernels, and `around` adds the other launches to their recipe."""

    def __init__(self, problem: Problem, card: Card, catalog: Catalog) -> None:
        self._problem, self._card, self._catalog = problem, card, catalog
        self._before: list[Step] = []
        self._after: list[Step] = []
        self._fills: list[Fill] = []
        self._bytes = 0
        self._has_scores = 0 not in problem.scores_shape
        dropout = problem.settings["dropout"] or 0.0
        self.arguments: Arguments = {
            **nested("mask", self._mask()),
            **nested("bias", self._bias()),
            **nested("dbias", self._dbias()),
            "dropout.seed": Address("dropout_seed"),
            "dropout.threshold": dropout_threshold(dropout),
            "dropout.gain": 1 / (1 - dropout),
        }

    def around(self, recipe: Recipe) -> Recipe:
        if not (self._bytes or self._fills):
            return recipe
        before = Recipe(tuple(self._before), self._bytes, fills=tuple(self._fills))
        return recipe.amid(before, tuple(self._after), _SCRATCH)

    def _reserve(self, layout: Layout) -> Address:
        address = Address(_SCRATCH, self._bytes)
        self._bytes = self._bytes + round_up(layout.size * ITEM_BYTES[layout.dtype], 128)
        return address

    def _given(self, name: str) -> Layout | None:
        return self._problem.operands.get(name) if self._has_scores else None

    def _mask(self) -> Arguments:
        mask = self._given("mask")
        batch, heads, queries, keys = _distinct(mask or _ABSENT)
        queries, keys = (round_up(extent, _TILE_COLUMNS) for extent in (queries, (mask or _ABSENT).shape[3]))

        def bits(rows: int, columns: int, is_wanted: bool) -> Arguments:
            layout = Layout.of((batch, heads, rows, columns // 8), "uint8") if is_wanted else _ABSENT
            words = _rows(layout, self._reserve(layout) if is_wanted else 0)
            return {**nested("words", words), "last_row": rows - 1, "columns": columns}

        ranges = Layout.of((batch, heads, queries // MASK_STRIP, 2), "int32")
        arguments = {
            **nested("by_query", bits(queries, keys, mask is not None)),
            **nested("by_key", bits(keys, queries, mask is not None and self._problem.has("dout"))),
            **nested("ranges", _rows(ranges, self._reserve(ranges) if mask else 0)),
        }
        if mask:
            own = {**nested("given", _matrix(mask, Address("mask"))), "heads": heads, "strips": ranges.shape[2]}
            kernel = self._catalog.find(small_spec("mask", self._card.arch), self._card)
            self._before.append(Step(kernel, math.prod(ranges.shape[:3]), own | nested("mask", arguments)))
        return arguments

    def _bias(self) -> Arguments:
        """A 16-bit one is read several times as fast from rows that start at multiples of 16 bytes."""
        if not (bias := self._given("bias")):
            return _matrix(_ABSENT, 0)
        *strides, key_stride = bias.strides
        if bias.dtype not in HALVES or not key_stride or (key_stride == 1 and not any(x % 8 for x in strides)):
            return _matrix(bias, Address("bias"))
        *rows, keys = shape = _distinct(bias)
        padded = Layout.of((*rows, round_up(keys, 8)), bias.dtype)
        copy = self._reserve(padded)
        self._before.append(self._copy(_matrix(bias, Address("bias")), replace(padded, shape=shape), copy, shape))
        return _matrix(replace(padded, shape=bias.shape), copy)

    def _dbias(self) -> Arguments:
        """Where each score has a 16-bit gradient of its own, the kernel stores it. Otherwise it adds to sums."""
        problem, shape = self._problem, self._problem.scores_shape
        if not (dbias := problem.operands.get("dbias")) or dbias.is_empty:
            return _matrix(_ABSENT, 0)
        if not self._has_scores or (dbias.shape == shape and dbias.dtype in HALVES):
            if not (self._has_scores and _visits_all_scores(problem)):
                self._fills.append(Fill(Address("dbias"), dbias.size, item_bytes=ITEM_BYTES[dbias.dtype]))
            return _matrix(dbias, Address("dbias") if self._has_scores else 0)
        sums = Layout.of(shape if problem.settings["deterministic"] else dbias.shape, "float32")
        address = self._reserve(sums)
        self._fills.append(Fill(address, sums.size))
        self._after.append(self._copy(_matrix(sums, address), dbias, Address("dbias"), sums.shape))
        return _matrix(broadcast("dbias", sums, shape), address)

    def _copy(self, source: Arguments, target: Layout, address: Address, source_shape: tuple[int, ...]) -> Step:
        kernel = self._catalog.find(
            small_spec("bias", self._card.arch, self._problem.operands["out"].dtype), self._card
        )
        terms = (many // few for many, few in zip(source_shape, target.shape, strict=True))
        arguments = nested("source", source) | nested("target", _matrix(target, address))
        arguments |= nested("terms", dict(zip(("batch", "heads", "queries", "keys"), terms, strict=True)))
        arguments |= {"heads": target.shape[1], "rows": math.prod(target.shape[:3])}
        return Step(kernel, ceil_div(math.prod(target.shape[:3]), kernel.tile_q), arguments)


def _visits_all_scores(problem: Problem) -> bool:
    settings = problem.settings
    is_open = settings["window"] == (None, None) and settings["chunk"] is None and settings["variant"] is None
    return is_open and not problem.has("mask", "block_counts", "seqlens_q", "seqlens_k")


def _distinct(layout: Layout) -> tuple[int, ...]:
    """Its shape, with 1 for each axis that is broadcast."""
    return tuple(extent if stride else 1 for extent, stride in zip(layout.shape, layout.strides, strict=True))


def _rows(layout: Layout, address: Address | int) -> Arguments:
    """An `Array` over the first three axes of (batch, head, row, column)."""
    return numbers({"": layout}, "") | {"address": address}


def _matrix(layout: Layout, address: Address | int) -> Arguments:
    item, (_, _, queries, keys) = ITEM_BYTES[layout.dtype], layout.shape
    sizes = {"key_stride": item * layout.strides[3], "queries": queries, "keys": keys, "item_bytes": item}
    return {**nested("rows", _rows(layout, address)), **sizes}
