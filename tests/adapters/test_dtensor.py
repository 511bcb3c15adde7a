"""The operator on DTensors, and under the wrappers that use them."""

import copy

import pytest

pytest.importorskip("torch")

import torch

from fmha_runtime.torch import attention
from tests.adapters.processes import run_together
from tests.adapters.test_context_parallel import near


def gathered(dtensor):
    """Through the host, since torch's own gathering crashes on a GPU's tensors over gloo."""
    parts, (placement,) = [None, None], dtensor.placements
    torch.distributed.all_gather_object(parts, dtensor.to_local().detach().cpu())
    whole = (
        torch.cat(parts, placement.dim) if placement.is_shard() else sum(parts) if placement.is_partial() else parts[0]
    )
    return whole.to(dtensor.device)


def shardings(device):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    mesh, whole = init_device_mesh(device, (2,)), Replicate()

    def compare(heads, kv_heads, of_q, of_k, of_sinks, *, is_local=True, **options):
        torch.manual_seed(0)
        *operands, dout = (torch.randn(2, 9, n, 64).bfloat16().to(device) for n in (heads, kv_heads, kv_heads, heads))
        operands = [x.requires_grad_() for x in (*operands, torch.randn(heads).to(device))]
        expected = attention(*operands[:3], sinks=operands[3], **options)
        expected = expected, *torch.autograd.grad(expected, operands, dout)
        pairs = zip((*operands, dout), (of_q, of_k, of_k, of_sinks, of_q), strict=True)
        *shards, dout = (
            distribute_tensor(x.detach(), mesh, [to], src_data_rank=None).requires_grad_() for x, to in pairs
        )
        with CommDebugMode() as transfers:
            out = attention(*shards[:3], sinks=shards[3], **options)
            found = out, *torch.autograd.grad(out, shards, dout)
        assert not is_local or (out.placements == (of_q,) and not transfers.get_total_counts())
        for name, mine, right in zip(("out", "dq", "dk", "dv", "dsinks"), found, expected, strict=True):
            near(gathered(mine), right, f"{name} with {heads}/{kv_heads} heads, as {of_q}")

    lengths = torch.tensor([9, 4], dtype=torch.int32, device=device)
    compare(2, 1, Shard(0), Shard(0), whole, causal=True, seqlens_k=lengths)
    compare(4, 2, Shard(2), Shard(2), Shard(0), alibi_slopes=torch.linspace(0.1, 0.4, 4, device=device))
    compare(2, 1, Shard(2), whole, Shard(0), window=(3, 0))
    if device == "cpu":  # these are redistributed
        compare(6, 3, Shard(2), Shard(2), whole, is_local=False)
        compare(1, 1, Shard(1), Shard(1), whole, is_local=False, causal=True)

    torch.manual_seed(0)
    same = distribute_tensor(
        torch.randn(9, 1, 64).bfloat16().expand(2, -1, -1, -1), mesh, [Shard(0)], src_data_rank=None
    )
    first, second = gathered(attention(same, same, same, dropout=0.5))
    assert not torch.equal(first, second)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(128, 128, bias=False) for _ in range(3))

    def forward(self, x):
        q, k, v = (project(x).view(*x.shape[:2], -1, 64).bfloat16() for project in (self.q, self.k, self.v))
        return attention(q, k, v, causal=True).float()


def trained(device):
    """A layer with its gradients, a copy without, their inputs, and the mesh."""
    from torch.distributed.tensor import init_device_mesh

    torch.manual_seed(0)
    layer, x = Layer().to(device), torch.randn(2, 9, 128).to(device)
    fresh = copy.deepcopy(layer)
    layer(x).square().mean().backward()
    return layer, fresh, x, init_device_mesh(device, (2,))


def tensor_parallel(device):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    layer, model, x, mesh = trained(device)
    plan = {name: ColwiseParallel(use_local_output=False) for name in "qkv"}
    (parallelize_module(model, mesh, plan, src_data_rank=None)(x).to_local().square().mean() / 2).backward()
    near(gathered(model.k.weight.grad), layer.k.weight.grad, "dk")


def ddp(device):
    layer, model, x, mesh = trained(device)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    wrapped(x[mesh.get_local_rank(), None]).square().mean().backward()
    near(model.k.weight.grad, layer.k.weight.grad, "dk")


def fsdp2(device):
    from torch.distributed.fsdp import fully_shard

    layer, model, x, mesh = trained(device)
    fully_shard(model, mesh=mesh)(x[mesh.get_local_rank(), None]).square().mean().backward()
    near(gathered(model.k.weight.grad), layer.k.weight.grad, "dk")


@pytest.mark.parametrize("function", [shardings, tensor_parallel, ddp, fsdp2])
def test_two_ranks(device, tmp_path, function):
    run_together(function, 2, tmp_path, on_gpu=device.is_gpu)
