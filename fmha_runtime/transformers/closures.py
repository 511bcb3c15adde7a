"""Which of transformers' factories made a mask function, and from which arguments."""

from __future__ import annotations

import inspect
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import torch
from transformers import masking_utils

_NAMES = (
    "and_masks",
    "or_masks",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
    "chunked_overlay",
    "blockwise_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
)
_FACTORIES = {name: factory for name, factory in vars(masking_utils).items() if name in _NAMES}
_FACTORY_OF_CODE = {
    constant: name
    for name, factory in _FACTORIES.items()
    for constant in factory.__code__.co_consts
    if isinstance(constant, CodeType)
}


def origin(function: Any) -> tuple[str | None, dict[str, Any]]:
    if torch.compiler.is_dynamo_compiling():
        return getattr(function, "fmha_origin", None) or (None, {})
    code: Any = getattr(function, "__code__", None)
    if code not in _FACTORY_OF_CODE:
        return None, {}
    cells = zip(code.co_freevars, function.__closure__, strict=True)
    return _FACTORY_OF_CODE[code], {name: cell.cell_contents for name, cell in cells}


@cache
def label_when_compiled() -> None:
    """Dynamo cannot look into a closure, so it is given factories that label theirs."""
    for name, factory in _FACTORIES.items():
        torch.compiler.substitute_in_graph(factory, skip_signature_check=True)(_labelling(name, factory))


def _labelling(name: str, factory: Any) -> Any:
    twin = FunctionType(factory.__code__, factory.__globals__, argdefs=factory.__defaults__)  # it is not substituted
    parameters, rest, *_ = inspect.getfullargspec(factory)

    def make(*arguments: Any, **keywords: Any) -> Any:
        function = twin(*arguments, **keywords)
        given = {rest: arguments} if rest else dict(zip(parameters, arguments, strict=False))
        function.fmha_origin = name, given | keywords
        return function

    return make
