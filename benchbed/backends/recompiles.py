"""Says why a function was compiled again, from what differs between its compilations."""

import re
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import CodeType
from typing import Any, Literal, NamedTuple

from benchbed.probes.software import is_users, users_line
from benchbed.spec.record import Recompile

_MOST_FUNCTIONS = 1000


class Argument(NamedTuple):
    """What a compiled program assumes about one argument."""

    kind: Literal["shape", "number", "object"]
    value: Any


class Compilations:
    def __init__(self) -> None:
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


def from_guard(code: CodeType, reason: str) -> Recompile:
    """From torch's words for a condition of the last compilation that no longer holds."""
    place = None
    if is_users(code.co_filename):
        place = f"{Path(code.co_filename).name}:{code.co_firstlineno}"
    name = code.co_name.removeprefix("torch_dynamo_resume_in_")
    if shape := re.search(
        r"tensor '(.+?)' (?:size|stride|rank) mismatch|([\w.]+)\.size\(\)", reason
    ):
        return Recompile(name, place, "shape", shape[1] or shape[2])
    if number := re.search(r": ([\w.\[\]']+) == -?\d", reason):
        return Recompile(name, place, "number", number[1])
    if "__code__" in reason or "__closure__" in reason:
        return Recompile(name, place, "closure")
    other = re.search(r"___check_\w+\(([^,)]+)|: ([\w.\[\]']+)", reason)
    return Recompile(name, place, "object", other and (other[1] or other[2]))
