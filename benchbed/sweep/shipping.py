"""Brings a script's project to a cluster's node, which may not share the driver's files."""

import contextlib
import os
from collections import deque
from itertools import islice
from pathlib import Path

import msgspec

from benchbed.supervisor.host import Host
from benchbed.supervisor.place import Place

_LARGEST_FILE_BYTES, _MOST_BYTES = 2**20, 32 * 2**20
_MOST_FILES, _MOST_ENTRIES_A_FOLDER = 20_000, 1000  # folders of data can hold millions


class Project(msgspec.Struct):
    top: str
    working_folder: str
    files: dict[str, bytes]  # by their paths inside it


def pack(host: Host) -> Project | None:
    """The project's small files, code first. Hidden files stay, since they often hold secrets."""
    source = host.workspace.source_file
    if not (host.sweep.command or (source and b"script(" in source.read_bytes())):
        return None
    top = host.workspace.project
    files, total = {}, 0
    for path in sorted(_files_in(top), key=lambda path: path.suffix != ".py"):
        size = path.stat().st_size
        if size <= _LARGEST_FILE_BYTES and total + size <= _MOST_BYTES:
            files[str(path.relative_to(top))] = path.read_bytes()
            total += size
    return Project(str(top), str(host.workspace.folder), files)


def _files_in(top: Path) -> list[Path]:
    """The outermost come first. Large folders and virtual environments are left out."""
    files: list[Path] = []
    pending = deque([top])
    while pending and len(files) < _MOST_FILES:
        folder = pending.popleft()
        most = None if folder == top else _MOST_ENTRIES_A_FOLDER + 1
        entries = []
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            entries = list(islice(listing, most))
        is_environment = any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries)
        if folder != top and (len(entries) == most or is_environment):
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.name in ("__pycache__", "node_modules"):
                continue
            if entry.is_dir(follow_symlinks=False):
                pending.append(Path(entry.path))
            elif entry.is_file():
                files.append(Path(entry.path))
    return files


def unpack(project: Project, place: Place) -> None:
    """Point the place at the same folder if this machine has it with the same code, since that has
    the large files too. Otherwise point it at a copy."""
    top = Path(project.top)
    working_folder = Path(project.working_folder)
    code = {top / name: text for name, text in project.files.items() if name.endswith(".py")}
    is_shared = all(path.is_file() and path.read_bytes() == text for path, text in code.items())
    if not (is_shared and working_folder.is_dir()):
        copy = place.scratch.path / "project"
        for name, content in project.files.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(content)
        inner = working_folder.relative_to(top) if working_folder.is_relative_to(top) else ""
        top, working_folder = copy, copy / inner
        working_folder.mkdir(parents=True, exist_ok=True)
    place.workspace.folder = working_folder
    place.workspace.first_folder = Path(project.working_folder)
    place.workspace.project = top
