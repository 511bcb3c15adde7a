"""A decode loop over a paged cache. One CUDA graph serves every step, since the lengths are read on the GPU."""

import numpy as np
from cuda.bindings import driver as cuda

import fmha_runtime as fmha

PROMPTS, STEPS = [14, 90, 31], 4
HEADS, KV_HEADS, DIM, PAGE, MAX_PAGES = 8, 2, 128, 16, 8
BATCH = len(PROMPTS)
rng = np.random.default_rng(0)


def check(result):
    if result[0]:
        raise RuntimeError(result[0].name)
    return result[-1]


def model(*shape):
    """Stands for the layers that would make queries, keys and values."""
    return rng.standard_normal(shape).astype(np.float16)


def write(array, index, values):
    """Copies `values` to array[index], in the stream's order."""
    offset = int(np.dot(index, array.strides[: len(index)])) * values.itemsize
    check(cuda.cuMemcpyHtoDAsync(array.address + offset, values.ctypes.data, values.nbytes, stream))


def append(sequence):
    """Adds a token to a sequence's cache, on a new page if its last is full."""
    page, slot = divmod(len(history[sequence]), PAGE)
    if slot == 0:
        tables[sequence].append(free_pages.pop())
        write(page_table, (sequence, page), np.int32(tables[sequence][-1:]))
    history[sequence].append(model(2, KV_HEADS, DIM))
    for cache, values in zip((k_cache, v_cache), history[sequence][-1], strict=True):
        write(cache, (tables[sequence][page], slot), values)


def expected(query, tokens):
    keys, values = np.repeat(np.float32(tokens), HEADS // KV_HEADS, axis=2).swapaxes(0, 1)
    weights = np.exp(np.einsum("hd,khd->hk", query, keys) / DIM**0.5)
    return np.einsum("hk,khd->hd", weights / weights.sum(-1, keepdims=True), values)


check(cuda.cuInit(0))
check(cuda.cuCtxPushCurrent(check(cuda.cuDevicePrimaryCtxRetain(check(cuda.cuDeviceGet(0))))))
stream = check(cuda.cuStreamCreate(int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)))

# Nothing is initialised: unused slots and unused table entries never reach a result.
q, out = (fmha.DeviceArray.empty((BATCH, 1, HEADS, DIM), "float16") for _ in range(2))
k_cache, v_cache = (fmha.DeviceArray.empty((BATCH * MAX_PAGES, PAGE, KV_HEADS, DIM), "float16") for _ in range(2))
page_table = fmha.DeviceArray.empty((BATCH, MAX_PAGES), "int32")
lengths = fmha.DeviceArray.empty((BATCH,), "int32")

plan = fmha.plan(q, k_cache, v_cache, page_table=page_table, seqlens_k=lengths, out=out)
workspace = fmha.DeviceArray.empty((plan.workspace_bytes,), "uint8")

check(cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
plan.run(workspace=workspace.address, stream=stream)
graph = check(cuda.cuStreamEndCapture(stream))
step = check(cuda.cuGraphInstantiate(graph, 0))

free_pages = list(rng.permutation(BATCH * MAX_PAGES))
tables, history = [[] for _ in PROMPTS], [[] for _ in PROMPTS]
for sequence, length in enumerate(PROMPTS):
    for _ in range(length):
        append(sequence)

for _ in range(STEPS):
    for sequence in range(BATCH):
        append(sequence)
    queries = model(BATCH, HEADS, DIM)
    write(q, (), queries)
    write(lengths, (), np.int32([len(tokens) for tokens in history]))
    check(cuda.cuGraphLaunch(step, stream))

    error = np.abs(out.numpy()[:, 0] - list(map(expected, queries, history))).max()
    print(f"lengths {[len(tokens) for tokens in history]}, largest error: {error:.1e}")
    assert error < 5e-3

check(cuda.cuGraphExecDestroy(step))
check(cuda.cuGraphDestroy(graph))
check(cuda.cuStreamDestroy(stream))
check(cuda.cuCtxPopCurrent())
