"""Makes a worker of the gate import the repository's modules from its own side.

One rule holds for every import. If the file that Python would load is a copy of one of the
repository's modules, wherever it lies, the side's own version is loaded instead.
"""

import json
import os
import sys
import sysconfig
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any, NamedTuple

from benchbed.observer.places import is_installed, original_path
from benchbed.probes import side_reads

VARIABLE = "BENCHBED_SIDE"
_MOST_FILES_COMPARED = 20

# By module name: the repository's files that were loaded from outside the side, which has none.
borrowed: dict[str, str] = {}


class SideMap(NamedTuple):
    working_tree: str
    root: str  # of this side's tree
    # For each module that either side has, the folders in the tree from which it can be imported.
    folders: dict[str, list[str]]
    changed: list[str]  # the files that differ between the sides


def install() -> None:
    if path := os.environ.get(VARIABLE):
        side = SideMap(*json.loads(Path(path).read_bytes()))
        sys.meta_path.insert(0, _Finder(side))
        side_reads.watch(side.changed)


def _module_files(folder: Path, name: str) -> list[Path]:
    """The files from which a module can be imported there, a package's first."""
    stem = folder.joinpath(*name.split("."))
    return [one for one in (stem / "__init__.py", Path(f"{stem}.py")) if one.is_file()]


class _Finder:
    def __init__(self, side: SideMap) -> None:
        self._folders = side.folders
        self._root, self._working_tree = Path(side.root), Path(side.working_tree)
        self._copies: list[Path] = []  # of the repository's packages, whose imports were redirected

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        found = self._usual_spec(name, path, target)
        if not (found and found.has_location and found.origin):
            return found
        file = Path(original_path(found.origin))
        if self._is_own(file):
            return found
        folder = self._folder_of_copy(name, file)
        if folder is None:
            if self._lies_in_repository(file):
                borrowed[name] = str(file)  # it is in no revision, as a generated file is
            return found

        folder = self._after_move(name, folder)
        own = self._own_spec(name, self._root / folder)
        if own.submodule_search_locations and found.submodule_search_locations:
            # What a build has generated lies only beside the copy.
            own.submodule_search_locations += found.submodule_search_locations
            self._copies.append(file.parent)
        if str(self._root / folder) not in sys.path:  # for processes that a loader spawns
            sys.path.insert(0, str(self._root / folder))
        return own

    def _after_move(self, name: str, folder: str) -> str:
        """Where the side has the module, if a commit has moved it to another import folder."""

        def holds(tree: Path, candidate: str) -> bool:
            return bool(_module_files(tree / candidate, name))

        if not holds(self._root, folder):
            for other in self._folders[name]:
                if holds(self._root, other) and not holds(self._working_tree, other):
                    return other
        return folder

    def _own_spec(self, name: str, folder: Path) -> ModuleSpec:
        """The side's own file comes before an untracked one that is linked into its tree."""
        files = _module_files(folder, name)
        file = next(filter(self._is_own, files), next(iter(files), None))
        spec = spec_from_file_location(name, file) if file else None
        if not (file and spec):
            raise ModuleNotFoundError(f"No module named {name!r} in this revision", name=name)
        return spec

    def _usual_spec(self, name: str, path: Any, target: Any) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (found := finder.find_spec(name, path, target)):
                return found
        return None

    def _is_own(self, file: Path) -> bool:
        """An untracked file is only linked into a revision's tree."""
        real = Path(original_path(str(file.resolve())))
        if not real.is_relative_to(self._root):
            return False
        return not is_installed(str(real)) or is_installed(f"{self._root}{os.sep}")

    def _is_in_working_tree(self, file: Path) -> bool:
        return file.resolve().is_relative_to(self._working_tree) and not is_installed(str(file))

    def _lies_in_repository(self, file: Path) -> bool:
        return self._is_in_working_tree(file) or any(map(file.is_relative_to, self._copies))

    def _folder_of_copy(self, name: str, file: Path) -> str | None:
        """The import folder of the repository's module of which this file is a copy, if it is one.

        A library that only shares its name with one of the repository's files is no copy.
        """
        folders = self._folders.get(name)
        if not folders or file.suffix != ".py" or _is_standard(file):
            return None
        is_package = file.name == "__init__.py"
        depth = name.count(".") + is_package
        import_root = file.parents[depth]
        if self._is_in_working_tree(file):
            folder = os.path.relpath(file.resolve().parents[depth], self._working_tree)
            return folder if folder in folders else None
        if any(map(file.is_relative_to, self._copies)):
            return folders[0]
        members = sorted(file.parent.rglob("*.py")) if is_package else [file]
        for member in [one for one in members if one.read_bytes().strip()][:_MOST_FILES_COMPARED]:
            content, inner = member.read_bytes(), member.relative_to(import_root)
            for folder in folders:
                versions = [tree / folder / inner for tree in (self._working_tree, self._root)]
                if any(one.is_file() and one.read_bytes() == content for one in versions):
                    return folder
            if self._is_in_history(member):
                return folders[0]
        return None

    def _is_in_history(self, file: Path) -> bool:
        # Only now, since a launched script must be the first to import NumPy.
        from benchbed.probes.git import git
        from benchbed.spec import BenchbedError

        try:
            git("cat-file", "-e", git("hash-object", str(file)), cwd=self._working_tree)
        except BenchbedError:
            return False
        return True


def _is_standard(file: Path) -> bool:
    in_library = file.is_relative_to(sysconfig.get_path("stdlib"))
    return in_library and not {"site-packages", "dist-packages"} & set(file.parts)
