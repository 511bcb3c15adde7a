"""Arguments that several kernels share, under the names that `build_kernels.attention` gives them."""

from __future__ import annotations

import math
from collections.abc import Mapping

from fmha_runtime.dtypes import ITEM_BYTES
from fmha_runtime.errors import ArgumentError
from fmha_runtime.packs.convention import MOST_OFFSET
from fmha_runtime.packs.manifest import Kernel
from fmha_runtime.problem.attention import Problem
from fmha_runtime.problem.layout import Layout
from fmha_runtime.problem.options import AUX, OPTIONS
from fmha_runtime.problem.rules import expect_dtype
from fmha_runtime.problem.sizes import ceil_div, least
from fmha_runtime.recipes.steps import Address, Argument

Arguments = dict[str, Argument]


def nested(prefix: str, arguments: Mapping[str, Argument]) -> Arguments:
    return {f"{prefix}.{name}": value for name, value in arguments.items()}


def divisor(value: int) -> Arguments:
    shift = (value - 1).bit_length()
    return {"value": value, "multiplier": ceil_div(1 << (30 + shift), value), "shift": shift}


def _strided(operands: Mapping[str, Layout], name: str, axes: Mapping[str, int]) -> Arguments:
    layout = operands.get(name)
    strides = {axis: layout.strides[i] * ITEM_BYTES[layout.dtype] if layout else 0 for axis, i in axes.items()}
    return {"address": Address(name), **{f"{axis}_stride": stride for axis, stride in strides.items()}}


def vectors(operands: Mapping[str, Layout], name: str) -> Arguments:
    """An `Array` over an operand laid out as (batch, row, head, dim)."""
    return _strided(operands, name, {"batch": 0, "row": 1, "head": 2})


def row_source(operands: Mapping[str, Layout], name: str) -> Arguments:
    """Such an array, whose rows are copied without a tensor map."""
    layout = operands.get(name)
    row_bytes = layout.shape[3] * ITEM_BYTES[layout.dtype] if layout else 0
    return nested("array", vectors(operands, name)) | {"row_bytes": row_bytes}


def row_sources(operands: Mapping[str, Layout], *names: str) -> Arguments:
    """For a kernel that has no tensor maps."""
    return {key: value for name in names for key, value in nested(f"{name}_rows", row_source(operands, name)).items()}


def numbers(operands: Mapping[str, Layout], name: str) -> Arguments:
    """An `Array` over an operand laid out as (batch, head, row)."""
    return _strided(operands, name, {"batch": 0, "row": 2, "head": 1})


def lists(operands: Mapping[str, Layout], name: str) -> Arguments:
    """Over an operand laid out as (batch, row, index)."""
    return _strided(operands, name, {"batch": 0, "row": 1})


def table(operands: Mapping[str, Layout], name: str) -> Arguments:
    """A `Table` over an operand laid out as (batch, head)."""
    return _strided(operands, name, {"batch": 0, "head": 1})


def sinks(problem: Problem) -> Arguments:
    logits = {**_strided(problem.operands, "sinks", {"head": 0}), "batch_stride": 0}
    layout = problem.operands.get("sinks")
    return {**nested("logits", logits), "item_bytes": ITEM_BYTES[layout.dtype] if layout else 0}


def sequences(problem: Problem) -> Arguments:
    unowned = "out" in problem.allocated and "cu_seqlens_q" in problem.operands
    return {
        "queries.cu_seqlens": Address("cu_seqlens_q"),
        "queries.rows": problem.operands["q"].shape[1],
        "keys.cu_seqlens": Address("cu_seqlens_k"),
        "keys.rows": problem.key_rows,
        "seqlens_q": Address("seqlens_q"),
        "seqlens_k": Address("seqlens_k"),
        "top_left": int(problem.settings["top_left"]),
        "q_offsets": Address("q_offsets"),
        "poison": math.nan,
        "batch": problem.batch,
        "count": problem.batch + 2 * unowned,
    }


def reaches(problem: Problem) -> tuple[int, int]:
    """The window's sides. An unbounded one takes in every key, wherever the diagonal is."""
    left, right = problem.settings["window"]
    ends = (2 * MOST_OFFSET,) * 2 if problem.has("q_offsets") else (problem.key_rows, problem.operands["q"].shape[1])
    ends = ends[::-1] if problem.settings["top_left"] else ends
    return ends[0] if left is None else least(left, ends[0]), ends[1] if right is None else least(right, ends[1])


def window(problem: Problem) -> Arguments:
    left, right = reaches(problem)
    chunk = divisor(problem.settings["chunk"] or 1) | {"value": problem.settings["chunk"] or 0}
    return {"left": left, "right": right, **nested("chunk", chunk)}


def scalars(problem: Problem) -> Arguments:
    """Each setting that is a float, under its parameter's name. One that is not given is 0."""
    floats = (option for option in OPTIONS if option.schema == "float?" and option.name in problem.settings)
    return {option.parameter: problem.settings[option.name] or 0.0 for option in floats if option.parameter}


def scoring(problem: Problem) -> Arguments:
    arguments = nested("slopes", table(problem.operands, "alibi_slopes"))
    for name in ("q_descale", "k_descale", "v_descale"):
        arguments |= nested(name, table(problem.operands, name))
    return arguments


def aux(problem: Problem, kernel: Kernel) -> Arguments:
    """Refuses arrays other than those that the kernel's variant was built for."""
    given = {name: problem.operands[name] for name in AUX if name in problem.operands}
    if tuple(given) != AUX[: len(kernel.aux_dtypes)]:
        wanted = ", ".join(kernel.aux_dtypes)
        raise ArgumentError(f"aux has {len(given)} arrays; the variant {kernel.spec.variant} needs ({wanted})")
    arguments: Arguments = {}
    for (name, layout), dtype, rank in zip(given.items(), kernel.aux_dtypes, kernel.aux_ranks, strict=True):
        expect_dtype(name, layout, (dtype,))
        if len(layout.shape) != rank:
            raise ArgumentError(f"{name} has shape {layout.shape}; the variant {kernel.spec.variant} needs {rank} axes")
        arguments[f"{name}.address"] = Address(name)
        for i, (extent, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
            arguments |= nested(f"{name}.axis{i}", {"last": extent - 1, "stride": stride * ITEM_BYTES[dtype]})
    return arguments
