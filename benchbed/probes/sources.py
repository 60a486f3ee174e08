"""Takes a digest of each of the user's source files at the moment when it is imported."""

import hashlib
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from benchbed.probes.software import is_users, original_path

_unreported: dict[str, str] = {}


def digest_of(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def note(file: str) -> None:
    if is_users(file) and Path(file).is_file():
        _unreported[original_path(file)] = digest_of(Path(file))


def newly_imported() -> dict[str, str]:
    """The digests, by path, of the files that were imported since the last call."""
    files = list(_unreported)
    return {file: _unreported.pop(file) for file in files}


def watch_imports() -> None:
    sys.meta_path.insert(0, _Watcher())


class _Watcher:
    """A finder that lets the other finders do the work, and notes what they find."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        # Only the finders behind this one: one in front may delegate in the same way.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if not hasattr(finder, "find_spec"):
                continue
            found = finder.find_spec(name, path, target)
            if found is None:
                continue
            if found.has_location and found.origin:
                note(found.origin)
            return found
        return None
