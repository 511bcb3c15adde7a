"""With no GPU, the frameworks compute on the CPU and the interpreter runs our kernels in their memory."""

import os

import pytest

from tests.adapters import on_host

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # for shard_map; read when JAX starts


@pytest.fixture(scope="module")
def torch_device(device):
    """Where the tests put their tensors."""
    torch = pytest.importorskip("torch")
    if device.is_gpu:
        yield "cuda"
        torch.cuda.synchronize()
    else:
        with on_host.torch_tensors(device):
            yield "cpu"


@pytest.fixture(scope="module")
def jax_device(device):
    pytest.importorskip("jax")
    if device.is_gpu:
        yield "gpu"
    else:
        with on_host.jax_buffers(device):
            yield "cpu"


@pytest.fixture
def handovers(caplog, monkeypatch):
    """Gives the reasons that have been logged for handing calls over to torch."""
    monkeypatch.setattr("fmha_runtime.torch.handover._logged", set())
    return lambda: [record.getMessage() for record in caplog.records if record.name == "fmha_runtime"]
