"""FlashInfer's back ends on a serving cell. It is imported only when one is planned, since that may start CUDA.

A wrapper is planned once, for the cell's exact lengths, and only `run` is captured. `use_cuda_graph` is left off: it
is for planning again between replays, and would size tiles and grids for the worst batch. Each is given its output,
which the prefill wrapper would otherwise fill with zeros first.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fmha_runtime.commands.bench.inputs import bounds, int32
from fmha_runtime.commands.bench.serving_cells import FP8, ServingCell
from fmha_runtime.commands.bench.serving_inputs import Attend, Step

WORKSPACE_BYTES = 256 * 2**20
"""Twice what FlashInfer recommends."""
FIXED_SPLIT_KEYS = 2048
XQA_PAGE_SIZES = (16, 32, 64, 128)


@dataclass(frozen=True)
class BackEnd:
    name: str
    plan: Callable[[Step], Attend]
    refusal: Callable[[ServingCell], str]
    """Why it cannot run a cell, or else nothing. FlashInfer would fail only after compiling, or ignore an option."""
    module: Callable[[ServingCell], str]
    """Tells apart the cells for which FlashInfer compiles different modules."""


def _workspace(step: Step) -> Tensor:
    """XQA keeps semaphores in it, which must start at zero."""
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=step.device)


def _layout(step: Step) -> dict[str, Tensor]:
    """As the MLA wrapper and `BatchAttention` name them."""
    return {
        "qo_indptr": bounds(step.cell.queries, step.device),
        "kv_indptr": bounds(step.cell.pages, step.device),
        "kv_indices": step.pages,
        "kv_len_arr": step.key_lengths(),
    }


def _settings(step: Step) -> dict[str, Any]:
    """What every `plan` takes. A single query sees all keys, and FlashInfer's own decode wrapper gives it no mask."""
    return {
        "page_size": step.cell.page_size,
        "causal": max(step.cell.queries) > 1,
        "sm_scale": step.cell.head_dim**-0.5,
        "q_data_type": torch.bfloat16,
        "kv_data_type": step.layers[0].k.dtype,
    }


def _heads(cell: ServingCell) -> dict[str, int]:
    return {
        "num_qo_heads": cell.heads,
        "num_kv_heads": cell.kv_heads,
        "head_dim_qk": cell.head_dim,
        "head_dim_vo": cell.value_dim,
    }


def _scales(step: Step) -> dict[str, float]:
    return {"k_scale": step.k_descale, "v_scale": step.v_descale} if step.cell.cache_dtype == FP8 else {}


def _paged(backend: str, step: Step) -> Attend:
    """The prefill wrapper. The decode wrapper runs the same kernels when it uses tensor cores."""
    import flashinfer

    cell = step.cell
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(step), kv_layout="NHD", backend=backend)
    wrapper.plan(
        qo_indptr=bounds(cell.queries, step.device),
        paged_kv_indptr=bounds(cell.pages, step.device),
        paged_kv_indices=step.pages,
        paged_kv_last_page_len=int32(tuple((keys - 1) % cell.page_size + 1 for keys in cell.keys), step.device),
        fixed_split_size=FIXED_SPLIT_KEYS // cell.page_size if cell.batch_invariant else None,  # It counts pages.
        **_heads(cell),
        **_settings(step),
    )
    return lambda layer, out: wrapper.run(layer.q, (layer.k, layer.v), out=out, **_scales(step))


def _mla(backend: str, step: Step) -> Attend:
    import flashinfer

    cell = step.cell
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(_workspace(step), backend=backend)
    wrapper.plan(
        metadata=flashinfer.mla.MLAPlanMetadata.csr(**_layout(step)),
        num_heads=cell.heads,
        head_dim_ckv=cell.value_dim,
        head_dim_kpe=cell.head_dim - cell.value_dim,
        **_settings(step),
    )
    return lambda layer, out: wrapper.run(query=layer.q, kv_cache=layer.k.squeeze(2), out=out)


def _paged_or_mla(backend: str, step: Step) -> Attend:
    return (_mla if step.cell.is_mla else _paged)(backend, step)


def _batch(step: Step) -> Attend:
    """The persistent kernel for batches that mix prefill with decode."""
    import flashinfer

    wrapper = flashinfer.BatchAttention(kv_layout="NHD", device=str(step.device))
    wrapper.plan(**_layout(step), **_heads(step.cell), **_settings(step))
    return lambda layer, out: wrapper.run(layer.q, (layer.k, layer.v), out=out, **_scales(step))


def _xqa_mask(step: Step) -> Tensor:
    """A 32-bit word for each query, as two halves. Bit j says whether it sees the key of its sequence's query j."""
    words = tuple((2 << query) - 1 for query in range(step.cell.queries[0]))
    return int32(words, step.device).repeat(len(step.cell.sequences), 1)[..., None].view(torch.uint16)


def _xqa(step: Step) -> Attend:
    """TensorRT-LLM's decode kernels, which need no plan."""
    import flashinfer

    cell = step.cell
    decode = partial(
        flashinfer.decode.xqa_batch_decode_with_kv_cache,
        workspace_buffer=_workspace(step),
        block_tables=step.page_table(),
        seq_lens=step.key_lengths(),
        max_seq_len=max(cell.keys),
        bmm1_scale=step.k_descale * cell.head_dim**-0.5,
        bmm2_scale=step.v_descale,
        kv_layout="NHD",
        q_len_per_req=cell.queries[0],
        mask=_xqa_mask(step) if cell.queries[0] > 1 else None,
    )
    return lambda layer, out: decode(layer.q, (layer.k, layer.v), out=out)


def _fa3_refusal(cell: ServingCell) -> str:
    if cell.batch_invariant:
        return "no fixed split size"
    return "no fp8 cache with 16-bit queries" if cell.cache_dtype == FP8 else ""


def _batch_refusal(cell: ServingCell) -> str:
    if cell.batch_invariant:
        return "no fixed split size"
    return "no MLA" if cell.is_mla else ""


def _xqa_refusal(cell: ServingCell) -> str:
    if not cell.is_decode:
        return "no prefill"
    if cell.page_size not in XQA_PAGE_SIZES:
        return f"no pages of {cell.page_size}"
    return _batch_refusal(cell)


def _module(cell: ServingCell) -> str:
    return f"{cell.cache_dtype} d{cell.head_dim}"


def _xqa_module(cell: ServingCell) -> str:
    return f"{_module(cell)} group{cell.heads // cell.kv_heads} q{cell.queries[0]} page{cell.page_size}"


BACK_ENDS = (
    BackEnd("FI-fa2", partial(_paged_or_mla, "fa2"), lambda cell: "", _module),
    BackEnd("FI-fa3", partial(_paged_or_mla, "fa3"), _fa3_refusal, _module),
    BackEnd("FI-xqa", _xqa, _xqa_refusal, _xqa_module),
    BackEnd("FI-batch", _batch, _batch_refusal, _module),
)
