"""Checks and times any calls that should give the same results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from fmha_runtime.commands.bench import timing
from fmha_runtime.commands.bench.accuracy import TOLERANCE, difference
from fmha_runtime.commands.bench.report import Result, Row
from fmha_runtime.commands.bench.supervisor import PATIENCE_SECONDS, Watch, summarize

Call = Callable[[], Any]


@dataclass(frozen=True)
class Entrant:
    """`make` does all that is not timed. It, or the first call, raises an error to refuse."""

    name: str
    make: Callable[[], Call]
    peer: bool = False
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext
    """In force throughout its turns, so that entering it is not timed."""
    arrange: Callable[[Any], Sequence[torch.Tensor]] | None = None
    """Turns what a call returns into (..., heads, dim) tensors, which must be those of the first entrant."""
    patience: float = PATIENCE_SECONDS
    """A longer turn is a hang."""
    tolerance: float = TOLERANCE["bfloat16"]
    """How far its results may be from those of the first entrant."""


def race(
    blank: Row, entrants: Sequence[Entrant], watch: Watch, clock: timing.Clock, rounds: int, burst: float | None = None
) -> Row:
    by_name = {entrant.name: entrant for entrant in entrants}
    results = {name: Result(name, entrant.peer, note=watch.lost.get(name, "")) for name, entrant in by_name.items()}
    calls: dict[str, Call] = {}
    witness: Sequence[torch.Tensor] = ()
    with ExitStack() as setting:

        def give_turn(name: str) -> None:
            watch.announce(name, by_name[name].patience)
            setting.close()
            setting.enter_context(by_name[name].setting())

        for name in [name for name in by_name if name not in watch.lost]:
            give_turn(name)
            try:
                call, arrange = by_name[name].make(), by_name[name].arrange
                returned = call()
            except Exception as error:
                results[name] = replace(results[name], note=summarize(error))
                continue
            finally:
                torch.cuda.synchronize()  # A fault, unlike a refusal, is raised again here, and ends this process.
            if arrange:
                outputs = [tensor.detach().clone() for tensor in arrange(returned)]
                witness = witness or outputs
                if not (gap := difference(outputs, witness)) <= by_name[name].tolerance:
                    results[name] = replace(results[name], note=f"WRONG: difference {gap:.2g}")
                    continue
                results[name] = replace(results[name], difference=gap)
            calls[name] = call
        for name, seconds in timing.interleave(calls, clock, rounds, burst or timing.BURST_SECONDS, give_turn).items():
            results[name] = replace(results[name], seconds=seconds)
    return replace(blank, results=tuple(results.values()))
