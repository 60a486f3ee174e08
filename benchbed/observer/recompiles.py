"""Says why a function was compiled again, from what differs between its compilations."""

import traceback
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from benchbed.observer.places import users_line

_MOST_FUNCTIONS = 1000


class Argument(NamedTuple):
    """What a compiled program assumes about one argument."""

    kind: Literal["shape", "number", "object"]
    value: Any


class Recompile(NamedTuple):
    function: str
    place: str | None  # the user's file and line
    cause: Literal["shape", "number", "object", "closure", "keras", "first"]
    argument: str | None = None


class Compilations:
    def __init__(self) -> None:
        self.seconds = 0.0  # spent in them, where the framework has no clock of its own
        self._last: dict[tuple, Mapping[str, Argument]] = {}
        self._found: dict[Recompile, None] = {}

    def note(self, function: Any, name: str, arguments: Mapping[str, Argument]) -> None:
        """Call it during the compilation, while the user's call is on the stack."""
        place = users_line()
        code = getattr(function, "__code__", None)
        key = name, place, code and code.co_filename
        earlier = self._last.pop(key, None)
        if len(self._last) < _MOST_FUNCTIONS:
            self._last[key] = arguments
        if earlier is None:
            self._found[Recompile(name, place, "first")] = None
            return
        if earlier == arguments and _is_inside_keras():
            self._found[Recompile(name, place, "keras")] = None
            return
        for kind in ("shape", "number", "object"):
            for argument, now in arguments.items():
                if now.kind == kind and earlier.get(argument) != now:
                    self._found[Recompile(name, place, now.kind, argument)] = None
                    return
        self._found[Recompile(name, place, "closure")] = None

    def take(self) -> list[Recompile]:
        found = list(self._found)
        self._found = {}
        return found


def _is_inside_keras() -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return any("/keras/src/backend/" in file and file.endswith("/trainer.py") for file in files)
