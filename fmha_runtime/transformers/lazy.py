"""A stand-in for a tensor that is made only if something computes with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

_OPERATORS = "getitem invert neg eq ne lt le gt ge and rand or ror add radd sub rsub mul rmul"


class LazyTensor:
    def tensor(self) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name}")
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        arguments, keywords = tree_map_only(LazyTensor, lambda lazy: lazy.tensor(), (arguments, keywords or {}))
        return function(*arguments, **keywords)


def _forwarded(name: str) -> Callable[..., Any]:
    def operate(lazy: LazyTensor, *others: Any) -> Any:
        return getattr(lazy.tensor(), name)(*others)

    return operate


for _name in _OPERATORS.split():
    setattr(LazyTensor, f"__{_name}__", _forwarded(f"__{_name}__"))
