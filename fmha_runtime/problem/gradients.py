"""The rules for the backward pass's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fmha_runtime.dtypes import HALVES
from fmha_runtime.errors import ArgumentError
from fmha_runtime.problem.attention import Problem, attention_problem
from fmha_runtime.problem.layout import Layout
from fmha_runtime.problem.options import DIFFERENTIABLE, Pass
from fmha_runtime.problem.rules import batched, expect_dtype, expect_given, result, rows


def gradient_problem(arrays: Mapping[str, Layout], given: Mapping[str, Any]) -> Problem:
    """The forward call's problem, with the gradients among its operands."""
    expect_given(arrays, ("q", "k", "v", "dout", "out", "lse"))
    for name in "qkv":
        expect_dtype(name, arrays[name], HALVES)
    problem = attention_problem(arrays, given, Pass.BACKWARD)
    if problem.values_in_keys:
        raise ArgumentError(f"q has head dim {arrays['q'].shape[-1]}; the backward pass needs 512 or less")
    wants_dbias = problem.settings["return_dbias"] or "dbias" in arrays
    for name, is_wanted in (("sinks", "dsinks" in arrays), ("bias", wants_dbias)):
        if is_wanted and name not in arrays:
            raise ArgumentError(f"d{name} was asked for without {name}")
    if wants_dbias and problem.settings["softcap"]:
        raise ArgumentError("dbias was asked for with softcap; need one or the other")

    def gradient(name: str) -> Layout:
        return result(arrays, f"d{name}", arrays[name].shape, arrays[name].dtype)

    results = {
        f"d{name}": gradient(name) for name in DIFFERENTIABLE if name in arrays and (name != "bias" or wants_dbias)
    }
    operands = {**problem.operands, **{f"d{name}": rows(f"d{name}", gradient(name)) for name in ("q", "k", "v", "out")}}
    if "dlse" in arrays:
        operands["dlse"] = batched(gradient("lse"), 3)
    if "sinks" in arrays:
        operands["dsinks"] = batched(results["dsinks"], 2)
    if wants_dbias:
        dbias = results["dbias"]
        if dbias != Layout.of(dbias.shape, dbias.dtype):
            raise ArgumentError(f"dbias has strides {dbias.strides}; need a contiguous array")
        operands["dbias"] = Layout.of((1,) * (4 - len(dbias.shape)) + dbias.shape, dbias.dtype)
    return replace(problem, operands=operands, results=results)
