"""Brings a script's project to a cluster's node, which may not share the driver's files."""

from pathlib import Path

import msgspec

from benchbed.subjects.script.links import walk
from benchbed.subjects.script.mirror import LARGEST_COPIED_BYTES
from benchbed.supervisor.host import Host

_MOST_BYTES = 32 * 2**20


class Project(msgspec.Struct):
    top: str
    working_folder: str
    files: dict[str, bytes]  # by their paths inside it


def pack(host: Host) -> Project | None:
    """The project's small files, code first. Hidden files stay, since they often hold secrets."""
    source = host.workspace.source_file
    if not (host.sweep.is_script or (source and b"script(" in source.read_bytes())):
        return None
    top, paths = host.workspace.projects[0], []
    for _, entries in walk(top):
        paths += [Path(entry.path) for entry in entries if entry.is_file()]
    files, total = {}, 0
    for path in sorted(paths, key=lambda path: path.suffix != ".py"):
        name, size = path.relative_to(top), path.stat().st_size
        is_left = any(part.startswith(".") or part == "__pycache__" for part in name.parts)
        if not is_left and size <= LARGEST_COPIED_BYTES and total + size <= _MOST_BYTES:
            files[str(name)] = path.read_bytes()
            total += size
    return Project(str(top), str(host.workspace.folder), files)


def unpack(project: Project, host: Host) -> None:
    """Point the host at the same folder if this machine has it with the same code, since that has
    the large files too. Otherwise point it at a copy."""
    top = Path(project.top)
    working_folder = Path(project.working_folder)
    code = {top / name: text for name, text in project.files.items() if name.endswith(".py")}
    is_shared = all(path.is_file() and path.read_bytes() == text for path, text in code.items())
    if not (is_shared and working_folder.is_dir()):
        copy = host.scratch.resolve() / "project"
        for name, content in project.files.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(content)
        inner = working_folder.relative_to(top) if working_folder.is_relative_to(top) else ""
        top, working_folder = copy, copy / inner
        working_folder.mkdir(parents=True, exist_ok=True)
    host.workspace.folder = working_folder
    host.workspace.first_folder = Path(project.working_folder)
    host.workspace.projects = [top]
