"""`scaled_dot_product_attention` against torch's own, and unchanged models on it."""

import copy
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as torchs

from fmha_runtime.torch import replace_sdpa, sdpa
from fmha_runtime.torch import scaled_dot_product_attention as ours
from tests.adapters.plain import assert_accurate, check, normal


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def unfused(*arguments, **keywords):
    with sdpa_kernel(SDPBackend.MATH):
        return torchs(*arguments, **keywords)


def qkv(device, leading=(1, 2), of_keys=None, dim=64):
    return normal(device, *leading, 9, dim), *normal(device, 2, *(leading if of_keys is None else of_keys), 13, dim)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ({}, {"is_causal": True, "scale": 0.2}),
        ({"leading": (1, 4), "of_keys": (1, 2)}, {"enable_gqa": True}),
        ({"leading": (2, 2), "of_keys": (1, 1)}, {}),
        ({"leading": ()}, {}),
        ({"leading": (2,), "dim": 20}, {}),
        ({"leading": (2, 1, 1), "of_keys": (2, 1)}, {}),
        ({"leading": (1, 1), "dim": 512}, {}),
    ],
    ids=str,
)
def test_shapes_and_options_mean_what_they_do_to_torch(torch_device, handovers, shapes, options):
    check(partial(ours, **options), partial(unfused, **options), *qkv(torch_device, **shapes))
    assert not handovers()


@pytest.mark.parametrize("shape", [(9, 13), (2, 1, 1, 13), (2, 9, 13), (1, 2, 9, 1)])
def test_a_mask_or_a_bias_broadcasts(torch_device, handovers, shape):
    inputs, bias = qkv(torch_device, (2, 2)), normal(torch_device, *shape)
    check(partial(ours, attn_mask=bias > 0), partial(unfused, attn_mask=bias > 0), *inputs)
    if shape[-1] > 1:  # or else its gradient is zero
        check(ours, unfused, *inputs, bias)
    assert not handovers()


@pytest.mark.parametrize("value", [-1e9, torch.finfo(torch.bfloat16).min, -torch.inf])
def test_hidden_rows(torch_device, value):
    """In float32, since float64 would keep the scores beside -1e9."""
    bias = torch.zeros(9, 13, dtype=torch.bfloat16, device=torch_device)
    bias[2], bias[4, :7] = value, value
    inputs = [x.requires_grad_() for x in qkv(torch_device)]
    results = ours(*inputs, bias), unfused(*(x.float() for x in inputs), bias.float()).bfloat16()
    found, expected = ((out, *torch.autograd.grad(out.square().sum(), inputs)) for out in results)
    torch.testing.assert_close(found, expected, atol=0.04, rtol=0.03)


def test_the_result_lies_as_the_queries_do(torch_device):
    by_head, by_token = qkv(torch_device), [x.transpose(1, 2) for x in normal(torch_device, 3, 2, 9, 2, 64)]
    assert ours(*by_head).is_contiguous() and ours(*by_token).transpose(1, 2).is_contiguous()


def test_inputs_that_no_kernel_could_read_are_copied(torch_device):
    q, k, v = qkv(torch_device, dim=130)
    inputs = q[..., 1:65], k[..., :128:2], v[..., :64]
    assert torch.equal(ours(*inputs), ours(*(x.contiguous() for x in inputs)))


def test_autocast_and_compiling(torch_device, handovers):
    def layer(*inputs):
        with torch.autocast(torch_device, torch.bfloat16):
            return ours(*inputs)

    inputs = *qkv(torch_device), normal(torch_device, 9, 13)
    for function in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)):
        assert torch.equal(function(*(x.float() for x in inputs)), ours(*inputs))
    assert not handovers()


HANDED_OVER = {
    "torch.float32": lambda d: [x.float() for x in qkv(d)],
    "head dim 520": lambda d: qkv(d, dim=520),
    "device meta": lambda d: qkv("meta"),
    "empty": lambda d: qkv(d, (0, 2)),
    "a class of its own": lambda d: (*qkv(d), causal_lower_right(9, 13)),
}


@pytest.mark.parametrize("reason", HANDED_OVER)
def test_what_we_cannot_take_goes_to_torch_and_is_logged_once(torch_device, handovers, reason):
    inputs = HANDED_OVER[reason](torch_device)
    for _ in range(2):
        torch.testing.assert_close(ours(*inputs), torchs(*inputs), rtol=0, atol=0)
    (logged,) = handovers()
    assert reason in logged


def test_a_mistake_gets_torchs_own_error(torch_device):
    with pytest.raises(RuntimeError, match="size"):
        ours(*qkv(torch_device), normal(torch_device, 9, 12))


@pytest.fixture
def calls(monkeypatch):
    """Those that reach our kernels."""
    seen, route = [], sdpa.route
    monkeypatch.setattr(sdpa, "route", lambda *arguments: seen.append(arguments) or route(*arguments))
    return seen


@torch.no_grad()
def assert_unchanged(model, inputs, **keywords):
    model = model.to(inputs.device, torch.bfloat16).eval()
    with replace_sdpa():
        found = model(inputs, **keywords)
    assert torch.nn.functional.scaled_dot_product_attention is torchs and torch.backends.mha.get_fastpath_enabled()
    assert_accurate(found, copy.deepcopy(model).float()(inputs.float(), **keywords), model(inputs, **keywords), "out")


def test_torchs_own_layers_come_to_us(torch_device, calls):
    padding = torch.arange(9, device=torch_device) >= torch.tensor([[9], [5]], device=torch_device)
    layer = torch.nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    assert_unchanged(layer, normal(torch_device, 2, 9, 64), src_key_padding_mask=padding)
    assert len(calls) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "beit_base_patch16_224", "maxvit_nano_rw_256"])
def test_a_model_of_timm_comes_to_us(torch_device, calls, handovers, name):
    model, side = pytest.importorskip("timm").create_model(name), int(name[-3:])
    assert_unchanged(model, normal(torch_device, 2, 3, side, side))
    assert calls and not handovers()
