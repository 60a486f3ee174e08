"""The files of a revision or of the working tree, with those of its submodules."""

import contextlib
import difflib
import filecmp
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import AnyStr

from benchbed.probes.git import git
from benchbed.spec import BenchbedError

_SUBMODULE_MODE = "160000"


def working_files(top: Path) -> set[str]:
    """Those that git tracks, and the Python files that are only waiting to be added."""
    tracked = git("ls-files", "-z", "--recurse-submodules", cwd=top)
    waiting = git("ls-files", "-z", "--others", "--exclude-standard", "*.py", cwd=top)
    names = [*tracked.split("\0"), *waiting.split("\0")]
    return {name for name in names if "-packages/" not in name and (top / name).is_file()}


def new_files(top: Path) -> set[str]:
    """Those that git neither tracks nor ignores, apart from Python files."""
    names = git("ls-files", "-z", "--others", "--exclude-standard", cwd=top).split("\0")
    return {name for name in names if not name.endswith(".py") and (top / name).is_file()}


def check_out(repository: Path, commit: str, root: Path, with_new_files: bool = True) -> set[str]:
    """Write a commit's files under `root`, and give their names. The repository is not changed.

    The files that git ignores are linked, and with `with_new_files` the other untracked ones too.
    """
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"GIT_INDEX_FILE": str(Path(folder, "index"))}
        git("read-tree", commit, cwd=repository, env=env)
        git("checkout-index", "--all", f"--prefix={root}/", cwd=repository, env=env)
        entries = git("ls-files", "-z", "--stage", cwd=repository, env=env).split("\0")

    names = set()
    for entry in filter(None, entries):
        about, _, name = entry.partition("\t")
        mode, content, _ = about.split()
        if mode != _SUBMODULE_MODE:
            names.add(name)
        elif (repository / name / ".git").exists():
            inner = _check_out_submodule(repository / name, content, root / name)
            names |= {f"{name}/{member}" for member in inner}
    _link_untracked(repository, root, with_new_files)
    return names


def _check_out_submodule(repository: Path, commit: str, root: Path) -> set[str]:
    try:
        git("cat-file", "-e", commit, cwd=repository)
    except BenchbedError:
        raise BenchbedError(
            f"the submodule {repository.name} lacks its commit {commit[:12]}. Fetch it with: "
            f"git -C {os.path.relpath(repository)} fetch origin {commit}"
        ) from None
    return check_out(repository, commit, root)


def _link_untracked(repository: Path, root: Path, with_new_files: bool) -> None:
    """Every revision needs the data that git does not hold, which only the working tree has."""
    ignored = [] if with_new_files else ["--ignored", "--exclude-standard"]
    names = git("ls-files", "-z", "--others", "--directory", *ignored, cwd=repository).split("\0")
    pending = [Path(name) for name in names if name]
    while pending:
        name = pending.pop()
        source, link = repository / name, root / name
        if name.name == "__pycache__" or link.is_symlink() or link.is_file():
            continue
        if link.is_dir():
            pending += [name / member.name for member in source.glob("*")]
        else:
            with contextlib.suppress(OSError):  # the revision has a file where a folder is now
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(source)


def import_folders(files: Iterable[str]) -> dict[str, list[str]]:
    """For each module's dotted name, the folders from which `import` would find it by that name."""
    paths = [PurePosixPath(name) for name in sorted(files) if name.endswith(".py")]
    packages = {path.parent for path in paths if path.name == "__init__.py"}
    found: dict[str, list[str]] = {}
    for path in paths:
        module = path.parent if path.name == "__init__.py" else path.with_suffix("")
        for folder in module.parents:
            # The top of a repository may hold an __init__.py, and still be on the import path.
            if folder not in packages or not folder.parts:
                folders = found.setdefault(".".join(module.relative_to(folder).parts), [])
                folders += [] if str(folder) in folders else [str(folder)]
    return found


def changed_files(old: Path, old_names: set[str], new: Path, new_names: set[str]) -> list[str]:
    changed = old_names ^ new_names
    for name in old_names & new_names:
        are_files = (old / name).is_file() and (new / name).is_file()
        if are_files and not filecmp.cmp(old / name, new / name, shallow=False):
            changed.add(name)
    return sorted(changed)


def changed_lines(earlier: list[Path], new: Path) -> set[int]:
    """The numbers of a file's new lines.

    A file may have been moved, so it is compared with whichever of `earlier` is most like it.
    """
    after = new.read_bytes().splitlines() if new.is_file() else []
    kept: dict[int, int] = {}
    for old in earlier:
        if old.suffix == new.suffix and old.is_file():
            kept = max(kept, matching_lines(old.read_bytes().splitlines(), after), key=len)
    return set(range(1, len(after) + 1)) - kept.keys()


def matching_lines(before: Sequence[AnyStr], after: Sequence[AnyStr]) -> dict[int, int]:
    """For the number of each line in `after` that was not changed, its number in `before`."""
    numbers = {}
    for old, new, size in difflib.SequenceMatcher(None, before, after, False).get_matching_blocks():
        for offset in range(1, size + 1):
            numbers[new + offset] = old + offset
    return numbers
