"""Exact attention kernels, compiled ahead of time. Importing this loads no framework and calls no driver.

The functions are imported on first use, since a serving engine imports every installed plugin in every process.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fmha_runtime.errors import (
    ArgumentError,
    ArgumentTypeError,
    DriverError,
    FmhaError,
    MissingKernelError,
    PackError,
)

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
    "why_not",
]

if TYPE_CHECKING:
    from fmha_runtime.api.public import (
        DeviceArray,
        Gradients,
        Plan,
        attention,
        attention_backward,
        merge_states,
        plan,
        plan_backward,
        preload,
        why_not,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module("fmha_runtime.api.public"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
