"""Lets the worker's code run in an environment that does not have benchbed's dependencies.

A package that is missing there is lent from benchbed's own environment. msgspec is compiled for one
version of Python, and a trainee needs only its plain structs, so it gets a stand-in.
"""

import copy
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, ClassVar

from benchbed.probes import handoff

_REQUIRED = object()


class Lender:
    """The script's own imports get nothing from it."""

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders
        self._is_open = False
        sys.meta_path.append(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if path is None and (self._is_open or handoff.is_worker()):
            return PathFinder.find_spec(name, self._folders)
        return None

    @contextmanager
    def lending(self) -> Iterator[None]:
        stand_ins = _msgspec()
        own = {name: sys.modules[name] for name in stand_ins if name in sys.modules}
        sys.modules.update(stand_ins)
        self._is_open = True
        try:
            yield
        finally:
            self._is_open = False
            for name in stand_ins:
                del sys.modules[name]
            sys.modules.update(own)


class Struct:
    __struct_fields__: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **_: Any) -> None:
        cls.__struct_fields__ = tuple(cls.__annotations__)

    def __init__(self, *given: Any, **named: Any) -> None:
        named |= zip(self.__struct_fields__, given, strict=False)
        for name in self.__struct_fields__:
            default = getattr(type(self), name, _REQUIRED)
            if name not in named and default is _REQUIRED:
                raise TypeError(f"{type(self).__name__} needs {name}")
            setattr(self, name, named[name] if name in named else copy.deepcopy(default))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


def _fields(kind: type[Struct]) -> list[types.SimpleNamespace]:
    return [
        types.SimpleNamespace(name=name, type=annotation, default=getattr(kind, name, _REQUIRED))
        for name, annotation in kind.__annotations__.items()
    ]


def _msgspec() -> dict[str, types.ModuleType]:
    package, structs = types.ModuleType("msgspec"), types.ModuleType("msgspec.structs")
    vars(structs).update(
        fields=_fields,
        asdict=lambda struct: dict(vars(struct)),
        replace=lambda struct, **changes: type(struct)(**vars(struct) | changes),
    )
    vars(package).update(
        Struct=Struct,
        structs=structs,
        Meta=lambda **_: None,
        field=lambda default_factory: default_factory(),
    )
    return {"msgspec": package, "msgspec.structs": structs}
