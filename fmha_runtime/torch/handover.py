"""What the stand-ins for a framework's own attention cannot take, and so hand over to it."""

from __future__ import annotations

import logging
import operator
from functools import cache
from typing import Any

import torch

from fmha_runtime.api.backward import BACKWARD
from fmha_runtime.api.calls import refusal
from fmha_runtime.api.forward import FORWARD
from fmha_runtime.arrays.device_array import DeviceArray
from fmha_runtime.problem.layout import row_major

GPU_TYPE = "cuda"

_logged: set[str] = set()


@torch.compiler.assume_constant_result
def log_once(reason: str) -> None:
    """The compiler calls this as it traces, and leaves it out of the graph."""
    if reason not in _logged:
        _logged.add(reason)
        logging.getLogger("fmha_runtime").warning("fmha_aot hands attention over to torch, because %s", reason)


def obstacle(
    device: torch.device, dtype: torch.dtype, dims: tuple[int, int], is_general: bool, trains: bool
) -> str | None:
    """Why no kernel takes such calls, whatever their lengths. The adapters pad head dims to multiples of 8."""
    dims = operator.index(dims[0]), operator.index(dims[1])  # a compiled graph is tied to them
    reason: str | None = _constant_obstacle(device, dtype, dims, is_general, trains)
    return reason


@torch.compiler.assume_constant_result
def _constant_obstacle(*question: Any) -> str | None:
    return _obstacle(*question)


@cache
def _obstacle(
    device: torch.device, dtype: torch.dtype, dims: tuple[int, int], is_general: bool, trains: bool
) -> str | None:
    if device.type != GPU_TYPE:
        return f"the tensors are on the device {device.type}"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"the tensors are {dtype}"

    def placeholder(*shape: int, dtype: str = str(dtype).removeprefix("torch.")) -> DeviceArray:
        return DeviceArray(0, shape, dtype, row_major(shape), device.index or 0)

    keys, values = (placeholder(1, 256, 1, dim + -dim % 8) for dim in dims)
    given = {"q": keys, "k": keys, "v": values, "mask": placeholder(256, dtype="bool") if is_general else None}
    results = {"out": values, "dout": values, "lse": placeholder(1, 1, 256, dtype="float32")}
    return refusal(FORWARD, given) or (refusal(BACKWARD, given | results) if trains else None)
