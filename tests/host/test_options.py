"""The table of options, against the signatures, the kernels and the adapters."""

import inspect

import pytest

import fmha_runtime as fmha
from fmha_runtime.packs import catalog
from fmha_runtime.problem.options import AUX, Pass, options_of
from tests.host.toy import qkv
from tests.interpreter.driver import Driver


@pytest.mark.parametrize(
    ("function", "which"), [(fmha.attention, Pass.FORWARD), (fmha.attention_backward, Pass.BACKWARD)]
)
def test_a_signature_is_its_table(function, which):
    signature = {name: each.default for name, each in inspect.signature(function).parameters.items()}
    table = {
        name: inspect.Parameter.empty if option.schema == "Tensor" else option.default
        for name, option in options_of(which).items()
        if name not in AUX
    }
    assert signature == table | {"aux": (), "stream": None}


def test_every_shipped_kernel_has_the_parameters_that_the_table_names():
    passes = {"forward": Pass.FORWARD, "decode": Pass.FORWARD, "backward": Pass.BACKWARD}
    kernels = [kernel for kernel in catalog.Pack.read(catalog.shipped_folder()).kernels if kernel.spec.kind in passes]
    assert kernels
    for kernel in kernels:
        named = [option.parameter for option in options_of(passes[kernel.spec.kind]).values() if option.parameter]
        takes_all = kernel.spec.values_in_keys or kernel.spec.kind == "backward"
        lacking = [] if takes_all else ["q_rope", "picks.address"]
        assert [name for name in named if not kernel.has(name)] == lacking, kernel.file


@pytest.mark.parametrize(
    ("valid", "equal"),
    [
        ({"window": (31, 0)}, {"window": (31.0, 0)}),
        ({"causal": True}, {"causal": 1.0}),
        ({"num_splits": 2}, {"num_splits": 2.0}),
        ({"max_seqlen_k": 7}, {"max_seqlen_k": 7.0}),
        ({"scale": 1.0}, {"scale": 1 + 0j}),
    ],
)
def test_what_is_refused_does_not_depend_on_earlier_calls(cu, valid, equal):
    arrays = qkv()
    fmha.attention(**arrays, **valid)
    with pytest.raises(fmha.ArgumentTypeError, match=next(iter(equal))):
        fmha.attention(**arrays, **equal)


@pytest.mark.parametrize(
    ("dtype", "dim", "kv_dtype"),
    [("bfloat16", 256, None), ("float8_e4m3fn", 128, None), ("float16", 64, "float8_e4m3fn")],
)
def test_preload_leaves_no_small_kernel_out(dtype, dim, kv_dtype):
    with Driver(executes=False).installed() as cu:
        fmha.preload(dtype=dtype, head_dim=dim)
        q, k = fmha.DeviceArray.empty((1, 2, dim), dtype), fmha.DeviceArray.empty((1, 900, 1, dim), kv_dtype or dtype)
        cu.calls.clear()
        fmha.attention(q, k, k, cu_seqlens_q=fmha.DeviceArray.empty((2,), "int32"), num_splits=2)
    assert [launch.kernel.spec.kind for launch in cu.launches] == ["bounds", "decode", "combine"]
    assert "cuLibraryLoadData" not in [call[0] for call in cu.calls]
