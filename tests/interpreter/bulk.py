"""Bulk copies, with and without a tensor map. The scheduler lands loads; stores land when they are waited for."""

import functools
from typing import NamedTuple

import numpy as np

from . import tensor_map
from .barriers import find_mbarrier
from .decode import decodes
from .errors import Fault, Unsupported
from .shared import CHUNK, chunk_set, swizzled

_HINT = r"(?:\.L2::cache_hint)?"


class _Box(NamedTuple):
    """The global side of a copy. `data` is the box as shared memory has it, of which `window` is at `place`."""

    data: np.ndarray
    window: np.ndarray | None
    place: tuple | slice | None
    swizzle_bytes: int
    alignment: int


def _global_side(site, address, stores):
    """Returns the function that finds a lane's _Box."""
    pointer = site.pointer(address)
    corner = [site.source(coordinate, "s32") for coordinate in address.coordinates]
    size = None if corner else site.source(site.operands[2], "u32")

    def tiled(warp, lane):
        if pointer.at(warp, lane) % 64:
            raise Fault("the tensor map is not at a multiple of 64 bytes")
        tiles = tensor_map.decode(warp.block.launch.read(pointer.at(warp, lane), tensor_map.SIZE).tobytes())
        data, at = tiles.empty_box(), [coordinate.at(warp, lane) for coordinate in corner]
        if stores and min(at) < 0:
            raise Fault(f"a store's coordinates, {at}, must not be negative")
        if tiles.swizzle_bytes not in (0, data.shape[-1]):
            raise Unsupported("a row of the box is narrower than its swizzle")
        warp.block.find_global(tiles.address)
        window, place = tiles.window(warp.block.launch.memory, at) or (None, None)
        return _Box(data, window, place, tiles.swizzle_bytes, 128)

    def plain(warp, lane):
        start, nbytes = pointer.at(warp, lane), size.at(warp, lane)
        if start % 16 or nbytes % 16:
            raise Fault(f"the address, {start:#x}, and the size, {nbytes}, must be multiples of 16")
        warp.block.find_global(start)
        return _Box(np.zeros(nbytes, np.uint8), warp.block.launch.memory.view(start, nbytes), slice(None), 0, 16)

    return tiled if corner else plain


@functools.lru_cache(maxsize=4096)
def _shared_side(offset, nbytes, swizzle_bytes, alignment):
    if offset % alignment:
        raise Fault(f"shared address {offset:#x} is not a multiple of {alignment}")
    chunks = swizzled(np.arange(offset, offset + nbytes, CHUNK), swizzle_bytes)
    return chunks, chunk_set(chunks)


def _start_load(block, offset, box, barrier):
    chunks, covered = _shared_side(offset, box.data.size, box.swizzle_bytes, box.alignment)
    block.shared.begin_async_write(covered)

    def land():
        if box.window is not None:
            box.data[box.place] = box.window
        block.shared.chunks[chunks] = box.data.reshape(-1, CHUNK)
        block.shared.end_async_write(covered)
        barrier.update(expected_bytes=-box.data.size)

    block.launch.in_flight.append(land)


@decodes(
    r"cp\.async\.bulk(\.tensor\.\dd)?\.shared::(cta|cluster)\.global(?:\.tile)?\.mbarrier::complete_tx::bytes"
    rf"(\.multicast::cluster)?(\.cta_group::2)?{_HINT}"
)
def _load(site, tiled, scope, multicast, paired):
    """A `paired` copy may signal the other block of its destination's pair."""
    destination, find_box = site.pointer(site.operands[0]), _global_side(site, site.operands[1], stores=False)
    barrier, *rest = site.operands[2 if tiled else 3 :]
    barrier, ranks = site.pointer(barrier), site.source(rest[0], "u16") if multicast else None

    def execute(warp, lanes):
        for lane in lanes.tolist():
            owner, offset = warp.block.resolve(destination.at(warp, lane), anywhere=scope == "cluster")
            signalled, barrier_offset = warp.block.resolve(barrier.at(warp, lane), anywhere=scope == "cluster")
            if signalled is not owner and not (paired and signalled.rank == owner.rank ^ 1):
                raise Fault("the mbarrier is not in the block that the copy goes to")
            box, mask = find_box(warp, lane), ranks.at(warp, lane) if multicast else 1 << owner.rank
            for block in [owner.cluster.block(rank) for rank in range(mask.bit_length()) if mask >> rank & 1]:
                home = block.cluster.block(block.rank & ~1 | signalled.rank & 1) if paired else block
                _start_load(block, offset, box, find_mbarrier(home, home.base + barrier_offset))

    return execute


def _write(box, adds):
    if box.window is not None and adds:
        box.window.view(np.float32)[...] += box.data[box.place].view(np.float32)
    elif box.window is not None:
        box.window[...] = box.data[box.place]


@decodes(rf"cp\.async\.bulk(?:\.tensor\.\dd)?\.global\.shared::cta(?:\.tile)?\.bulk_group{_HINT}")
@decodes(rf"cp\.reduce\.async\.bulk\.global\.shared::cta\.bulk_group{_HINT}\.add\.f32")
def _store(site):
    source, find_box = site.pointer(site.operands[1]), _global_side(site, site.operands[0], stores=True)

    def execute(warp, lanes):
        shared = warp.block.shared
        for lane in lanes.tolist():
            box, (_, offset) = find_box(warp, lane), warp.block.resolve(source.at(warp, lane))
            chunks, covered = _shared_side(offset, box.data.size, box.swizzle_bytes, box.alignment)
            end_read = shared.begin_async_read(covered, f"the store of PTX line {site.instruction.line}")
            box.data.reshape(-1, CHUNK)[...] = shared.chunks[chunks]
            write = functools.partial(_write, box, "add" in site.parts)
            warp.block.launch.unwritten[write] = None
            warp.bulk_groups[lane][-1].append((end_read, write))

    return execute


@decodes(r"cp\.async\.bulk\.commit_group")
def _commit(site):
    def execute(warp, lanes):
        for lane in warp.bulk_groups.keys() & lanes.tolist():
            warp.bulk_groups[lane].append([])

    return execute


@decodes(r"cp\.async\.bulk\.wait_group(\.read)?")
def _wait(site, only_reads):
    def execute(warp, lanes):
        for lane in warp.bulk_groups.keys() & lanes.tolist():
            finished = warp.bulk_groups[lane][: -1 - site.operands[0]]
            for end_read, write in (store for group in finished for store in group):
                end_read()
                if not only_reads:
                    del warp.block.launch.unwritten[write]
                    write()
            if not only_reads:
                del warp.bulk_groups[lane][: len(finished)]

    return execute
