"""Has Python run other versions of some source files, which stay as they are on the disk."""

import linecache
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from benchbed.observer.patches import Patches
from benchbed.observer.places import original_path


def use_versions(versions: dict[str, str]) -> None:
    """`versions` has each file's text, by its real path."""

    def version_of(path: str) -> str | None:
        return versions.get(original_path(os.path.realpath(path))) or versions.get(
            original_path(os.path.abspath(path))  # noqa: PTH100
        )

    def get_code(original: Callable, loader: SourceFileLoader, name: str) -> CodeType:
        text = version_of(loader.path)
        return original(loader, name) if text is None else _compiled(text, loader.path)

    def find_script(path: str) -> _Script:
        if (text := version_of(path)) is None:
            raise ImportError(path)
        return _Script(path, text)

    if versions:
        Patches().wrap(SourceFileLoader, "get_code", get_code)
        sys.path_hooks.insert(0, find_script)


def _compiled(text: str, path: str) -> CodeType:
    # Tracebacks and compilers read a function's source from there.
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    return compile(text, path, "exec", dont_inherit=True)


class _Script:
    """Python asks the path hooks about a script, as it might be an archive with a `__main__`."""

    def __init__(self, path: str, text: str) -> None:
        self._path = path
        self._text = text
        self._as_typed = sys.argv[0]

    def find_spec(self, name: str, target: Any = None) -> ModuleSpec | None:
        if name != "__main__":
            return None
        return ModuleSpec(name, self, origin=str(Path(self._path).absolute()))  # type: ignore[arg-type]

    def get_code(self, _: str) -> CodeType:
        return compile("__loader__.run(globals())", __file__, "exec")

    def run(self, names: dict[str, Any]) -> None:
        """As an ordinary script, which has no spec and has its own folder on the path."""
        sys.path.insert(0, os.path.dirname(os.path.realpath(self._path)))  # noqa: PTH120
        sys.argv[0] = self._as_typed
        names.update(__spec__=None, __package__=None)
        exec(_compiled(self._text, names["__file__"]), names)
