"""What is measured. Each kind of subject has a package of its own, and a line in `kind_of`."""

from functools import cache
from pkgutil import resolve_name
from typing import Protocol

from benchbed.subjects.kind import Kind


class _NamesSubject(Protocol):
    @property
    def subject(self) -> str | None: ...


def kind_of(thing: _NamesSubject) -> Kind:
    """The kind of subject of a sweep, a case or a row."""
    if getattr(thing, "is_script", False) or getattr(thing, "command", None):
        return _kind("benchbed.subjects.script.kind:ScriptKind")
    if thing.subject:
        return _kind("benchbed.subjects.step.kind:StepKind")
    return _kind("benchbed.subjects.mlp.kind:MlpKind")


@cache
def _kind(name: str) -> Kind:
    """A kind is imported on first use, so that no run waits for the imports of another."""
    return resolve_name(name)()
