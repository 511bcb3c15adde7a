"""`fmha-aot bench`: this library beside its peers, in one run on one card. torch is imported only when it runs."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

import click

from fmha_runtime.commands.bench import report
from fmha_runtime.commands.bench.cells import FASTER_MODES, SUITES
from fmha_runtime.commands.bench.report import OURS, Row

PEERS = ("cudnn", "fa2", "fa3", "fa4", "efficient", "flex", "fi-fa2", "fi-fa3", "fi-xqa", "fi-batch")
DEFAULT_SUITES = ("forward", "models", "fp8", "decode", "backward", "shapes", "host")
RACES = {
    "host": "host",
    "shapes": "shapes",
    "eager": "shapes",
    "masks": "masks",
    "end-to-end": "llama",
    "lopsided": "lopsided",
    "ring": "ring",
    "sparse": "sparse",
    "serving": "serving",
    "vllm": "vllm",
}
"""The suites that are no lists of cells, each with the module whose `jobs` makes it."""
_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


def pattern(_context: click.Context, _parameter: click.Parameter, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise click.BadParameter(f"not a regular expression: {error}") from None


def _check_request(json_path: Path | None, chart: Path | None) -> None:
    """Refuses now what would otherwise fail after minutes of measuring."""
    for module in ("torch", "matplotlib") if chart else ("torch",):
        if importlib.util.find_spec(module) is None:
            raise click.ClickException(f"this needs {module}: pip install {module}")
    for path in (json_path, chart):
        if path and not path.parent.is_dir():
            raise click.UsageError(f"{path.parent} is not a folder")
    if chart and chart.suffix not in (".png", ".svg", ".pdf"):
        raise click.UsageError("--chart must end in .png, .svg or .pdf")


def _show(rows: Iterable[Row], json_path: Path | None) -> list[Row]:
    """Prints and saves each row as it comes. A note that a suite repeats is printed once."""
    shown: list[Row] = []
    for suite, suite_rows in groupby(rows, lambda row: row.suite):
        start, noted = len(shown), set()
        for row in suite_rows:
            if len(shown) == start:
                click.echo(f"\n{suite}: {row.setup}")
            shown.append(row)
            click.echo(report.format_row(row))
            for note in report.format_notes(row):
                if note not in noted:
                    noted.add(note)
                    click.echo(f"    {note}")
            if json_path:
                report.write_json(shown, json_path)
        if suite != "host":
            click.echo(report.summary(shown[start:]))
            for mode in dict.fromkeys(mode for cell in SUITES.get(suite, ()) for mode in cell.modes):
                click.echo(report.summary(shown[start:], mode, None if mode in FASTER_MODES else OURS))
    return shown


@click.command("bench")
@click.argument("suites", nargs=-1, type=click.Choice([*SUITES, *RACES]))
@click.option("--cells", default="", callback=pattern, metavar="REGEX", help="Run only the cells whose names match.")
@click.option(
    "--peer",
    "peers",
    multiple=True,
    default=PEERS,
    type=click.Choice(PEERS, case_sensitive=False),
    help="Compare with this peer only. May be repeated.",
)
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(1, 1000), help="Bursts of each contender.")
@click.option("--json", "json_path", type=_FILE, help="Write every figure to this file.")
@click.option("--chart", type=_FILE, help="Draw a chart (.png, .svg or .pdf). Needs matplotlib.")
def command(
    suites: Sequence[str],
    cells: re.Pattern[str],
    peers: Sequence[str],
    rounds: int,
    json_path: Path | None,
    chart: Path | None,
) -> None:
    """Measure speed beside cuDNN, FlashAttention 2, 3 and 4, and FlashInfer. Needs torch and a GPU.

    Runs forward, models, fp8, decode, backward, shapes and host unless suites are named. Ratios are to the fastest
    peer of each cell. The exit status is 1 if a cell of ours failed or gave a wrong result.
    """
    _check_request(json_path, chart)
    from fmha_runtime.commands.bench import contenders, measure, supervisor

    jobs = []
    for suite in dict.fromkeys(suites or DEFAULT_SUITES):
        if suite in RACES:
            jobs += importlib.import_module(f"{__name__}.{RACES[suite]}").jobs(suite, peers, rounds)
        for cell in SUITES.get(suite, ()):
            lineup = contenders.peers_for(cell, peers) + contenders.modes_for(cell)
            jobs.append(measure.cell_job(suite, cell, lineup, rounds))
    jobs = [job for job in jobs if cells.search(job.blank.cell)]
    if not jobs:
        raise click.UsageError(f"no cell matches {cells.pattern!r}")
    if builds := supervisor.builds_of(jobs):
        click.echo(f"Compiling, which takes minutes the first time: {'; '.join(x.name for x in builds)}", err=True)
    try:
        rows = _show(supervisor.supervise(jobs, measure.describe_setup), json_path)
    except supervisor.SetupError as error:
        raise click.ClickException(str(error)) from None
    if chart:
        from fmha_runtime.commands.bench.chart import draw

        draw(rows, chart)
    if any(row.note or any(result.note for result in row.results if not result.peer) for row in rows):
        raise SystemExit(1)
