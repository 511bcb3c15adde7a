"""The audit, on small kernels that really have each fault."""

import hashlib
import struct
from dataclasses import replace

import pytest

from build_kernels.compiler import cubin
from build_kernels.compiler.audit import audit
from fmha_runtime.packs.manifest import Kernel, Parameter, Spec

cutlass = pytest.importorskip("cutlass")

from cutlass import BFloat16, Float8E4M3FN, Float32, Int32, Int64, const_expr, cute  # noqa: E402
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup  # noqa: E402
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This static loop", "ignore:Skip auto")

THREADS, SHARED_BYTES = 256, 32768
PARAMETERS = (Parameter("out", "pointer", 8), Parameter("count", "int32", 4))


class Toy:
    """One warpgroup multiplies a tile by itself and stores the product; the other gives up its registers."""

    def __init__(self, fault, dtype, arch):
        self.fault, self.dtype, self.arch = fault, dtype, arch

    @cute.jit
    def trace(self, out: Int64, count: Int32):
        # Without a least number of blocks the assembler has no register count to hand over from.
        bounds = {} if const_expr(self.fault == "dropped-setmaxnreg") else {"min_blocks_per_mp": 2}
        self.kernel(out, count).launch(grid=(1, 1, 1), block=(THREADS, 1, 1), smem=SHARED_BYTES, **bounds)

    @cute.jit
    def multiply(self, product):
        swizzle = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, self.dtype)
        layout = cute.tile_to_shape(swizzle, (64, 128), (0, 1))
        shared = cute.recast_ptr(cute.arch.get_dyn_smem(self.dtype, alignment=1024), layout.inner)
        tile = cute.make_tensor(shared, layout.outer)
        major = OperandMajorMode.K
        mma = make_trivial_tiled_mma(self.dtype, self.dtype, major, major, Float32, (1, 1, 1), (64, 64))
        a = mma.make_fragment_A(mma.get_slice(0).partition_A(tile))
        b = mma.make_fragment_B(mma.get_slice(0).partition_B(tile))
        atom = cute.make_mma_atom(mma.op)
        atom.set(warpgroup.Field.ACCUMULATE, True)
        warpgroup.fence()
        for step in cutlass.range_constexpr(cute.size(a.shape[2])):
            cute.gemm(atom, product, a[None, None, step], b[None, None, step], product)
            if const_expr(self.fault == "serialised-wgmma" and step == 0):
                cute.printf("a call in the middle of a group")
            if const_expr(self.fault == "injected-wait" and step == 0):
                product[0] = product[0] * 2.0
        warpgroup.commit_group()
        warpgroup.wait_group(0)

    @cute.kernel
    def kernel(self, out: Int64, count: Int32):
        thread = cute.arch.thread_idx()[0]
        if cute.arch.make_warp_uniform(cute.arch.warp_idx()) >= 4:
            cute.arch.setmaxregister_decrease(24)
        else:
            cute.arch.setmaxregister_increase(232)
            product = cute.make_rmem_tensor(((2, 2, 8), 1, 1), Float32)
            product.fill(0.0)
            memory = cute.make_tensor(cute.make_ptr(Float32, out, cutlass.AddressSpace.gmem), cute.make_layout(1 << 20))
            held = cute.make_rmem_tensor(256 if const_expr(self.fault == "spills") else 8, Float32)
            held.fill(1.0)
            for _ in cutlass.range(3 if const_expr(self.fault == "parameters") else count, unroll=1):
                if const_expr(self.arch == "sm_90a"):
                    self.multiply(product)
                for i in cutlass.range_constexpr(cute.size(held)):
                    held[i] = held[i] * memory[i] + product[i % 32]
            for i in cutlass.range_constexpr(cute.size(held)):
                memory[i * 128 + thread] = held[i]


def compiled(folder, fault=None, dtype=BFloat16, arch="sm_90a"):
    options = f"--gpu-arch {arch} --keep-cubin --keep-ptx --dump-dir {folder}"
    (symbol,) = cute.compile(Toy(fault, dtype, arch).trace, Int64(0), Int32(0), options=options).kernel_info
    image, ptx = next(folder.glob("*.cubin")).read_bytes(), next(folder.glob("*.ptx")).read_text()
    spec, digest = Spec("forward", arch, "bfloat16", "bfloat16", 64, 64), hashlib.sha256(image).hexdigest()
    kernel = Kernel(spec, symbol, "toy.cubin", len(image), digest, THREADS, 1, SHARED_BYTES, 64, 64, PARAMETERS, False)
    return kernel, image, ptx


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("toy"))


def findings(kernel, image, ptx):
    return [finding.name for finding in audit(kernel, image, ptx)]


def test_a_sound_kernel_passes(sound):
    kernel, image, _ = sound
    assert findings(*sound) == []
    contents = cubin.read(image, kernel.symbol)
    assert 0 < contents.code_bytes < len(image)
    assert contents == cubin.Contents(
        parameter_sizes=(8, 4),
        threads=THREADS,
        code_bytes=contents.code_bytes,
        registers=128,
        stack_bytes=0,
        static_shared_bytes=1024,
        wgmmas=8,
        chained_wgmmas=7,
        wgmma_waits=1,
        register_handovers=2,
        illegal_copies=0,
    )


@pytest.mark.parametrize("fault", ["spills", "injected-wait", "dropped-setmaxnreg", "parameters"])
def test_each_fault_is_found(tmp_path, fault):
    assert findings(*compiled(tmp_path, fault)) == [fault]


@pytest.mark.parametrize("fault", [None, "spills", "dropped-setmaxnreg", "parameters"])
def test_blackwell_has_a_newer_elf_abi(tmp_path, fault):
    assert findings(*compiled(tmp_path, fault, arch="sm_100f")) == ([fault] if fault else [])


@pytest.mark.parametrize("dtype", [BFloat16, Float8E4M3FN])
def test_serialised_wgmma_is_found(tmp_path, dtype):
    """ptxas reports C7510 for this kernel. The call that causes it also takes a few bytes of stack."""
    assert findings(*compiled(tmp_path, "serialised-wgmma", dtype)) == ["spills", "serialised-wgmma"]


def test_an_illegal_copy_is_found(sound):
    """This instruction, `LDGSTS [R6+UR6], desc[UR7][R16.64]`, stopped an H200."""
    kernel, image, ptx = sound
    nop, copy = struct.pack("<QQ", 0x7918, 0x000FC00000000000), struct.pack("<QQ", 0x10067DAE, 0x000FE8000D901D46)
    assert findings(kernel, image.replace(nop, copy, 1), ptx) == ["illegal-copy"]


def test_fp8_wgmma_in_a_chain_passes(tmp_path):
    assert findings(*compiled(tmp_path, dtype=Float8E4M3FN)) == []


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"parameters": PARAMETERS[::-1]}, ["parameters"]),
        ({"threads": 128}, ["threads"]),
        ({"shared_bytes": 227 * 1024}, []),
        ({"shared_bytes": 227 * 1024 + 1}, ["shared-memory"]),
        ({"symbol": "another"}, ["symbol"]),
    ],
)
def test_the_manifest_must_match(sound, change, expected):
    kernel, image, ptx = sound
    assert findings(replace(kernel, **change), image, ptx) == expected


@pytest.mark.parametrize("length", [0, 3, 63, 1000, 5000])
def test_a_truncated_cubin_is_a_finding(sound, length):
    kernel, image, ptx = sound
    assert findings(kernel, image[:length], ptx) == ["symbol"]
