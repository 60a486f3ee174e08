"""Keeps `torch.compile` out of the observer's functions.

torch's own wrapper for that costs a step as much as the hooks do, and imports the compiler, which
takes a second. So in a program that is followed from its start, it is added only once the program
compiles something.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from benchbed.observer.imports import ImportWatcher
from benchbed.observer.patches import Patches
from benchbed.observer.torch import private

_unwrapped: weakref.WeakSet[functools.partial] | None = None  # None unless wrapping is put off


def untraced(function: Callable) -> Callable:
    if _unwrapped is None:
        return torch.compiler.disable(function)
    stand_in = functools.partial(function)
    _unwrapped.add(stand_in)
    return stand_in


def wait_for_compiler(patches: Patches) -> None:
    global _unwrapped
    _unwrapped = weakref.WeakSet()

    def watch_compiler(_: str) -> None:
        patches.wrap(*private.compiler_entry(), _compile)

    patches.on_undo(_wrap_all)
    patches.on_undo(ImportWatcher([private.COMPILER], lambda _: None, watch_compiler).remove)


def _compile(original: Callable, *arguments: Any, **keywords: Any) -> Any:
    _wrap_all()
    return original(*arguments, **keywords)


def _wrap_all() -> None:
    global _unwrapped
    waiting, _unwrapped = list(_unwrapped or ()), None
    for stand_in in waiting:
        # The only way to give a partial function another target.
        stand_in.__setstate__((untraced(stand_in.func), (), {}, None))  # type: ignore[attr-defined]
