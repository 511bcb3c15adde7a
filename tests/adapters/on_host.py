"""Lets the stand-in driver treat a framework's CPU memory as the GPU's."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np

from fmha_runtime.arrays import dlpack, kinds
from tests.interpreter.driver import host_bytes
from tests.interpreter.errors import Fault
from tests.interpreter.memory import JUNK, Memory


class HostMemory(Memory):
    """Also has the host's allocations that it was lent. An access outside all of them is still a fault."""

    def __init__(self):
        super().__init__()
        self._next, self._lent = 1 << 50, {}  # beyond the host's addresses

    def lend(self, start, nbytes):
        if nbytes:
            with self._lock:
                apart = {at: old for at, old in self._lent.items() if at + old.size <= start or at >= start + nbytes}
                self._lent = {**apart, start: host_bytes(start, nbytes)}

    def find(self, address):
        if address >= 1 << 50:
            return super().find(address)
        for start, array in reversed(self._lent.items()):
            if start <= address < start + array.size:
                return start, array
        raise Fault(f"host address {address:#x} is in no array that a call was given")


def _host_memory(driver):
    if not isinstance(driver.memory, HostMemory):
        driver.memory = HostMemory()
    return driver.memory


@contextlib.contextmanager
def torch_tensors(driver):
    memory = _host_memory(driver)

    def lend(tensor):
        memory.lend(tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes())

    class OnHost(kinds.Torch):
        def read(self, name, array, stream, borrowed):
            (*head, _, negated), address = super().read(name, array, stream, borrowed)
            lend(array)
            return (*head, 0, negated), address

        def current_stream(self, device, asked):
            return 0

        def allocator(self, dtype, device):
            def allocate(shape, strides, like, stream):
                tensor = self.torch.empty_strided(shape, strides, dtype=getattr(self.torch, dtype))
                tensor.untyped_storage().fill_(JUNK)
                lend(tensor)
                return tensor, tensor.data_ptr()

            return allocate

    from fmha_runtime.torch import handover

    with mock.patch.object(kinds, "Torch", OnHost), mock.patch.object(handover, "GPU_TYPE", "cpu"):
        handover._obstacle.cache_clear()
        kinds.kind_of.cache_clear()
        try:
            yield
        finally:
            kinds.kind_of.cache_clear()


@contextlib.contextmanager
def jax_buffers(driver):
    import jax

    from fmha_runtime import jax as adapter

    memory, real = _host_memory(driver), adapter.buffer_callback

    def on_gpu(buffer):
        capsule = buffer.__dlpack__()
        start, nbytes = dlpack.unpack(capsule)[0].data, int(np.prod(buffer.shape)) * buffer.dtype.itemsize
        memory.lend(start, nbytes)
        if buffer.writeable and nbytes:
            host_bytes(start, nbytes).fill(JUNK)
        return SimpleNamespace(__dlpack__=lambda: capsule, __dlpack_device__=lambda: (dlpack.CUDA, 0))

    def buffer_callback(run, shapes, **options):
        def run_on_host(_, *buffers):
            with memory._lock:  # XLA runs independent calls, and those of several devices, in threads
                run(SimpleNamespace(stream=0), *jax.tree.map(on_gpu, buffers))

        return real(run_on_host, shapes, **options)

    with mock.patch.object(adapter, "buffer_callback", buffer_callback):
        try:
            yield
        finally:
            jax.clear_caches()
