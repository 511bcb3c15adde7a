"""The `fmha-aot` command. Each subcommand imports what it needs when it runs."""

from __future__ import annotations

import errno
import json
from dataclasses import asdict, replace
from typing import Any

import click

from fmha_runtime.errors import FmhaError
from fmha_runtime.packs import catalog, names
from fmha_runtime.packs.cards import TARGETS, Card
from fmha_runtime.packs.manifest import Kernel

_PASS_THROUGH: dict[str, Any] = {
    "add_help_option": False,
    "context_settings": {"ignore_unknown_options": True, "allow_extra_args": True},
}


class _Commands(click.Group):
    """Shows the errors that a user can mend without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (FmhaError, OSError) as error:
            if isinstance(error, OSError) and error.errno == errno.EPIPE:
                raise
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fmha-aot")
def main() -> None:
    """Fused attention kernels, compiled ahead of time."""


def _hand_over(context: click.Context, command: click.Command) -> None:
    with command.make_context(context.info_name, context.args, parent=context.parent) as inner:
        command.invoke(inner)


@main.command(**_PASS_THROUGH)
@click.pass_context
def build(context: click.Context) -> None:
    """Compile kernels into a pack. Needs no GPU."""
    try:
        from build_kernels.command import command
    except ModuleNotFoundError as error:
        raise click.ClickException(f"{error}; install fmha-aot with its [build] extra") from None
    _hand_over(context, command)


@main.command(**_PASS_THROUGH)
@click.pass_context
def bench(context: click.Context) -> None:
    """Time the kernels beside other libraries' on this GPU."""
    from fmha_runtime.commands.bench import command

    _hand_over(context, command)


@main.command()
@click.option("--require-gpu", is_flag=True, help="Fail if there is no GPU to launch on.")
def check(require_gpu: bool) -> None:
    """Verify the installed packs, and on a GPU run each of their kernels against NumPy."""
    from fmha_runtime.commands.check import check_installation

    if problems := check_installation(click.echo, require_gpu=require_gpu):
        raise click.ClickException(f"{problems} of the checks failed")


@main.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print the packs, their kernels and any faults as JSON.")
@click.option("--arch", metavar="CARD", help="Only the kernels that such a card runs, as in --arch 'RTX 4090'.")
def list_kernels(as_json: bool, arch: str | None) -> None:
    """Show the installed kernels, and the pack that each comes from."""
    origins = catalog.pack_folders()
    found = catalog.Catalog.read(origins)
    if arch is not None:
        own = names.arch_named(arch)
        card = Card(arch, names.capability_of(own) or (0, 0), 0, 0, TARGETS[own].shared_bytes)
        found = replace(
            found, packs=tuple(replace(x, kernels=tuple(filter(card.runs, x.kernels))) for x in found.packs)
        )
    if as_json:
        packs = [
            {"folder": str(pack.folder), "origin": origins[pack.folder], "kernels": list(map(_record, pack.kernels))}
            for pack in found.packs
        ]
        click.echo(json.dumps({"packs": packs, "faults": found.faults, "caveats": found.caveats}, indent=2))
        return
    for pack in found.packs:
        click.echo(f"{click.format_filename(pack.folder)} ({origins[pack.folder]})")
        _print_table([_row(kernel) for kernel in sorted(pack.kernels, key=_order)])
    for each in (each for each in TARGETS if any(kernel.spec.arch == each for kernel in found.kernels)):
        click.echo(f"{each}, of the {TARGETS[each].family.title()} family: {', '.join(names.cards_of(each))}")
    for caveat in found.caveats:
        click.echo(caveat)
    for fault in found.faults:
        click.echo(f"Broken: {fault}", err=True)


def _record(kernel: Kernel) -> dict[str, Any]:
    return asdict(kernel.spec) | {k: v for k, v in asdict(kernel).items() if k not in ("spec", "parameters")}


def _order(kernel: Kernel) -> tuple[Any, ...]:
    return tuple("" if value is None else value for value in asdict(kernel.spec).values())


def _row(kernel: Kernel) -> tuple[str, ...]:
    spec = kernel.spec
    return (
        spec.kind,
        spec.arch,
        spec.dtype if spec.kv_dtype == spec.dtype else f"{spec.dtype}/{spec.kv_dtype}",
        str(spec.head_dim) if spec.value_dim == spec.head_dim else f"{spec.head_dim}/{spec.value_dim}",
        " ".join(
            filter(None, ["general" if spec.general else "biased" * spec.biased, "sparse" * spec.sparse, spec.variant])
        )
        or "-",
        f"{kernel.tile_q}x{kernel.tile_k}",
        f"{kernel.size // 1024}",
    )


def _print_table(rows: list[tuple[str, ...]]) -> None:
    rows = [("kind", "arch", "dtype", "head dim", "scores", "tile", "KiB"), *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
