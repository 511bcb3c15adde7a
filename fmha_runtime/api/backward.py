"""The backward pass: `attention_backward` and `plan_backward`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from fmha_runtime.api.calls import Array, execute, implemented_by
from fmha_runtime.api.forward import sequence_check
from fmha_runtime.api.plans import Plan
from fmha_runtime.api.structures import Operation
from fmha_runtime.packs import catalog
from fmha_runtime.packs.cards import Card
from fmha_runtime.problem.gradients import gradient_problem
from fmha_runtime.problem.layout import Layout
from fmha_runtime.problem.options import Pass
from fmha_runtime.recipes.backward import backward_recipe
from fmha_runtime.recipes.steps import Job, fitting


class Gradients(NamedTuple):
    """Each has the shape and dtype of the input that it belongs to."""

    dq: Array
    dk: Array
    dv: Array
    dsinks: Array | None = None
    """None if the call has no sinks."""
    dbias: Array | None = None
    """None unless it was asked for."""


def _job(arrays: Mapping[str, Layout], settings: Mapping[str, Any], card: Card) -> Job:
    problem = gradient_problem(arrays, settings)
    recipe = fitting(partial(backward_recipe, problem, card), catalog.in_use())
    return Job(recipe, problem.operands, problem.results, inspect=sequence_check(problem))


BACKWARD = Operation.of_pass("attention_backward", Pass.BACKWARD, _job)


def _attention_backward(dout: Array, q: Array, k: Array, v: Array, out: Array, lse: Array, **options: Any) -> Gradients:
    given = {"q": q, "k": k, "v": v, "dout": dout, "out": out, "lse": lse, **options}
    given |= execute(BACKWARD, given)
    return Gradients(*map(given.get, Gradients._fields))


@implemented_by(_attention_backward)
def attention_backward(  # type: ignore[empty-body]
    dout: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    dlse: Array | None = None,
    deterministic: bool = False,
    causal: bool = False,
    window: Sequence[int | None] = (None, None),
    top_left: bool = False,
    chunk: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    dropout: float | None = None,
    dropout_seed: Array | None = None,
    sinks: Array | None = None,
    alibi_slopes: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    seqlens_q: Array | None = None,
    seqlens_k: Array | None = None,
    q_offsets: Array | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    block_counts: Array | None = None,
    block_indices: Array | None = None,
    full_block_counts: Array | None = None,
    full_block_indices: Array | None = None,
    block_size: int | None = None,
    variant: str | None = None,
    aux: Sequence[Array] = (),
    return_dbias: bool = False,
    dq: Array | None = None,
    dk: Array | None = None,
    dv: Array | None = None,
    dsinks: Array | None = None,
    dbias: Array | None = None,
    workspace: Array | None = None,
    stream: Any = None,
) -> Gradients:
    """The gradients of `out, lse = attention(q, k, v, ..., return_lse=True)`, given those of `out` and of `lse`.

    The options are the ones that the forward call had. Every element of every gradient is written: rows outside all
    sequences get zeros. With `deterministic`, every run gives the same bits; without, `dq` may differ in the last.

    The call is queued on `stream`, by default the current one of q's framework, and never waits for the GPU.
    A bad argument raises an FmhaError before anything is launched.
    """


def plan_backward(dout: Array, q: Array, k: Array, v: Array, out: Array, lse: Array, **options: Any) -> Plan:
    """Validates a call with `attention_backward`'s arguments and loads its kernels, but launches nothing."""
    return Plan(BACKWARD, {"q": q, "k": k, "v": v, "dout": dout, "out": out, "lse": lse, **options})
