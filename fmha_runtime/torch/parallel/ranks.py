"""The transfers between the processes of a group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fmha_runtime.errors import ArgumentError

Arrival = Callable[[], list[Tensor]]
"""Makes the current stream wait for tensors that are on their way, and returns them."""


@dataclass(frozen=True)
class Ranks:
    group: Any
    rank: int
    size: int

    @classmethod
    def of(cls, group: Any) -> Ranks:
        if not dist.is_initialized():
            raise ArgumentError("there is no process group; call torch.distributed.init_process_group first")
        if dist.get_rank(group) < 0:
            raise ArgumentError("this process is not in group")
        return cls(group, dist.get_rank(group), dist.get_world_size(group))

    def pass_on(self, tensors: Sequence[Tensor], distance: int = 1) -> Arrival:
        """Starts sending to the rank so far on, and receiving from the one so far back."""
        sent, device = list(map(self._sendable, tensors)), tensors[0].device
        received = list(map(torch.empty_like, sent))
        to, source = ((self.rank + sign * distance) % self.size for sign in (1, -1))
        transfers = [dist.P2POp(dist.isend, x, group=self.group, group_peer=to) for x in sent]
        transfers += [dist.P2POp(dist.irecv, x, group=self.group, group_peer=source) for x in received]
        requests = dist.batch_isend_irecv(transfers)

        def arrival() -> list[Tensor]:
            for request in requests:
                request.wait()
            return [tensor.to(device) for tensor in received]

        return arrival

    def trade(self, parts: Tensor) -> Tensor:
        """Sends `parts[r]` to rank `r`, and returns what each has sent here. It is differentiable."""
        traded: Tensor = _Trade.apply(parts, self)
        return traded

    def _sendable(self, tensor: Tensor) -> Tensor:
        """gloo sends only from the host's memory."""
        return (tensor.cpu() if dist.get_backend(self.group) == "gloo" else tensor).contiguous()


class _Trade(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks, sent = ranks, ranks._sendable(parts)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=ranks.group)
        return received.to(parts.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.trade(gradient), None
