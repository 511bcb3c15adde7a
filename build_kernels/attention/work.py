"""The unit of work, and the queue on which a block's scheduler hands it to the other warps."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Boolean, Float32, Int32

from build_kernels.attention.lists import Lists
from build_kernels.device.memory import Record
from build_kernels.device.tracing import Value, where


@dataclass(frozen=True)
class Packing:
    """How queries fill a tile: token after token, each with `heads` query heads that share their keys.

    Such a set of heads is a slab. Where slabs do not divide a KV head's query heads, the last overlaps the one before.
    A tile has one group of rows for each warpgroup, or with `mma.sync` for each warp.
    """

    heads: Int32
    group_tokens: Int32
    slabs: Int32
    slabs_per_kv_head: Int32
    heads_per_kv_head: Int32

    def place(self, group: Value, row: Int32) -> Place:
        token = row // self.heads
        return Place(group * self.group_tokens + token, row - token * self.heads, token < self.group_tokens)


@dataclass(frozen=True)
class Place:
    """A row's token and head, counted from its tile's first."""

    token: Int32
    head: Int32
    used: Boolean
    """False for the rows left over when the heads do not divide a group."""


@dataclass(frozen=True)
class Work(Record):
    """One tile of queries against consecutive, or listed, tiles of keys."""

    tiles: Int32
    """At least one; zero ends the queue."""
    first_key: Int32
    pivot: Int32
    """The tile that is taken first. Those before it follow the last. With lists, the index of the first."""
    length: Int32
    """Of the sequence's keys, or zero if these queries see none."""
    diagonal: Int32
    """Of the first token."""
    sequence: Int32
    position: Int32
    """Of the first token in its sequence."""
    tokens: Int32
    head: Int32
    skipped_heads: Int32
    """So many of the first belong to another slab."""
    q_batch: Int32
    q_row: Int32
    k_batch: Int32
    k_row: Int32
    """Of the sequence's first key."""
    kv_head: Int32
    partial: Int32
    """The first row of partial results to write, or -1 if this work covers all its queries' keys."""
    has_sink: Int32
    carried: Int32
    """The first partial row in which the block carries these queries' results over earlier keys, or -1."""
    scale: Float32
    """Of the scores, descales included."""
    value_scale: Float32
    """NaN if the sequence is corrupt. A loader may find that out, so read it after the last scores."""


def tile_at(step: Value, pivot: Int32, tiles: Int32, lists: Lists | None = None) -> Int32:
    """Which of a piece of work's tiles is taken at this step."""
    if lists:
        return lists.tile(pivot + step)
    return where(step + pivot < tiles, step + pivot, step + pivot - tiles)
