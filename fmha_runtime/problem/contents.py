"""Checked mode: the rules for lengths and page tables, which an ordinary call never reads on the host."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fmha_runtime.errors import ArgumentError
from fmha_runtime.packs.convention import MOST_OFFSET
from fmha_runtime.problem.attention import Problem
from fmha_runtime.problem.options import BLOCK_LISTS


def check_sequences(problem: Problem, fetch: Callable[[str], NDArray[Any]]) -> None:
    operands = problem.operands
    pages, room = operands["k"].shape[:2]
    queries = np.full(problem.batch, operands["q"].shape[1])
    if "cu_seqlens_q" in operands:
        queries = _lengths("cu_seqlens_q", fetch("cu_seqlens_q"), operands["q"].shape[1])
    if "seqlens_q" in operands:
        queries = _used("seqlens_q", fetch("seqlens_q"), queries)
    if "q_offsets" in operands:
        offsets = fetch("q_offsets")
        if (i := _first((offsets < -MOST_OFFSET) | (offsets > MOST_OFFSET))) is not None:
            raise ArgumentError(f"q_offsets[{i}] is {offsets[i]}; need one of at most 2^28 in size")
    lengths = np.full(problem.batch, problem.key_rows)
    if "cu_seqlens_k" in operands:
        lengths = _lengths("cu_seqlens_k", fetch("cu_seqlens_k"), room)
    if "seqlens_k" in operands:
        lengths = _used("seqlens_k", fetch("seqlens_k"), lengths)
    _check_blocks(problem, fetch)
    if "key_indices" in operands:
        _check_indices(problem, fetch, lengths)
    elif "page_table" in operands:
        table = fetch("page_table")
        diagonals = offsets if "q_offsets" in operands else (lengths - queries) * (not problem.settings["top_left"])
        left = problem.settings["window"][0]
        starts = np.arange(table.shape[1]) * room
        is_used = starts < lengths[:, None]
        if left is not None:  # servers free the pages that a window has left behind
            is_used &= starts + room > diagonals[:, None] - left
        if (i := _first(is_used & ((table < 0) | (table >= pages)))) is not None:
            row, column = divmod(i, table.shape[1])
            raise ArgumentError(f"page_table[{row}, {column}] is {table[row, column]}; k has {pages} pages")


def _check_blocks(problem: Problem, fetch: Callable[[str], NDArray[Any]]) -> None:
    blocks = -(-problem.key_rows // problem.block_size)
    for of_counts, of_indices in (names for names in BLOCK_LISTS if problem.has(*names)):
        counts, indices = np.broadcast_arrays(np.asarray(fetch(of_counts))[..., None], fetch(of_indices))
        width = indices.shape[-1]
        if (i := _first((counts < 0) | (counts > width))) is not None:
            raise ArgumentError(f"{of_counts} has {counts.flat[i]}; need 0 to {width}, the last extent of {of_indices}")
        if (i := _first((np.arange(width) < counts) & ((indices < 0) | (indices >= blocks)))) is not None:
            place = ", ".join(map(str, np.unravel_index(i, indices.shape)))
            raise ArgumentError(f"{of_indices}[{place}] is {indices.flat[i]}; there are {blocks} blocks of keys")


def _check_indices(problem: Problem, fetch: Callable[[str], NDArray[Any]], lengths: NDArray[Any]) -> None:
    """The keys that tokens list, and the pages in which those lie."""
    indices, (pages, page_size) = fetch("key_indices"), problem.operands["k"].shape[:2]
    is_packed = problem.has("cu_seqlens_q")
    lists = [indices[start:end] for start, end in pairwise(fetch("cu_seqlens_q"))] if is_packed else list(indices)
    table = fetch("page_table") if problem.has("page_table") else None
    for sequence, (keys, length) in enumerate(zip(lists, lengths, strict=True)):
        if (i := _first(keys >= length)) is not None:
            raise ArgumentError(f"key_indices has {keys.flat[i]} for sequence {sequence}, which has {length} keys")
        columns = keys[keys >= 0] // page_size
        if table is not None and (i := _first(~np.isin(table[sequence, columns], range(pages)))) is not None:
            entry = f"page_table[{sequence}, {columns[i]}]"
            raise ArgumentError(f"{entry} is {table[sequence, columns[i]]}; k has {pages} pages")


def _lengths(name: str, bounds: NDArray[Any], tokens: int) -> NDArray[Any]:
    if (i := _first((bounds < 0) | (bounds > tokens))) is not None:
        raise ArgumentError(f"{name}[{i}] is {bounds[i]}; need 0 to {tokens}, the number of tokens")
    lengths = np.diff(bounds)
    if (i := _first(lengths < 0)) is not None:
        raise ArgumentError(f"{name} falls from {bounds[i]} to {bounds[i + 1]} at index {i + 1}; it must never fall")
    return lengths


def _used(name: str, used: NDArray[Any], room: NDArray[Any]) -> NDArray[Any]:
    if (i := _first((used < 0) | (used > room))) is not None:
        raise ArgumentError(f"{name}[{i}] is {used[i]}; need 0 to {room[i]}, the room that its sequence has")
    return used


def _first(wrong: NDArray[Any]) -> int | None:
    return int(wrong.argmax()) if wrong.any() else None
