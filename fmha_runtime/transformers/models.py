"""Which models can use an attention function at all. transformers lets any model be given any registered name."""

from __future__ import annotations

import inspect
import sys
from functools import cache, wraps
from typing import Any

from transformers import PreTrainedModel

from fmha_runtime.errors import ArgumentError
from fmha_runtime.torch.handover import log_once

NAME = "fmha_aot"

WITH_ADDITIVE_MASKS: set[type] = set()
"""The configurations of models that cannot use sdpa. If they compute with a mask, they expect eager's."""


@cache
def screen() -> None:
    """From now on, each model that is given our name is looked at first."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @wraps(choose)
    def screened(model: Any, requested_attention: str | None, *others: Any, **keywords: Any) -> Any:
        return choose(
            model, _name_for(model) if requested_attention == NAME else requested_attention, *others, **keywords
        )

    PreTrainedModel.get_correct_attn_implementation = screened


def _name_for(model: Any) -> str:
    kind = type(model)
    source = _source(kind)
    if source and (not kind._can_set_attn_implementation() or "_ATTENTION_CLASSES[" in source):
        reason = f"{kind.__name__} has attention of its own, and cannot use an attention interface"
    elif "block_indices=" in source:
        reason = f"{kind.__name__} picks blocks of keys, and tells only sdpa and eager which are padding"
    else:
        if not model._supports_sdpa:
            WITH_ADDITIVE_MASKS.add(type(model.config))
        return NAME
    if not model._supports_sdpa:
        raise ArgumentError(f'{reason}; load it with attn_implementation="eager"')
    log_once(reason)
    return "sdpa"


def _source(kind: type) -> str:
    """Of its module. A class that was typed into a notebook has none, and transformers then cannot tell either."""
    module = sys.modules.get(kind.__module__)
    return inspect.getsource(module) if module and str(getattr(module, "__file__", "")).endswith(".py") else ""
