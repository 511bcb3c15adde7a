"""Loads, stores and atomics that threads make themselves."""

import math

import numpy as np

from .decode import Wait, decodes, vector
from .errors import Fault
from .registers import LANES, TYPES
from .shared import CHUNK, GENERIC_WINDOW, START, chunk_set

_HINTS = r"(?:\.(?:nc|ca|cg|cs|lu|cv|wb|wt|L1::\w+|L2::\w+))*"
_ORDER = r"(\.volatile|\.(?:relaxed|acquire|release|acq_rel))?(?:\.(?:cta|cluster|gpu|sys))?"
_SPACE = r"(?:\.(param|global|shared|shared::cta|shared::cluster))?"
_ITEMS = r"(?:\.v[248])?\.([bus]\d+|f32)"


def _region(warp, space, low, high):
    """The start and the bytes of the memory that holds these addresses, and its Shared if it is one."""
    if space is None and low >> 32 == GENERIC_WINDOW >> 32:
        space = "shared::cluster"
    if space and space.startswith("shared"):
        block, offset = warp.block.resolve(low, anywhere=space == "shared::cluster")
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


@decodes(rf"ld{_ORDER}{_SPACE}{_HINTS}{_ITEMS}")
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


@decodes(rf"st{_ORDER}{_SPACE}{_HINTS}{_ITEMS}")
def _store_items(site, _ordered, space, kind):
    pointer, sources = site.pointer(site.operands[0]), [site.source(item, kind) for item in vector(site.operands[1])]

    def execute(warp, lanes):
        data = np.array([source.get(warp) for source in sources]).T[lanes]
        _store(warp, space, pointer.get(warp, lanes), np.ascontiguousarray(data).view(np.uint8))

    return execute


_ATOMICS = {
    "add": np.add, "min": np.minimum, "max": np.maximum, "exch": lambda old, new: new,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
}  # fmt: skip


@decodes(rf"(atom|red){_ORDER}{_SPACE}{_ORDER}\.({'|'.join(_ATOMICS)}){_HINTS}{_ITEMS}", signals=True)
def _atomic(site, name, _order, space, _late_order, operation, kind):
    results, address, values = site.operands[:3] if name == "atom" else ((), *site.operands[:2])
    targets, sources = [site.target(r, kind) for r in vector(results)], [site.source(v, kind) for v in vector(values)]
    pointer, dtype = site.pointer(address), TYPES[kind]

    def execute(warp, lanes):
        distinct = len(set(pointer.get(warp, lanes).tolist())) == len(lanes)
        for together in [lanes] if distinct else lanes[:, None]:
            addresses = pointer.get(warp, together)
            old = _load(warp, space, addresses, dtype.itemsize * len(sources)).view(dtype)
            new = _ATOMICS[operation](old, np.stack([source.get(warp)[together] for source in sources], axis=1))
            _store(warp, space, addresses, new.view(np.uint8))
            for target, column in zip(targets, old.T, strict=False):
                target.put(warp, together, column)

    return execute


def _transposed(matrices):
    return np.ascontiguousarray(matrices.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1))


_MATRIX = r"matrix\.sync\.aligned(?:\.m8n8|\.x[124]|\.trans)+(?:\.(shared)(?:::cta)?)?\.b16"


@decodes(f"ld{_MATRIX}", converged=True)
def _load_matrices(site, space):
    targets, pointer = [site.target(r, "b32") for r in vector(site.operands[0])], site.pointer(site.operands[1])

    def execute(warp, lanes):
        rows = _load(warp, space, pointer.get(warp, LANES[: 8 * len(targets)]), 16)
        rows = _transposed(rows) if "trans" in site.parts else rows
        for target, values in zip(targets, rows.view(np.uint32).reshape(-1, 32), strict=True):
            target.put(warp, lanes, values[lanes])

    return execute


@decodes(f"st{_MATRIX}", converged=True)
def _store_matrices(site, space):
    pointer, sources = site.pointer(site.operands[0]), [site.source(r, "b32") for r in vector(site.operands[1])]

    def execute(warp, lanes):
        rows = np.array([source.get(warp) for source in sources])
        rows = _transposed(rows) if "trans" in site.parts else rows
        _store(warp, space, pointer.get(warp, LANES[: 8 * len(sources)]), rows.view(np.uint8).reshape(-1, 16))

    return execute
