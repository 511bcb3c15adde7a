"""A small Blackwell attention kernel on the DSL's own primitives, which `ci/verify-blackwell` proves right.

A block takes 128 queries of head dim 64, in bf16. The weights are `2 ** (scale * score)`, with no maximum taken off.
"""

import cutlass
from cutlass import BFloat16, Float32, GridConstant, Int32, Int64, const_expr, cute
from cutlass.experimental import primitives as ptx
from cutlass.experimental.cuda.tensor_map import TensorMap, TensorMapSwizzle, create_tensor_map_tiled

TILE, DIM, THREADS = 128, 64, 192
ITEMS = TILE * DIM
SHARED_BYTES = 8 * ITEMS + 1024
SCORES, WEIGHTS, OUTPUT = 0, 128, 192  # columns of tensor memory
Q_FULL, KV_FULL, KV_FREE, S_FULL, P_FULL, O_FULL = range(6)
Map = GridConstant[TensorMap]


def raw(pointer):
    return cutlass.Pointer._from_raw_ptr(pointer.llvm_ptr, pointer.dtype)


def tmem(address):
    return cutlass.inttoptr(address, 6, Float32)


def load_row(address, into):
    for first in range(0, cute.size(into), 32):
        values = ptx.tcgen05_ld("32x32b", tmem(address + first), num=32)
        for i in range(32):
            into[first + i] = values[i]
    ptx.tcgen05_wait(ptx.Tcgen05Wait.LOAD)


def store_row(address, words):
    for first in range(0, cute.size(words), 32):
        ptx.tcgen05_st("32x32b", tmem(address + first), raw(words.iterator + first).load(count=32))
    ptx.tcgen05_wait(ptx.Tcgen05Wait.STORE)


def operand(pointer, offset):
    start = ptx.Tcgen05SmemDesc.build(raw(pointer), leading_byte_offset=16, stride_byte_offset=1024, layout=2)
    return start.advance_start_address(offset)


def multiply(result, a, b, columns, b_major, accumulate):
    types = {"c_dtype": Float32, "a_dtype": BFloat16, "b_dtype": BFloat16}
    shape = ptx.Tcgen05InstrDesc.build(**types, m_dim=TILE, n_dim=columns, b_major=b_major)
    ptx.tcgen05_mma(ptx.Tcgen05MMAKind.F16, ptx.CTAGroup.CTA_1, tmem(result), a, b, shape, accumulate)


def commit(barrier):
    ptx.tcgen05_commit(raw(barrier), group=ptx.CTAGroup.CTA_1)


def fetch(tile, source, row, barrier):
    ptx.cp_async_bulk_tensor_shared_cta_global(raw(tile), source.get_ptr(), [Int32(0), row], raw(barrier))


def fence_before():
    ptx.tcgen05_fence(ptx.Tcgen05Fence.BEFORE_THREAD_SYNC)


def fence_after():
    ptx.tcgen05_fence(ptx.Tcgen05Fence.AFTER_THREAD_SYNC)


@cute.jit
def trace(address: Int64, n: Int32, tiles: Int32, scale: Float32):
    maps = [
        create_tensor_map_tiled(address, BFloat16, [DIM, n], [address], [DIM, TILE], swizzle=TensorMapSwizzle.s128b)
        for _ in range(4)
    ]
    attend(*maps, tiles, scale).launch(grid=(n, 1, 1), block=(THREADS, 1, 1), smem=SHARED_BYTES)


@cute.kernel
def attend(q_map: Map, k_map: Map, v_map: Map, o_map: Map, tiles: Int32, scale: Float32):
    q = cute.arch.get_dyn_smem(BFloat16, alignment=1024)
    k, v, o = q + ITEMS, q + 2 * ITEMS, q + 3 * ITEMS
    barriers = cute.recast_ptr(q + 4 * ITEMS, dtype=Int64)
    slot = raw(cute.recast_ptr(barriers + 8, dtype=Int32))
    thread = cute.arch.thread_idx()[0]
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    row = cute.arch.block_idx()[0] * TILE
    if thread == 0:
        for b in cutlass.range_constexpr(6):
            cute.arch.mbarrier_init(barriers + b, TILE if const_expr(b == P_FULL) else 1)
    if warp == 5:
        ptx.tcgen05_alloc(slot, 256, group="cta_1")
        ptx.tcgen05_relinquish_alloc_permit(group="cta_1")
    cute.arch.mbarrier_init_fence()
    fence_before()
    cute.arch.sync_threads()
    fence_after()
    base = slot.load()

    if warp == 4:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barriers + Q_FULL, 2 * ITEMS)
            fetch(q, q_map, row, barriers + Q_FULL)
        for j in cutlass.range(tiles, unroll=1):
            cute.arch.mbarrier_wait(barriers + KV_FREE, (j & 1) ^ 1)
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(barriers + KV_FULL, 4 * ITEMS)
                fetch(k, k_map, j * TILE, barriers + KV_FULL)
                fetch(v, v_map, j * TILE, barriers + KV_FULL)
    elif warp == 5:
        cute.arch.mbarrier_wait(barriers + Q_FULL, 0)
        for j in cutlass.range(tiles, unroll=1):
            cute.arch.mbarrier_wait(barriers + KV_FULL, j & 1)
            fence_after()
            with cute.arch.elect_one():
                for i in cutlass.range_constexpr(DIM // 16):
                    multiply(base + SCORES, operand(q, 32 * i), operand(k, 32 * i), TILE, 0, i > 0)
                commit(barriers + S_FULL)
            cute.arch.mbarrier_wait(barriers + P_FULL, j & 1)
            fence_after()
            with cute.arch.elect_one():
                for i in cutlass.range_constexpr(TILE // 16):
                    adds = True if const_expr(i > 0) else j > 0
                    multiply(base + OUTPUT, tmem(base + WEIGHTS + 8 * i), operand(v, 2048 * i), DIM, 1, adds)
                commit(barriers + KV_FREE)
        with cute.arch.elect_one():
            commit(barriers + O_FULL)
    else:
        lanes = base + (warp << 21)
        scores, sums = cute.make_rmem_tensor(TILE, Float32), cute.make_rmem_tensor(DIM, Float32)
        rounded = cute.make_rmem_tensor(TILE, BFloat16)
        total = Float32(0)
        for j in cutlass.range(tiles, unroll=1):
            cute.arch.mbarrier_wait(barriers + S_FULL, j & 1)
            fence_after()
            load_row(lanes + SCORES, scores)
            weights = cute.math.exp2(scores.load() * scale, fastmath=True)
            total += weights.reduce(cute.ReductionOp.ADD, 0.0, 0)
            rounded.store(weights.to(BFloat16))
            store_row(lanes + WEIGHTS, cute.recast_tensor(rounded, Float32))
            fence_before()
            cute.arch.mbarrier_arrive(barriers + P_FULL)
        cute.arch.mbarrier_wait(barriers + O_FULL, 0)
        fence_after()
        load_row(lanes + OUTPUT, sums)
        out = cute.make_rmem_tensor(DIM, BFloat16)
        out.store((sums.load() * cute.arch.rcp_approx(total)).to(BFloat16))
        for c in cutlass.range_constexpr(8):
            chunk = raw(o + thread * DIM + (c ^ (thread & 7)) * 8)
            chunk.store(raw(out.iterator + 8 * c).load(count=8), alignment=16)
        cute.arch.fence_view_async_shared()
        cute.arch.barrier(barrier_id=1, number_of_threads=TILE)
        if thread == 0:
            ptx.cp_async_bulk_tensor_global_shared_cta(o_map.get_ptr(), raw(o), [Int32(0), row])
            cute.arch.cp_async_bulk_commit_group()
            cute.arch.cp_async_bulk_wait_group(0)
    fence_before()
    cute.arch.sync_threads()
    if warp == 5:
        ptx.tcgen05_dealloc(tmem(base), 256, group="cta_1")
