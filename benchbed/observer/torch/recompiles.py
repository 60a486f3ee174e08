"""Finds the cause of each recompilation by `torch.compile`."""

import re
from pathlib import Path
from types import CodeType

from benchbed.observer.places import is_users
from benchbed.observer.recompiles import Compilations, Recompile
from benchbed.observer.torch.private import take_guard_failures


class _FromGuards(Compilations):
    def take(self) -> list[Recompile]:
        return [_from_guard(*failure) for failure in take_guard_failures()]


def compilations() -> Compilations:
    return _FromGuards()


def _from_guard(code: CodeType, reason: str) -> Recompile:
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
