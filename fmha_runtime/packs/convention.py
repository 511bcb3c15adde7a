"""The numbers that kernels and recipes agree on, and that no manifest holds. Packs rely on each for ever."""

MLA_DIMS = (576, 512)
"""The head dims of the kernels that take their values from the first columns of their keys."""

MOST_OFFSET = 1 << 28
"""The size past which one of `q_offsets` is corrupt."""

CUT_BYTES = 32
"""Of the record that tells `combine` about one tile of queries."""

LEDGER_BYTES = 32
SUMS_BYTES = 2 * 4 * 64 * 64
"""Of what the backward pass keeps for each tile of queries while blocks add up its dQ."""

WIDEST_TILE = 256
"""Of the values in a forward kernel, MLA's apart. Wider ones take a launch for each such slice."""

MASK_STRIP = 32
"""Queries that share one range of keys, in a packed mask."""

LEAST_BLOCK = 128
"""Blocks of sparse attention are multiples of it, and the tiles of its kernels divide it."""

DROPOUT_STEP = 0x9E3779B1
DROPOUT_MIXERS = (
    ("add", 0x9E3779B97F4A7C15, 30),
    ("mul.lo", 0xBF58476D1CE4E5B9, 27),
    ("mul.lo", 0x94D049BB133111EB, 31),
)
"""Of dropout's generator: the step of its counters, and SplitMix64's operations, each with the shift after it."""


def dropout_threshold(share: float) -> int:
    return round(share * 2**31)
