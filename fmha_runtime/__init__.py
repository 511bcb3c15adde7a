"""Exact attention kernels, compiled ahead of time. Importing this loads no framework and calls no driver."""

from fmha_runtime.api import attention, plan, preload
from fmha_runtime.backward import Gradients, attention_backward, plan_backward
from fmha_runtime.device_array import DeviceArray
from fmha_runtime.errors import (
    ArgumentError,
    ArgumentTypeError,
    DriverError,
    FmhaError,
    MissingKernelError,
    PackError,
)
from fmha_runtime.merge import merge_states
from fmha_runtime.plans import Plan

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "DeviceArray",
    "DriverError",
    "FmhaError",
    "Gradients",
    "MissingKernelError",
    "PackError",
    "Plan",
    "attention",
    "attention_backward",
    "merge_states",
    "plan",
    "plan_backward",
    "preload",
]
