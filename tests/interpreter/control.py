"""Branches, exchanges within a warp, fences, and the register budget."""

import numpy as np

from .decode import Wait, decodes, vector
from .errors import Unsupported
from .registers import LANES


@decodes(r"bra(?:\.uni)?")
def _branch(site):
    return site.operands[0]


@decodes(r"ret|exit")
def _exit(site):
    return lambda warp, lanes: warp.exit(lanes)


def _require_whole_warp(site):
    if site.operands[-1] not in (-1, 0xFFFFFFFF):
        raise Unsupported("the member mask must be the whole warp")


@decodes(r"shfl\.sync\.(idx|bfly|up)\.b32", converged=True)
def _shuffle(site, mode):
    _require_whole_warp(site)
    target, *valid = (site.target(r, kind) for r, kind in zip(vector(site.operands[0]), ("b32", "pred"), strict=False))
    value, selector = site.source(site.operands[1], "b32"), site.source(site.operands[2], "s32")
    if not isinstance(control := site.operands[3], int):
        raise Unsupported("the clamp must be a constant")
    segment = control >> 8 & 31
    limit = LANES & segment | control & 31 & ~segment
    origin = {
        "idx": lambda b: LANES & segment | b & ~segment,
        "bfly": lambda b: LANES ^ b,
        "up": lambda b: LANES - b,
    }[mode]

    def execute(warp, lanes):
        origins = origin(selector.get(warp) & 31)
        within = origins >= limit if mode == "up" else origins <= limit
        target.put(warp, lanes, value.get(warp)[np.where(within, origins, LANES)[lanes]])
        for predicate in valid:
            predicate.put(warp, lanes, within[lanes])

    return execute


@decodes(r"vote\.sync\.(?:any\.(pred)|ballot\.b32)", converged=True)
def _vote(site, kind):
    _require_whole_warp(site)
    target, source = site.target(site.operands[0], kind or "b32"), site.source(site.operands[1], "pred")
    return lambda warp, lanes: target.put(warp, lanes, int((source.get(warp)[lanes] << lanes).sum()))


@decodes(r"elect\.sync", converged=True)
def _elect(site):
    _require_whole_warp(site)
    leader, elected = site.target(site.operands[0][0], "u32"), site.target(site.operands[0][1], "pred")

    def execute(warp, lanes):
        leader.put(warp, lanes, lanes[0])
        elected.put(warp, lanes, lanes == lanes[0])

    return execute


@decodes(r"bar\.warp\.sync|wgmma\.fence\.sync\.aligned", converged=True)
@decodes(r"fence\.acq_rel\.gpu|fence\.mbarrier_init\.release\.cluster|fence\.proxy\.async\.global")
@decodes(r"nanosleep\.u32|griddepcontrol\.launch_dependents|prefetch(?:\.\w+)?\.(?:tensormap|L2)")
@decodes(r"cp\.async\.bulk\.prefetch\.[\w.:]+")
def _no_effect(site):
    """Memory is sequentially consistent here, and has no caches."""
    return lambda warp, lanes: None


@decodes(r"fence\.proxy\.async(?:\.shared::(?:cta|cluster))?")
def _proxy_fence(site):
    return lambda warp, lanes: warp.block.shared.fence(warp)


@decodes(r"griddepcontrol\.wait")
def _wait_for_predecessor(site):
    def execute(warp, lanes):
        warp.block.overlaps_predecessor = False

    return execute


@decodes(r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32", converged=True, signals=True)
def _set_register_count(site):
    (count,) = site.operands

    def execute(warp, lanes):
        counts = warp.block.register_counts

        def spare():
            return warp.block.launch.register_count * len(counts) - sum(counts)

        if count - counts[warp.index] > spare():
            return Wait(lambda: count - counts[warp.index] <= spare(), lambda: f"registers; the warps have {counts}")
        counts[warp.index] = count

    return execute
