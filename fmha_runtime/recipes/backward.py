"""The launches of `attention_backward`: a small one that prepares the workspace, then one to four passes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from fmha_runtime.errors import ArgumentError
from fmha_runtime.packs.cards import Card
from fmha_runtime.packs.catalog import Catalog
from fmha_runtime.packs.convention import LEDGER_BYTES, SUMS_BYTES
from fmha_runtime.packs.manifest import Kernel
from fmha_runtime.problem.attention import Problem
from fmha_runtime.problem.layout import Layout
from fmha_runtime.problem.rules import LIMIT
from fmha_runtime.problem.sizes import ceil_div, least, most, round_up
from fmha_runtime.recipes import arguments as common
from fmha_runtime.recipes.arguments import Arguments, nested
from fmha_runtime.recipes.bounds import with_ordered_bounds
from fmha_runtime.recipes.general import General
from fmha_runtime.recipes.kernels import attention_kernel, small_spec
from fmha_runtime.recipes.sparse import Sparse
from fmha_runtime.recipes.steps import Address, Fill, Recipe, Step, Tiles

LEAST_WAVES = 3
"""With fewer tiles of keys than this for each SM, the query heads of a tile are shared out among several blocks."""

LEAST_RUN = 8
"""Tiles of queries below which a run of them costs more to begin and to add up than it saves."""

_SHORT_ROWS = 256
"""So few query rows for a KV head take less time than adding up shares would."""

_MOST_CHAIN_BITS, _LEAST_CHAIN = 5, 16
"""Each chain of additions to dQ takes as long to join to the others as a few additions take."""

_COUNTER_BYTES = 16

_SUM_COLUMNS = "sum_columns"
"""The parameter of the kernels that only add to the sums of dQ. A memset comes before them, and `finish` after."""


def backward_recipe(problem: Problem, card: Card, catalog: Catalog) -> Recipe:
    main = attention_kernel(problem, "backward", card, catalog)
    spec = main.spec
    first = ["backward_norm"] if (spec.variant or spec.general) and main.has("workspace.extremes") else []
    later = [f"backward_{gradient}" for gradient in ("dv", "dq") if not _gives(main, gradient)]
    passes = [
        main if kind == "backward" else catalog.beside(main, replace(spec, kind=kind), problem.needs)
        for kind in (*first, "backward", *later)
    ]
    prepare = catalog.beside(
        main, replace(spec, kind="backward_prepare", head_dim=128, value_dim=128, biased=spec.general)
    )

    order = _Order.of(problem, main, card)
    workspace = _Workspace(problem, main, prepare.tile_q, order.shares * order.query_cuts, chains=1 << order.chain_bits)
    arguments = _inputs(problem) | common.aux(problem, main) | workspace.arguments()
    general = General(problem, card, catalog)
    arguments |= nested("order", vars(order)) | general.arguments
    if main.has(_SUM_COLUMNS):
        arguments |= common.row_sources(problem.operands, "q", "k", "v", "dout") | {_SUM_COLUMNS: workspace.sum_columns}
    sparse = Sparse(problem, card, catalog)
    arguments |= sparse.lists("lists", main) | sparse.lists("sum_lists", main)
    steps = [Step(prepare, most(ceil_div(workspace.strips, prepare.threads // 32), 1), arguments)]
    for i, kernel in enumerate(passes):
        own = sparse.lists("lists", kernel, holds_keys=kernel.spec.kind in ("backward", "backward_dv"))
        own |= {"order.counter": Address("workspace", workspace.offsets["counters"] + 4 * i)}
        steps.append(Step(kernel, _blocks(problem, kernel, card, order), arguments | own))
    if main.has(_SUM_COLUMNS):
        finish = catalog.beside(main, small_spec("backward_finish", spec.arch, spec.dtype))
        steps.append(
            Step(finish, ceil_div(workspace.slots * main.tile_q, finish.tile_q), arguments | {"order.counter": 0})
        )
    if workspace.shares > 1:
        steps += _folds(workspace, catalog.beside(main, small_spec("backward_fold", spec.arch, spec.dtype)))
    recipe = Recipe(tuple(steps), workspace.offsets["end"], workspace.zeroed_bytes, workspace.fills)
    return with_ordered_bounds(general.around(sparse.around(recipe)), problem, card, catalog)


@dataclass(frozen=True)
class _Order:
    section_tiles: int
    shares: int
    query_cuts: int
    most_awaited: int = 1
    chain_bits: int = 0

    @classmethod
    def of(cls, problem: Problem, main: Kernel, card: Card) -> _Order:
        """A section of one wave fits L2. Tiles that add to dQ in order may need more, or they wait for each other."""
        shares = _shares(problem, main, card)
        order = cls(card.places(main), shares, _query_cuts(problem, main, card, shares))
        if not problem.settings["deterministic"]:
            return order
        if not _gives(main, "dq"):
            return replace(order, most_awaited=LIMIT)
        waves = 1 if problem.settings["window"] == (None, None) else main.tile_q // 32
        # An addition takes about as long as a step, so the blocks keep busy only with so many queues of additions.
        steps = ceil_div(problem.max_len_q, main.tile_q) * (problem.group // shares)
        queues, key_tiles = card.places(main) // (steps + 1), ceil_div(problem.max_len_k, main.tile_k)
        heads = problem.operands["k"].shape[2] * shares * (1 if problem.has("cu_seqlens_k") else problem.batch)
        bits = 0
        if main.has("order.chain_bits"):
            while bits < _MOST_CHAIN_BITS and heads * 2**bits < queues and _LEAST_CHAIN * 2**bits < key_tiles:
                bits += 1
        section_tiles = least(most(waves * card.places(main), queues * key_tiles), LIMIT // 2)
        return replace(order, section_tiles=section_tiles, most_awaited=LIMIT, chain_bits=bits)


def _shares(problem: Problem, main: Kernel, card: Card) -> int:
    """The fewest that divide the heads and fill the card."""
    batch, rows, kv_heads, _ = problem.operands["k"].shape
    group, tiles = problem.group, batch * ceil_div(rows, main.tile_k) * kv_heads
    if tiles and problem.is_sparse:  # each head has lists of its own
        return group
    if group == 1 or not tiles or problem.max_len_q * group <= _SHORT_ROWS:
        return 1
    divisors = (shares for shares in range(1, group) if group % shares == 0)
    return next((shares for shares in divisors if shares * tiles >= LEAST_WAVES * card.places(main)), group)


def _query_cuts(problem: Problem, main: Kernel, card: Card, shares: int) -> int:
    """Where few keys meet many queries, as many as fill whole waves of the card."""
    batch, rows, kv_heads, _ = problem.operands["k"].shape
    places, tiles = card.places(main), most(batch * ceil_div(rows, main.tile_k), problem.batch) * kv_heads * shares
    if problem.is_sparse or not main.has("order.query_cuts") or not rows or not 0 < 4 * tiles < 3 * places:
        return 1
    batch, rows = problem.operands["q"].shape[:2]
    steps = batch * rows // most(problem.batch, 1) // main.tile_q
    waves = least(most(tiles * steps // (places * 4 * LEAST_RUN), 1), LEAST_WAVES)
    cuts = least(waves * places // tiles, steps // LEAST_RUN)
    return cuts if cuts > 1 else 1


def _folds(workspace: _Workspace, kernel: Kernel) -> Iterator[Step]:
    for name in ("dk", "dv"):
        total = workspace.problem.operands[name]
        arguments: Arguments = dict(zip(("batch", "rows", "heads", "dim"), total.shape, strict=True))
        arguments |= nested("parts", workspace.parts(name)) | nested("total", common.vectors({name: total}, name))
        yield Step(
            kernel, ceil_div(total.size // kernel.tile_k, kernel.threads), arguments | {"shares": workspace.shares}
        )


def _gives(kernel: Kernel, gradient: str) -> bool:
    """The main kernel leaves out the gradients that its registers have no room for."""
    return kernel.has(f"{gradient}.address") or (gradient == "dq" and kernel.has(_SUM_COLUMNS))


def _tiles(problem: Problem, side: str, tile: int) -> int:
    """Room for one head's tiles of `q` or `k`, whatever the lengths on the device."""
    rows = problem.operands[side].shape[1]
    if f"cu_seqlens_{side}" in problem.operands:
        return rows // tile + problem.batch + 2
    return problem.batch * ceil_div(rows, tile)


def _blocks(problem: Problem, kernel: Kernel, card: Card, order: _Order) -> int:
    tiles = most(_tiles(problem, "q", kernel.tile_q), _tiles(problem, "k", kernel.tile_k))
    pieces = tiles * problem.operands["q"].shape[2]
    if pieces >= LIMIT:
        raise ArgumentError(f"the call has {pieces} tiles over all heads; the backward pass needs fewer than 2^30")
    return most(least(pieces * order.query_cuts, card.places(kernel)), 1)


@dataclass(frozen=True)
class _Workspace:
    """Has a slot for each tile of queries of each head, as `build_kernels.attention.backward.workspace` explains."""

    problem: Problem
    main: Kernel
    strip_rows: int
    shares: int
    chains: int

    @property
    def tiles(self) -> int:
        return _tiles(self.problem, "q", self.main.tile_q)

    @property
    def slots(self) -> int:
        return self.tiles * self.problem.operands["q"].shape[2]

    @property
    def strips(self) -> int:
        return self.slots * self.main.tile_q // self.strip_rows

    @property
    def plane_bytes(self) -> int:
        return 4 * self.slots * self.main.tile_q

    @property
    def sum_columns(self) -> int:
        return round_up(int(self.problem.operands["q"].shape[3]), 64)

    @cached_property
    def sizes(self) -> dict[str, int]:
        operands, spec, sums = self.problem.operands, self.main.spec, _gives(self.main, "dq")
        is_custom = spec.variant is not None or spec.general
        slot_bytes = 4 * self.main.tile_q * self.sum_columns if self.main.has(_SUM_COLUMNS) else SUMS_BYTES
        return {
            "extremes": 4 * is_custom,
            "ledgers": self.chains * self.slots * LEDGER_BYTES * (sums or is_custom),
            "counters": _COUNTER_BYTES,
            "statistics": self.plane_bytes * (4 if is_custom else 2),
            "sink_terms": 4 * self.strips * ("sinks" in operands),
            "sums": self.chains * self.slots * slot_bytes * sums,
            **{name: 2 * operands[name].size * self.shares * (self.shares > 1) for name in ("dk", "dv")},
        }

    @cached_property
    def offsets(self) -> dict[str, int]:
        offsets, end = {}, 0
        for name, size in self.sizes.items():
            offsets[name], end = end, end + round_up(size, 128)
        return {**offsets, "end": end}

    @property
    def zeroed_bytes(self) -> int:
        """`prepare` opens only the first chain's ledgers."""
        return self.offsets["counters"] if self.chains > 1 else self.sizes["extremes"]

    @property
    def fills(self) -> tuple[Fill, ...]:
        only_adds = _gives(self.main, "dq") and (self.main.has(_SUM_COLUMNS) or self.main.spec.sparse)
        return (Fill(Address("workspace", self.offsets["sums"]), self.sizes["sums"] // 4),) if only_adds else ()

    def parts(self, name: str) -> Arguments:
        """An `Array` with a head for each share of dK or dV."""
        total = self.problem.operands[name]
        layout = Layout.of((*total.shape[:2], total.shape[2] * self.shares, total.shape[3]), total.dtype)
        return common.vectors({name: layout}, name) | {"address": Address("workspace", self.offsets[name])}

    def arguments(self) -> Arguments:
        if self.strips >= LIMIT:
            raise ArgumentError(f"q makes {self.strips} strips of {self.strip_rows} rows; need fewer than 2^30")
        fields: Arguments = {"tiles": self.tiles, "tile_q": self.main.tile_q, "tile_k": self.main.tile_k}
        fields["plane_bytes"] = self.plane_bytes
        fields |= {name: Address("workspace", self.offsets[name]) if size else 0 for name, size in self.sizes.items()}
        arguments = nested("shape.workspace", fields)
        if self.shares > 1:
            arguments |= nested("dk", self.parts("dk")) | nested("dv", self.parts("dv"))
        return arguments


def _inputs(problem: Problem) -> Arguments:
    operands, scale, softcap = problem.operands, problem.settings["scale"], problem.settings["softcap"]
    is_packed = problem.has("cu_seqlens_q", "cu_seqlens_k")
    shape: Arguments = {
        **nested("batch", common.sequences(problem)),
        "batch.count": problem.batch + 2 * is_packed,
        **nested("window", common.window(problem)),
        **nested("sinks", common.sinks(problem)),
        "heads": operands["q"].shape[2],
        "kv_heads": operands["k"].shape[2],
        "head_dim": operands["q"].shape[3],
        "value_dim": operands["v"].shape[3],
    }
    arguments: Arguments = {
        **{name: Tiles(name, operands[name], {"head": 1}) for name in ("q", "k", "v", "dout")},
        **nested("shape", shape),
        **nested("scoring", common.scoring(problem)),
        **common.scalars(problem),
        **nested("dsinks", common.table(operands, "dsinks")),
        "exponent_scale": scale * math.log2(math.e),
        "cap_scale": max(min(scale / (softcap or 1.0), 1e30), -1e30),  # of packs before format 3
        "has_junk": int(is_packed or problem.has("seqlens_q", "seqlens_k")),
    }
    for name in ("dq", "dk", "dv", "out", "dout"):
        arguments |= nested(name, common.vectors(operands, name))
    for name in ("lse", "dlse"):
        arguments |= nested(name, common.numbers(operands, name))
    return arguments
