"""Bulk copies, with and without a tensor map. The scheduler lands loads; stores land when they are waited for."""

import functools

import numpy as np

from . import tensor_map
from .decode import instruction
from .errors import Unsupported, require
from .shared import CHUNK, RANK_SHIFT, chunk_set, swizzled

_COPY, _HINT = r"cp\.async\.bulk(?:\.tensor\.\dd)?", r"(?:\.L2::cache_hint)?"


@functools.lru_cache(maxsize=4096)
def _chunks(offset, nbytes, swizzle_bytes):
    chunks = swizzled(np.arange(offset, offset + nbytes, CHUNK), swizzle_bytes)
    return chunks, chunk_set(chunks.tolist())


class _Copy:
    """Between `near`, in shared memory, and `far`. Of the `box`, which fills `chunks`, only `part` is at `window`."""

    def __init__(self, warp, lane, near, far, size):
        self.shared, near, start = warp.block.shared, warp.at(near, lane), warp.at(far, lane)
        if far.corner:
            require(start % 64 == 0 and near % 128 == 0, "a tensor map must be aligned to 64 bytes, and a box to 128")
            tiles = tensor_map.decode(warp.block.launch.parameter_at.get(start, b""))
            self.corner = warp.files[far.corner.file][far.corner.row, lane].tolist()
            fills = tiles.swizzle_bytes in (0, tiles.box[0] * tiles.strides[0])
            require(fills, "a row of the box is narrower than its swizzle", Unsupported)
        else:
            nbytes, self.corner = warp.at(size, lane), [0]
            require((start | near | nbytes) % 16 == 0, "the addresses and the size must be multiples of 16")
            tiles = tensor_map.TensorMap(start, (nbytes,), (1,), (nbytes,), 0)
        warp.block.global_memory().find(tiles.address)
        self.box, self.part, self.window = tiles.window(warp.block.launch.memory, self.corner)
        self.shared.view(near, self.box.nbytes)  # checks the bounds
        self.chunks, self.covered = _chunks(near - self.shared.base, self.box.nbytes, tiles.swizzle_bytes)

    def load(self, barrier):
        self.part[...] = self.window
        self.shared.chunks[self.chunks] = self.box.view("u1").reshape(-1, CHUNK)
        self.shared.incoming &= ~self.covered
        barrier.update(0, -self.box.nbytes)

    def store(self, adds):
        self.window[...] = (self.window.view("f4") + self.part.view("f4")).view("u1") if adds else self.part


@instruction(
    rf"{_COPY}\.shared::(?:cta|(cluster))\.global(?:\.tile)?\.mbarrier::complete_tx::bytes(\.cta_group::2)?{_HINT}"
)
def _load(warp, anywhere, paired, near, far, *rest):
    """A `paired` copy may signal the other block of its pair."""
    shared, barrier = warp.block.shared, rest[0 if far.corner else 1]
    for lane in warp.each:
        copy, signalled = _Copy(warp, lane, near, far, rest[0]), warp.at(barrier, lane)
        require((signalled ^ shared.base) >> RANK_SHIFT <= bool(paired), "the mbarrier is in another block")
        shared.check(copy.covered, "overwritten")
        shared.incoming, shared.unfenced = shared.incoming | copy.covered, shared.unfenced & ~copy.covered
        warp.block.launch.in_flight.append(functools.partial(copy.load, warp.block.mbarrier(signalled, anywhere)))


@instruction(rf"{_COPY}\.global\.shared::cta(?:\.tile)?\.bulk_group{_HINT}()")
@instruction(rf"cp\.reduce\.async\.bulk\.global\.shared::cta\.bulk_group{_HINT}\.(add)\.f32")
def _store(warp, adds, far, near, size=None, _hint=None):
    for lane in warp.each:
        copy = _Copy(warp, lane, near, far, size)
        require(min(copy.corner) >= 0, "a store's coordinates must not be negative")
        end_read = copy.shared.begin_async_read(copy.covered, f"the store of PTX line {warp.step.line}")
        copy.box.view("u1").reshape(-1, CHUNK)[...] = copy.shared.chunks[copy.chunks]
        warp.block.launch.unwritten[copy] = adds
        warp.bulk_groups[lane][-1].append((end_read, copy))


@instruction(r"cp\.async\.bulk\.commit_group")
def _commit(warp):
    for lane in warp.bulk_groups.keys() & warp.each:
        warp.bulk_groups[lane].append([])


@instruction(r"cp\.async\.bulk\.wait_group(\.read)?")
def _wait(warp, only_reads, count):
    for lane in warp.bulk_groups.keys() & warp.each:
        finished = warp.bulk_groups[lane][: -1 - warp.uniform(count)]
        for end_read, copy in (store for group in finished for store in group):
            end_read()
            if not only_reads:
                copy.store(warp.block.launch.unwritten.pop(copy))
        if not only_reads:
            del warp.bulk_groups[lane][: len(finished)]
