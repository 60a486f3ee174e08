"""Tells which files Python code opens for reading.

An audit hook would see more. But it slows every call of `id`, and lets other threads run while
memray changes their profilers, which can crash the process.
"""

import builtins
import functools
import io
import os
from collections.abc import Callable
from typing import Any

from benchbed.observer.events import Event, Source
from benchbed.observer.patches import Patches


class _Opening:
    """An object and not a function, so that storing it in a class does not make it a method."""

    def __init__(self, original: Callable) -> None:
        self._original = original
        functools.update_wrapper(self, original)

    def __call__(self, file: Any, mode: str = "r", *others: Any, **named: Any) -> Any:
        if isinstance(file, str | bytes | os.PathLike) and "r" in mode and "+" not in mode:
            opened.publish(os.fsdecode(file))
        return self._original(file, mode, *others, **named)

    def __reduce__(self) -> str:
        return "open"


class _Reads(Source):
    def install(self, patches: Patches) -> None:
        opening = _Opening(io.open)
        patches.replace(builtins, "open", opening)
        patches.replace(io, "open", opening)


opened = Event(_Reads())  # with the path, as it was given
