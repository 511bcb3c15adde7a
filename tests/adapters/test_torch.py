"""`fmha_runtime.torch`: gradients, the operators, compilation, autocast, checkpointing and graphs."""

from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fmha_runtime as fmha
from fmha_runtime.torch import attention, operators, passes
from fmha_runtime.torch.routes import attention_by_head
from tests.adapters import plain
from tests.adapters.plain import check, integers, normal


@pytest.fixture
def qkv(torch_device):
    torch.manual_seed(0)
    return [normal(torch_device, 1, rows, heads, 64) for rows, heads in ((20, 2), (33, 1), (33, 1))]


@pytest.fixture
def leaves(qkv):
    return [x.requires_grad_() for x in qkv]


def gradients(function, inputs):
    out = function(*inputs)
    return out, *torch.autograd.grad(out.float().square().sum(), inputs)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("way", ["eager", "with a graph of the gradients", "traced"])
def test_inputs_by_head(torch_device, batch, way):
    leaves = [normal(torch_device, batch, *sizes, 64).requires_grad_() for sizes in ((20, 4), (33, 2), (33, 2))]
    out, *expected = gradients(partial(attention, causal=True, deterministic=True), leaves)
    by_head = [x.detach().transpose(1, 2).contiguous().requires_grad_() for x in leaves]
    with torch.no_grad():
        assert_same(attention_by_head(*by_head, causal=True), out)

    def run(*inputs):
        out = attention_by_head(*inputs, causal=True, deterministic=True)
        return out, *torch.autograd.grad(out.float().square().sum(), inputs, create_graph="graph" in way)

    got = (make_fx(run)(*by_head) if way == "traced" else run)(*by_head)
    assert_same(got, (out, *(x.transpose(1, 2) for x in expected)))


def test_every_option_reaches_both_passes(torch_device, qkv):
    slopes = torch.tensor([0.5, 0.1], device=torch_device)
    options = {"window": (9, 2), "scale": 0.3, "softcap": 4.0, "alibi_slopes": slopes}
    check(
        lambda q, k, v, sinks: attention(q, k, v, sinks=sinks, return_lse=True, **options),
        lambda q, k, v, sinks: plain.attention(q, k, v, sinks=sinks, **options),
        *qkv,
        normal(torch_device, 2, dtype=torch.float32),
    )


def test_packed_sequences(torch_device, qkv):
    bounds = (0, 7, 7, 20), (0, 12, 15, 33)
    packing = {f"cu_seqlens_{side}": integers(torch_device, *each) for side, each in zip("qk", bounds, strict=True)}
    check(
        partial(attention, **packing, max_seqlen_q=13, causal=True),
        lambda q, k, v: plain.packed(q, k, v, *bounds, causal=True)[0],
        *(x[0].half() for x in qkv),
    )


@pytest.mark.parametrize("used", [0, 1], ids=["out", "lse"])
def test_the_gradient_of_a_sum_of_one_result(qkv, used):
    def summed(function):
        return lambda q, k: function(q, k, qkv[2].to(q.dtype))[used].sum((0, 2))

    check(summed(partial(attention, return_lse=True)), summed(plain.attention), *qkv[:2])


def test_sinks_alone_can_need_a_gradient(torch_device, qkv):
    sinks = normal(torch_device, 2).requires_grad_()
    attention(*qkv, sinks=sinks, return_lse=True)[1].sum().backward()
    assert sinks.grad.dtype == torch.bfloat16 and (sinks.grad > 0).all()


def test_a_call_with_no_gradient_goes_straight_to_the_core(qkv, monkeypatch):
    monkeypatch.delattr(passes, "checked")
    assert_same(attention(*qkv, causal=True), fmha.attention(*qkv, causal=True))
    with torch.no_grad():
        out = torch.empty_like(qkv[0])
        assert attention(*(x.requires_grad_() for x in qkv), out=out) is out


def in_order(q, k, v, parameters=operators.FORWARD, deterministic=False, results=(), **options):
    arguments = passes.checked(q, k, v, options) | dict(results, deterministic=deterministic)
    return operators.in_order([(option.name, option.default) for option in parameters], arguments)


def test_opcheck(torch_device, leaves):
    sinks = normal(torch_device, 2, dtype=torch.float32).requires_grad_()
    arguments = in_order(*leaves, sinks=sinks, causal=True, deterministic=True)
    torch.library.opcheck(operators.attention, arguments)


@pytest.mark.gpu
def test_opcheck_of_packed_paged_and_backward_calls(torch_device, qkv):
    q, k, v = (x[0] for x in qkv)
    packing = {"cu_seqlens_q": integers(torch_device, 0, 7, 20), "cu_seqlens_k": integers(torch_device, 0, 9, 33)}
    packed = in_order(*(x.clone().requires_grad_() for x in (q, k, v)), **packing, max_seqlen_q=13)
    torch.library.opcheck(operators.attention, packed)

    pages = normal(torch_device, 3, 16, 1, 64, dtype=torch.float8_e4m3fn)
    paging = {"page_table": integers(torch_device, [2, 0]), "seqlens_k": integers(torch_device, 25), "k_descale": 0.5}
    paged = in_order(qkv[0].to(pages.dtype), pages, pages, **paging)
    torch.library.opcheck(operators.attention, paged, test_utils=("test_faketensor", "test_aot_dispatch_dynamic"))

    out, lse = attention(*qkv, return_lse=True)
    results = {"dout": torch.randn_like(out), "out": out, "lse": lse}
    arguments = in_order(*qkv, operators.BACKWARD, deterministic=True, results=results)
    torch.library.opcheck(operators.attention_backward, arguments)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_one_compiled_graph_serves_every_length(torch_device, backend):
    def layer(fused, sinks, bounds):
        q, k, v = (fused * 0.5).unbind(1)
        packing = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": len(q) - 3}
        return attention(q, k, v, sinks=sinks, window=(5, None), causal=True, deterministic=True, **packing) * 2

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for stance, tokens in (("default", 19), ("fail_on_recompile", 30)):
        inputs = [normal(torch_device, *shape).requires_grad_() for shape in ((tokens, 3, 1, 64), (1,))]
        bounds = integers(torch_device, 0, 5, 8, tokens)
        with torch.compiler.set_stance(stance):
            got = gradients(partial(compiled, bounds=bounds), inputs)
        assert_same(got, gradients(partial(layer, bounds=bounds), inputs))


def test_tracers_see_the_operator(qkv):
    q, k, v = qkv
    traced = make_fx(lambda q: attention(q, k, v))(q)
    assert_same(traced(-q), attention(-q, k, v))
    with FakeTensorMode() as mode:
        out, lse = attention(mode.from_tensor(q), mode.from_tensor(k), mode.from_tensor(v)[..., :32], return_lse=True)
    assert (out.shape, lse.shape, lse.dtype) == ((1, 20, 2, 32), (1, 2, 20), torch.float32)
    assert attention(*(x.to("meta", torch.float8_e4m3fn) for x in qkv), q_descale=2.0).dtype == torch.bfloat16


@pytest.mark.parametrize("compiles", [False, True])
def test_autocast(torch_device, qkv, compiles):
    def layer(q, k, v, sinks):
        with torch.autocast(torch_device, torch.float16):
            return attention(q, k, v, sinks=sinks, deterministic=True)

    inputs = [x.requires_grad_() for x in (qkv[0].float(), *qkv[1:], normal(torch_device, 2))]
    got = gradients(torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer, inputs)
    assert [x.dtype for x in got] == [torch.float16, *(x.dtype for x in inputs)]
    assert_same(got[0], fmha.attention(*(x.detach().half() for x in qkv), sinks=inputs[3].detach().float()))


SAVING = partial(create_selective_checkpoint_contexts, [torch.ops.fmha_aot.attention.default])


@pytest.mark.parametrize(
    "options", [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": SAVING}]
)
def test_checkpointing(leaves, options):
    layer = partial(attention, causal=True, deterministic=True)
    checkpoint(layer, *leaves, **options).float().square().sum().backward()
    assert_same([x.grad for x in leaves], gradients(layer, leaves)[1:])


def test_torchs_own_switch_makes_gradients_deterministic(leaves, monkeypatch):
    asked = []

    def record(operation, given):
        asked.append(given["deterministic"])
        return {f"d{name}": torch.zeros_like(given[name]) for name in "qkv"}

    out = attention(*leaves)
    monkeypatch.setattr(passes, "execute", record)
    for enabled in (False, True):
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda enabled=enabled: enabled)
        out.sum().backward(retain_graph=True)
    assert asked == [False, True]


@pytest.mark.gpu
def test_a_training_step_in_a_cuda_graph(leaves):
    layer = partial(attention, causal=True, deterministic=True)
    graphed = torch.cuda.make_graphed_callables(lambda *x: layer(*x), tuple(leaves))
    for _ in range(3):
        inputs = [torch.randn_like(x).requires_grad_() for x in leaves]
        assert_same(gradients(graphed, inputs), gradients(layer, inputs))


@pytest.mark.gpu
def test_compiled_cuda_graphs(qkv):
    compiled = torch.compile(partial(attention, num_splits=2), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        inputs = [torch.randn_like(x) for x in qkv]
        assert_same(compiled(*inputs), attention(*inputs, num_splits=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda q: {"alibi_slopes": q.new_ones(2).float().requires_grad_()}, "alibi_slopes needs a gradient"),
        (lambda q: {"variant": "bias", "aux": (q,)}, "aux0 needs a gradient"),
        (lambda q: {"out": torch.empty_like(q)}, "out was given"),
        (lambda q: {"dropout_p": 0.1}, "no option dropout_p"),
        (lambda q: {"window": 3}, "window is 3"),
        (lambda q: {"seqlens_k": [3]}, "seqlens_k is a list"),
        (lambda q: {"k": None}, "k is a NoneType"),
        (lambda q: {"q": q.float()}, "q has dtype float32"),
        (lambda q: {"softcap": -1.0}, "softcap is -1.0"),
    ],
)
def test_refusal(leaves, options, message):
    with pytest.raises(fmha.FmhaError, match=message):
        attention(**dict(zip("qkv", leaves, strict=True)) | options(leaves[0]))


def test_a_paged_call_has_no_gradient_and_no_call_has_a_second(torch_device, leaves):
    q, k, v = leaves
    paging = {"page_table": integers(torch_device, [0]), "seqlens_k": integers(torch_device, 9)}
    with pytest.raises(fmha.ArgumentError, match="page_table has no backward"):
        attention(q, k[:, :16], v[:, :16], **paging).sum().backward()
    (dq,) = torch.autograd.grad(attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="attention_backward"):
        dq.sum().backward()


def test_a_tangent_is_not_dropped(qkv):
    q, k, v = qkv
    with pytest.raises(fmha.ArgumentError, match="k has a tangent"):
        torch.func.jvp(lambda k: attention(q, k, v), (k,), (k,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(fmha.ArgumentError, match="v has a tangent"):
        attention(q, k, torch.autograd.forward_ad.make_dual(v, v))


def test_mla_in_two_parts_with_listed_keys(torch_device):
    q, k = normal(torch_device, 1, 1, 4, 576), normal(torch_device, 1, 9, 1, 576)
    listed = k[:, [7, 2]]
    expected = attention(q, listed, listed[..., :512])

    def sparse(q):
        indices = integers(torch_device, [[7, 2, -1]])
        return attention(q[..., :512], k, k[..., :512], q_rope=q[..., 512:].detach(), key_indices=indices)

    assert_same(torch.compile(sparse, backend="aot_eager", fullgraph=True)(q), expected)
    with pytest.raises(fmha.ArgumentError, match="key_indices has no backward"):
        sparse(q.requires_grad_()).sum().backward()
