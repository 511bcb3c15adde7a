"""Chooses the cheapest call that gives exactly a pattern."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fmha_runtime.transformers.calls import Call, Dense, LeftPadded, Masked, Options, Packed, window_options
from fmha_runtime.transformers.compiled import Compiled
from fmha_runtime.transformers.patterns import Pattern
from fmha_runtime.transformers.readings import Array, Reading, upload
from fmha_runtime.transformers.sequences import table_options, tabulate


def plan_whole(pattern: Pattern) -> Dense:
    """For a pattern with no padding, and one sequence in each row."""
    options = window_options(pattern.left, pattern.right)
    if not pattern.is_windowed() or pattern.ends_with_queries():
        return Dense(options)
    first = pattern.first
    if pattern.right == 0 and (isinstance(first, Tensor) or first + pattern.queries < pattern.slots):
        return Dense({**options, "seqlens_k": _for_each_row(pattern, first + pattern.queries)})
    return Dense({**options, "q_offsets": _for_each_row(pattern, first)})


def _for_each_row(pattern: Pattern, number: int | Tensor) -> Tensor:
    if isinstance(number, Tensor):
        return number.expand(pattern.batch).to(torch.int32, memory_format=torch.contiguous_format, copy=True)
    return torch.full((pattern.batch,), number, dtype=torch.int32, device=pattern.device)


def plan_masked(pattern: Pattern) -> Call:
    """For any pattern, and whatever its tensors hold."""
    call, mask = plan_whole(pattern), pattern.beyond_window()
    return call if mask is None else Masked({**call.options, "mask": mask})


def plan_unread(pattern: Pattern) -> Call:
    """For a compiled graph or a CUDA graph, which must be right whatever the pattern's tensors hold when it runs."""
    if pattern.is_key is not None or pattern.begins is None:
        return plan_masked(pattern)
    if torch.compiler.is_compiling():
        return Compiled.of(pattern)
    if torch.is_grad_enabled() and pattern.most_sequences >= pattern.queries > 1:
        return plan_masked(pattern)  # the backward pass would reserve a tile of workspace for each token
    return _packed(pattern, pattern.begins, pattern.batch * pattern.most_sequences, longest=pattern.slots)


def plan(pattern: Pattern, reading: Reading) -> Call:
    if reading.is_key is None and reading.begins is None:
        return plan_whole(pattern)
    if reading.begins is None:
        return _plan_rows(pattern, reading)
    if pattern.queries == 1 and pattern.right == 0:
        return _plan_rows(pattern, _without_earlier_sequences(reading))
    edges = reading.edges(pattern)
    if reading.is_key is not None and _has_holes(reading.is_key, reading.begins, edges):
        return plan_masked(pattern)
    return _packed(pattern, pattern.begins, len(edges) - 1, longest=int(np.diff(edges).max()))


def _packed(pattern: Pattern, begins: Tensor, count: int, longest: int) -> Call:
    table = tabulate(begins, pattern.is_key, pattern.is_query(), count)
    hints = {"max_seqlen_q": min(longest, pattern.queries), "max_seqlen_k": longest}
    return Packed({**window_options(pattern.left, pattern.right), **table_options(table, count), **hints})


def _has_holes(is_key: Array, begins: Array, edges: Array) -> bool:
    starts_run = is_key.copy()
    starts_run[:, 1:] &= ~is_key[:, :-1] | begins[:, 1:]
    return bool(np.diff(np.searchsorted(np.flatnonzero(starts_run), edges)).max() > 1)


def _without_earlier_sequences(reading: Reading) -> Reading:
    """To a decode step, they are so much left padding."""
    begins: Array = reading.begins
    starts = reading.first - begins[:, reading.first :: -1].argmax(1)
    is_own = np.arange(begins.shape[1]) >= starts[:, None]
    return replace(reading, is_key=is_own if reading.is_key is None else is_own & reading.is_key, begins=None)


def _plan_rows(pattern: Pattern, reading: Reading) -> Call:
    """For one sequence in each row."""
    spans = _spans(reading.is_key) or _spans(_reachable(pattern, reading))
    if spans is None:
        return plan_masked(pattern)

    starts, ends = spans
    options: Options = window_options(pattern.left, pattern.right)
    if pattern.is_windowed() and np.count_nonzero(ends != reading.first + pattern.queries):
        options["q_offsets"] = upload(reading.first - starts, pattern.device)
    options["seqlens_k"] = upload(ends - starts, pattern.device)
    if np.count_nonzero(starts):
        return LeftPadded(options, upload(np.append(starts, pattern.slots), pattern.device))
    return Dense(options)


def _spans(is_key: Array) -> tuple[Array, Array] | None:
    """Where each row's keys start and end, or None if there is a hole in any row."""
    starts = is_key.argmax(1)
    ends = (is_key.shape[1] - is_key[:, ::-1].argmax(1)) * is_key.any(1)
    return (starts, ends) if (ends - starts).sum() == np.count_nonzero(is_key) else None


def _reachable(pattern: Pattern, reading: Reading) -> Array:
    """The keys that are in some query's window."""
    is_key = np.array(reading.is_key)
    if pattern.left is not None:
        is_key[:, : max(reading.first - pattern.left, 0)] = False
    if pattern.right is not None:
        is_key[:, max(reading.first + pattern.queries + pattern.right, 0) :] = False
    return is_key
