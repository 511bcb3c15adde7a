"""Copies of 16 bytes a lane, which the scheduler lands once an mbarrier has been told to wait for them."""

import functools
import math

import numpy as np

from .decode import instruction
from .errors import require
from .shared import CHUNK, chunk_set


@instruction(r"cp\.async\.cg\.shared\.global(?:\.L2::cache_hint)?(?:\.L2::128B)?")
def _copy(warp, near, far, size, is_blank, policy=None):
    shared, is_read = warp.block.shared, ~warp[is_blank]
    targets, sources = warp[near] + near.offset, warp[far][is_read] + far.offset
    require(warp.uniform(size) == CHUNK, "the size must be 16")
    require(math.gcd(CHUNK, *targets.tolist(), *sources.tolist()) == CHUNK, "an address is not a multiple of 16")
    shared.view(int(targets.min()), int(np.ptp(targets)) + CHUNK)  # checks the bounds
    chunks, data = (targets - shared.base) // CHUNK, np.zeros((len(targets), CHUNK), "u1")
    if len(sources):
        memory = warp.block.global_memory().view(int(sources.min()), int(np.ptp(sources)) + CHUNK)
        data[is_read] = memory.reshape(-1, CHUNK)[(sources - sources.min()) // CHUNK]
    covered = chunk_set(chunks.tolist())
    shared.check(covered, "overwritten")
    shared.incoming |= covered
    warp.chunk_copies.append((chunks, data, covered))


@instruction(r"cp\.async\.mbarrier\.arrive\.shared::cta\.b64")
def _arrive_when_landed(warp, address):
    """Each lane adds an arrival to those that are pending, and makes it later."""
    barrier, copies, warp.chunk_copies = warp.block.mbarrier(warp.uniform(address)), warp.chunk_copies, []
    barrier.update(-len(warp.each), 0)
    warp.block.launch.in_flight.append(functools.partial(_land, warp.block.shared, copies, barrier, len(warp.each)))


def _land(shared, copies, barrier, lanes):
    for chunks, data, covered in copies:
        shared.chunks[chunks] = data
        shared.incoming, shared.unfenced = shared.incoming & ~covered, shared.unfenced | covered
    barrier.update(lanes, 0)
