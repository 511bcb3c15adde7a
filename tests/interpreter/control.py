"""Branches, exchanges within a warp, fences, and the register budget."""

import functools

import numpy as np

from .decode import instruction
from .errors import Unsupported, require
from .warp import LANES, Wait

MOST_BRANCHES = 5_000_000


@instruction(r"bra(?:\.uni)?")
def _branch(warp, label):
    warp.branches += 1
    warp.paths[label.names[0]] = warp.paths.get(label.names[0], 0) | warp.active
    require(warp.branches < MOST_BRANCHES, "the warp seems to loop for ever")


@instruction(r"ret")
def _exit(warp):
    warp.live ^= warp.active


@instruction(r"bar\.warp\.sync")
def _whole_warp(warp, members):
    require(members.names[0] == -1 and len(warp.each) == 32, "the members must be the whole warp", Unsupported)


@functools.lru_cache(maxsize=1024)
def _origins(mode, control, *selectors):
    b, first, within = np.array(selectors) & 31, LANES & control >> 8, ~control >> 8 & 31  # of a segment of lanes
    origins = LANES ^ b if mode == "bfly" else LANES - b if mode == "up" else first | b & within
    limit = first | control & within
    return np.where(origins >= limit if mode == "up" else origins <= limit, origins, LANES)


@instruction(r"shfl\.sync\.(idx|bfly|up)\.b32")
def _shuffle(warp, mode, target, value, selector, control, members):
    _whole_warp(warp, members)
    warp[target] = warp[value][_origins(mode, warp.uniform(control), *warp[selector].tolist())]


@instruction(r"vote\.sync\.(?:any\.pred|ballot\.b32)")
def _vote(warp, target, condition, members):
    _whole_warp(warp, members)
    warp[target] = np.array((warp[condition] << LANES).sum())


@instruction(r"elect\.sync")
def _elect(warp, leader, elected, members):
    _whole_warp(warp, members)
    warp[leader], warp[elected] = 0, LANES == 0


@instruction(r"fence\.(?:acq_rel\.gpu|mbarrier_init\.release\.cluster|proxy\.async\.global)|nanosleep\.u32")
@instruction(r"prefetch\.(?:tensormap|global\.L2)|cp\.async\.bulk\.prefetch\.[\w.]+")
@instruction(r"wgmma\.fence\.sync\.aligned|griddepcontrol\.launch_dependents")
def _no_effect(warp, *operands):
    """Memory is sequentially consistent here, and has no caches."""


@instruction(r"fence\.proxy\.async(?:\.shared::cta)?")
def _proxy_fence(warp):
    warp.block.shared.fence(other.unpublished for other in warp.block.warps if other is not warp)
    warp.unpublished = 0


@instruction(r"griddepcontrol\.wait")
def _wait_for_predecessor(warp):
    warp.block.overlaps_predecessor = False


@instruction(r"setmaxnreg\.(inc|dec)\.sync\.aligned\.u32")
def _set_register_count(warp, change, count):
    counts, budget = warp.block.register_counts, warp.block.register_budget
    counts[warp.index] = warp.uniform(count)
    yield Wait(lambda: change == "dec" or sum(counts) <= budget, f"registers, of which the warps share {budget}")
