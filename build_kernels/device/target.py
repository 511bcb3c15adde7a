"""What the GPU that a kernel is being traced for can do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ARCH = ContextVar("arch", default="sm_90a")


@contextmanager
def tracing_for(arch: str) -> Iterator[None]:
    token = _ARCH.set(arch)
    try:
        yield
    finally:
        _ARCH.reset(token)


def predates_hopper() -> bool:
    return _ARCH.get().startswith("sm_8")
