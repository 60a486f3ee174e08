"""Walks a project, and finds the folders outside it that its symbolic links lead to."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

MOST_ENTRIES = 20_000  # in all. Folders of data can hold millions
MOST_ENTRIES_A_FOLDER = 1000
_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys")


def walk(project: Path) -> Iterator[tuple[Path, list[os.DirEntry]]]:
    """Its folders with their entries, outermost first. It leaves out large folders, version
    control and virtual environments."""
    pending, count = deque([project]), 0
    while pending and count < MOST_ENTRIES:
        folder = pending.popleft()
        most = None if folder == project else MOST_ENTRIES_A_FOLDER + 1
        entries = None
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            entries = list(islice(listing, most))
        if entries is None:
            continue
        is_environment = any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries)
        if folder != project and (len(entries) == most or is_environment):
            continue
        count += len(entries)
        yield folder, entries
        for entry in entries:
            if entry.is_dir(follow_symlinks=False) and entry.name not in (".git", "node_modules"):
                pending.append(Path(entry.path))


def with_link_targets(projects: list[Path]) -> list[Path]:
    """A write through a link changes what the link leads to, so that needs protection too."""
    folders = list(projects)
    for project in projects:
        for _, entries in walk(project):
            for entry in entries:
                if entry.is_symlink() and (folder := _target_folder(Path(entry.path))):
                    folders.append(folder)
    return list(dict.fromkeys(folders))


def _target_folder(link: Path) -> Path | None:
    target = Path(os.path.realpath(link))
    folder = target if target.is_dir() else target.parent
    is_system = folder == folder.parent or any(map(folder.is_relative_to, _SYSTEM_FOLDERS))
    return folder if folder.is_dir() and not is_system else None


def outermost(folders: list[Path]) -> list[Path]:
    chosen: list[Path] = []
    for folder in sorted(set(folders)):
        if not any(map(folder.is_relative_to, chosen)):
            chosen.append(folder)
    return chosen
