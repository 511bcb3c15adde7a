"""Which sequences of a call are corrupt, judged on the device.

A bad index in a torch operation ends the CUDA context, or wraps round to another sequence's memory. So every index is
clamped before it is used, and a sequence that needed it is marked: it writes nothing, and its length becomes -1, for
which the kernels give NaN.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fmha_runtime.api.calls import checked_mode
from fmha_runtime.errors import ArgumentError
from fmha_runtime.torch.eager import is_traced


class Screen:
    """Gathers the marks. In checked mode the first is an error."""

    def __init__(self, q: Tensor) -> None:
        self.is_corrupt: Tensor | None = None
        """For each sequence. None while no rule has been applied."""
        self._q = q

    def reject(self, is_wrong: Tensor, complaint: Callable[[int], str]) -> None:
        """`complaint` says what is wrong with a sequence, given its index."""
        if self._is_checked() and is_wrong.any():
            raise ArgumentError(complaint(int(is_wrong.nonzero()[0])))
        self.is_corrupt = is_wrong if self.is_corrupt is None else self.is_corrupt | is_wrong

    def within(self, name: str, values: Tensor, most: int, limit: str) -> Tensor:
        """Rejects values outside 0 to `most`, which is all of them if that is negative. Returns them clamped."""
        clamped = values.clamp(0, max(most, 0))
        is_outside = clamped != values if most >= 0 else torch.ones_like(values, dtype=torch.bool)
        self.reject(is_outside, lambda i: f"{name}[{i}] is {int(values[i])}; need 0 to {most}, {limit}")
        return clamped

    def marked(self, lengths: Tensor) -> Tensor:
        return lengths if self.is_corrupt is None else lengths.masked_fill(self.is_corrupt, -1)

    def _is_checked(self) -> bool:
        """While a call is traced or captured, its data does not exist yet."""
        q = self._q
        if is_traced(q, q, q) or not checked_mode():
            return False
        return not (q.is_cuda and torch.cuda.is_current_stream_capturing())
