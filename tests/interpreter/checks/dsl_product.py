"""A matrix product whose layouts, descriptors and tensor-memory copies all come from the DSL's Blackwell helpers.

It shares nothing with our kernels, so the interpreter gets it right only if it reads them as NVIDIA does.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
from cutlass.experimental import primitives
from cutlass.utils import blackwell_helpers

THREADS, DEPTH, SHARED_BYTES = 128, 128, 100 << 10


def _matrix(address, dtype, rows, columns):
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=16)
    return cute.make_tensor(pointer, cute.make_layout((rows, columns), stride=(columns, 1)))


def _in_shared(offset, dtype, layout):
    start = cute.arch.get_dyn_smem(cutlass.Int8, alignment=1024) + offset
    return cute.make_tensor(cute.recast_ptr(start, layout.inner, dtype), layout.outer)


@dataclass(frozen=True)
class Product:
    """`c = a @ b.T`, all row-major, with 128 rows of `a` for each of `blocks`."""

    dtype: str
    columns: int
    blocks: int = 1
    transposed_b: bool = False
    a_in_tensor_memory: bool = False

    @cute.jit
    def trace(self, a: Int64, b: Int64, c: Int64):
        shape = {"grid": (self.blocks, 1, 1), "block": (THREADS, 1, 1), "cluster": (self.blocks, 1, 1)}
        self.kernel(a, b, c).launch(**shape, smem=SHARED_BYTES)

    @cute.kernel
    def kernel(self, a_address: Int64, b_address: Int64, c_address: Int64):
        dtype, tiler, paired = getattr(cutlass, self.dtype), (128 * self.blocks, self.columns, DEPTH), self.blocks == 2
        group = tcgen05.CtaGroup.TWO if const_expr(paired) else tcgen05.CtaGroup.ONE
        b_major = OperandMajorMode.MN if const_expr(self.transposed_b) else OperandMajorMode.K
        source = tcgen05.OperandSource.TMEM if const_expr(self.a_in_tensor_memory) else tcgen05.OperandSource.SMEM
        mma = blackwell_helpers.make_trivial_tiled_mma(
            dtype, dtype, OperandMajorMode.K, b_major, Float32, group, tiler[:2], source
        )
        thread, rank = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        mine = mma.get_slice(rank)
        a = mine.partition_A(_matrix(a_address, dtype, tiler[0], DEPTH))
        b = mine.partition_B(_matrix(b_address, dtype, self.columns, DEPTH))
        c = mine.partition_C(_matrix(c_address, Float32, *tiler[:2]))

        done = cute.arch.get_dyn_smem(Int64, alignment=1024)
        slot = cute.recast_ptr(done + 1, dtype=Int32)
        if thread == 0:
            cute.arch.mbarrier_init(done, 1)
        if thread < 32:
            cute.arch.alloc_tmem(512, slot, is_two_cta=paired)
        self.meet()
        base = cute.arch.retrieve_tmem_ptr(Float32, 16, slot)
        sums = cute.make_tensor(base, mma.make_fragment_C(mma.partition_shape_C(tiler[:2])).layout)

        a_layout = blackwell_helpers.make_smem_layout_a(mma, tiler, dtype, 1)
        b_shared = _in_shared(33 << 10, dtype, blackwell_helpers.make_smem_layout_b(mma, tiler, dtype, 1))
        self.fill(b_shared, b)
        if const_expr(self.a_in_tensor_memory):
            layout = mma.make_fragment_A(a_layout.outer.shape).layout
            left = cute.make_tensor(cute.recast_ptr(base + 256, dtype=dtype), layout)[None, None, None, 0]
            atom = cute.make_copy_atom(tcgen05.St32x32bOp(tcgen05.Repetition.x8), dtype)
            copy = tcgen05.make_tmem_copy(atom, left)
            words = cute.make_rmem_tensor(copy.get_slice(thread).partition_S(a).shape, dtype)
            cute.autovec_copy(copy.get_slice(thread).partition_S(a), words)
            cute.copy(copy, words, copy.get_slice(thread).partition_D(left))
            cute.arch.fence_view_async_tmem_store()
        else:
            a_shared = _in_shared(1 << 10, dtype, a_layout)
            self.fill(a_shared, a)
            left = mma.make_fragment_A(a_shared)[None, None, None, 0]
        right = mma.make_fragment_B(b_shared)[None, None, None, 0]
        cute.arch.fence_view_async_shared()
        self.meet()

        if (thread < 32) & (rank == 0):
            self.multiply(mma, sums, left, right)
            with cute.arch.elect_one():
                tcgen05.commit(done, 3 if const_expr(paired) else None, group)
        cute.arch.mbarrier_wait(done, 0)
        primitives.tcgen05_fence(primitives.Tcgen05Fence.AFTER_THREAD_SYNC)
        load = tcgen05.make_tmem_copy(cute.make_copy_atom(tcgen05.Ld32x32bOp(tcgen05.Repetition.x32), Float32), sums)
        row = cute.make_rmem_tensor(load.get_slice(thread).partition_D(c).shape, Float32)
        cute.copy(load, load.get_slice(thread).partition_S(sums), row)
        cute.arch.fence_view_async_tmem_load()
        cute.autovec_copy(row, load.get_slice(thread).partition_D(c))
        self.meet()
        if thread < 32:
            cute.arch.dealloc_tmem(base, 512, is_two_cta=paired)

    @cute.jit
    def fill(self, shared, source):
        for i in cutlass.range(cute.arch.thread_idx()[0], cute.size(source), THREADS, unroll=1):
            shared[i] = source[i]

    def multiply(self, mma, sums, left, right):
        mma = cute.make_tiled_mma(mma.op)
        for step in range(cute.size(left, mode=[2])):
            mma.set(tcgen05.Field.ACCUMULATE, step > 0)
            cute.gemm(mma, sums, left[None, None, step], right[None, None, step], sums)

    def meet(self):
        primitives.tcgen05_fence(primitives.Tcgen05Fence.BEFORE_THREAD_SYNC)
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
        primitives.tcgen05_fence(primitives.Tcgen05Fence.AFTER_THREAD_SYNC)
