"""The parameters of the forward kernels. The manifest names each by its path, such as `results.out.address`."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Int32, Int64

from build_kernels.attention.masks import Window
from build_kernels.attention.results import Results, Sinks
from build_kernels.attention.scores import Scoring
from build_kernels.attention.sequences import Sequences
from build_kernels.attention.work import Packing
from build_kernels.device.arithmetic import Divisor
from build_kernels.device.memory import EVICT_FIRST, EVICT_NORMAL
from build_kernels.device.tracing import Pointer, where


@dataclass(frozen=True)
class Cache:
    """How keys and values are fetched."""

    page_table: Pointer
    """Null unless paged."""
    table_stride: Int32
    page_size: Divisor
    copy_rows: Int32
    """Rows in one copy from a page. It divides both the page and the tile, and is 1 if there are no pages."""
    has_junk: Int32
    """Whether there may be rows past a sequence's length, where TMA would not give zeros."""
    read_once: Int32
    """Whether each key is read by one block alone, and so need not stay in L2."""
    pages: Int32
    """In the pool."""
    reach: Int32
    """A copy that starts more than this before the diagonal is outside the window, and its page may have been freed."""

    @property
    def policy(self) -> Int64:
        """How long L2 keeps what is loaded."""
        return where(self.read_once != 0, Int64(EVICT_FIRST), EVICT_NORMAL)


@dataclass(frozen=True)
class Order:
    """How work is dealt to blocks; `tickets` and `shares` explain the terms."""

    shortest: Int32
    longest: Int32
    """This launch takes only the sequences with `shortest` to `longest` queries."""
    counter: Pointer
    section_tiles: Int32
    splits: Int32
    team: Int32
    least_share: Int32
    partial_tiles: Int32
    """If not zero, tickets balance themselves, and there is room for so many tiles of partial rows."""
    most_rounds: Int32
    good_piece: Int32
    """A block's share is then thought of as up to `most_rounds` pieces, but as fewer if they would be below this."""
    starts_at_diagonal: Int32
    """Whether a biased kernel takes the tile at the diagonal first. With ALiBi, later tiles then raise no reference."""
    stretch_tiles: Int32
    """If not zero, tiles of keys start at multiples of their size, and pieces at multiples of so many: see `joins`."""
    first_carry: Int32
    """The partial row at which the blocks' carries start, each with the rows of one piece."""


@dataclass(frozen=True)
class ForwardArguments:
    """A kernel adds `q`, `k` and `v`, in the form that its feeds read."""

    sequences: Sequences
    cache: Cache
    packing: Packing
    window: Window
    scoring: Scoring
    sinks: Sinks
    results: Results
    order: Order
