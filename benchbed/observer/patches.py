"""Replaces a library's functions, at most once each, and can put them back."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_patched: set[tuple[int, str]] = set()  # the id of each owner, and the function's name


class Patches:
    """A group of patches that are undone together."""

    def __init__(self) -> None:
        self._undoing = ExitStack()

    def replace(self, owner: Any, name: str, replacement: Callable) -> None:
        key = id(owner), name
        if key in _patched:
            raise RuntimeError(f"{name} is already patched: subscribe to its events instead")
        own = vars(owner).get(name)  # None if the owner inherits the function
        setattr(owner, name, replacement)
        _patched.add(key)

        def restore() -> None:
            _patched.remove(key)
            if vars(owner).get(name) is not replacement:
                return  # the user's code has replaced it in turn, and keeps its own function
            if own is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own)

        self.on_undo(restore)

    def wrap(self, owner: Any, name: str, handler: Callable) -> None:
        """Replace a function by `handler`, which is given the original before its arguments."""
        original = getattr(owner, name)
        is_undone = False

        @functools.wraps(original)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if is_undone:  # the user's code has kept a reference to it
                return original(*arguments, **keywords)
            return handler(original, *arguments, **keywords)

        def switch_off() -> None:
            nonlocal is_undone
            is_undone = True

        self.replace(owner, name, wrapper)
        self.on_undo(switch_off)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undoing.callback(action)

    def undo(self) -> None:
        self._undoing.close()
