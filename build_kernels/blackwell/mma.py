"""tcgen05 matrix products: 128 rows in each block, accumulated in float32 in tensor memory. One lane issues them."""

from __future__ import annotations

from cutlass import Boolean, Int32

from build_kernels.blackwell.cluster import Cluster
from build_kernels.blackwell.tensor_memory import Region
from build_kernels.blackwell.tuning import ROWS
from build_kernels.device.pipeline import Barrier
from build_kernels.device.shared import LINE, Tile
from build_kernels.device.threads import elected
from build_kernels.device.tracing import Value, ptx, when
from fmha_runtime.problem import ITEM_BYTES

STEP_BYTES = 32
"""What one instruction consumes along the reduction."""

_KINDS = {"bfloat16": ("f16", 1), "float16": ("f16", 0), "float8_e4m3fn": ("f8f6f4", 0)}  # and the format's code
DESCRIPTOR_HIGH = 2 << 29 | 1 << 14 | 8 * LINE >> 4  # the 128-byte swizzle, the version, the distance of eight rows


def multiply(
    cluster: Cluster, result: Region, left: Tile | Region, right: Tile, *, down: bool = False, add: Value = False
) -> None:
    """Starts `result (+)= left @ right`, summing along the rows of `right` or, if `down`, down its columns.

    In a pair each block has its own rows of `left` and of `result`, and the `right` for half of the result's columns.
    """
    kind, code = _KINDS[right.dtype]
    shape = ROWS * cluster.size >> 4 << 24 | result.columns >> 3 << 17
    instruction = shape | down << 16 | code << 10 | code << 7 | 1 << 4
    steps = (right.rows if down else right.columns) * ITEM_BYTES[right.dtype] // STEP_BYTES
    setup = f".reg .b64 a, b; mov.b64 b, {{$2, {DESCRIPTOR_HIGH}}};"
    if isinstance(left, Tile):
        setup += f" mov.b64 a, {{$1, {DESCRIPTOR_HIGH}}};"
    source = "a" if isinstance(left, Tile) else "[$1]"
    text = f"{{ {setup} tcgen05.mma.{cluster.qualifier}.kind::{kind} [$0], {source}, b, {instruction}, $3; }}"
    with when(elected()):
        for step in range(steps):
            a = descriptor(left, step) if isinstance(left, Tile) else left.address + step * STEP_BYTES // 4
            ptx(text, result.address, a, descriptor(right, step, down), Boolean(True if step else add))


def commit(cluster: Cluster, barrier: Barrier) -> None:
    """Arrives, in each block of the cluster, when all products started so far are complete."""
    text = f"tcgen05.commit.{cluster.qualifier}.mbarrier::arrive::one.shared::cluster"
    with when(elected()):
        if cluster.paired:
            mask = f".reg .b16 blocks; mov.b16 blocks, {cluster.multicast_mask};"
            ptx(f"{{ {mask} {text}.multicast::cluster.b64 [$0], blocks; }}", barrier.address)
        else:
            ptx(f"{text}.b64 [$0];", barrier.address)


def descriptor(tile: Tile, step: int, down: bool = False) -> Int32:
    """The low word: where this step starts and, if it goes `down`, the distance between panels."""
    panel, within = divmod(step * STEP_BYTES, LINE)
    offset = step * STEP_BYTES // ITEM_BYTES[tile.dtype] * LINE if down else panel * tile.panel_bytes + within
    return ((tile.address & 0x3FFFF) >> 4) + ((offset >> 4) + ((tile.panel_bytes >> 4 if down else 1) << 16))
