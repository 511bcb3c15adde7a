"""Every argument of the two passes, declared once.

The cache of calls, the choice of kernels, torch's operators and JAX's rules all follow from this table. A new number
needs a row here and a place in the signatures; recipes hand it to the kernel parameter that its row names.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, Flag, auto
from functools import partial
from typing import Any

from fmha_runtime.errors import ArgumentError, ArgumentTypeError
from fmha_runtime.packs.convention import LEAST_BLOCK
from fmha_runtime.packs.manifest import MOST_AUX
from fmha_runtime.problem.rules import LIMIT, flag, integer, real

MOST_SPLITS = 256
MOST_DROPOUT = 0.9999
AUX = tuple(f"aux{i}" for i in range(MOST_AUX))
"""The names of the arrays that `aux` holds."""
BY_SCORE = ("bias", "mask", "dbias")
"""The arrays that are laid out as (batch, head, query, key)."""
BLOCK_LISTS = (("block_counts", "block_indices"), ("full_block_counts", "full_block_indices"))


class Pass(Flag):
    FORWARD = auto()
    BACKWARD = auto()
    BOTH = FORWARD | BACKWARD


class Form(Enum):
    INPUT = auto()
    """An array that is read."""
    OUTPUT = auto()
    """An array that is written, and allocated if left out."""
    SETTING = auto()
    """A Python value that is part of a plan."""
    SIZE = auto()
    """An int that may change from one launch of a plan to the next."""


@dataclass(frozen=True)
class Option:
    name: str
    form: Form
    passes: Pass
    parameter: str | None
    """The end of the name of the parameter that a kernel must have to honour it. None if only the host uses it."""
    schema: str = "Tensor?"
    """Its type in torch's operators. Empty if they do not take it."""
    default: Any = None
    read: Callable[[str, Any], Any] | None = None
    """Checks a setting, and returns its plain form."""
    is_differentiable: bool = False
    is_by_sequence: bool = False
    """Its first axis is the batch, in a dense call."""
    may_be_number: bool = False


def _window(name: str, window: Any) -> tuple[int | None, int | None]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ArgumentTypeError(f"{name} is {window!r:.80}; need (left, right), each an int or None")
    left, right = (-1 if side is None else integer(f"a side of {name}", side) for side in window)
    return left if 0 <= left < LIMIT else None, right if 0 <= right < LIMIT else None


def _softcap(name: str, value: Any) -> float | None:
    softcap = real(name, value)
    if softcap and softcap < 1e-30:
        raise ArgumentError(f"{name} is {value}; need a positive number, or None or 0 for no cap")
    return softcap or None


def _dropout(name: str, value: Any) -> float | None:
    if not 0 <= real(name, value) <= MOST_DROPOUT:
        raise ArgumentError(f"{name} is {value}; need 0 to {MOST_DROPOUT}")
    return float(value) or None


def _chunk(name: str, value: Any) -> int | None:
    return min(integer(name, value, 0), LIMIT) or None


def _splits(name: str, value: Any) -> int | None:
    return integer(name, value, 0, MOST_SPLITS) or None


def _block_size(name: str, value: Any) -> int:
    if integer(name, value, LEAST_BLOCK, LIMIT) % LEAST_BLOCK:
        raise ArgumentError(f"{name} is {value}; need a multiple of {LEAST_BLOCK}")
    return int(value)


def _variant(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}; need the name of a variant that has been built")
    return value


FORWARD, BACKWARD, BOTH = Pass.FORWARD, Pass.BACKWARD, Pass.BOTH
_input, _output = partial(Option, form=Form.INPUT), partial(Option, form=Form.OUTPUT, schema="")
_rows = partial(_input, parameter=None, schema="Tensor", is_by_sequence=True)
_setting = partial(Option, form=Form.SETTING)
_flag = partial(_setting, schema="bool", default=False, read=flag)
_size = partial(Option, form=Form.SIZE, passes=BOTH, parameter=None, schema="SymInt?")

# torch's operators take these in this order, and exported programs rely on it: add new rows at the end.
OPTIONS = (
    *(_rows(name, passes=BOTH, is_differentiable=True) for name in "qkv"),
    _input("sinks", passes=BOTH, parameter="sinks.logits.address", is_differentiable=True),
    _input("alibi_slopes", passes=BOTH, parameter="scoring.slopes.address"),
    _input("cu_seqlens_q", passes=BOTH, parameter="queries.cu_seqlens"),
    _input("cu_seqlens_k", passes=BOTH, parameter="keys.cu_seqlens"),
    _input("seqlens_k", passes=BOTH, parameter="seqlens_k", is_by_sequence=True),
    *(_input(name, passes=BOTH, parameter=None) for name in AUX),
    _flag("causal", passes=BOTH, parameter="window.right"),
    _setting("window", passes=BOTH, parameter="window.left", schema="SymInt[]", default=(None, None), read=_window),
    _setting("scale", passes=BOTH, parameter="scoring.scale", schema="float?", read=real),
    _setting("softcap", passes=BOTH, parameter="scoring.softcap", schema="float?", read=_softcap),
    _size("max_seqlen_q"),
    _size("max_seqlen_k"),
    _setting("variant", passes=BOTH, parameter=None, schema="str?", read=_variant),
    _flag("deterministic", passes=BACKWARD, parameter="order.most_awaited"),
    _input("page_table", passes=FORWARD, parameter="cache.page_table"),
    *(_input(f"{x}_descale", passes=FORWARD, parameter=f"{x}_descale.address", may_be_number=True) for x in "qkv"),
    _setting("num_splits", passes=FORWARD, parameter="order.splits", schema="SymInt?", read=_splits),
    _flag("batch_invariant", passes=FORWARD, parameter=None),
    *(_rows(name, passes=BACKWARD) for name in ("dout", "out", "lse")),
    _rows("dlse", passes=BACKWARD, schema="Tensor?"),
    _flag("return_lse", passes=FORWARD, parameter="results.lse.address", schema=""),
    _output("out", passes=FORWARD, parameter=None),
    _output("lse", passes=FORWARD, parameter="results.lse.address"),
    *(_output(name, passes=BACKWARD, parameter=None) for name in ("dq", "dk", "dv", "dsinks")),
    _output("workspace", passes=BOTH, parameter=None),
    _input("q_offsets", passes=BOTH, parameter="q_offsets", is_by_sequence=True),
    _input("q_rope", passes=FORWARD, parameter="q_rope", is_by_sequence=True),
    _input("key_indices", passes=FORWARD, parameter="picks.address", is_by_sequence=True),
    _input("seqlens_q", passes=BOTH, parameter="seqlens_q", is_by_sequence=True),
    _flag("top_left", passes=BOTH, parameter="top_left"),
    _setting("chunk", passes=BOTH, parameter="window.chunk.value", schema="SymInt?", read=_chunk),
    # These choose a general kernel, and so need no parameter to go by.
    _input("bias", passes=BOTH, parameter=None, is_differentiable=True),
    _input("mask", passes=BOTH, parameter=None),
    _setting("dropout", passes=BOTH, parameter=None, schema="float?", read=_dropout),
    _input("dropout_seed", passes=BOTH, parameter=None),
    _flag("return_dbias", passes=BACKWARD, parameter=None),
    _output("dbias", passes=BACKWARD, parameter=None),
    # And these a sparse one.
    *(_input(name, passes=BOTH, parameter=None) for names in BLOCK_LISTS for name in names),
    _setting("block_size", passes=BOTH, parameter=None, schema="SymInt?", read=_block_size),
    _flag("fp8_weights", passes=FORWARD, parameter=None),
)


def options_of(which: Pass) -> dict[str, Option]:
    return {option.name: option for option in OPTIONS if which & option.passes}


DIFFERENTIABLE = tuple(option.name for option in OPTIONS if option.is_differentiable)

WITHOUT_BACKWARD = frozenset(("page_table", "q_rope", "key_indices"))
"""A call with any of these cannot be differentiated."""


def read_settings(which: Pass, given: Mapping[str, Any]) -> dict[str, Any]:
    """The plain form of each of a pass's settings and sizes, with defaults for those that are not given."""
    settings = {}
    for name, option in options_of(which).items():
        if option.form in (Form.SETTING, Form.SIZE):
            value = given.get(name, option.default)
            settings[name] = option.read(name, value) if option.read and name in given else value
    return settings


def spread(aux: Any) -> dict[str, Any]:
    """Each array of `aux` under a name of its own."""
    if not isinstance(aux, (tuple, list)) or len(aux) > MOST_AUX:
        raise ArgumentTypeError(f"aux is a {type(aux).__name__}; need a tuple of up to {MOST_AUX} arrays")
    return dict(zip(AUX, aux, strict=False))


def descale(number: Any, name: str = "") -> float:
    """One that is given as a Python number."""
    if not 0 <= number < 3e38:
        raise ArgumentError(f"{name} is {number}; need a finite float32 that is not negative".lstrip())
    return float(number)
