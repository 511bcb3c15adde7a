"""Times many tunings of the kernels in one run.

\b
    python -m tools.sweep build sweep.toml build/sweep     # needs the DSL, and no GPU
    python -m tools.sweep run build/sweep forward          # needs torch and a GPU, and no DSL

Each table of the file names kernels as artifacts/kernels.toml does, and lists tunings by name, as a grid, or both:

\b
    [[kernels]]
    head_dim = 128
    candidates.wide = { tile_k = 176, order = "paired", q_stages = 1 }
    grid = { tile_k = [96, 128], order = ["paired", "overlapped"] }
"""

from __future__ import annotations

import itertools
import json
import re
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from fmha_runtime.api import cache
from fmha_runtime.commands.bench import PEERS, pattern, report
from fmha_runtime.commands.bench.cells import SUITES, Cell
from fmha_runtime.commands.bench.report import OURS, Row
from fmha_runtime.packs import catalog
from fmha_runtime.recipes.kernels import SMALLER_TILES

INDEX = "candidates.json"
TWINS = (*SMALLER_TILES, "fp8_weights")
"""The planner reaches these only through a `forward` kernel of their own pack."""
_NAME = re.compile(r"\w[\w=,+-]*")


@click.group(help=__doc__)
def main() -> None:
    pass


def _tunings(table: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    from build_kernels.lists.request import show

    yield from table.get("candidates", {}).items()
    if grid := table.get("grid"):
        for values in itertools.product(*grid.values()):
            knobs = dict(zip(grid, values, strict=True))
            yield show(knobs), knobs


def _build_candidate(fields: dict[str, Any], name: str, tuning: dict[str, Any], out: Path, jobs: int) -> dict[str, Any]:
    """Its entry in the index. Raises ValueError if it cannot be built, or cannot be launched."""
    from build_kernels.lists import listing
    from build_kernels.lists.spelling import name_of
    from build_kernels.packing import builder
    from build_kernels.packing.store import Store

    if not _NAME.fullmatch(name) or name == OURS:
        raise ValueError(f"a name has only letters, digits and _=,+- and is not {OURS!r}")
    beside = [{**fields, "kind": "forward"}] if fields.get("kind") in TWINS else []
    kernels = listing.from_document({"kernels": [{**fields, "tuning": tuning}, *beside]})
    folder = f"{name_of(kernels.requests[0].spec)}.{name}"
    built = builder.build(kernels, Store(out / folder, disposable=True), whole=True, jobs=jobs, say=lambda line: None)
    if built.failures:
        raise ValueError("; ".join(failure.splitlines()[-1] for failure in built.failures.values()))
    return {"name": name, "folder": folder, "slowdowns": built.slowdowns}


@main.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option("--jobs", "-j", default=2, type=click.IntRange(1), help="Compilers at once.")
def build(file: Path, out: Path, jobs: int) -> None:
    """Build a pack in OUT for each candidate of FILE. Those that are up to date are kept."""
    from build_kernels.lists.spelling import RequestError

    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    out.mkdir(parents=True, exist_ok=True)
    index = []
    for table in tomllib.loads(file.read_text(encoding="utf-8-sig")).get("kernels", []):
        fields = {key: value for key, value in table.items() if key not in ("candidates", "grid")}
        for name, tuning in _tunings(table):
            try:
                index.append(_build_candidate(fields, name, tuning, out, jobs))
                click.echo(f"{index[-1]['folder']}: {'; '.join(index[-1]['slowdowns']) or 'built'}")
            except (ValueError, RequestError) as error:
                click.echo(f"{name} of {fields}: LEFT OUT: {str(error).splitlines()[0]}")
    (out / INDEX).write_text(json.dumps(index, indent=1))
    if not index:
        raise click.ClickException("no candidate was built")


class Candidate:
    """The runtime as it would be with one more pack, ahead of the installed ones. None is the runtime as it is."""

    def __init__(self, name: str, folder: Path | None) -> None:
        self.name, own = name, [catalog.Pack.read(folder)] if folder else []
        self._built = [kernel for pack in own for kernel in pack.kernels]
        self.kernels = [kernel for kernel in self._built if kernel.spec.kind in TWINS] or self._built
        """Those on trial."""
        self._packs = catalog.Catalog((*own, *catalog.installed().packs)) if own else None

    def serves(self, cell: Cell) -> bool:
        kind = "forward" if cell.phase == "prefill" else cell.phase
        wanted = (kind, cell.dtype, cell.dtype, cell.head_dim, cell.value_dim)
        specs = [kernel.spec for kernel in self._built]
        return wanted in [(spec.kind, spec.dtype, spec.kv_dtype, spec.head_dim, spec.value_dim) for spec in specs]

    def contender(self, mode: str) -> Any:
        from fmha_runtime.commands.bench.contenders import MODES, Contender

        def prepare(inputs: Any) -> Any:
            cache.forget(self._packs)
            inner = MODES[mode](inputs)
            inner()
            if self.kernels and not any(kernel in self.kernels for kernel in cache.planned_kernels()):
                raise RuntimeError("the planner chose none of its kernels")

            def call() -> Any:
                if catalog.substitute is not self._packs:
                    cache.forget(self._packs)
                return inner()

            return call

        return Contender(self.name, prepare)


def table(rows: Sequence[Row]) -> str:
    """A line for each contender, the best first: its rates, its mean ratios, and its largest errors."""
    labels = [row.cell.partition(" ")[2].replace("causal ", "c").replace("full ", "f")[:9] for row in rows]
    names = dict.fromkeys(result.name for row in rows for result in row.results)
    width = max(map(len, [*names, rows[0].cell])) + 1

    def mean(name: str, over: str | None) -> float:
        ratios = [ratio for row in rows if (ratio := row.speedup(name, over))]
        return statistics.geometric_mean(ratios) if ratios else 0.0

    def line(name: str, columns: Sequence[str]) -> str:
        return name.ljust(width) + " ".join(column.rjust(7) for column in columns)

    lines = [line(rows[0].cell.split()[0], [*labels, "/peer", "/ours", "error", "differs"])]
    notes = [f"{row.cell}: {row.note}" for row in rows if row.note]
    for name in sorted(names, key=lambda name: (-mean(name, OURS), -mean(name, None))):
        results = [next((r for r in row.results if r.name == name), report.Result(name, False)) for row in rows]
        rates = [
            report.format_figure(row.figure(result.seconds)) if result.seconds else "-"
            for row, result in zip(rows, results, strict=True)
        ]
        means = [f"{ratio:.3f}" if (ratio := mean(name, over)) else "-" for over in (None, OURS)]
        errors = [max(getattr(result, kind) or 0 for result in results) for kind in ("error", "difference")]
        lines.append(line(name, [*rates, *means, *(f"{error:.4f}" if error else "-" for error in errors)]))
        notes += [f"{name}: {result.note}" for result in results if result.note][:1]
    return "\n".join([*lines, *notes, ""])


@main.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("suites", nargs=-1, required=True, type=click.Choice(list(SUITES)))
@click.option("--cells", default="", callback=pattern, metavar="REGEX", help="Run only the cells whose names match.")
@click.option(
    "--peer", "peers", multiple=True, default=("cudnn", "fa3", "fa4"), show_default=True, type=click.Choice(PEERS)
)
@click.option("--mode", default=OURS, help="One of the benchmark's other ways to run a cell, such as paged16.")
@click.option("--rounds", default=3, show_default=True, type=click.IntRange(1))
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path))
def run(folder: Path, suites: Sequence[str], cells: re.Pattern[str], **options: Any) -> None:
    """Time the candidates in FOLDER, the installed kernels (`ours`) and the peers, on the cells that they serve.

    A `!` marks a candidate in which the audit found a slowdown.
    """
    from fmha_runtime.commands.bench import contenders, measure, supervisor

    if options["mode"] not in contenders.MODES:
        raise click.UsageError(f"--mode is one of {', '.join(contenders.MODES)}")
    index = json.loads((folder / INDEX).read_text())
    candidates = [Candidate(each["name"] + "!" * bool(each["slowdowns"]), folder / each["folder"]) for each in index]
    jobs = []
    chosen = [(suite, cell) for suite in suites for cell in SUITES[suite] if cells.search(cell.name)]
    for suite, cell in chosen:
        if serving := [candidate for candidate in candidates if candidate.serves(cell)]:
            lineup = [candidate.contender(options["mode"]) for candidate in (Candidate(OURS, None), *serving)]
            lineup = contenders.peers_for(cell, options["peers"]) + lineup
            jobs.append(measure.cell_job(suite, cell, lineup, options["rounds"]))
    if not jobs:
        raise click.UsageError("no candidate serves any of those cells")

    rows: list[Row] = []
    measured = supervisor.supervise(jobs, measure.describe_setup)
    for _, family in itertools.groupby(jobs, lambda job: job.family):
        start = len(rows)
        for row in itertools.islice(measured, len(list(family))):
            rows.append(row)
            if options["json_path"]:
                report.write_json(rows, options["json_path"])
        click.echo(table(rows[start:]))
    measured.close()
    click.echo(max(row.setup for row in rows))


if __name__ == "__main__":
    main()
