"""The launches of `attention_backward`: a small one that prepares the workspace, then one to three passes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from fmha_runtime.catalog import Card, Catalog
from fmha_runtime.errors import ArgumentError, MissingKernelError
from fmha_runtime.manifest import Kernel, Spec
from fmha_runtime.problem import Problem
from fmha_runtime.recipes import arguments as common
from fmha_runtime.recipes.arguments import Arguments, ceil_div, nested
from fmha_runtime.recipes.steps import Address, Recipe, Step, Tiles
from fmha_runtime.recipes.tiling import has_key_lengths
from fmha_runtime.validate import LIMIT

SECTION_WAVES = {False: 1.0, True: 2.0}
"""How much work is interleaved, by `deterministic`. More keeps a head's blocks out of each other's way; less fits L2."""

_COUNTER_BYTES = 16
_LEDGER_BYTES = 32
_SUMS_BYTES = 2 * 4 * 64 * 64


def backward_recipe(problem: Problem, card: Card, catalog: Catalog, *, deterministic: bool) -> Recipe:
    if card.arch == "sm_100f":
        raise MissingKernelError(f"{card.name} is a Blackwell card, and the backward pass runs on Hopper alone")
    q, v = problem.operands["q"], problem.operands["v"]
    head_dim, value_dim = (ceil_div(layout.shape[3], 16) * 16 for layout in (q, v))
    spec = Spec("backward", card.arch, q.dtype, q.dtype, head_dim, value_dim, common.is_biased(problem), problem.variant)
    main = catalog.find(spec, card)
    passes = [main, *(catalog.find(replace(spec, kind=f"backward_{g}"), card) for g in ("dv", "dq") if not _gives(main, g))]
    prepare = catalog.find(Spec("backward_prepare", card.arch, q.dtype, q.dtype, 128, 128), card)
    workspace = _Workspace(problem, passes, prepare.tile_q)
    arguments = _inputs(problem) | nested("shape.workspace", workspace.arguments())
    arguments["order.section_tiles"] = max(round(SECTION_WAVES[deterministic] * card.sms), 1)
    arguments["order.most_awaited"] = LIMIT if deterministic else 1

    steps = [Step(prepare, max(ceil_div(workspace.strips, prepare.threads // 32), 1), arguments)]
    for i, kernel in enumerate(passes):
        own = {"order.counter": Address("workspace", 4 * i), **common.aux(problem, kernel)}
        steps.append(Step(kernel, _blocks(problem, kernel, card), arguments | own))
    return Recipe(tuple(steps), sum(workspace.sizes().values()))


def _gives(kernel: Kernel, gradient: str) -> bool:
    """The main kernel leaves out the gradients that its registers have no room for."""
    return any(parameter.name == f"{gradient}.address" for parameter in kernel.parameters)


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
    passes: list[Kernel]
    strip_rows: int

    @property
    def tiles(self) -> int:
        return _tiles(self.problem, "q", self.passes[0].tile_q)

    @property
    def slots(self) -> int:
        return self.tiles * self.problem.operands["q"].shape[2]

    @property
    def strips(self) -> int:
        return self.slots * self.passes[0].tile_q // self.strip_rows

    def sizes(self) -> dict[str, int]:
        """In order. A pass with tiles of another size may read statistics past the last slot."""
        rows = self.strips * self.strip_rows + max(kernel.tile_q for kernel in self.passes)
        summed = self.slots * _gives(self.passes[0], "dq")
        sizes = {
            "counters": _COUNTER_BYTES,
            "offsets": 4 * rows,
            "deltas": 4 * rows,
            "sink_terms": 4 * self.strips * ("sinks" in self.problem.operands),
            "ledgers": summed * _LEDGER_BYTES,
            "sums": summed * _SUMS_BYTES,
        }
        return {name: ceil_div(size, 128) * 128 for name, size in sizes.items()}

    def arguments(self) -> Arguments:
        if self.strips >= LIMIT:
            raise ArgumentError(f"q makes {self.strips} strips of {self.strip_rows} rows; need fewer than 2^30")
        arguments: Arguments = {"tiles": self.tiles, "tile_q": self.passes[0].tile_q, "tile_k": self.passes[0].tile_k}
        offset = 0
        for name, size in self.sizes().items():
            arguments[name] = Address("workspace", offset) if size else 0
            offset += size
        return arguments


def _inputs(problem: Problem) -> Arguments:
    operands = problem.operands
    is_packed = bool(operands.keys() & {"cu_seqlens_q", "cu_seqlens_k"})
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
        **nested("dsinks", common.table(operands, "dsinks")),
        "exponent_scale": problem.scale * math.log2(math.e),
        "has_junk": int(is_packed or has_key_lengths(problem)),
    }
    for name in ("dq", "dk", "dv", "out", "dout"):
        arguments |= nested(name, common.vectors(operands, name))
    for name in ("lse", "dlse"):
        arguments |= nested(name, common.numbers(operands, name))
    return arguments
