"""Loads, stores and atomics that threads make themselves."""

import numpy as np

from .decode import Wait, decodes, vector
from .errors import Fault
from .registers import LANES, TYPES
from .shared import GENERIC_WINDOW, START

_HINTS = r"(?:\.(?:nc|ca|cg|cs|lu|cv|wb|wt|L1::\w+|L2::\w+))*"
_ORDER = r"(\.volatile|\.(?:relaxed|acquire|release|acq_rel))?(?:\.(?:cta|cluster|gpu|sys))?"
_SPACE = r"(?:\.(param|global|shared|shared::cta|shared::cluster))?"
_ITEMS = r"(?:\.v[248])?\.([bus]\d+|f32)"


def _locate(warp, space, addresses, size):
    """The memory that the lanes address, as rows of `size` bytes; each lane's row; and the Shared, if it is one."""
    listed = addresses.tolist()
    low, high = min(listed), max(listed) + size
    if np.bitwise_or.reduce(addresses) % size:
        raise Fault(f"address {next(a for a in listed if a % size):#x} is not a multiple of {size}")
    if space is None and low >> 32 == GENERIC_WINDOW >> 32:
        space = "shared::cluster"
    shared = None
    if space and space.startswith("shared"):
        block, offset = warp.block.resolve(low, anywhere=space == "shared::cluster")
        shared, start, memory = block.shared, low - offset, block.shared.bytes
        if offset < START or high - start > shared.size:
            raise Fault(f"shared addresses {offset:#x} to {high - start:#x} are outside {START:#x} to {shared.size:#x}")
    else:
        start, memory = warp.block.find_global(low)
        if high - start > memory.size:
            raise Fault(f"byte {high - start - 1} is outside the allocation of {memory.size} at {start:#x}")
    return memory[: memory.size // size * size].reshape(-1, size), (addresses - start) // size, shared


def _load(warp, space, addresses, size):
    memory, rows, shared = _locate(warp, space, addresses, size)
    if shared:
        shared.check_read(rows * size)
    return memory[rows]


def _store(warp, space, addresses, data):
    size = data.shape[1]
    memory, rows, shared = _locate(warp, space, addresses, size)
    if shared:
        shared.note_write(warp, rows[(memory[rows] != data).any(axis=1)] * size)
    memory[rows] = data
    warp.last_poll = None


@decodes(rf"ld{_ORDER}{_SPACE}{_HINTS}{_ITEMS}")
def _load_items(site, ordered, space, kind):
    targets = [site.target(operand, kind) for operand in vector(site.operands[0])]
    pointer, dtype = site.pointer(site.operands[1]), TYPES[kind]
    size = dtype.itemsize * len(targets)

    def load_parameter(warp, lanes):
        values = warp.block.launch.read(pointer.at(warp, 0), size).view(dtype)
        for target, value in zip(targets, values, strict=True):
            target.put(warp, lanes, value)

    def load(warp, lanes):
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

    return load_parameter if space == "param" and isinstance(site.operands[1].base, str) else load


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
