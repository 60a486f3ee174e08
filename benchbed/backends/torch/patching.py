"""Replaces torch's functions."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

# Not indexing: once a class has a __getitem__ in Python, native code takes it for a sequence.
_OPERATORS = (
    *("add", "radd", "iadd", "sub", "isub", "mul", "rmul", "imul", "truediv", "itruediv", "neg"),
    *("matmul", "mod", "lt", "le", "gt", "ge", "eq", "ne", "and", "or", "xor", "invert", "bool"),
)


def wrap(owner: Any, name: str, handler: Callable) -> None:
    """Replace a function by `handler`, which is given the original first and is never compiled."""
    original = getattr(owner, name)
    untraced = torch.compiler.disable(handler)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return untraced(original, *arguments, **keywords)

    setattr(owner, name, wrapper)


def operators_as_calls() -> AbstractContextManager:
    """Route a tensor's native operators through Python for a while."""

    def calling(operator: Callable) -> Callable:
        return lambda *operands: operator(*operands)

    names = [f"__{name}__" for name in _OPERATORS]
    stand_ins: dict[str, Any] = {name: calling(getattr(torch.Tensor, name)) for name in names}
    return mock.patch.multiple(torch.Tensor, **stand_ins)
