"""Clocks. Contenders take turns in short bursts with rests, so that all meet the same clock speeds."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TypeVar

import torch

T = TypeVar("T")
Clock = Callable[[Callable[[], object], int], float]

BURST_SECONDS = 0.015
HEAD_START_CYCLES = 30_000_000
"""The card spins about as long as a burst before each, so that a contender's cost on the host does not count."""


def device_seconds(call: Callable[[], object], repeats: int) -> float:
    """Seconds a call on the card, by events. The burst ends early if the host uses up its head start."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    call()
    queued = 1
    while queued < repeats and not start.query():
        call()
        queued += 1
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1000 / queued


def host_seconds(call: Callable[[], object], repeats: int) -> float:
    """Seconds a call on the host. A burst is kept shorter than the driver's queue, so it never waits for the card."""
    repeats = min(repeats, 200)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    elapsed = time.perf_counter() - start
    torch.cuda.synchronize()
    return elapsed / repeats


def wall_seconds(call: Callable[[], object], repeats: int) -> float:
    """Seconds a call until all are done, so the slower of the host and the card decides."""
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def interleave(
    calls: Mapping[str, Callable[[], object]],
    clock: Clock,
    rounds: int,
    burst: float = BURST_SECONDS,
    announce: Callable[[str], None] = lambda name: None,
) -> dict[str, float]:
    """The median seconds of each call. Each round starts with another contender."""
    repeats = {}
    for name, call in calls.items():
        announce(name)
        repeats[name] = max(1, round(burst / min(clock(call, 1), clock(call, 1))))  # the first may still be planning
    names = list(calls)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds * len(names)):
        name = names[(turn + turn // len(names)) % len(names)]
        announce(name)
        time.sleep(min(burst, 1.0))
        samples[name].append(clock(calls[name], repeats[name]))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def captured(calls: Sequence[Callable[[], T]]) -> Callable[[], T]:
    """One CUDA graph of all the calls. Replaying it gives the result of the first."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = calls[0]()
        for call in calls[1:]:
            call()

    def replay(_inputs_kept_alive: object = calls) -> T:
        graph.replay()
        return result

    return replay


@cache
def read_bandwidth() -> float:
    """Bytes a second of the fastest torch kernel that reads 4 GiB of random numbers once."""
    data = torch.randn(2**17, 2**13, device="cuda")
    readers: dict[str, Callable[[], object]] = {
        "sum": data.sum,
        "row sums": partial(data.sum, 1),
        "row maxima": partial(data.amax, 1),
        "matrix-vector product": partial(torch.mv, data, data[0]),
        "dot product": partial(torch.dot, *data.view(2, -1)),
    }
    for reader in readers.values():
        reader()
    return int(data.nbytes) / min(interleave(readers, device_seconds, rounds=3).values())
