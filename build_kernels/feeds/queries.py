"""The warp that fetches the queries of each piece of work in the queue."""

from __future__ import annotations

from collections.abc import Sequence

from build_kernels.attention.work import Packing
from build_kernels.device.pipeline import Cursor, Ring
from build_kernels.device.queue import Queue
from build_kernels.device.shared import LINE, SharedMemory, Tile
from build_kernels.device.threads import elected
from build_kernels.device.tma import TensorMap
from build_kernels.device.tracing import when


class QueryLoader:
    """Each group of rows has a ring of its own, so that it gets new queries as soon as it is done with the last."""

    def __init__(self, memory: SharedMemory, tile: Tile, stages: int, groups: int, readers: int) -> None:
        self.tile, self._groups = tile, groups
        self.ring = Ring(memory, stages, tile.bytes, readers=readers, copies=groups)

    def run(self, queue: Queue, sources: Sequence[tuple[TensorMap, range]], packing: Packing) -> None:
        """Each source fills some of the tile's columns."""
        cursors = [Cursor(self.ring, group) for group in range(self._groups)]
        for source, _ in sources:
            source.warm()
        for work, _ in queue:
            places = [(work.head, work.q_row + g * packing.group_tokens, work.q_batch) for g in range(self._groups)]
            if self.ring.stages == 1:
                with when(elected()):
                    for place in places:
                        for source, columns in sources:
                            source.prefetch(self.tile.at(0).part(columns.start, len(columns)), place)
            for cursor, place in zip(cursors, places, strict=True):
                stage = cursor.next_free()
                stage.full.expect(packing.heads * packing.group_tokens * (self.tile.panels * LINE))
                with when(elected()):
                    for source, columns in sources:
                        source.load(self.tile.at(stage.address).part(columns.start, len(columns)), place, stage.full)
