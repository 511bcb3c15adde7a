"""Blackwell's tensor cores. A product is computed when it is issued, and holds its operands until its commit lands."""

import functools
from typing import NamedTuple

import numpy as np

from .barriers import find_mbarrier
from .decode import decodes, vector
from .errors import Fault, Unsupported
from .matrices import DEPTH_BYTES, Descriptor, Operand, from_bytes
from .tensor_memory import LANES, QUARTERS, Access, State, clock

_GROUP = r"cta_group::([12])"
_FORMATS = {("f16", 0): "f16", ("f16", 1): "bf16", ("f8f6f4", 0): "e4m3"}
_SWIZZLES = {0: 0, 2: 128, 4: 64, 6: 32}


def _blocks(warp, group):
    """The blocks whose tensor cores work together, the leader first."""
    block = warp.block
    return [block] if group == "1" else [block.cluster.block(block.rank & ~1 | rank) for rank in (0, 1)]


def _columns(address, count, lane=0):
    if address >> 16 != lane:
        raise Fault(f"the address in tensor memory has lane {address >> 16}, and must have lane {lane}")
    return range(address & 0xFFFF, (address & 0xFFFF) + count)


def _with_peer(group, action):
    """In a pair, a warp of each block executes the instruction."""
    if group == "1":
        return action

    def arrive(warp, lanes):
        _blocks(warp, group)[0].pair.arrive(warp, 2)

    return arrive, lambda warp, lanes: warp.block.cluster.blocks[warp.block.rank & ~1].pair.wait(warp), action


@decodes(rf"tcgen05\.alloc\.{_GROUP}\.sync\.aligned(?:\.shared::cta)?\.b32", converged=True, signals=True)
def _allocate(site, group):
    slot, count = site.pointer(site.operands[0]), site.source(site.operands[1], "u32")

    def execute(warp, lanes):
        block, offset = warp.block.resolve(slot.uniform(warp, lanes))
        block.shared.bytes[offset : offset + 4].view(np.uint32)[0] = block.tensor_memory.allocate(count.at(warp, 0))

    return _with_peer(group, execute)


@decodes(rf"tcgen05\.relinquish_alloc_permit\.{_GROUP}\.sync\.aligned", converged=True)
def _relinquish(site, group):
    return lambda warp, lanes: setattr(warp.block.tensor_memory, "may_allocate", False)


@decodes(rf"tcgen05\.dealloc\.{_GROUP}\.sync\.aligned\.b32", converged=True, signals=True)
def _free(site, group):
    address, count = (site.source(value, "u32") for value in site.operands)

    def execute(warp, lanes):
        columns = _columns(address.uniform(warp, lanes), count.at(warp, 0))
        warp.block.tensor_memory.free(Access(warp, "dealloc", columns, site.instruction.line))

    return _with_peer(group, execute)


@decodes(r"tcgen05\.(ld|st)\.sync\.aligned\.32x32b\.x(\d+)\.b32", converged=True)
def _move(site, kind, count):
    registers, address = site.operands if kind == "ld" else site.operands[::-1]
    slots = [(site.target if kind == "ld" else site.source)(register, "b32") for register in vector(registers)]
    pointer, rows = site.pointer(address), np.array([slot.row for slot in slots])

    def execute(warp, lanes):
        quarter, file = warp.index % 4, warp.views[slots[0].view]
        columns = _columns(pointer.uniform(warp, lanes), int(count), lane=32 * quarter)
        warp.accesses.append(Access(warp, kind, columns, site.instruction.line))
        cells = warp.block.tensor_memory.use(warp.accesses[-1], [quarter])[:, 32 * quarter : 32 * quarter + 32]
        if kind == "ld":
            file[rows] = cells
        else:
            cells[...] = file[rows]

    return execute


def _promote(warp, kinds, old, new):
    for access in warp.accesses:
        if access.kind in kinds and access.state is old:
            access.state = new


@decodes(r"tcgen05\.wait::(ld|st)\.sync\.aligned", converged=True)
def _wait(site, kind):
    return lambda warp, lanes: _promote(warp, [kind], State.STARTED, State.COMPLETE)


@decodes(r"tcgen05\.fence::before_thread_sync")
def _fence_before(site):
    return lambda warp, lanes: _promote(warp, ["ld", "st"], State.COMPLETE, State.FENCED)


@decodes(r"tcgen05\.fence::after_thread_sync")
def _fence_after(site):
    return lambda warp, lanes: setattr(warp, "fenced_at", next(clock))


class _Form(NamedTuple):
    format: str
    columns: int
    transposed_a: bool
    transposed_b: bool


@functools.cache
def _form(bits, kind, blocks):
    """Decodes an instruction descriptor."""
    code, columns = bits >> 7 & 7, (bits >> 17 & 63) * 8
    fixed = 1 << 4 | code << 7 | code << 10 | LANES * blocks >> 4 << 24  # dense, float32 sums, 128 rows a block
    if bits & ~(0xFF << 15) != fixed or (kind, code) not in _FORMATS:
        raise Unsupported(f"the instruction descriptor {bits:#x}")
    if not 0 < columns <= 256 or columns % (16 * blocks):
        raise Fault(f"a product cannot have {columns} columns")
    return _Form(_FORMATS[kind, code], columns, bool(bits >> 15 & 1), bool(bits >> 16 & 1))


@functools.lru_cache(maxsize=4096)
def operand(bits, format, rows, transposed):
    if bits >> 46 & 0x7FFF != 1 or bits >> 61 not in _SWIZZLES:
        raise Unsupported(f"the matrix descriptor {bits:#x}")
    return Operand([Descriptor.unpack(bits, _SWIZZLES[bits >> 61])], format, rows, transposed)


@decodes(rf"tcgen05\.mma\.{_GROUP}\.kind::(f16|f8f6f4)(?:\.collector::a::discard)?")
def _multiply(site, group, kind):
    d, a, b, shape, *masks, adds = site.operands
    masks = [site.source(word, "u32") for mask in masks for word in mask]
    in_tensor_memory, line = hasattr(a, "base"), site.instruction.line
    d, a = site.pointer(d), site.pointer(a) if in_tensor_memory else site.source(a, "b64")
    b, shape, adds = site.source(b, "b64"), site.source(shape, "u32"), site.source(adds, "pred")

    def from_shared(warp, block, *described):
        matrix = operand(*described)
        warp.uncommitted.append(block.shared.begin_async_read(matrix.covered, f"the product of PTX line {line}"))
        return matrix.read(block.shared)

    def from_tensor_memory(warp, block, role, address, count):
        access = Access(warp, role, _columns(address, count), line)
        warp.uncommitted.append(access.release)
        return block.tensor_memory.use(access, QUARTERS)

    def execute(warp, lanes):
        blocks, lane = _blocks(warp, group), _issuer(warp, lanes)
        if any(mask.at(warp, lane) for mask in masks):
            raise Unsupported("lanes of the output are disabled")
        form = _form(shape.at(warp, lane), kind, len(blocks))
        half = b.at(warp, lane), form.format, form.columns // len(blocks), form.transposed_b
        right = np.concatenate([from_shared(warp, block, *half) for block in blocks])
        for block in blocks:
            if in_tensor_memory:
                words = from_tensor_memory(warp, block, "operand", a.at(warp, lane), DEPTH_BYTES // 4)
                left = from_bytes(form.format, np.ascontiguousarray(words.T))
            else:
                left = from_shared(warp, block, a.at(warp, lane), form.format, LANES, form.transposed_a)
            sums = from_tensor_memory(warp, block, "accumulator", d.at(warp, lane), form.columns).view(np.float32)
            sums[...] = right @ left.T + sums if adds.at(warp, lane) else right @ left.T

    return execute


def _issuer(warp, lanes):
    """A commit covers only its own thread's products."""
    if len(lanes) != 1 or warp.issuer not in (None, lanes[0]):
        raise Fault("products and their commits must all come from one lane")
    warp.issuer = int(lanes[0])
    return warp.issuer


@decodes(
    rf"tcgen05\.commit\.{_GROUP}\.mbarrier::arrive::one(?:\.shared::cluster|\.multicast::cluster)*\.b64", signals=True
)
def _commit(site, group):
    pointer, *mask = site.pointer(site.operands[0]), *(site.source(mask, "u16") for mask in site.operands[1:])

    def execute(warp, lanes):
        lane, cluster = _issuer(warp, lanes), warp.block.cluster
        owner, offset = warp.block.resolve(pointer.at(warp, lane), anywhere=True)
        ranks = mask[0].at(warp, lane) if mask else 1 << owner.rank
        targets = [rank for rank in range(ranks.bit_length()) if ranks >> rank & 1]

        def arrive():
            for block in map(cluster.block, targets):
                find_mbarrier(block, block.base + offset).update(arrivals=1)

        def land_oldest():
            for complete in warp.commits.popleft():
                complete()

        warp.commits.append([*warp.uncommitted, arrive])
        warp.uncommitted = []
        warp.block.launch.in_flight.append(land_oldest)

    return execute
