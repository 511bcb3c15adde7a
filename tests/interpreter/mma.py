"""The products of one warp, and the loads of their operands. Each handler takes many instructions at once."""

import numpy as np

from .arithmetic import TYPES
from .decode import batched
from .errors import require
from .shared import CHUNK, chunk_set


@batched(r"ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.shared\.b16")
def _load_matrices(warp, transposed, targets, addresses):
    shared, starts = warp.block.shared, warp.files["i4"][addresses.row] + addresses.offset[:, None]
    require(not (starts % CHUNK).any(), "an address is not a multiple of 16")
    shared.view(int(starts.min()), int(np.ptp(starts)) + CHUNK)  # checks the bounds
    chunks = (starts - shared.base) // CHUNK
    if shared.incoming:
        shared.check(chunk_set(chunks), "read")
    matrices = shared.chunks[chunks].view("u2").reshape(-1, 4, 8, 8)
    matrices = np.ascontiguousarray(matrices.swapaxes(2, 3) if transposed else matrices)
    warp.files["u4"][targets.row] = matrices.view("u4").reshape(-1, 4, 32)


@batched(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32")
def _multiply(warp, kind, results, lefts, rights, addends):
    """Lane `4 * g + t` has row or column `g` of each half, and the pair `t` along the other axis."""

    def halves(operand):
        return warp.files["u4"][operand.row].view(TYPES[kind]).astype("f4").astype("f8")

    a = halves(lefts).reshape(-1, 2, 16, 8).swapaxes(1, 2).reshape(-1, 16, 16)
    b = halves(rights).reshape(-1, 2, 8, 8).swapaxes(2, 3).reshape(-1, 16, 8)
    products = (a @ b).reshape(-1, 2, 32, 2).swapaxes(2, 3).reshape(-1, 4, 32)
    warp.files["f4"][results.row] = products + warp.files["f4"][addends.row]
