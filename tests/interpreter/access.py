"""Loads, stores and atomics that threads make themselves."""

import math
from itertools import compress

import numpy as np

from .arithmetic import TYPES
from .decode import instruction
from .errors import require
from .shared import CHUNK, chunk_set
from .warp import Wait

_WHERE = r"(\.volatile|\.(?:relaxed|acquire|release)\.gpu)?\.(global|shared)"
_ITEMS = r"(?:\.v[248])?\.([bus]\d+|f32)"


def _addresses(warp, address):
    return [base + address.offset for base in warp[address].tolist()]


def _locate(warp, space, addresses, size):
    """The memory that the lanes address, as rows of `size` bytes, and each lane's row."""
    require(math.gcd(size, *addresses) == size, f"an address is not a multiple of {size}")
    low, memory = min(addresses), warp.block.shared if space == "shared" else warp.block.global_memory()
    return memory.view(low, max(addresses) + size - low).reshape(-1, size), [(at - low) // size for at in addresses]


def _load(warp, space, addresses, size):
    (memory, rows), shared = _locate(warp, space, addresses, size), warp.block.shared
    if space == "shared" and shared.incoming:
        shared.check(chunk_set((at - shared.base) // CHUNK for at in addresses), "read")
    return memory.take(rows, axis=0)


def _store(warp, space, addresses, data):
    (memory, rows), shared = _locate(warp, space, addresses, data.shape[1]), warp.block.shared
    if space == "shared":
        changed = chunk_set((at - shared.base) // CHUNK for at in compress(addresses, (memory[rows] != data).any(1)))
        shared.check(changed, "overwritten")
        shared.unfenced, warp.unpublished = shared.unfenced | changed, warp.unpublished | changed
    memory[rows], warp.last_poll = data, None


@instruction(rf"ld{_WHERE}{_ITEMS}")
def _load_items(warp, ordered, space, kind, target, address):
    size, addresses = int(kind[1:]) // 8 * len(target.names), _addresses(warp, address)
    addresses = addresses if len(set(addresses)) > 1 else addresses[:1]  # most loads have one for all lanes
    data = _load(warp, space, addresses, size)
    warp[target] = items = data.view(TYPES["b32" if kind == "f32" else kind]).T
    if ordered and warp.repeats(addresses, data.tobytes()):
        reason = f"a change of the {items[0, 0]} at {addresses[0]:#x}"
        yield Wait(lambda: (_load(warp, space, addresses, size) != data).any(), reason)


@instruction(r"ld\.relaxed\.gpu\.global\.L1::no_allocate\.b32")
def _racing_load(warp, target, address):
    """It may come before griddepcontrol.wait. Every other block then finds what the launch before has yet to write."""
    words = np.concatenate([warp.block.launch.memory.view(at, 4) for at in _addresses(warp, address)]).view("u4")
    warp[target] = words * 7 // 8 + 5 if warp.block.overlaps_predecessor and warp.block.index % 2 else words


@instruction(rf"st{_WHERE}{_ITEMS}")
def _store_items(warp, _ordered, space, kind, address, source):
    items = warp[source].T.astype(f"u{int(kind[1:]) // 8}", order="C").reshape(len(warp.each), -1)
    _store(warp, space, _addresses(warp, address), items.view("u1"))


@instruction(rf"(?:atom|red){_WHERE}\.add\.s32")
def _atomic_add(warp, _ordered, space, *operands):
    *targets, address, value = operands
    found = []
    for at, addend in zip(_addresses(warp, address), warp[value].astype("i4"), strict=True):
        found.append(_load(warp, space, [at], 4).view("i4"))
        _store(warp, space, [at], (found[-1] + addend).view("u1"))
    for target in targets:
        warp[target] = np.ravel(found)
    yield


@instruction(r"stmatrix\.sync\.aligned\.m8n8\.x4\.shared\.b16")
def _store_matrices(warp, address, source):
    _store(warp, "shared", _addresses(warp, address), warp[source].view("u1").reshape(32, 16))


@instruction(r"red\.relaxed\.gpu\.global\.add\.f32")
def _reduce_floats(warp, address, value):
    memory, rows = _locate(warp, "global", _addresses(warp, address), 4)
    np.add.at(memory.view("f4")[:, 0], rows, warp[value].view("f4"))
