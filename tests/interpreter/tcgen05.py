"""Blackwell's tensor cores. A product is computed when it is issued, and holds its operands until its commit lands."""

import functools

import numpy as np

from .arithmetic import TYPES
from .decode import instruction
from .errors import Unsupported, require
from .matrices import DEPTH_BYTES, Matrix, multiply
from .shared import RANK_SHIFT
from .tensor_memory import COMPLETE, FENCED, LANES, STARTED, Access, clock

_GROUP = r"cta_group::([12])"
_FORMATS = {("f16", 0): "f16", ("f16", 1): "bf16", ("f8f6f4", 0): "e4m3"}


def _blocks(warp, group):
    """The blocks whose tensor cores work together, the leader first."""
    return [warp.block] if group == "1" else [warp.block.peer(warp.block.rank & ~1 | rank) for rank in (0, 1)]


@instruction(rf"tcgen05\.alloc\.{_GROUP}\.sync\.aligned(?:\.shared::cta)?\.b32")
def _allocate(warp, group, slot, count):
    yield _blocks(warp, group)[0].pair.arrive(int(group))
    warp.block.shared.view(warp.uniform(slot), 4).view("i4")[0] = warp.block.tensor_memory.allocate(warp.uniform(count))
    yield


@instruction(rf"tcgen05\.relinquish_alloc_permit\.{_GROUP}\.sync\.aligned")
def _relinquish(warp, group):
    warp.block.tensor_memory.may_allocate = False


@instruction(rf"tcgen05\.dealloc\.{_GROUP}\.sync\.aligned\.b32")
def _free(warp, group, address, count):
    yield _blocks(warp, group)[0].pair.arrive(int(group))
    memory = warp.block.tensor_memory
    freed = memory.use(Access(warp, "dealloc", warp.uniform(address), warp.uniform(count)))
    require(len(freed) == memory.allocated, f"{len(freed)} of {memory.allocated} columns of tensor memory are freed")
    memory.allocated = 0


@instruction(r"tcgen05\.(ld|st)\.sync\.aligned\.32x32b\.x\d+\.b32")
def _move(warp, kind, *operands):
    registers, address = operands if kind == "ld" else operands[::-1]
    warp.accesses.append(Access(warp, kind, warp.uniform(address), len(registers.names), lane := warp.index % 4 * 32))
    cells = warp.block.tensor_memory.use(warp.accesses[-1], [lane // 32])[:, lane : lane + 32]
    if kind == "ld":
        warp[registers] = cells
    else:
        cells[...] = warp[registers]


@instruction(r"tcgen05\.wait::(ld|st)\.sync\.aligned")
def _wait(warp, kind):
    for access in warp.accesses:
        if access.state is STARTED and access.kind == kind:
            access.state = COMPLETE


@instruction(r"tcgen05\.fence::before_thread_sync")
def _fence_before(warp):
    for access in warp.accesses:
        if access.state is COMPLETE:
            access.state = FENCED


@instruction(r"tcgen05\.fence::after_thread_sync")
def _fence_after(warp):
    warp.fenced_at = next(clock)


@functools.lru_cache(maxsize=4096)
def operand(bits, kind, rows, transposed):
    require(bits >> 46 & 7 == 1, f"the matrix descriptor {bits:#x} is not Blackwell's", Unsupported)
    return Matrix([bits], kind, rows, transposed)


def _issuer(warp):
    """A commit covers only its own thread's products."""
    require(len(warp.each) == 1 and warp.issuer in (None, *warp.each), "products and commits must come from one lane")
    (warp.issuer,) = warp.each
    return warp.issuer


@instruction(rf"tcgen05\.mma\.{_GROUP}\.kind::(f16|f8f6f4)(?:\.collector::a::discard)?")
def _multiply(warp, group, family, d, a, b, shape, *rest):
    def from_shared(block, *described):
        matrix = operand(*described)
        warp.uncommitted.append(block.shared.begin_async_read(matrix.covered, f"the product of PTX line {line}"))
        return matrix.read(block.shared)

    def from_tensor_memory(block, role, address, count):
        access = Access(warp, role, warp.at(address, lane), count)
        warp.uncommitted.append(access.release)
        return block.tensor_memory.use(access)

    *masks, adds = rest
    blocks, lane, line = _blocks(warp, group), _issuer(warp), warp.step.line
    require(not any(warp[mask].any() for mask in masks), "lanes of the output are disabled", Unsupported)
    bits = warp.at(shape, lane)
    code, columns, transposed_a, transposed_b = bits >> 7 & 7, (bits >> 17 & 63) * 8, bits >> 15 & 1, bits >> 16 & 1
    fixed = 1 << 4 | code << 7 | code << 10 | LANES * len(blocks) >> 4 << 24  # dense, float32 sums, 128 rows a block
    kind = _FORMATS.get((family, code))
    require(kind and bits & ~(0xFF << 15) == fixed, f"the instruction descriptor {bits:#x}", Unsupported)
    require(0 < columns <= 256 and columns % (16 * len(blocks)) == 0, f"a product cannot have {columns} columns")
    share = warp.at(b, lane), kind, columns // len(blocks), transposed_b
    right = np.concatenate([from_shared(block, *share) for block in blocks])
    for block in blocks:
        if a.file == "i4":  # an address in tensor memory, as a descriptor has 8 bytes
            left = from_tensor_memory(block, "operand", a, DEPTH_BYTES // 4).T.copy().view(TYPES[kind]).astype("f4")
        else:
            left = from_shared(block, warp.at(a, lane), kind, LANES, transposed_a)
        sums = from_tensor_memory(block, "accumulator", d, columns).view("f4")
        sums[...] = multiply(right, left) + sums if warp.at(adds, lane) else multiply(right, left)


@instruction(rf"tcgen05\.commit\.{_GROUP}\.mbarrier::arrive::one(?:\.shared::cluster|\.multicast::cluster)*\.b64")
def _commit(warp, group, address, multicast=None):
    rank, offset = divmod(warp.at(address, _issuer(warp)), 1 << RANK_SHIFT)
    ranks = warp.uniform(multicast) if multicast else 1 << rank

    def arrive():
        for rank in filter(lambda rank: ranks >> rank & 1, range(16)):
            warp.block.mbarrier(rank << RANK_SHIFT | offset, anywhere=True).update(1, 0)

    def land_oldest():
        for complete in warp.commits.popleft():
            complete()

    warp.commits.append([*warp.uncommitted, arrive])
    warp.uncommitted = []
    warp.block.launch.in_flight.append(land_oldest)
    yield
