"""The host suite: what a call costs the CPU, and how long a new process takes to get its first result."""

from __future__ import annotations

import ctypes
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import cycle
from typing import Any

import torch
from cuda.bindings import driver

import fmha_runtime as fmha
from fmha_runtime.commands.bench import measure, timing
from fmha_runtime.commands.bench.contenders import fa3_module
from fmha_runtime.commands.bench.race import Call, Entrant, race
from fmha_runtime.commands.bench.report import OURS, Result, Row
from fmha_runtime.commands.bench.supervisor import Job, Watch, summarize

SHAPE = (1, 128, 2, 64)
NEW_SHAPES = 5000
ROUNDS_PER_ROUND = 4
"""Host bursts are short and noisy, so there are more of them."""


_PARAMETER_BYTES = 640
"""About what the forward kernel takes: three tensor maps, and its pointers and scalars."""
_EMPTY_KERNEL = f""".version 8.0
.target sm_80
.address_size 64
.visible .entry empty(.param .align 16 .b8 arguments[{_PARAMETER_BYTES}]) {{ ret; }}
"""

_STAGES = ("import", "load and first call", "first result in all", "load a second kernel")
_NEW_PROCESS = """
import time
start = time.perf_counter()
{imports}
imported = time.perf_counter()
q, wider = [{allocate} for shape in {shapes}]
{settle}
allocated = time.perf_counter()
{attend}
done = time.perf_counter()
q = wider
{attend}
print(imported - start, done - allocated, done - start, time.perf_counter() - done)
""".replace("{shapes}", str((SHAPE, (*SHAPE[:3], 128))))
_OUR_PROCESS = _NEW_PROCESS.format(
    imports="import numpy, fmha_runtime as fmha; from fmha_runtime import attention",
    allocate="fmha.DeviceArray.from_numpy(numpy.ones(shape, 'float16'))",
    settle="q.numpy()",
    attend="fmha.attention(q, q, q, causal=True).numpy()",
)
_TORCH_ALLOCATION = {"allocate": "torch.ones(shape, dtype=torch.bfloat16).cuda()", "settle": "q.cpu()"}


def _tiny() -> list[torch.Tensor]:
    return [torch.randn(SHAPE, dtype=torch.bfloat16, device=measure.DEVICE) for _ in range(3)]


def _our_call() -> Call:
    return partial(fmha.attention, *_tiny(), causal=True)


def _new_shapes() -> Call:
    """Each call has other counts of queries and of keys. They come again only long after the cache forgot them."""
    q, k, v = (torch.randn(1, 1024, *SHAPE[2:], dtype=torch.bfloat16, device=measure.DEVICE) for _ in range(3))
    lengths = [(65 + i % 200, 300 + i % 701) for i in range(NEW_SHAPES)]
    inputs = cycle([(q[:, :len_q], k[:, :len_k], v[:, :len_k]) for len_q, len_k in lengths])
    return lambda: fmha.attention(*next(inputs), causal=True)


def _serving_steps(count: int) -> Call:
    """A server's mixed batches over a paged cache, each with other counts of sequences, tokens and keys."""
    q, pool = (
        torch.randn(shape, dtype=torch.bfloat16, device=measure.DEVICE) for shape in ((600, 8, 64), (9, 16, 2, 64))
    )
    zeros = torch.zeros(65, 256, dtype=torch.int32, device=measure.DEVICE)

    def step(i: int) -> Call:
        batch, longest = 2 + i % 61, 100 + i % 401
        tables = {"cu_seqlens_q": zeros[0, : batch + 1], "seqlens_k": zeros[0, :batch], "page_table": zeros[:batch]}
        hints: dict[str, Any] = {"max_seqlen_q": longest, "max_seqlen_k": 1000 + i % 3001}
        return partial(fmha.attention, q[: longest + batch - 1], pool, pool, causal=True, **tables, **hints)

    steps = cycle([step(i) for i in range(NEW_SHAPES // 2, NEW_SHAPES // 2 + count)])  # the first is a typical one
    return lambda: next(steps)()


def _sdpa_call() -> Call:
    by_head = [operand.transpose(1, 2) for operand in _tiny()]
    return partial(torch.nn.functional.scaled_dot_product_attention, *by_head, is_causal=True)


def _fa3_call() -> Call:
    return partial(fa3_module().flash_attn_func, *_tiny(), causal=True)


def _plan_run(sets: int) -> Call:
    """With one set of tensors no address changes from run to run. With two, all do."""
    tensors = [dict(zip("qkv", _tiny(), strict=True), out=_tiny()[0]) for _ in range(sets)]
    plan = fmha.plan(**tensors[0], causal=True)
    runs = cycle([{name: tensor.data_ptr() for name, tensor in each.items()} for each in tensors])
    return lambda _kept_alive=tensors: plan.run(**next(runs), stream=0)  # type: ignore[misc]


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0]:
        raise RuntimeError(reply[0].name)
    return reply[-1]


def _bare_launch() -> Call:
    """A kernel that does nothing, with its arguments packed beforehand."""
    _tiny()  # Makes torch's context current.
    module = _checked(driver.cuModuleLoadData(_EMPTY_KERNEL.encode() + b"\0"))
    function = _checked(driver.cuModuleGetFunction(module, b"empty"))
    block = ctypes.create_string_buffer(_PARAMETER_BYTES)
    pointers = (ctypes.c_void_p * 1)(ctypes.addressof(block))
    grid_and_block = (2, 1, 1, 384, 1, 1)
    launch = partial(
        driver.cuLaunchKernel, function, *grid_and_block, 0, driver.CUstream(0), ctypes.addressof(pointers), 0
    )
    _checked(launch())
    return lambda _kept_alive=(block, pointers): launch()  # type: ignore[misc]


def _per_call(blank: Row, makers: Mapping[str, Callable[[], Call]], rounds: int, watch: Watch) -> Row:
    entrants = [Entrant(name, make, peer=not name.startswith(OURS)) for name, make in makers.items()]
    return race(blank, entrants, watch, timing.host_seconds, ROUNDS_PER_ROUND * rounds)


def _process_source(name: str) -> str:
    if name == OURS:
        return _OUR_PROCESS
    if name == "SDPA":
        attend = "torch.nn.functional.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3, is_causal=True)"
        return _NEW_PROCESS.format(imports="import torch", attend=f"{attend}.cpu()", **_TORCH_ALLOCATION)
    imports, attend = f"import torch, {fa3_module().__name__} as fa3", "fa3.flash_attn_func(q, q, q, causal=True).cpu()"
    return _NEW_PROCESS.format(imports=imports, attend=attend, **_TORCH_ALLOCATION)


@cache
def _new_process(name: str) -> tuple[Result, ...]:
    """The stages of one run. The total has the making of a CUDA context, and our first call reads the packs."""
    result = Result(name, name != OURS)
    try:
        run = subprocess.run([sys.executable, "-c", _process_source(name)], capture_output=True, text=True, timeout=60)
    except (ImportError, subprocess.TimeoutExpired) as error:
        return (replace(result, note=summarize(error)),) * len(_STAGES)
    if run.returncode:
        return (replace(result, note=run.stderr.strip().rpartition("\n")[2] or "the process died"),) * len(_STAGES)
    return tuple(replace(result, seconds=float(seconds)) for seconds in run.stdout.split()[-len(_STAGES) :])


def _stage(blank: Row, names: Sequence[str], watch: Watch) -> Row:
    results = []
    for name in names:
        watch.announce(None)
        results.append(_new_process(name)[_STAGES.index(blank.cell)])
    return replace(blank, results=tuple(results))


def jobs(suite: str, peers: Sequence[str], rounds: int) -> list[Job]:
    """SDPA chooses its own back end here, as it does for a user."""
    calls: dict[str, Callable[[], Call]] = {"SDPA": _sdpa_call} if {"cudnn", "fa2"} & set(peers) else {}
    calls |= {"FA3": _fa3_call} if "fa3" in peers else {}
    calls[OURS] = _our_call
    serving: dict[str, Callable[[], Call]] = {
        OURS: partial(_serving_steps, 1),
        f"{OURS}, new shapes": partial(_serving_steps, NEW_SHAPES),
    }
    runs: dict[str, Callable[[], Call]] = {"cuLaunchKernel": _bare_launch, OURS: partial(_plan_run, 1)}
    runs[f"{OURS}, new addresses"] = partial(_plan_run, 2)
    lineups = {"torch call": calls | {f"{OURS}, new shapes": _new_shapes}, "serving call": serving, "Plan.run": runs}
    repeated = [Row(suite, cell, "us") for cell in lineups]
    stages = [Row(suite, stage, "ms") for stage in _STAGES]
    return [Job(row, row.cell, partial(_per_call, row, lineups[row.cell], rounds)) for row in repeated] + [
        Job(row, row.cell, partial(_stage, row, list(calls))) for row in stages
    ]
