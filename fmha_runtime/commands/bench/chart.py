"""A bar chart of benchmark results, one panel for each suite and unit."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fmha_runtime.commands.bench.report import OURS, Row

_COLOURS = {OURS: "#d1495b", "cuDNN": "#66a182", "FA2": "#b8c4cc", "FA3": "#2e4057", "SDPA": "#66a182"}
_SPARE_COLOURS = ("#edae49", "#00798c", "#8d6a9f", "#2e4057")


def _panel(axes: Any, rows: Sequence[Row]) -> None:
    timed = [{result.name: row.figure(result.seconds) for result in row.results if result.seconds} for row in rows]
    names = list(dict.fromkeys(name for figures in timed for name in figures))
    spare = iter(_SPARE_COLOURS)
    for slot, name in enumerate(names):
        width = 0.8 / len(names)
        bars = {x - 0.4 + (slot + 0.5) * width: figures[name] for x, figures in enumerate(timed) if name in figures}
        colour = _COLOURS.get(name) or next(spare, "grey")
        axes.bar(list(bars), list(bars.values()), width, color=colour, label="fmha-aot" if name == OURS else name)
    for x, (row, figures) in enumerate(zip(rows, timed, strict=True)):
        if ratio := row.speedup(OURS):
            axes.text(x, max(figures.values()), f"{ratio:.2f}x", ha="center", va="bottom", fontsize=8)
    axes.set_xticks(range(len(rows)), [row.cell.replace(" ", "\n", 2) for row in rows], fontsize=8)
    axes.set_ylabel(rows[0].unit)
    axes.set_title(rows[0].suite, loc="left", fontweight="bold")
    axes.margins(x=0.01, y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=max(len(names), 1), frameon=False, borderaxespad=0)


def draw(rows: Sequence[Row], path: Path) -> None:
    """The figure above each cell is our speed over the fastest peer's. The suffix of `path` picks the format."""
    panels = list(dict.fromkeys((row.suite, row.unit) for row in rows))
    figure = Figure(figsize=(11, 2.6 * len(panels) + 0.3), layout="constrained")
    for axes, panel in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
        _panel(axes, [row for row in rows if (row.suite, row.unit) == panel])
    figure.supxlabel(max(row.setup for row in rows), fontsize=8)
    figure.savefig(path, dpi=130)
