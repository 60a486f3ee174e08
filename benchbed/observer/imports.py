"""Calls back as soon as a module has been imported, before the script can use it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """`before` is told of each of these modules when its import starts, and `after` when it has
    ended. For one that is already there, only `after` is called, at once."""

    def __init__(
        self, names: list[str], before: Callable[[str], None], after: Callable[[str], None]
    ) -> None:
        self._before, self._after = before, after
        self._awaited = {name for name in names if name not in sys.modules}
        for name in names:
            if name not in self._awaited:
                after(name)
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        self._awaited.clear()
        sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            found = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if found and found.loader:
                # Finding is not importing: libraries ask whether a framework is installed.
                found.loader.exec_module = self._watched(name, found.loader.exec_module)  # type: ignore[method-assign]
                return found
        return None

    def _watched(self, name: str, execute: Callable) -> Callable:
        def watched(module: ModuleType) -> None:
            if module.__name__ != name or name not in self._awaited:
                execute(module)
                return
            self._awaited.remove(name)
            self._before(name)
            execute(module)
            self._after(name)

        return watched
