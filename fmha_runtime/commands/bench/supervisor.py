"""Runs jobs in a child process, since a kernel that faults or hangs takes its CUDA context with it.

The child announces each contender before running it. If it then dies or falls silent, a new child goes on from the
same job without that contender. What contenders must compile is compiled beforehand, in children that run side by side.
The parent must not have used CUDA.
"""

from __future__ import annotations

import multiprocessing
import time
import traceback
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from fmha_runtime.commands.bench.report import Row

PATIENCE_SECONDS = 90.0
BUILD_PATIENCE_SECONDS = 1200.0
"""For all the builds together."""


@dataclass(frozen=True)
class Watch:
    """A job's line to the supervisor."""

    send: Callable[[tuple[str | None, float]], None]
    lost: Mapping[str, str]
    """The contenders to leave out, and why."""

    def announce(self, contender: str | None, patience: float = PATIENCE_SECONDS) -> None:
        """Blame this contender for what happens next, and wait so many seconds for further word."""
        self.send((contender, patience))


@dataclass(frozen=True)
class Build:
    """Fills a contender's cache of compiled kernels on disk. Builds of one name are equal, and run once."""

    name: str
    run: Callable[[], object] = field(compare=False)


@dataclass(frozen=True)
class Job:
    blank: Row
    family: str
    """Jobs that run the same kernels. A contender lost in one is left out of the rest."""
    run: Callable[[Watch], Row]
    builds: Mapping[str, Build] = field(default_factory=dict)
    """By contender. One whose build fails is lost."""


class SetupError(RuntimeError):
    """No job can run."""


def summarize(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def _work(pipe: Connection, jobs: Sequence[Job], lost: Mapping[str, dict[str, str]], setup: Callable[[], str]) -> None:
    warnings.simplefilter("ignore")
    try:
        description = setup()
        for job in jobs:
            watch = Watch(pipe.send, lost[job.family])
            watch.announce(None)
            pipe.send(replace(job.run(watch), setup=description))
    except Exception as error:
        pipe.send(f"failed: {summarize(error)}")


def _receive(pipe: Connection, patience: float) -> Row | tuple[str | None, float] | str:
    """A finished row, an announcement, or why the child is lost."""
    try:
        return pipe.recv() if pipe.poll(patience) else f"hung for {patience:.0f} s"
    except EOFError:
        return "the process died"


def _build(pipe: Connection, build: Build) -> None:
    warnings.simplefilter("ignore")
    try:
        build.run()
        pipe.send("")
    except Exception as error:
        traceback.print_exc()  # A compiler's complaint does not fit in a note.
        pipe.send(summarize(error))


def _start(target: Callable[..., None], *arguments: object) -> tuple[BaseProcess, Connection]:
    """A child that runs `target(pipe, *arguments)`, and the other end of its pipe."""
    context = multiprocessing.get_context("fork")
    pipe, child_end = context.Pipe(duplex=False)
    child = context.Process(target=target, args=(child_end, *arguments), daemon=True)
    child.start()
    child_end.close()
    return child, pipe


def _stop(child: BaseProcess, pipe: Connection) -> None:
    child.kill()
    child.join()
    pipe.close()


def builds_of(jobs: Sequence[Job]) -> list[Build]:
    return list(dict.fromkeys(build for job in jobs for build in job.builds.values()))


def _build_side_by_side(jobs: Sequence[Job]) -> defaultdict[str, dict[str, str]]:
    """The contenders whose builds failed, and why, by family."""
    deadline = time.monotonic() + BUILD_PATIENCE_SECONDS
    children = {build: _start(_build, build) for build in builds_of(jobs)}
    try:
        failures = {build: _receive(pipe, max(deadline - time.monotonic(), 0)) for build, (_, pipe) in children.items()}
    finally:
        for child, pipe in children.values():
            _stop(child, pipe)
    lost: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for job in jobs:
        for contender, build in job.builds.items():
            if failures[build]:
                lost[job.family][contender] = f"LOST in building {build.name}: {failures[build]}"
    return lost


def supervise(jobs: Sequence[Job], setup: Callable[[], str]) -> Generator[Row, None, None]:
    """A row for each job, in order. `setup` runs first in each child and describes the machine."""
    waiting = deque(jobs)
    lost = _build_side_by_side(jobs)
    while waiting:
        child, pipe = _start(_work, list(waiting), lost, setup)
        try:
            message = _receive(pipe, PATIENCE_SECONDS)
            if isinstance(message, str):
                raise SetupError(message)
            suspect, patience = None, PATIENCE_SECONDS
            while waiting and not isinstance(message := _receive(pipe, patience), str):
                suspect, patience = message if isinstance(message, tuple) else (None, PATIENCE_SECONDS)
                if isinstance(message, Row):
                    waiting.popleft()
                    yield message
        finally:
            _stop(child, pipe)
        if isinstance(message, str):
            job = waiting[0]
            if suspect is None or suspect in lost[job.family]:
                yield replace(waiting.popleft().blank, note=message)
            else:
                lost[job.family][suspect] = f"LOST in {job.blank.cell}: {message}"
