"""Loads, stores and atomics that threads make themselves."""

import math

import numpy as np

from .decode import Wait, decodes, vector
from .errors import Fault
from .registers import TYPES
from .shared import CHUNK, START, chunk_set

_ORDER = r"(\.volatile|\.(?:relaxed|acquire|release)\.gpu)?"
_SPACE = r"\.(param|global|shared)"
_ITEMS = r"(?:\.v[248])?\.([bus]\d+|f32)"


def _region(warp, space, low, high):
    """The start and the bytes of the memory that holds these addresses, and its Shared if it is one."""
    if space == "shared":
        block, offset = warp.block.resolve(low)
        shared, end = block.shared, offset + high - low
        if offset < START or end > shared.size:
            raise Fault(f"shared addresses {offset:#x} to {end:#x} are outside {START:#x} to {shared.size:#x}")
        return low - offset, shared.bytes, shared
    start, memory = warp.block.find_global(low)
    if high - start > memory.size:
        raise Fault(f"byte {high - start - 1} is outside the allocation of {memory.size} at {start:#x}")
    return start, memory, None


def _locate(warp, space, addresses, size):
    """The memory that the lanes address, as rows of `size` bytes; each lane's row; and its Shared."""
    listed = addresses.tolist()
    if math.gcd(size, *listed) != size:
        raise Fault(f"address {next(a for a in listed if a % size):#x} is not a multiple of {size}")
    start, memory, shared = _region(warp, space, min(listed), max(listed) + size)
    return memory[: memory.size // size * size].reshape(-1, size), (addresses - start) // size, shared


def _load(warp, space, addresses, size):
    memory, rows, shared = _locate(warp, space, addresses, size)
    if shared:
        shared.check_read(chunk_set(rows * size // CHUNK))
    return memory[rows]


def _store(warp, space, addresses, data):
    size = data.shape[1]
    memory, rows, shared = _locate(warp, space, addresses, size)
    if shared:
        shared.note_write(warp, chunk_set(rows[(memory[rows] != data).any(axis=1)] * size // CHUNK))
    memory[rows] = data
    warp.last_poll = None


@decodes(rf"ld{_ORDER}{_SPACE}{_ITEMS}")
def _load_items(site, ordered, space, kind):
    targets = [site.target(operand, kind) for operand in vector(site.operands[0])]
    pointer, dtype = site.pointer(site.operands[1]), TYPES[kind]
    size = dtype.itemsize * len(targets)

    def load_once(warp, lanes, address):
        """Most loads have one address for all lanes, and this is several times faster."""
        start, memory, shared = _region(warp, space, address, address + size)
        if shared:
            shared.check_read(1 << (address - start) // CHUNK)
        for target, value in zip(targets, np.ndarray(len(targets), dtype, memory, address - start), strict=True):
            target.put(warp, lanes, value)

    def load(warp, lanes):
        if not ordered and pointer.base.is_uniform(warp) and (address := pointer.at(warp, 0)) % size == 0:
            return load_once(warp, lanes, address)
        addresses = pointer.get(warp, lanes)
        data = _load(warp, space, addresses, size)
        if ordered and warp.is_spinning((addresses.tobytes(), data.tobytes())):
            return Wait(
                lambda: not np.array_equal(_load(warp, space, addresses, size), data),
                lambda: f"a change of the {data.view(dtype)[0, 0]} at {addresses[0]:#x}",
                on_other_blocks=True,
            )
        for target, values in zip(targets, data.view(dtype).T, strict=True):
            target.put(warp, lanes, values)

    return load


@decodes(r"ld\.relaxed\.gpu\.global\.L1::no_allocate\.b32")
def _racing_load(site):
    """It may come before griddepcontrol.wait. Every other block then finds what the launch before has yet to write."""
    target, pointer = site.target(*vector(site.operands[0]), "b32"), site.pointer(site.operands[1])

    def load(warp, lanes):
        memory, addresses = warp.block.launch.memory, pointer.get(warp, lanes).tolist()
        words = np.array([memory.view(address, 4).view(np.uint32)[0] for address in addresses])
        is_stale = warp.block.overlaps_predecessor and warp.block.index[0] % 2
        target.put(warp, lanes, words * 7 // 8 + 5 if is_stale else words)

    return load


@decodes(rf"st{_ORDER}{_SPACE}{_ITEMS}")
def _store_items(site, _ordered, space, kind):
    pointer, sources = site.pointer(site.operands[0]), [site.source(item, kind) for item in vector(site.operands[1])]

    def execute(warp, lanes):
        data = np.array([source.get(warp) for source in sources]).T[lanes]
        _store(warp, space, pointer.get(warp, lanes), np.ascontiguousarray(data).view(np.uint8))

    return execute


@decodes(rf"(atom|red){_ORDER}{_SPACE}\.add\.(s32)", signals=True)
def _atomic_add(site, name, _ordered, space, kind):
    result, address, value = site.operands if name == "atom" else ("_", *site.operands)
    target, pointer, source = site.target(result, kind), site.pointer(address), site.source(value, kind)

    def execute(warp, lanes):
        for lane in lanes[:, None]:
            old = _load(warp, space, pointer.get(warp, lane), 4).view(TYPES[kind])
            _store(warp, space, pointer.get(warp, lane), (old + source.get(warp)[lane]).view(np.uint8))
            target.put(warp, lane, old[0])

    return execute


@decodes(r"stmatrix\.sync\.aligned\.m8n8\.x4\.shared\.b16", converged=True)
def _store_matrices(site):
    pointer, sources = site.pointer(site.operands[0]), [site.source(r, "b32") for r in site.operands[1]]

    def execute(warp, lanes):
        rows = np.array([source.get(warp) for source in sources])
        _store(warp, "shared", pointer.get(warp, lanes), rows.view(np.uint8).reshape(32, 16))

    return execute
