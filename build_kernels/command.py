"""The `fmha-aot build` command."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click

from build_kernels.lists import listing, spelling
from build_kernels.lists.listing import Listing
from build_kernels.lists.request import show
from build_kernels.lists.spelling import RequestError, name_of
from build_kernels.packing import builder
from build_kernels.packing.store import Store
from fmha_runtime.packs import catalog, discovery
from fmha_runtime.packs.cards import DEFAULT_ARCH

_say = partial(click.echo, err=True)
_field = partial(click.option, multiple=True)
_SWITCHES = ("biased", "general", "sparse")
_LIST_FLAGS = {f"--{name.replace('_', '-')}" for name in (*spelling.FIELDS, "tuning") if name not in _SWITCHES}


@dataclass(frozen=True)
class _Order:
    """What to build, and where."""

    listing: Listing
    store: Store
    shipped: bool


class _Command(click.Command):
    """Reads `--head-dim 80 96` as `--head-dim 80 --head-dim 96`. FILE never goes with such flags."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words: list[str] = []
        flag = None
        for word in args:
            if word.startswith("-") or word.lower().endswith(".toml"):
                name = word.partition("=")[0]
                flag = name if name in _LIST_FLAGS else None
            elif flag and words[-1] != flag:
                words.append(flag)
            words.append(word)
        return super().parse_args(ctx, words)


@click.command("build", cls=_Command)
@click.argument("file", required=False, type=click.Path(path_type=Path))
@_field("--head-dim", metavar="N[/M]", help="Of Q and K, and after a slash of V.")
@_field("--value-dim", metavar="M", help="Head dim of V.  [default: that of Q and K]")
@_field("--kind", metavar="KIND", help="Which pass.  [default: forward, and decode for 576/512]")
@_field("--arch", metavar="ARCH", help=f"GPU architecture, or a card's name.  [default: {DEFAULT_ARCH}]")
@_field(
    "--family", metavar="FAMILY", help="ampere, for mma.sync on a card that has another.  [default: the card's own]"
)
@_field("--dtype", metavar="DTYPE", help="Of Q.  [default: bf16]")
@_field("--kv-dtype", metavar="DTYPE", help="Of K and V.  [default: that of Q]")
@_field("--variant", metavar="FILE", help="A Python file that defines a score or a mask. It is run.")
@click.option("--biased", is_flag=True, help="Support softcap, ALiBi and a scale that is not positive.")
@click.option("--general", is_flag=True, help="Support those, and a bias, a mask and dropout.")
@click.option("--sparse", is_flag=True, help="For calls with lists of blocks, and no others.")
@_field("--tuning", metavar="KEY=VALUE", help="Override a tile size or a stage count; --dry-run shows the keys.")
@_field("--only", metavar="FILTER", help="Build a part of the list: 'kind=forward,head_dim=128', or a glob on names.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="The pack.  [default: the user folder]")
@click.option("--wheel", "wants_wheel", is_flag=True, help="Wrap the whole pack as a wheel, inside its folder.")
@click.option("--wheel-name", metavar="NAME[==VERSION]", help="Implies --wheel.  [default: the folder's name]")
@click.option("--jobs", "-j", type=click.IntRange(1, 256), help="Compilers at once.  [default: the cores, up to 16]")
@click.option("--dry-run", is_flag=True, help="List what would be built, and write nothing.")
def command(
    *,
    file: Path | None,
    only: tuple[str, ...],
    out: Path | None,
    wants_wheel: bool,
    wheel_name: str | None,
    jobs: int | None,
    dry_run: bool,
    **flags: Any,
) -> None:
    """Compile kernels into a pack. Needs no GPU.

    Say which with flags, or with a TOML FILE of [[kernels]] tables. A flag may be repeated or have several values, and
    every combination is built. With neither, in a checkout, the shipped list is built into artifacts/.
    """
    wrap = _wrapper(wheel_name) if wants_wheel or wheel_name is not None else None
    out = out and Path(os.path.expanduser(out))
    table = _table(**flags)
    if wrap and not (file or table or only):
        store = Store(out or discovery.user_folder(), disposable=False)
        _say(f"Nothing to compile; the wheel is of the {len(store.kernels())} kernels in {store.folder}")
    else:
        order = _order(file, table, out)
        store = order.store
        chosen = order.listing.only(only) if only else order.listing
        whole = store.disposable and not only
        for note in chosen.notes:
            _say(note)
        if dry_run:
            _preview(builder.Agenda.of(chosen, store, whole=whole), store)
        else:
            jobs = jobs or min(len(os.sched_getaffinity(0)), 16)
            _conclude(builder.build(chosen, store, whole=whole, jobs=jobs, say=_say), order)
    if dry_run:
        return
    if wrap:
        click.echo(wrap(store))
    elif store.folder.resolve() not in [known.resolve() for known in catalog.pack_folders()]:
        _say("To use this pack, add its folder to FMHA_AOT_PATH, or wrap it with --wheel and install that.")


def _wrapper(name: str | None) -> Callable[[Store], Path]:
    """Whatever is wrong with making a wheel is said now, before anything is compiled."""
    try:
        from build_kernels.packing import wheel  # nothing else needs the `wheel` package
    except ModuleNotFoundError as error:
        raise RequestError(f"{error}; --wheel needs fmha-aot's [build] extra") from None
    title = None if name is None else wheel.WheelName.parse(name)
    return lambda store: wheel.wrap(store, title or wheel.WheelName.after(store.folder))


def _table(*, tuning: tuple[str, ...], **flags: Any) -> dict[str, Any]:
    """The flags as a `[[kernels]]` table."""
    table: dict[str, Any] = {name: name in _SWITCHES or _items(given) for name, given in flags.items() if given}
    if tuning:
        table["tuning"] = spelling.pairs(",".join(_items(tuning)))
    return table


def _items(values: tuple[str, ...]) -> list[str]:
    """A shell splits `80, 96` into `80,` and `96`."""
    items = [item.strip() for value in values for item in value.split(",")]
    return [item for item in items if item]


def _order(file: Path | None, table: dict[str, Any], out: Path | None) -> _Order:
    if file and file.suffix.lower() != ".toml" and not file.exists():
        raise RequestError(f"{str(file)!r:.80} is neither a list's file nor the value of an option; see --help")
    if file and table:
        raise RequestError("say what to build with flags or with a file, not both; --only picks from a file")
    if table and "head_dim" not in table:
        raise RequestError("say which head dim to build, as in --head-dim 80")
    if file or table:
        wanted = listing.read(file) if file else listing.from_document({"kernels": [table]})
        return _Order(wanted, Store(out or discovery.user_folder(), disposable=False), shipped=False)
    shipped = catalog.shipped_folder() / "kernels.toml"
    if not shipped.is_file():
        raise RequestError("say what to build, as in: fmha-aot build --arch sm_90a --dtype bf16 --head-dim 80")
    return _Order(listing.read(shipped), Store(out or shipped.parent, disposable=out is None), shipped=True)


def _preview(agenda: builder.Agenda, store: Store) -> None:
    for note in agenda.renewal.notes:
        _say(note)
    width = max(len(name_of(request.spec)) for request in agenda.requests)
    for request in agenda.requests:
        state = "up to date" if request.spec in agenda.finished else "to build"
        click.echo(f"{name_of(request.spec):{width}}  {state:10}  {show(asdict(request.tuning))}")
    count = len(agenda.requests)
    _say(f"Would compile {count - len(agenda.finished)} of {count} kernels into {store.folder}")


def _conclude(report: builder.Report, order: _Order) -> None:
    """A slow kernel fails the shipped list, and is only a warning in a user's."""
    errors: dict[str, list[str]] = {}
    for name, error in sorted(report.failures.items()):
        errors.setdefault(error, []).append(name)
    for error, names in errors.items():
        _say(f"\nFAILED {', '.join(names)}\n{textwrap.indent(error, '    ')}\n")
    for slowdown in sorted(report.slowdowns):
        _say(f"{'AUDIT' if order.shipped else 'Warning: this kernel will be slow:'} {slowdown}")
    _say(f"{order.store.folder}: {report.compiled} compiled, {report.reused} up to date")
    for name in sorted(report.withheld):
        _say(
            f"The pack keeps the variant {name} as it was, in all of its kernels. "
            "To do without those that failed, rename its file or choose another --out."
        )
    if report.failures:
        raise click.ClickException(f"{len(report.failures)} failed; the pack keeps any earlier build of them")
    if report.slowdowns and order.shipped:
        raise click.ClickException("the pack is written, but each finding needs a fix or an [[exceptions]] table")
