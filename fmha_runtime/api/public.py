"""What `fmha_runtime` offers, beside its errors."""

from fmha_runtime.api.backward import Gradients, attention_backward, plan_backward
from fmha_runtime.api.forward import attention, plan, why_not
from fmha_runtime.api.merge import merge_states
from fmha_runtime.api.plans import Plan
from fmha_runtime.api.preload import preload
from fmha_runtime.arrays.device_array import DeviceArray

__all__ = [
    "DeviceArray",
    "Gradients",
    "Plan",
    "attention",
    "attention_backward",
    "merge_states",
    "plan",
    "plan_backward",
    "preload",
    "why_not",
]
