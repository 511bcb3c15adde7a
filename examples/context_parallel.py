"""Causal ring attention, forward and backward: each process holds one stretch of a long sequence.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

Keys and values travel round the ring while each process attends to those that it has. With fewer GPUs than processes,
the processes share them and talk through the host.
"""

import os

import torch
import torch.distributed as dist

import fmha_runtime as fmha


def pass_on(tensor):
    """Starts sending to the next process. Returns a function that waits for the previous one's tensor."""
    rank, size = dist.get_rank(), dist.get_world_size()
    sent = tensor if dist.get_backend() == "nccl" else tensor.cpu()
    received = torch.empty_like(sent)
    exchange = [dist.P2POp(dist.isend, sent, (rank + 1) % size), dist.P2POp(dist.irecv, received, (rank - 1) % size)]
    requests = dist.batch_isend_irecv(exchange)

    def arrival():
        for request in requests:
            request.wait()
        return received.to(tensor.device)

    return arrival


def round_the_ring(k, v):
    """Each process's rank, keys and values, from our own on. The next are in flight while the caller works."""
    rank, size, kv = dist.get_rank(), dist.get_world_size(), torch.stack((k, v))
    for step in range(size - 1):
        arrival = pass_on(kv)
        yield (rank - step) % size, kv
        kv = arrival()
    yield (rank + 1) % size, kv


class RingAttention(torch.autograd.Function):
    """Our queries see all the keys of lower ranks, their own causally, and none of higher ranks."""

    @staticmethod
    def forward(ctx, q, k, v):
        rank, parts = dist.get_rank(), []
        for owner, kv in round_the_ring(k, v):
            if owner <= rank:
                parts.append(fmha.attention(q, *kv, causal=owner == rank, return_lse=True))
        out, lse = fmha.merge_states(*zip(*parts, strict=True))
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dout):
        """With the merged `out` and `lse`, a call on some of the keys gives their share of the gradients."""
        q, k, v, out, lse = ctx.saved_tensors
        rank, dout = dist.get_rank(), dout.contiguous()
        dq, dkv = q.new_zeros(q.shape, dtype=torch.float32), k.new_zeros((2, *k.shape), dtype=torch.float32)
        for owner, kv in round_the_ring(k, v):
            if owner <= rank:
                share = fmha.attention_backward(dout, q, *kv, out, lse, causal=owner == rank)
                dq += share.dq
                dkv += torch.stack((share.dk, share.dv))
            dkv = pass_on(dkv)()  # the gradients follow their keys, and after a whole turn are home
        return dq.to(q.dtype), *dkv.to(k.dtype)


def compare_with_one_process(device, tokens):
    torch.manual_seed(0)
    shapes = [(1, tokens * dist.get_world_size(), heads, 64) for heads in (2, 1, 1, 2)]
    *whole, dout = (torch.randn(shape).bfloat16().float().to(device).requires_grad_() for shape in shapes)
    by_head = (x.transpose(1, 2) for x in whole)
    exact = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)
    expected = exact, *torch.autograd.grad(exact, whole, dout)

    mine = slice(dist.get_rank() * tokens, (dist.get_rank() + 1) * tokens)
    q, k, v = (x[:, mine].bfloat16() for x in whole)
    out = RingAttention.apply(q, k, v)
    got = out, *torch.autograd.grad(out, (q, k, v), dout[:, mine].bfloat16())

    error = max(
        ((a - b[:, mine]).abs().max() / b[:, mine].abs().max()).item() for a, b in zip(got, expected, strict=True)
    )
    print(f"rank {dist.get_rank()}: largest error in out, dq, dk and dv, relative to their size: {error:.1e}")
    assert error < 2e-2 and all(x.isfinite().all() for x in got)


if __name__ == "__main__":
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    compare_with_one_process("cuda", tokens=1500)
    dist.destroy_process_group()
