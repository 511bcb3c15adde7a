"""Packs SGLang for a Hopper machine that has no network, to run tests/engines there.

That machine needs Python 3.12, nvcc, torch 2.11 with torchvision, and the usual scientific packages. There:

    cat FOLDER/sglang.part* | tar -C DIR -xJ && . DIR/sglang-site/env

SGLang's FlashAttention-3 alone is 1.1 GB, so only the kernels that the tests' models launch are kept.
"""

from __future__ import annotations

import mmap
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import click
import zstandard

WHEELS = """
    sglang==0.5.17 sglang-kernel==0.4.5 flashinfer-python==0.6.15.post1 apache-tvm-ffi==0.1.11 transformers==5.12.1
    tokenizers==0.22.2 xgrammar==0.2.1 compressed-tensors==0.21.0 gguf==0.19.0 openai==2.6.1 openai-harmony==0.0.8
    fastapi==0.136.3 starlette==1.11.2 pydantic==2.14.4 pydantic-core==2.50.5 annotated-types dill distro jiter loguru
    msgspec orjson partial-json-parser pybase64 python-multipart pyzmq setproctitle sniffio typing-extensions
    typing-inspection uvicorn zstandard jsonschema jsonschema-specifications referencing rpds-py
    ipython ipython-pygments-lexers asttokens decorator executing pexpect prompt-toolkit ptyprocess pure-eval stack-data
    traitlets wcwidth
"""
UNUSED = ("sgl_kernel/sm100", "sglang/multimodal_gen", "sgl_kernel/infllm_ops*", "xgrammar/lib/*.a")
ENVIRONMENT = """\
sglang_site=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export PYTHONPATH=$sglang_site${PYTHONPATH:+:$PYTHONPATH} PYTHONPYCACHEPREFIX=$sglang_site.pyc
unset PYTHONDONTWRITEBYTECODE
export SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1
export SGLANG_ENABLE_JIT_DEEPGEMM=0 FLASHINFER_USE_CUDA_NORM=1 FLASHINFER_CUDA_ARCH_LIST=9.0a
"""

_FAT_BINARY = re.compile(b"\x50\xed\x55\xba\x01\x00\x10\x00")
_LAUNCHED = re.compile(rb"MainloopFwdSm90\w{30,120}?EEELi(128ENS_10bfloat16|128ENS_12float_e4m3|512ENS_10bfloat16)_t")
"""In a kernel's mangled name: the head dim of its values, and its type."""


def _images(library: mmap.mmap) -> Iterator[tuple[int, slice]]:
    """The architecture and the place of each cubin in a library's fat binaries."""
    for start in [found.end() for found in _FAT_BINARY.finditer(library)]:
        at = start + 8
        end = at + struct.unpack_from("<Q", library, start)[0]
        while at < end:
            header, size, arch = struct.unpack_from("<4xIQ12xI", library, at)
            yield arch, slice(at + header, at + header + size)
            at += header + size


def _is_used(image: bytes) -> bool:
    if image.startswith(zstandard.FRAME_HEADER):
        image = zstandard.ZstdDecompressor().decompressobj().decompress(image)
    return b"CollectiveMainloop" not in image or _LAUNCHED.search(image) is not None


def blank_unused_kernels(path: Path) -> None:
    """No offset moves, and zeros compress to nothing. The driver reads a cubin only when one of its kernels is used."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as library:
        for arch, place in _images(library):
            if arch != 90 or not _is_used(library[place]):
                library[place] = bytes(place.stop - place.start)


def _install(wheels: Path, site: Path) -> None:
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("2014", "_2_17", "_2_24", "_2_27", "_2_28", "_2_34")]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12", f"--dest={wheels}", *platforms]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *WHEELS.split()], check=True)
    for wheel in wheels.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    for path in [path for pattern in UNUSED for path in site.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for name in ("flash_ops.abi3.so", "sm90/common_ops.abi3.so"):
        blank_unused_kernels(site / "sgl_kernel" / name)
    (site / "deep_gemm.py").touch()  # it is turned off, but graphs of drafts import it
    (site / "env").write_text(ENVIRONMENT)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--piece-mib", default=57, show_default=True, type=click.IntRange(1), help="The size of each file.")
def main(folder: Path, piece_mib: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        _install(Path(work, "wheels"), Path(work, "sglang-site"))
        subprocess.run(["tar", "-I", "xz -T0 -4", "-cf", "sglang.txz", "sglang-site"], cwd=work, check=True)
        for piece in folder.glob("sglang.part*"):
            piece.unlink()
        prefix = folder.resolve() / "sglang.part"
        subprocess.run(["split", "-d", f"--bytes={piece_mib}M", "sglang.txz", prefix], cwd=work, check=True)


if __name__ == "__main__":
    main()
