"""Runs the Python examples of each page, in order, as one program."""

import re
from functools import partial
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch

import fmha_runtime as fmha
from tests.adapters.plain import attention, check, normal

DOCS = Path(__file__).parents[2] / "docs"


def run(page, device, **names):
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    for number, block in enumerate(blocks, 1):
        exec(compile(block.replace('"cuda"', f'"{device}"'), f"{page}, example {number}", "exec"), names)
    return names


@pytest.fixture
def on_torch(torch_device):
    torch.manual_seed(0)
    with torch.compiler.set_stance(force_backend="aot_eager" if torch_device == "cpu" else None):
        yield partial(run, device=torch_device)


@pytest.mark.parametrize(("page", "window"), [("torch.md", (31, 0)), ("flash-attn.md", (-1, 0))])
def test_a_page_on_torch(on_torch, page, window):
    names = on_torch(page)
    inputs = [names[name].detach() for name in "qkv"]
    check(lambda *_: names["out"], lambda *x: attention(*x, window=window)[0], *inputs, gradients=False)


def test_the_page_on_transformers(on_torch):
    names = on_torch("transformers.md")
    model = names["model"]
    model.set_attn_implementation("eager")
    apart = torch.cat([model(part).logits for part in names["packed"].split(4, 1)], 1)
    torch.testing.assert_close(names["out"], apart, rtol=0.02, atol=0.02)


def test_the_page_on_jax(jax_device):
    names = run("jax.md", jax_device)
    assert names["jnp"].allclose(names["out"], names["mapped"], atol=1e-2)


def test_the_api_page(torch_device):
    q, k, v = normal(torch_device, 3, 1, 80, 1, 64)
    written = fmha.attention(q, k, v)
    run("api.md", torch_device, q=q, k=k, v=v, q_address=q.data_ptr(), out_address=written.data_ptr(), stream=0)
    assert torch.equal(written, fmha.attention(q, k, v, causal=True))


def test_the_page_on_long_context(on_torch, torch_device):
    q, k, v = normal(torch_device, 3, 1, 300, 1, 64)
    out = on_torch("long-context.md", q=q, k=k, v=v)["out"]
    check(lambda *_: out, lambda *x: attention(*x, window=(99, 0))[0], q, k, v, gradients=False)
