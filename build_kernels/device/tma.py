"""Copies by the tensor memory accelerator, through maps whose axes are (dim, head, row, batch)."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Int32, Int64

from build_kernels.device.pipeline import Barrier
from build_kernels.device.shared import Tile
from build_kernels.device.tracing import Value, operands, ptx


@dataclass(frozen=True)
class TensorMap:
    """A tensor map among the kernel's parameters. One lane issues each copy; what lies out of bounds reads as zero."""

    address: Int64
    policy: Value = None
    """How long L2 keeps what is loaded."""
    first_column: Value = 0
    """Of the array, for a tile's first."""

    def warm(self) -> None:
        ptx("prefetch.tensormap [$0];", self.address)

    def load(self, tile: Tile, place: tuple[Int32, Int32, Int32], barrier: Barrier, first_row: Value = 0) -> None:
        """Copies one box for each panel, from `place`, which is (head, row, batch), to `first_row` of the tile."""
        copy = "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
        suffix, last, policy = ("", "", []) if self.policy is None else (".L2::cache_hint", ", $7", [self.policy])
        for panel in range(tile.panels):
            column = self.first_column + panel * tile.panel_columns
            inputs = tile.line(first_row, panel), barrier.address, self.address, column, *place
            ptx(f"{copy}{suffix} [$0], [$2, {operands(3, 4)}], [$1]{last};", *inputs, *policy)

    def prefetch(self, tile: Tile, place: tuple[Int32, Int32, Int32]) -> None:
        """Brings into L2 what `load` would copy."""
        for panel in range(tile.panels):
            text = f"cp.async.bulk.prefetch.tensor.4d.L2.global.tile [$0, {operands(1, 4)}];"
            ptx(text, self.address, self.first_column + panel * tile.panel_columns, *place)
