"""`why_not` answers as `attention` would, and launches nothing."""

import pytest

import fmha_runtime as fmha
from fmha_runtime.api import cache
from tests.host.toy import empty, qkv


def test_a_call_that_can_be_served_has_no_reason(cu):
    placeholders = {name: fmha.DeviceArray.from_pointer(0, x.shape, x.dtype) for name, x in qkv().items()}
    assert fmha.why_not(**qkv(), causal=True) is None
    assert fmha.why_not(**placeholders, causal=True) is None
    assert not cu.launches


@pytest.mark.parametrize(
    "change",
    [
        lambda a: {"q": empty(2, 5, 4, 64, dtype="float32")},
        lambda a: {"q": empty(2, 5, 3, 64)},
        lambda a: {"q": fmha.DeviceArray.from_pointer(a["q"].address + 2, a["q"].shape, a["q"].dtype)},
        lambda a: {"out": a["q"]},
        lambda a: {"softcap": -1.0},
        lambda a: {"variant": "never_built"},
        lambda a: {"colour": 1},
        lambda a: {"k": [1, 2]},
    ],
)
def test_the_reason_is_the_error_of_the_call(cu, change):
    arrays = qkv()
    arguments = arrays | change(arrays)
    reason = fmha.why_not(**arguments)
    with pytest.raises(fmha.FmhaError) as raised:
        fmha.attention(**arguments)
    assert reason == str(raised.value)
    assert not cu.launches


@pytest.mark.parametrize("options", [{}, {"variant": "never_built"}])
def test_asking_again_plans_nothing(cu, monkeypatch, options):
    first = fmha.why_not(**qkv(), **options)
    monkeypatch.setattr(cache, "Structure", None)
    assert fmha.why_not(**qkv(), **options) == first
