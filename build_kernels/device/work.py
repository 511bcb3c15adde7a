"""The unit of work, and the queue on which a block's scheduler hands it to the other warps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Float32, Int32

from build_kernels.device.memory import Record, load, store
from build_kernels.device.pipeline import Cursor, Ring, Signal, Stage
from build_kernels.device.shared import SharedMemory
from build_kernels.device.threads import elected, sync_warp, uniform
from build_kernels.device.tracing import Value, Variable, repeat


@dataclass(frozen=True)
class Packing:
    """How queries fill a tile: token after token, each with `heads` query heads that share their keys.

    Such a set of heads is a slab. A tile has one group of rows for each warpgroup.
    """

    heads: Int32
    group_tokens: Int32
    slabs: Int32
    slabs_per_kv_head: Int32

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
    """One tile of queries against consecutive tiles of keys."""

    tiles: Int32
    """At least one; zero ends the queue."""
    first_key: Int32
    length: Int32
    """Of the sequence's keys, or zero if these queries see none."""
    diagonal: Int32
    """Of the first token."""
    sequence: Int32
    position: Int32
    """Of the first token in its sequence."""
    tokens: Int32
    head: Int32
    q_batch: Int32
    q_row: Int32
    k_batch: Int32
    k_row: Int32
    """Of the sequence's first key."""
    kv_head: Int32
    partial: Int32
    """The first row of partial results to write, or -1 if this work covers all its queries' keys."""
    has_sink: Int32
    scale: Float32
    """Of the scores, descales included."""
    value_scale: Float32


class Queue:
    DEPTH = 4

    def __init__(self, memory: SharedMemory, readers: int, record: type[Record] = Work) -> None:
        """A record's first word is its count of tiles."""
        self._record = record
        self.ring = Ring(memory, self.DEPTH, record.size(), readers=readers)
        self.running_low = Signal(memory)
        """Given once for each piece of work, shortly before its last keys are fetched."""

    def put(self, cursor: Cursor, work: Record) -> None:
        stage = cursor.next_free()
        work.write(stage.address)
        _hand_over(stage)

    def close(self, cursor: Cursor) -> None:
        stage = cursor.next_free()
        store(stage.address, [0], only_if=elected())
        _hand_over(stage)

    def take(self, cursor: Cursor) -> Int32:
        """Waits for the next work and returns its count of tiles."""
        return uniform(load(cursor.next_full().address))

    def __iter__(self) -> Iterator[tuple[Any, Int32]]:
        """A loop on the GPU over each piece of work and its count of tiles."""
        cursor = Cursor(self.ring)
        tiles = Variable(self.take(cursor))
        with repeat(lambda: tiles.value > 0):
            yield self._record.read(cursor.latest.address), tiles.value
            sync_warp()
            cursor.latest.free.arrive()
            tiles.value = self.take(cursor)


def _hand_over(stage: Stage) -> None:
    sync_warp()
    stage.full.arrive()
