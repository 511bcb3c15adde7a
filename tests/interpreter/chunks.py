"""Copies of 16 bytes a lane, which land once their warp waits for them, or has told an mbarrier to."""

import functools
import math

import numpy as np

from .decode import instruction
from .errors import Unsupported, require
from .shared import CHUNK, chunk_set


@instruction(r"cp\.async\.cg\.shared\.global(?:\.L2::cache_hint)?(?:\.L2::128B)?")
def _copy(warp, near, far, size, extent, policy=None):
    """`extent` says whether the source is ignored, or how many of its bytes are read."""
    shared, counts = warp.block.shared, warp[extent]
    counts = CHUNK * ~counts if counts.dtype == bool else counts
    is_read = counts > 0
    targets, sources = warp[near] + near.offset, warp[far][is_read] + far.offset
    require(warp.uniform(size) == CHUNK, "the size must be 16")
    require(math.gcd(CHUNK, *targets.tolist(), *sources.tolist()) == CHUNK, "an address is not a multiple of 16")
    shared.view(int(targets.min()), int(np.ptp(targets)) + CHUNK)  # checks the bounds
    chunks, data = (targets - shared.base) // CHUNK, np.zeros((len(targets), CHUNK), "u1")
    if len(sources):
        offsets, is_wanted = (
            sources[:, None] - sources.min() + np.arange(CHUNK, dtype=sources.dtype),
            np.arange(CHUNK) < counts[:, None],
        )
        offsets = offsets[is_wanted[is_read]]
        data[is_wanted] = warp.block.global_memory().view(int(sources.min()), int(offsets.max()) + 1)[offsets]
    covered = chunk_set(chunks)
    shared.check(covered, "overwritten")
    shared.incoming |= covered
    warp.chunk_copies.append((chunks, data, covered))


@instruction(r"cp\.async\.mbarrier\.arrive\.shared::cta\.b64")
def _arrive_when_landed(warp, address):
    """Each lane adds an arrival to those that are pending, and makes it later."""
    barrier, copies, warp.chunk_copies = warp.block.mbarrier(warp.uniform(address)), warp.chunk_copies, []
    barrier.update(-len(warp.each), 0)
    warp.block.launch.in_flight.append(functools.partial(_land, warp.block.shared, copies, barrier, len(warp.each)))


@instruction(r"cp\.async\.commit_group")
def _commit(warp):
    require(len(warp.each) == 32, "only some lanes end a group of copies", Unsupported)
    warp.chunk_groups.append(warp.chunk_copies)
    warp.chunk_copies = []


@instruction(r"cp\.async\.wait_group")
def _wait_for_groups(warp, later):
    while len(warp.chunk_groups) > later.names[0]:
        _land(warp.block.shared, warp.chunk_groups.popleft())


@instruction(r"cp\.async\.wait_all")
def _wait(warp):
    _commit(warp)
    while warp.chunk_groups:
        _land(warp.block.shared, warp.chunk_groups.popleft())


def _land(shared, copies, barrier=None, lanes=0):
    for chunks, data, covered in copies:
        shared.chunks[chunks] = data
        shared.incoming, shared.unfenced = shared.incoming & ~covered, shared.unfenced | covered
    if barrier:
        barrier.update(lanes, 0)
