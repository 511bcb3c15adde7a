"""The launches of `attention_backward`: a small one that prepares the workspace, then one to three passes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fmha_runtime.catalog import Card, Catalog
from fmha_runtime.errors import ArgumentError, PackError
from fmha_runtime.manifest import Kernel, Spec
from fmha_runtime.problem import Problem
from fmha_runtime.recipes import arguments as common
from fmha_runtime.recipes.arguments import Arguments, ceil_div, nested
from fmha_runtime.recipes.steps import Address, Recipe, Step, Tiles
from fmha_runtime.validate import LIMIT

SECTION_WAVES = {False: 1.0, True: 2.0}
"""How much work is interleaved, by `deterministic`. More keeps a head's blocks out of each other's way; less fits L2."""

_COUNTER_BYTES = 128
_LEDGER_BYTES = 32
_PANEL_COLUMNS = 64


def backward_recipe(problem: Problem, card: Card, catalog: Catalog, *, deterministic: bool) -> Recipe:
    q, v = problem.operands["q"], problem.operands["v"]
    head_dim, value_dim = (ceil_div(layout.shape[3], 16) * 16 for layout in (q, v))
    spec = Spec("backward", card.arch, q.dtype, q.dtype, head_dim, value_dim, common.is_biased(problem))
    passes = _passes(spec, card, catalog)
    prepare = catalog.find(replace(spec, kind="backward_prepare", head_dim=128, value_dim=128, biased=False), card)
    workspace = _Workspace(problem, passes[0], prepare.tile_q)
    arguments = _inputs(problem) | nested("workspace", workspace.arguments())
    arguments["order.section_tiles"] = max(round(SECTION_WAVES[deterministic] * card.sms), 1)
    arguments["order.most_awaited"] = LIMIT if deterministic else 1

    steps = [Step(prepare, max(ceil_div(workspace.strips, prepare.threads // 32), 1), arguments)]
    for i, kernel in enumerate(passes):
        counter = {"order.counter": Address("workspace", 4 * (i + 1))}
        steps.append(Step(kernel, _blocks(problem, kernel, card), arguments | counter))
    return Recipe(tuple(steps), workspace.offsets()["end"])


def _gives(kernel: Kernel, gradient: str) -> bool:
    return any(parameter.name == f"gradients.{gradient}.address" for parameter in kernel.parameters)


def _passes(spec: Spec, card: Card, catalog: Catalog) -> list[Kernel]:
    """The main kernel, and one more for each gradient that its registers have no room for."""
    main = catalog.find(spec, card)
    kinds = [f"backward_{gradient}" for gradient in ("dv", "dq") if not _gives(main, gradient)]
    passes = [main, *(catalog.find(replace(main.spec, kind=kind), card) for kind in kinds)]
    if not _gives(main, "dv") and passes[1].tile_q != main.tile_q:
        raise PackError(f"{passes[1].file} and {main.file} share a workspace, and need the same tile of queries")
    return passes


def _tiles(problem: Problem, side: str, tile: int) -> int:
    """Room for one head's tiles of `q` or `k`, whatever the lengths on the device."""
    rows = problem.operands[side].shape[1]
    if f"cu_seqlens_{side}" in problem.operands:
        return rows // tile + problem.batch + 2
    return problem.batch * ceil_div(rows, tile)


def _blocks(problem: Problem, kernel: Kernel, card: Card) -> int:
    sides = ("q", kernel.tile_q), ("k", kernel.tile_k)
    pieces = max(_tiles(problem, side, tile) * problem.operands[side].shape[2] for side, tile in sides)
    if pieces >= LIMIT:
        raise ArgumentError(f"the call has {pieces} tiles over all heads; the backward pass needs fewer than 2^30")
    return max(min(pieces, card.sms), 1)


@dataclass(frozen=True)
class _Workspace:
    """Has a slot for each tile of queries of each head; `build_kernels.device.backward.workspace` says what is in it."""

    problem: Problem
    main: Kernel
    strip_rows: int

    @property
    def tiles(self) -> int:
        return _tiles(self.problem, "q", self.main.tile_q)

    @property
    def slots(self) -> int:
        return self.tiles * self.problem.operands["q"].shape[2]

    @property
    def strips(self) -> int:
        return self.slots * self.main.tile_q // self.strip_rows

    def offsets(self) -> dict[str, int]:
        rows = self.slots * self.main.tile_q
        columns = ceil_div(self.main.spec.head_dim, _PANEL_COLUMNS) * _PANEL_COLUMNS
        sizes = {
            "counters": _COUNTER_BYTES,
            "ledgers": self.slots * _LEDGER_BYTES,
            "statistics": 8 * rows,
            "sink_terms": 4 * self.strips * ("sinks" in self.problem.operands),
            "sums": 4 * rows * columns * _gives(self.main, "dq"),
        }
        offsets, end = {}, 0
        for name, size in sizes.items():
            offsets[name], end = end, end + ceil_div(size, 128) * 128
        return {**offsets, "end": end}

    def arguments(self) -> Arguments:
        if self.strips >= LIMIT:
            raise ArgumentError(f"q makes {self.strips} strips of {self.strip_rows} rows; need fewer than 2^30")
        return {
            **{name: Address("workspace", offset) for name, offset in self.offsets().items()},
            "heads": self.problem.operands["q"].shape[2],
            "tiles": self.tiles,
            "tile_q": self.main.tile_q,
            "tile_k": self.main.tile_k,
        }


def _inputs(problem: Problem) -> Arguments:
    operands = problem.operands
    is_packed = bool(operands.keys() & {"cu_seqlens_q", "cu_seqlens_k"})
    arguments: Arguments = {
        **{name: Tiles(name, operands[name], {"head": 1}) for name in ("q", "k", "v", "dout")},
        **nested("sequences", common.sequences(problem)),
        "sequences.count": problem.batch + 2 * is_packed,
        **nested("window", common.window(problem)),
        **nested("scoring", common.scoring(problem)),
        **nested("sinks", common.sinks(problem)),
        "kv_heads": operands["k"].shape[2],
        "head_dim": operands["q"].shape[3],
        "value_dim": operands["v"].shape[3],
    }
    for name in ("dq", "dk", "dv"):
        arguments |= nested(f"gradients.{name}", common.vectors(operands, name))
    for name in ("out", "dout", "lse", "dlse"):
        arguments |= nested(
            f"rows.{name}", (common.vectors if name.endswith("out") else common.numbers)(operands, name)
        )
    arguments |= nested("dsinks", common.table(operands, "dsinks"))
    return arguments
