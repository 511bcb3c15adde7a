"""examples/context_parallel.py, with two processes."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "context_parallel.py"


def run_together(*commands):
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([sys.executable, *map(str, command)], **options) for command in commands]
    try:
        output = "".join(process.communicate(timeout=120)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()
    assert not any(process.returncode for process in processes), output
    assert "rank 0: largest error" in output and "rank 1: largest error" in output


def test_in_the_interpreter(tmp_path):
    run_together(*([__file__, rank, 2, tmp_path / "store"] for rank in range(2)))


@pytest.mark.gpu
def test_as_it_is_launched():
    run_together(
        ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", EXAMPLE]
    )


def one_process(rank, size, store):
    import torch.distributed as dist

    from tests.adapters import on_host
    from tests.interpreter.driver import Driver

    dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=int(size))
    with Driver().installed() as driver, on_host.torch_tensors(driver):
        runpy.run_path(str(EXAMPLE))["compare_with_one_process"]("cpu", tokens=21)
    dist.destroy_process_group()


if __name__ == "__main__":
    one_process(*sys.argv[1:])
