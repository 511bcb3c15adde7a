"""Runs the Python examples of each page, in order, as one program."""

import re
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch

import fmha_runtime as fmha
from tests.adapters.plain import normal

DOCS = Path(__file__).parents[2] / "docs"


def run(page, device, **names):
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    for number, block in enumerate(blocks, 1):
        exec(compile(block.replace('"cuda"', f'"{device}"'), f"{page}, example {number}", "exec"), names)
    return names


@pytest.mark.parametrize("page", ["torch.md", "flash-attn.md", "transformers.md"])
def test_a_page_on_torch(torch_device, page):
    torch.manual_seed(0)
    with torch.compiler.set_stance(force_backend="aot_eager" if torch_device == "cpu" else None):
        assert run(page, torch_device)["out"].isfinite().all()


def test_the_page_on_jax(jax_device):
    names = run("jax.md", jax_device)
    assert names["jnp"].allclose(names["out"], names["mapped"], atol=1e-2)


def test_the_api_page(torch_device):
    q, k, v = normal(torch_device, 3, 1, 80, 1, 64)
    written = fmha.attention(q, k, v)
    run("api.md", torch_device, q=q, k=k, v=v, q_address=q.data_ptr(), out_address=written.data_ptr(), stream=0)
    assert torch.equal(written, fmha.attention(q, k, v, causal=True))
