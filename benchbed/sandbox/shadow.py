"""A tree in a scratch folder that repeats the whole file system, and takes the refused writes.

At first a file or a folder in it is a *stand-in*: a symbolic link to the original. Before something
is written, each folder on the way becomes a real folder that holds stand-ins.
"""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import stat
from collections import deque
from itertools import islice, takewhile
from pathlib import Path
from typing import Literal

from benchbed.sandbox.policy import is_inside

# What a call does to its path: change the folder's entry, replace the content, or edit it.
Change = Literal["entry", "replace", "edit"]

# These bound the time spent on the tree. They limit only what native code can write.
_MOST_ENTRIES_AT_ONCE = 1000  # a larger folder gets its stand-ins one by one, as they are needed
_MOST_ENTRIES_AHEAD, _MOST_COPIES_AHEAD = 500, 100
_LARGEST_COPIED_BYTES, _MOST_COPIED_BYTES = 2**20, 16 * 2**20
_MOST_LINKS = 40  # in one path, as in Linux
_read_link = os.readlink  # as it is before `redirection` makes it overlook stand-ins


class Shadow:
    """`writable` are the places whose originals can be written, so that they are never copied."""

    def __init__(self, root: Path, writable: tuple[str | Path, ...]) -> None:
        self.root, self.writable = root, writable
        self._prefix = f"{root}/"
        # The paths, by their original names, that are read from this tree from now on.
        self._changed: set[str] = set()
        self._changed_listings: set[str] = set()
        # The folders that lack some stand-ins, each with the names that it has been given.
        self._partial: dict[Path, set[str]] = {}
        self._originals: dict[Path, Path] = {}  # of those folders
        # The processes of a job tell each other through it what they have changed.
        self._journal = os.open(f"{root}.journal", os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self._bytes_read = 0
        if not root.exists():
            root.symlink_to("/")
            self._fill(root)

    def _note(self, *entry: str | Path) -> None:
        os.write(self._journal, f"{json.dumps(list(map(str, entry)))}\n".encode())
        self._catch_up()

    def _catch_up(self) -> None:
        start = self._bytes_read
        while lines := os.pread(self._journal, 2**16, start).rpartition(b"\n")[0]:
            start += len(lines) + 1
            for kind, name, *others in map(json.loads, lines.splitlines()):
                if kind == "changed":
                    self._changed.add(name)
                    self._changed_listings.add(name.rpartition("/")[0])
                elif kind == "partial":
                    self._partial[Path(name)], self._originals[Path(name)] = set(), Path(others[0])
                elif kind == "given":
                    self._partial.get(Path(name), set()).add(others[0])
                else:
                    self._partial.pop(Path(name), None)
            self._bytes_read = start

    def current(self, path: str, for_listing: bool = False) -> str | None:
        """Where an absolute path lies in this tree, or None if it still means the original."""
        self._catch_up()
        twin = path if path.startswith(self._prefix) else None
        if for_listing and path in self._changed_listings:
            twin = f"{self.root}{path}"
        start = path
        while start and not twin:
            if start in self._changed:
                twin = f"{self.root}{path}"
            start = start.rpartition("/")[0]
        if twin and self._partial:
            self._complete_for(Path(twin), for_listing)
        return twin

    def _complete_for(self, twin: Path, for_listing: bool) -> None:
        for folder in list(self._partial):
            if folder in twin.parents:
                self._entry(folder, twin.relative_to(folder).parts[0])
        if for_listing and twin in self._partial:
            self._link_entries(twin, self._originals[twin], skipped=self._partial[twin])
            self._note("complete", twin)

    def original_of(self, twin: str | Path) -> str | None:
        """None unless it is a stand-in."""
        try:
            target = _read_link(twin)
        except OSError:
            return None
        return target if target.startswith("/") and not target.startswith(self._prefix) else None

    def prepare(self, path: Path, change: Change) -> Path:
        """Gives the place in this tree at which an absolute path can be changed."""
        fcntl.lockf(self._journal, fcntl.LOCK_EX)
        try:
            self._catch_up()
            return self._prepare(path, change)
        finally:
            fcntl.lockf(self._journal, fcntl.LOCK_UN)

    def _prepare(self, path: Path, change: Change) -> Path:
        twin = self._twin(path, follows_link=change != "entry")
        if original := self.original_of(twin):
            if twin.is_dir():
                self._fill(twin)
            elif change != "entry":
                twin.unlink()
                if change == "edit":
                    shutil.copy2(original, twin)
                else:
                    twin.touch()
        # Native code may make the missing folders on the way by itself.
        new_folders = takewhile(lambda folder: not folder.exists(), twin.parents)
        for name in (os.path.normpath(path), str(twin), *map(str, new_folders)):
            name = name.removeprefix(str(self.root))
            if name not in self._changed:
                self._note("changed", name)
        return twin

    def copy_ahead(self, folder: Path) -> Path | None:
        """Make a folder's twin ready for native code, whose writes Python does not see.

        It gives None if the folder has too many entries.
        """
        if _is_larger(folder, _MOST_ENTRIES_AT_ONCE):
            return None
        top, device = self.prepare(folder, "edit"), folder.stat().st_dev
        entries_left, copies_left = _MOST_ENTRIES_AHEAD, _MOST_COPIES_AHEAD
        bytes_left = _MOST_COPIED_BYTES
        pending = deque(sorted(top.iterdir()))
        while pending:
            twin = pending.popleft()
            with contextlib.suppress(OSError):  # it stays a stand-in
                status = twin.stat()
                if stat.S_ISDIR(status.st_mode):
                    fits = entries_left > 0 and not _is_larger(twin, entries_left)
                    if fits and status.st_dev == device and self._is_worth_copying(twin):
                        self._fill(twin)
                        members = sorted(twin.iterdir())
                        entries_left -= len(members) + 1
                        pending.extend(members)
                elif stat.S_ISREG(status.st_mode) and copies_left:
                    fits = status.st_size <= min(_LARGEST_COPIED_BYTES, bytes_left)
                    if fits and self._is_worth_copying(twin):
                        copies_left -= 1
                        bytes_left -= status.st_size
                        _replace_by_copy(twin)
        return top

    def _is_worth_copying(self, twin: Path) -> bool:
        original = self.original_of(twin)
        if not original or original.endswith((".py", "/__pycache__", "/.git")):
            return False
        return not (is_inside(original, self.writable) or self.root.is_relative_to(original))

    def _twin(self, path: Path, follows_link: bool, links_followed: int = 0) -> Path:
        """It follows links as the kernel would, and makes each folder on the way a real one."""
        if links_followed > _MOST_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
        parts = path.relative_to(self.root if path.is_relative_to(self.root) else "/").parts
        twin = self.root
        for count, part in enumerate(parts, 1):
            if self.original_of(twin) and twin.is_dir():
                self._fill(twin)
            if part == "..":
                twin = twin if twin == self.root else twin.parent
                continue
            twin = self._entry(twin, part)
            is_link = twin.is_symlink() and not self.original_of(twin)
            if is_link and (follows_link or count < len(parts)):
                twin = self._twin(twin.parent / twin.readlink(), True, links_followed + 1)
        return twin

    def _entry(self, folder: Path, name: str) -> Path:
        if folder in self._partial and name not in self._partial[folder]:
            self._note("given", folder, name)
            original = self._originals[folder] / name
            if os.path.lexists(original):
                self._link(str(folder / name), str(original), original.is_symlink())
        return folder / name

    def _fill(self, twin: Path) -> None:
        """Turn a folder's stand-in into a real folder."""
        original = twin.readlink()
        twin.unlink()
        twin.mkdir()
        try:
            if not _is_larger(original, _MOST_ENTRIES_AT_ONCE):
                self._link_entries(twin, original, skipped=set())
                return
        except PermissionError:  # it may be entered but not listed, as /home often is
            pass
        self._note("partial", twin, original)

    def _link_entries(self, twin: Path, original: Path, skipped: set[str]) -> None:
        with os.scandir(original) as listing:
            for entry in listing:
                if entry.name not in skipped:
                    self._link(f"{twin}/{entry.name}", entry.path, entry.is_symlink())

    def _link(self, twin: str, original: str, is_link: bool) -> None:
        """The user's own links are repeated, so that they lead to places in this tree."""
        target = original
        if is_link:
            with contextlib.suppress(OSError):
                target = _read_link(original)
                if target.startswith("/") and not target.startswith(self._prefix):
                    target = f"{self.root}{target}"
        with contextlib.suppress(FileExistsError):  # native code or another process came first
            os.symlink(target, twin)  # noqa: PTH211


def _is_larger(folder: Path, entries: int) -> bool:
    """It stops counting there, since folders of data can hold millions."""
    with os.scandir(folder) as listing:
        return any(islice(listing, entries, entries + 1))


def _replace_by_copy(twin: Path) -> None:
    content, status = twin.read_bytes(), twin.stat()
    twin.unlink()
    descriptor = os.open(twin, os.O_WRONLY | os.O_CREAT, status.st_mode & 0o777)
    with os.fdopen(descriptor, "wb") as copy:
        copy.write(content)
        copy.flush()
        os.utime(descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))
