"""Which weights dropout keeps, in NumPy. `build_kernels.attention.dropout` explains the generator."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fmha_runtime.packs.convention import DROPOUT_MIXERS, DROPOUT_STEP, dropout_threshold

Words = NDArray[np.uint32]


def words(seed: int, sequence: int, heads: int, queries: ArrayLike, keys: ArrayLike) -> tuple[Words, Words]:
    """Those of these positions in one sequence: (head, query) and (key,)."""
    state = _mixed(seed)
    of_queries = [_words(_mixed(state + (sequence << 32) + head), queries) for head in range(heads)]
    return np.array(of_queries, np.uint32), _words(state, keys)


def kept(share: float, of_queries: Words, of_keys: Words) -> NDArray[np.bool_]:
    return of_queries[..., None] * of_keys >= 2 * dropout_threshold(share)


def _mixed(number: int) -> int:
    for operation, constant, shift in DROPOUT_MIXERS:
        number = (number + constant if operation == "add" else number * constant) % 2**64
        number ^= number >> shift
    return number


def _words(stream: int, positions: ArrayLike) -> Words:
    salt, start = divmod(stream, 2**32)
    counters = (np.asarray(positions, np.uint64) * DROPOUT_STEP + start) % 2**32
    products = counters * (counters ^ salt)
    return np.asarray(products ^ products >> 32 | 1).astype(np.uint32)
