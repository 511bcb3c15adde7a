"""Small kernels that are right, and the same kernels with one mistake, which must not pass."""

import numpy as np
import pytest

from tests.interpreter.checks.snippets import run
from tests.interpreter.errors import Deadlock, Fault

ELECT = "elect.sync _|%p1, -1;"
WAIT = "{ again: mbarrier.try_wait.parity.shared.b64 %p0, [smem], 0; @!%p0 bra again; }"
LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"

# Adds one to the data, by way of a bulk load and a bulk store.
INCREMENT = f"""
    {ELECT} @%p1 mbarrier.init.shared.b64 [smem], 1;
    griddepcontrol.wait;
    @%p1 mbarrier.arrive.expect_tx.shared.b64 _, [smem], 128;
    @%p1 {LOAD} [smem+128], [%data], 128, [smem];
    {WAIT}
    mad.lo.s32 %r1, %t, 4, smem; ld.shared.b32 %r0, [%r1+128]; add.s32 %r0, %r0, 1; st.shared.b32 [%r1+256], %r0;
    fence.proxy.async;
    @%p1 cp.async.bulk.global.shared::cta.bulk_group [%data], [smem+256], 128;
    cp.async.bulk.commit_group;
    cp.async.bulk.wait_group.read 0;
    st.shared.b32 [%r1+256], 0;
"""

# Multiplies ones by ones.
PRODUCT = """
    mad.lo.s32 %r1, %t, 4, smem; mov.b32 %r8, 0x3F803F80; st.shared.b32 [%r1], %r8;
    fence.proxy.async; bar.sync 0;
    mov.b64 %d0, 0x1000080040; wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r4, %r5, %r6, %r7}, {%r8, %r8, %r8, %r8}, %d0, 0, 1, 1, 0;
    wgmma.commit_group.sync.aligned;
    /*meanwhile*/ wgmma.wait_group.sync.aligned 0;
    st.global.b32 [%mine], %r7;
"""

# Each block of a pair loads the data and signals the other. Then the first writes the data out backwards.
PAIR = f"""
    {ELECT} @%p1 mbarrier.init.shared.b64 [smem], 2;
    barrier.cluster.arrive; barrier.cluster.wait;
    mov.u32 %r1, %ctaid.x; xor.b32 %r3, %r1, 1; mapa.shared::cluster.u32 %r3, smem, %r3;
    @%p1 mbarrier.arrive.shared::cluster.b64 _, [%r3];
    @%p1 mbarrier.arrive.expect_tx.shared.b64 _, [smem], 128;
    @%p1 {LOAD} [smem+128], [%data], 128, [smem];
    {WAIT}
    barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;
    mad.lo.s32 %r4, %t, -4, smem; ld.shared.b32 %r0, [%r4+252]; setp.eq.u32 %p2, %r1, 0;
    @%p2 st.global.b32 [%mine], %r0;
"""

# Gathers the data's first four chunks backwards, with zeros after them, and stores the result in bulk.
GATHER = f"""
    {ELECT} @%p1 mbarrier.init.shared.b64 [smem], 1;
    mad.lo.s32 %r1, %t, 16, smem; mul.wide.s32 %d0, %t, -16; add.s64 %d0, %d0, %data; setp.gt.u32 %p2, %t, 3;
    cp.async.cg.shared.global [%r1+128], [%d0+48], 16, %p2;
    cp.async.mbarrier.arrive.shared::cta.b64 [smem];
    @%p1 mbarrier.arrive.shared.b64 _, [smem];
    {WAIT}
    fence.proxy.async;
    @%p1 cp.async.bulk.global.shared::cta.bulk_group [%data], [smem+128], 128;
    cp.async.bulk.commit_group;
    cp.async.bulk.wait_group 0;
"""


def changed(text, old, new):
    assert old in text
    return text.replace(old, new, 1)


@pytest.mark.parametrize("seed", range(4))
def test_the_unchanged_kernels_are_right(seed):
    data = np.arange(32, dtype=np.uint32)
    np.testing.assert_array_equal(run(INCREMENT, data, seed=seed), data + 1)
    np.testing.assert_array_equal(run(PRODUCT.replace("/*meanwhile*/", ""), threads=128, seed=seed).view("f4"), 16)
    np.testing.assert_array_equal(run(PAIR, data, blocks=2, cluster=2, seed=seed), data[::-1])
    gathered = [*data[:16].reshape(4, 4)[::-1].ravel(), *[0] * 16]
    np.testing.assert_array_equal(run(GATHER, data, seed=seed), gathered)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cp.async.mbarrier.arrive.shared::cta.b64 [smem];", "", "is read while a copy into it is in flight"),
        ("fence.proxy.async;", "", "no fence.proxy.async"),
        ("%t, 3;", "%t, 4;", "outside every allocation"),
        ("[%d0+48]", "[%d0+56]", "not a multiple of 16"),
    ],
)
def test_mistakes_with_gathered_chunks(old, new, message):
    with pytest.raises(Fault, match=message):
        run(changed(GATHER, old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (WAIT, "", "is read while a copy into it is in flight"),
        ("[smem], 1;", "[smem], 2;", r"warp 0, PTX line \d+ .* waits for the mbarrier at 0x400.* 1 of 2 arrivals"),
        ("[smem], 128;", "[smem], 256;", "lacks 0 of 1 arrivals and 128 bytes"),
        ("@%p1 mbarrier.init.shared.b64 [smem], 1;", "", "no mbarrier has been initialised"),
        ("fence.proxy.async;", "", "no fence.proxy.async"),
        ("cp.async.bulk.commit_group;", "", "overwritten while the store of PTX line"),
        ("[smem+128], [%data]", "[smem+16320], [%data]", "outside the block's memory"),
        ("[%data], [smem+256]", "[%data+16], [smem+256]", "outside the allocation"),
        ("[%r1+128]", "[%r1+130]", "not a multiple of 4"),
        ("[%r1+128]", "[%r1+16300]", "shared addresses .* are outside"),
        ("griddepcontrol.wait;", "ld.global.b32 %r0, [%mine]; griddepcontrol.wait;", "before griddepcontrol.wait"),
        ("fence.proxy.async;", "st.global.b32 [%mine+4], 0;", "byte 131 is outside the allocation of 128"),
        ("fence.proxy.async;", "@%p1 bra over; bar.sync 0; over: bar.sync 0;", "lanes wait for each other"),
    ],
)
def test_mistakes_with_copies(old, new, message):
    with pytest.raises(Fault, match=message):
        run(changed(INCREMENT, old, new))


@pytest.mark.parametrize(
    ("meanwhile", "message"),
    [
        ("add.f32 %r0, %r4, %r4;", "uses a result of the wgmma"),
        ("mov.b32 %r0, %r4; add.f32 %r0, %r0, %r0;", "uses a result of the wgmma"),
        ("wgmma.wait_group.sync.aligned 1; st.global.b32 [%mine], %r4;", "uses a result of the wgmma"),
        ("mov.b32 %r8, 0;", "overwrites an operand of the wgmma"),
        ("st.shared.b32 [smem], 0;", "overwritten while the wgmma"),
    ],
)
def test_mistakes_while_a_product_is_in_flight(meanwhile, message):
    with pytest.raises(Fault, match=message):
        run(changed(PRODUCT, "/*meanwhile*/", meanwhile), threads=128)


def test_a_block_must_not_signal_its_peer_before_the_peer_is_ready():
    text = changed(PAIR, "barrier.cluster.arrive; barrier.cluster.wait;", "")
    with pytest.raises(Fault, match=r"no mbarrier has been initialised at 0x400 of block [01]"):
        run(text, blocks=2, cluster=2)


def test_a_missing_barrier_shows_under_some_seeds_and_each_seed_repeats():
    text = "mad.lo.s32 %r1, %t, 4, smem; st.shared.b32 [%r1], 5; bar.sync 1, 64;"
    text += "ld.shared.b32 %r0, [smem]; st.global.b32 [%mine], %r0;"

    def outcomes(text):
        return [bool((run(text, threads=64, seed=seed) == 5).all()) for seed in range(12)]

    racy = changed(text, "bar.sync 1, 64;", "")
    assert all(outcomes(text))
    assert set(outcomes(racy)) == {True, False}
    assert outcomes(racy) == outcomes(racy)


def test_a_deadlock_names_each_warp_and_its_barrier():
    with pytest.raises(Deadlock, match=r"(?s)warp 0.*barrier 3, which has 64 of 96 threads.*warp 1.*barrier 3"):
        run("bar.sync 3, 96;", threads=64)


def test_warps_cannot_take_more_registers_than_others_gave_up():
    text = "setp.lt.u32 %p0, %t, 128; @%p0 setmaxnreg.dec.sync.aligned.u32 24;"
    text += "@!%p0 setmaxnreg.inc.sync.aligned.u32 240; st.global.b32 [%mine], 1;"
    assert run(text, threads=384).all()
    with pytest.raises(Deadlock, match="waits for registers"):
        run(changed(text, "24;", "32;"), threads=384)


def test_blocks_take_turns_through_a_flag_in_global_memory():
    text = """
        mov.u32 %r1, %ctaid.x; sub.s32 %r2, 4, %r1; setp.ne.u32 %p1, %t, 0; @%p1 bra done;
        again: ld.acquire.gpu.global.b32 %r0, [%data]; setp.ne.u32 %p0, %r0, %r2; @%p0 bra again;
        mul.wide.u32 %d0, %r0, 4; add.s64 %d0, %d0, %data;
        st.global.b32 [%d0+4], %r1; red.release.gpu.global.add.s32 [%data], 1;
        done: bar.sync 0;"""
    assert run(text, blocks=5)[:6].tolist() == [5, 4, 3, 2, 1, 0]
    with pytest.raises(Deadlock, match="waits for a change of the 0 at"):
        run(text, blocks=4)


ALLOCATE = "tcgen05.alloc.cta_group::1.sync.aligned.b32 [smem], 32; ld.shared.b32 %r1, [smem];"
READ_COLUMN = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r0},"
BARRIER = f"{ELECT} @%p1 mbarrier.init.shared.b64 [smem], 1;"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bar.sync 16;", "no barrier 16"),
        ("bar.sync 1, 48;", "cannot count 48 threads"),
        ("bar.arrive 1, 64; bar.arrive 1, 96;", "disagree on the count"),
        ("bar.sync %t;", "differs between lanes"),
        (f"{ELECT} @%p1 bar.sync 0;", "only some lanes"),
        ("barrier.cluster.wait;", "at which it has not arrived"),
        ("shfl.sync.idx.b32 %r0, %t, 0, 31, 3;", "the whole warp"),
        ("ld.global.b32 %r0, [%mine]; @%p0 griddepcontrol.wait;", "before griddepcontrol.wait"),
        ("mov.b64 %d0, {1, 2, 3, 4};", "a vector in"),
        ("mov.u32 %r0, %clock;", "unknown operand %clock"),
        ("mbarrier.init.shared.b64 [smem+4], 1;", "an mbarrier at 0x404"),
        ("mbarrier.init.shared.b64 [smem], 0;", "cannot count 0 arrivals"),
        ("mbarrier.init.shared.b64 [smem+16384], 1;", "outside the block's memory"),
        (f"{BARRIER} mbarrier.arrive.expect_tx.shared.b64 _, [smem], 16;", "overflow of the mbarrier"),
        (f"{BARRIER} mbarrier.arrive.shared::cluster.b64 _, [smem+0x1000000];", "no block of rank 1"),
        ("ld.shared.b32 %r0, [smem+-4];", "outside the block's memory"),
        (f"{BARRIER} @%p1 {LOAD} [smem+128], [%data], 24, [smem];", "multiples of 16"),
        (f"{BARRIER} @%p1 {LOAD} [smem+128], [%data], 16, [smem+0x1000000];", "in another block"),
        (f"{BARRIER} {LOAD} [smem+128], [%data], 16, [smem];", "overwritten while a copy into it is in flight"),
        (f"{BARRIER} @%p1 {LOAD} [smem+128], [%data], 16, [smem];", "given up while a copy into it is in flight"),
        ("cp.async.bulk.global.shared::cta.bulk_group [%data], [smem], 16;", "given up while the store"),
        ("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%data, {0}], [smem];", "not point at a tensor map"),
        ("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%data, {0}], [smem+64];", "a box to 128"),
        (ALLOCATE * 2, "cannot be allocated now"),
        (f"{ALLOCATE} {READ_COLUMN} [0];", "not allocated"),
        (f"{ALLOCATE} {READ_COLUMN} [%r1+0x200000];", "has lane 32, not 0"),
        (f"{ALLOCATE} tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r1, 16;", "16 of 32 columns"),
        ("tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [smem];", "from one lane"),
    ],
)
def test_mistakes_with_operands(text, message):
    with pytest.raises(Fault, match=message):
        run(text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fence.proxy.async; bar.sync 0;", "bar.sync 0;", "no fence.proxy.async"),
        (
            "mov.b64 %d0, 0x1000080040;",
            "shr.u32 %r2, %t, 5; add.s32 %r2, %r2, 64; cvt.u64.u32 %d0, %r2;",
            "other wgmmas",
        ),
        ("0x1000080040", "0x1000080000", "outside the block's memory"),
        ("0x1000080040", "0x2001000080040", "the matrix descriptor"),
    ],
)
def test_mistakes_with_the_operands_of_a_product(old, new, message):
    with pytest.raises(Fault, match=message):
        run(changed(PRODUCT.replace("/*meanwhile*/", ""), old, new), threads=128)


def test_a_block_that_has_exited_cannot_be_signalled():
    text = f"""{BARRIER} barrier.cluster.arrive; mov.u32 %r1, %ctaid.x; setp.eq.u32 %p2, %r1, 1; @%p2 ret;
        barrier.cluster.wait; barrier.cluster.arrive; barrier.cluster.wait;
        @%p1 mbarrier.arrive.shared::cluster.b64 _, [smem+0x1000000];"""
    with pytest.raises(Fault, match="has exited"):
        run(text, blocks=2, cluster=2)


@pytest.mark.parametrize(("shape", "message"), [("64, 1, 1", "32 threads"), ("32, 2, 1", "the directives")])
def test_a_block_must_have_the_shape_that_its_kernel_requires(shape, message):
    with pytest.raises(Fault, match=message):
        run("", directives=f".reqntid {shape}")
