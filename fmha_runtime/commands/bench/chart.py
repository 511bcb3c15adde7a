"""A chart of benchmark results: for each suite, a bar for our speed over the fastest peer's in each cell."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from fmha_runtime.commands.bench.cells import FASTER_MODES
from fmha_runtime.commands.bench.report import OURS, Row

_AHEAD, _BEHIND = "#00798c", "#d1495b"
_CEILING = 1.6
"""Longer bars are cut short, so that small losses show."""


def _ratio(row: Row) -> float | None:
    """That of our fastest mode."""
    return max(filter(None, map(row.speedup, (OURS, *FASTER_MODES))), default=None)


def _panel(axes: Any, suite: str, ratios: dict[str, float]) -> None:
    heights = [min(ratio, _CEILING) - 1 for ratio in ratios.values()]
    bars = axes.bar(range(len(ratios)), heights, 0.7, 1, color=[_AHEAD if x >= 0 else _BEHIND for x in heights])
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], fontsize=8)
    axes.set_xticks(range(len(ratios)), [cell.replace(" ", "\n") for cell in ratios], fontsize=8)
    axes.set_ylim(min(*ratios.values(), 1) - 0.15, _CEILING + 0.1)
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set_title(suite, loc="left", fontweight="bold")
    axes.margins(x=0.01)
    axes.spines[["top", "right"]].set_visible(False)


def draw(rows: Sequence[Row], path: Path) -> None:
    """The suffix of `path` picks the format. A cell that no peer ran is left out."""
    panels: dict[str, dict[str, float]] = {}
    for row in rows:
        if ratio := _ratio(row):
            cell, _, phase = row.cell.rpartition(" ") if row.suite == "shapes" else (row.cell, "", "")
            panels.setdefault(f"{row.suite} {phase}".strip(), {})[cell] = ratio
    figure = Figure(figsize=(11, 1.7 * len(panels) + 0.6), layout="constrained")
    for index, (suite, ratios) in enumerate(panels.items(), 1):
        _panel(figure.add_subplot(len(panels), 1, index), suite, ratios)
    figure.supylabel("Our speed over the fastest peer's", fontsize=10)
    figure.supxlabel(max(row.setup for row in rows), fontsize=8)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=130)
