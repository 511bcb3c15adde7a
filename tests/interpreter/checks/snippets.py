"""Runs a few lines of PTX. They find the thread's index in %t, its word of the data at [%mine], and `smem`."""

import numpy as np

from tests.interpreter import machine
from tests.interpreter.memory import Memory

_KERNEL = """
.extern .shared .align 1024 .b8 smem[];
.visible .entry snippet(.param .u64 data) {directives}
{{
    .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<16>, %t; .reg .b64 %d<8>, %data, %mine;
    ld.param.u64 %data, [data]; mov.u32 %t, %tid.x; mul.wide.u32 %mine, %t, 4; add.s64 %mine, %mine, %data;
    {body}
    ret;
}}
"""


def run(body, data=None, *, threads=32, blocks=1, cluster=1, directives="", seed=0):
    """Returns the data afterwards, as uint32."""
    data = np.zeros(threads, np.uint32) if data is None else np.ascontiguousarray(data)
    memory = Memory()
    address = memory.allocate(data.nbytes)
    memory.view(address, data.nbytes)[:] = data.view(np.uint8).ravel()
    shape = {"blocks": blocks, "threads": threads, "shared_bytes": 16384, "cluster": cluster}
    text = _KERNEL.format(body=body, directives=directives)
    machine.Launch(text, memory, [address.to_bytes(8, "little")], **shape, seed=seed).run()
    return memory.view(address, data.nbytes).view(np.uint32)


def evaluate(body, *inputs):
    """Each input is 32 words or one, and is loaded into %r1, %r2, ... Returns %r0."""
    rows = [np.broadcast_to(np.asarray(values), 32) for values in inputs]
    rows = [row.astype("f4").view("u4") if row.dtype.kind == "f" else row.astype("u4") for row in rows]
    loads = "".join(f"ld.global.b32 %r{i + 1}, [%mine+{128 * i}];" for i in range(len(rows)))
    return run(f"{loads} {body} st.global.b32 [%mine], %r0;", np.array(rows) if rows else None)[:32]
