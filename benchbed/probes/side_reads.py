"""Notes which settings and data files a worker of the gate opens."""

import os
from collections.abc import Iterable
from pathlib import Path

from benchbed.observer.events import subscribe
from benchbed.observer.places import is_users, original_path
from benchbed.probes import reads

_MOST_UNCHANGED = 100  # past these, it is a data set, whose reading must not be slowed

opened: set[str] = set()  # real paths


def watch(changed: Iterable[str]) -> None:
    """Only opens through Python are seen. Python files are left to the watchers of imports."""
    names = {Path(file).name for file in changed if not file.endswith(".py")}

    def note(file: str) -> None:
        if file.endswith((".py", ".pyc")):
            return
        is_among_first = len(opened) < _MOST_UNCHANGED and is_users(file)
        if is_among_first or os.path.basename(file) in names:  # noqa: PTH119
            opened.add(original_path(os.path.realpath(file)))

    subscribe({reads.opened: note})
