"""Benchmark results, as text and as JSON."""

from __future__ import annotations

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

OURS = "ours"
_PER_SECOND = {"us": 1e6, "ms": 1e3}


@dataclass(frozen=True)
class Result:
    """One contender in one cell. With no time, `note` says why: it is missing, refused, or was wrong."""

    name: str
    peer: bool
    seconds: float | None = None
    error: float | None = None
    """Relative, against float64, on sampled rows."""
    difference: float | None = None
    """Relative, in the worst token, from the first contender that was right."""
    note: str = ""


@dataclass(frozen=True)
class Row:
    """One cell. `unit` is a time, or `work` a second, which unless it is tokens is counted in 10^12."""

    suite: str
    cell: str
    unit: str
    work: float = 0.0
    results: tuple[Result, ...] = ()
    ceiling: float | None = None
    """The card's read bandwidth, in bytes a second."""
    note: str = ""
    setup: str = ""

    def figure(self, seconds: float) -> float:
        if self.unit in _PER_SECOND:
            return seconds * _PER_SECOND[self.unit]
        return self.work / seconds / (1 if self.unit == "tokens/s" else 1e12)

    def speedup(self, name: str, over: str | None = None) -> float | None:
        """How many times faster `name` is than `over`, by default the fastest peer."""
        own = [result.seconds for result in self.results if result.name == name and result.seconds]
        rivals = [r.seconds for r in self.results if r.seconds and (r.name == over if over else r.peer)]
        return min(rivals) / own[0] if own and rivals else None


def format_figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _format_result(row: Row, result: Result) -> str:
    if result.seconds is None:
        return f"{result.name} -"
    remarks = []
    if not result.peer and (ratio := row.speedup(result.name)):
        remarks.append(f"{ratio:.3f}x")
    if not result.peer and result.name != OURS and (ratio := row.speedup(result.name, OURS)):
        remarks.append(f"{ratio:.3f} of ours")
    if not result.peer and row.ceiling:
        remarks.append(f"{row.work / result.seconds / row.ceiling:.0%} of read")
    if row.suite.startswith("fp8") and result.error is not None:
        remarks.append(f"error {result.error:.4f}")
    return f"{result.name} {format_figure(row.figure(result.seconds))}" + bool(remarks) * f" ({', '.join(remarks)})"


def format_row(row: Row) -> str:
    return f"{row.cell:<21} {row.unit:<9}" + (row.note or "  ".join(_format_result(row, r) for r in row.results))


def format_notes(row: Row) -> list[str]:
    """What the figures leave unsaid."""
    notes = [f"read bandwidth: {row.ceiling / 1e12:.2f} TB/s"] if row.ceiling else []
    return notes + [f"{result.name}: {result.note}" for result in row.results if result.note]


def summary(rows: Sequence[Row], name: str = OURS, over: str | None = None) -> str:
    """The geometric mean and the worst cell, over the cells that both sides ran."""
    ratios = {row.cell: ratio for row in rows if (ratio := row.speedup(name, over))}
    title = f"{name} / {over or 'fastest peer'}"
    if not ratios:
        return f"{title}: no cell to compare"
    worst = min(ratios, key=ratios.__getitem__)
    mean = statistics.geometric_mean(ratios.values())
    return f"{title}: {mean:.3f} over {len(ratios)} of {len(rows)} cells, worst {ratios[worst]:.3f} ({worst})"


def write_json(rows: Sequence[Row], path: Path) -> None:
    path.write_text(json.dumps([{**asdict(row), "speedup": row.speedup(OURS)} for row in rows], indent=1) + "\n")
