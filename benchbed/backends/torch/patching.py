"""Replaces torch's functions for the rest of a process."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def wrap(owner: Any, name: str, handler: Callable) -> None:
    """Replace a function by `handler`, which is given the original first and is never compiled."""
    original = getattr(owner, name)
    untraced = torch.compiler.disable(handler)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return untraced(original, *arguments, **keywords)

    setattr(owner, name, wrapper)
