"""Takes a digest of each of the user's source files and settings, at the moment when it is read."""

import hashlib
import os
import sys
import time
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from benchbed.observer.events import subscribe
from benchbed.observer.places import is_users, original_path
from benchbed.probes import reads

_LARGEST_READ_BYTES = 2**20
# Settings are read first. Past so many files it is a data set, whose reading must not be slowed.
_MOST_READ_FILES = 100
_CLOCK_TICK_S = 0.02  # by which a file's time may lag
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/run/", "/etc/", "/usr/")

_unreported: dict[str, str] = {}


def digest_of(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def note(file: str) -> None:
    if is_users(file) and Path(file).is_file():
        _unreported[original_path(file)] = digest_of(Path(file))


def add(digests: dict[str, str]) -> None:
    """Take over those that another process has noted."""
    _unreported.update(digests)
    digests.clear()


def newly_imported() -> dict[str, str]:
    """The digests, by path, of the files that were imported since the last call."""
    files = list(_unreported)
    return {file: _unreported.pop(file) for file in files}


def watch_imports() -> None:
    sys.meta_path.insert(0, _Watcher())


def watch_reads(left_out: list[str]) -> None:
    """Note the small files that Python code opens, apart from those in these folders."""
    began = time.time()
    folder = os.getcwd()  # noqa: PTH109
    seen: set[str] = set()

    def note_open(path: str) -> None:
        if len(seen) >= _MOST_READ_FILES:
            return
        file = os.path.abspath(path)  # noqa: PTH100
        if file in seen or not _may_be_settings(file, folder):
            return
        seen.add(file)
        with suppress(OSError):
            found = Path(file).stat()
            is_left_out = any(Path(original_path(file)).is_relative_to(one) for one in left_out)
            # A newer file is one that the code has written itself.
            if (
                found.st_size <= _LARGEST_READ_BYTES
                and found.st_ctime < began - _CLOCK_TICK_S
                and not is_left_out
            ):
                note(file)

    subscribe({reads.opened: note_open})


def _may_be_settings(file: str, folder: str) -> bool:
    """Hidden files are left out: they are caches, or secrets that a digest could give away."""
    name = file.removeprefix(folder + os.sep)
    if file.endswith((".py", ".pyc")) or name.startswith(_SYSTEM_FOLDERS):
        return False
    return is_users(file) and f"{os.sep}." not in os.sep + name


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
