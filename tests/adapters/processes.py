"""Runs a function of a test module in several processes over gloo, on the one GPU or in the interpreter."""

import contextlib
import os
import runpy
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_together(function, size, folder, *, on_gpu, backend="gloo"):
    """`function` takes the device of its tensors."""
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    shared = [
        function.__code__.co_filename,
        function.__name__,
        backend,
        "cuda" if on_gpu else "cpu",
        folder / "store",
        size,
    ]
    logs = [folder / f"{rank}.log" for rank in range(size)]
    with contextlib.ExitStack() as running:
        processes = []
        for rank, log in enumerate(logs):
            command = [sys.executable, "-X", "faulthandler", "-m", __name__, *map(str, shared), str(rank)]
            output = running.enter_context(log.open("w"))
            processes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT))
            running.callback(processes[-1].kill)
        codes = [process.wait(timeout=500) for process in processes]
    assert not any(codes), "\n".join(log.read_text()[-3000:] for log in logs)


def one_process(file, name, backend, device, store, size, rank):
    import torch.distributed as dist

    from tests.adapters import on_host
    from tests.interpreter.driver import Driver

    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=120), int(size), int(rank))
    with contextlib.ExitStack() as stand_ins:
        if device == "cpu":
            stand_ins.enter_context(on_host.torch_tensors(stand_ins.enter_context(Driver().installed())))
        runpy.run_path(file)[name](device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    one_process(*sys.argv[1:])
