"""Notes which of a commit's changed settings and data files a worker of the gate opens."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from benchbed.probes.software import original_path

opened: set[str] = set()  # real paths


def watch(changed: Iterable[str]) -> None:
    """Only opens through Python are seen. Python files are left to the watchers of imports."""
    names = {Path(file).name for file in changed if not file.endswith(".py")}

    def note(event: str, arguments: tuple) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        path, _, flags = arguments
        if os.path.basename(os.fsdecode(path)) in names and not flags & os.O_WRONLY:  # noqa: PTH119
            opened.add(original_path(os.path.realpath(os.fsdecode(path))))

    if names:
        sys.addaudithook(note)
