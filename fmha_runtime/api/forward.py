"""The forward pass: `attention`, `plan` and `why_not`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fmha_runtime.api.calls import Array, execute, implemented_by, refusal
from fmha_runtime.api.plans import Plan
from fmha_runtime.api.structures import Operation
from fmha_runtime.packs import catalog
from fmha_runtime.packs.cards import Card
from fmha_runtime.problem.attention import Problem, attention_problem
from fmha_runtime.problem.layout import Layout
from fmha_runtime.problem.options import Pass
from fmha_runtime.recipes.forward import forward_recipe
from fmha_runtime.recipes.steps import Job, fitting


def _job(arrays: Mapping[str, Layout], settings: Mapping[str, Any], card: Card) -> Job:
    problem = attention_problem(arrays, settings)
    recipe = fitting(partial(forward_recipe, problem, card), catalog.in_use())
    aliases = {"v": "k"} if problem.values_in_keys else {}
    return Job(recipe, problem.operands, problem.results, aliases, sequence_check(problem))


FORWARD = Operation.of_pass("attention", Pass.FORWARD, _job)


def attend(operation: Operation, q: Array, k: Array, v: Array, options: Mapping[str, Any]) -> Any:
    """`attention`, by `FORWARD` or a form of it."""
    given = {"q": q, "k": k, "v": v, **options}
    given |= execute(operation, given)
    return (given["out"], given["lse"]) if options.get("return_lse") else given["out"]


def _attention(q: Array, k: Array, v: Array, **options: Any) -> Any:
    return attend(FORWARD, q, k, v, options)


@implemented_by(_attention)
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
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
    page_table: Array | None = None,
    q_rope: Array | None = None,
    key_indices: Array | None = None,
    q_descale: Array | float | None = None,
    k_descale: Array | float | None = None,
    v_descale: Array | float | None = None,
    fp8_weights: bool = False,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    block_counts: Array | None = None,
    block_indices: Array | None = None,
    full_block_counts: Array | None = None,
    full_block_indices: Array | None = None,
    block_size: int | None = None,
    variant: str | None = None,
    aux: Sequence[Array] = (),
    return_lse: bool = False,
    out: Array | None = None,
    lse: Array | None = None,
    workspace: Array | None = None,
    stream: Any = None,
) -> Any:
    """Exact attention. Returns `out`, or `(out, lse)` if `return_lse`, in the kind of array that `q` is.

    Arrays are dense (batch, seq, heads, dim); packed (tokens, heads, dim), with `cu_seqlens_*`; or, for `k` and `v`,
    paged (pages, page_size, kv_heads, dim), with `page_table` and `seqlens_k`. Row i sees keys c - left to c + right of
    `window`, and `causal` makes right 0. There c is i + len_k - len_q, or with `q_offsets` i plus its sequence's.

    The call is queued on `stream`, by default the current one of q's framework, and never waits for the GPU.
    A bad argument raises an FmhaError before anything is launched.
    """


def plan(q: Array, k: Array, v: Array, **options: Any) -> Plan:
    """Validates a call with `attention`'s arguments and loads its kernels, but launches nothing."""
    return Plan(FORWARD, {"q": q, "k": k, "v": v, **options})


def why_not(q: Array, k: Array, v: Array, **options: Any) -> str | None:
    """None if `attention` would take these arguments, or else its reason. It launches nothing, and reads no array."""
    return refusal(FORWARD, {"q": q, "k": k, "v": v, **options})


def sequence_check(problem: Problem) -> Callable[[Callable[[str], Any]], None] | None:
    """A job's `inspect`, for a problem that has lengths or lists on the device."""
    is_ragged = problem.has("cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k", "q_offsets", "key_indices")
    return partial(_check_sequences, problem) if is_ragged or problem.is_sparse else None


def _check_sequences(problem: Problem, fetch: Callable[[str], Any]) -> None:
    from fmha_runtime.problem.contents import check_sequences

    check_sequences(problem, fetch)
