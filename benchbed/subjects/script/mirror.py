"""Where there is no overlay: a copy of the project, in which large files are only links."""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchbed.probes import software
from benchbed.subjects.script.links import walk

LARGEST_COPIED_BYTES = 2**20
_MOST_COPIED_BYTES = 128 * 2**20


class Mirror:
    """It repeats the project's whole path inside `own_folder`, so that `../data` is found."""

    def __init__(self, projects: list[Path], own_folder: Path) -> None:
        self._own_folder, self._root = own_folder, own_folder / "mirror"
        self._copied_bytes = 0
        working_folder = Path.cwd()
        projects = [one for one in projects if working_folder.is_relative_to(one)]
        self._project = max(projects, key=lambda one: len(one.parts), default=working_folder)

    def _twin_of(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def enter(self) -> None:
        working_folder = Path.cwd()
        listings = dict(walk(self._project))
        for folder in [*working_folder.parents, working_folder]:
            if folder not in listings:
                with contextlib.suppress(OSError), os.scandir(folder) as listing:
                    listings[folder] = list(listing)
        listings = {f: e for f, e in listings.items() if not f.is_relative_to(self._own_folder)}
        for folder in listings:
            self._twin_of(folder).mkdir(parents=True, exist_ok=True)
        for folder, entries in listings.items():
            for entry in entries:
                if Path(entry.path) not in listings:
                    self._add(Path(entry.path), is_in_project=folder.is_relative_to(self._project))

        os.chdir(self._twin_of(working_folder))
        os.environ["PWD"] = str(Path.cwd())
        # The guard forbids new files beside the project, and /tmp may be the folder that holds it.
        os.environ["TMPDIR"] = tempfile.tempdir = str(self._own_folder)
        software.mirror_root = str(self._root)
        sys.dont_write_bytecode = True
        sys.addaudithook(self._audit)

    def _add(self, source: Path, is_in_project: bool) -> None:
        twin = self._twin_of(source)
        if twin.exists():
            return
        if not is_in_project:
            twin.symlink_to(source)
            return
        target = Path(os.path.realpath(source))
        if source.is_symlink() and target.is_relative_to(self._project):
            twin.symlink_to(self._twin_of(target))
            return
        with contextlib.suppress(OSError):
            size = source.stat().st_size
            has_room = self._copied_bytes + size <= _MOST_COPIED_BYTES
            if source.is_file() and size <= LARGEST_COPIED_BYTES and has_room:
                shutil.copy2(source, twin)
                self._copied_bytes += size
                return
        twin.unlink(missing_ok=True)
        twin.symlink_to(source)

    def _audit(self, event: str, arguments: tuple) -> None:
        if event == "open":
            path, _, flags = arguments
            if flags & (os.O_WRONLY | os.O_RDWR):
                self._detach(path, keeps_content=not flags & os.O_TRUNC)
        elif event in ("os.mkdir", "os.remove", "os.rmdir", "shutil.rmtree"):
            is_relative_to_descriptor = arguments[-1] not in (None, -1)
            if not is_relative_to_descriptor:
                self._detach_folders(arguments[0], including_itself=event == "shutil.rmtree")
        elif event == "os.rename":
            self._detach_folders(arguments[0])
            self._detach_folders(arguments[1])

    def before_replacing(self, path: Any) -> None:
        self._detach(path, keeps_content=False)

    def _detach(self, path: Any, keeps_content: bool) -> None:
        """Replace a link to an original file, which is about to be written."""
        link = self._detach_folders(path)
        if link is None:
            return
        if link.is_symlink() and link.resolve().is_relative_to(self._root):
            return
        if link.is_symlink() and link.is_file():
            original = link.resolve()
            link.unlink()
            if keeps_content:
                shutil.copy2(original, link)
            else:
                link.touch()

    def _detach_folders(self, path: Any, including_itself: bool = False) -> Path | None:
        """Turn each linked folder on the way to a path into a real one that holds links.

        Gives the path in full, or None if it is not in the copy of the project.
        """
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        full = Path(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100
        project = self._twin_of(self._project)
        if not full.is_relative_to(project):
            return None
        folders = [*reversed(full.parents), full] if including_itself else reversed(full.parents)
        for folder in folders:
            is_link = project in folder.parents and folder.is_symlink() and folder.is_dir()
            if is_link and not (original := folder.resolve()).is_relative_to(self._root):
                folder.unlink()
                folder.mkdir()
                for member in original.iterdir():
                    (folder / member.name).symlink_to(member)
        return full
