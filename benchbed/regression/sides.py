"""A side of the gate: a git revision, the working tree, or another interpreter."""

import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from benchbed.probes import side_imports
from benchbed.probes.git import git, is_shallow
from benchbed.regression import trees
from benchbed.spec import BenchbedError
from benchbed.spec.protocol import Origin
from benchbed.spec.sweep import Sweep
from benchbed.spec.text import listed
from benchbed.store import hiding
from benchbed.store.privacy import scrub_text
from benchbed.supervisor.host import Host
from benchbed.supervisor.place import Place

# A change to any other file may be one that only a build would carry into a compiled extension.
_NEED_NO_BUILD = (".py", ".pyi", ".md", ".rst", ".ipynb", ".json", ".yaml", ".yml", ".csv")


class Side:
    """Points a place at the side's code. `given` is None for the working tree.

    A file that is not yet added to git belongs to the working tree alone, if that is a side.
    """

    host: Host  # made by `open_sides`, once the place is ready

    def __init__(self, role: str, given: str | None, place: Place, gets_new_files: bool) -> None:
        self.role = role
        self._gets_new_files = gets_new_files
        self._place = place
        self.about: dict = {"side": "the working tree", "imported": {}}
        self._top, self._why_no_repository = _repository()
        self.root = self._top
        self._working_files = trees.working_files(self._top) if self._top else set()
        self.files = self._working_files
        self.changed: list[str] = []  # the files that differ from the other side's
        self.read: set[str] = set()  # the changed settings and data that a worker has opened
        self.new_files: set[str] = set()  # that only the working tree has, apart from code
        self.read_ignored: set[str] = set()  # the untracked files that a worker has opened
        self.imported: set[str] = set()  # those of its files that a worker has imported
        self._is_interpreter = False
        workspace = place.workspace
        workspace.env["PYTHONDONTWRITEBYTECODE"] = "1"  # the user's tree is left as it is
        if given is not None:
            self._open(given)
        if self._top and self.root:
            workspace.folder = self.root / Path.cwd().resolve().relative_to(self._top)
            if self.is_revision:
                workspace.moved = self._top, self.root
            workspace.folder.mkdir(parents=True, exist_ok=True)
            workspace.side_path = [*map(str, (workspace.folder, self.root, self.root / "src"))]
            file = workspace.source_file
            if file and file.parent.resolve().is_relative_to(self._top):
                in_repository = (file.parent.resolve() / file.name).relative_to(self._top)
                workspace.source_file = self.root / in_repository

    def meet(self, other: "Side") -> None:
        """Call it once both sides are open, and before any worker starts."""
        if not (self._top and self.root and other.root):
            return
        if self.root != other.root:
            self.changed = trees.changed_files(other.root, other.files, self.root, self.files)
            if not (self._gets_new_files and other._gets_new_files):
                self.new_files = trees.new_files(self._top)
        if self._is_interpreter:
            return  # what is installed for it is the very thing to compare
        folders = trees.import_folders(self.files | other.files | self._working_files)
        path = self._place.scratch.path / "side.json"
        watched = [*self.changed, *self.new_files]
        side = side_imports.SideMap(str(self._top), str(self.root), folders, watched)
        path.write_bytes(msgspec.json.encode(side))
        self._place.workspace.worker_variables[side_imports.VARIABLE] = str(path)

    @property
    def is_revision(self) -> bool:
        return "commit" in self.about

    @property
    def has_source_file(self) -> bool:
        """Whether the side has the file. An untracked file is only linked into a revision."""
        file, root = self._place.workspace.source_file, self.root
        if file and root and self.is_revision and file.is_relative_to(root):
            return str(file.relative_to(root)) in self.files
        return not file or file.is_file()

    def _open(self, given: str) -> None:
        path = os.path.expanduser(given)  # noqa: PTH111
        commit = None if os.sep in given and Path(path).is_file() else self._commit(given)
        if commit and self._top:
            self.root = self._place.scratch.path.resolve() / "tree"
            self.files = trees.check_out(self._top, commit, self.root, self._gets_new_files)
            self.about |= {"side": given, "commit": commit}
        elif python := shutil.which(path) or shutil.which(f"./{path}"):
            # Not resolved: a virtual environment's python is a link that must stay one.
            workspace, self._is_interpreter = self._place.workspace, True
            workspace.python, workspace.import_path = str(Path(python).absolute()), []
            self.about |= {"side": scrub_text(given)}
        else:
            where = "of this repository" if self._top else f"({self._why_no_repository})"
            raise BenchbedError(
                f"the {self.role} {given!r} is neither a git revision {where} nor an executable "
                f"Python interpreter{self._how_to_fetch(given)}"
            )

    def _how_to_fetch(self, given: str) -> str:
        if not self._top:
            return ""
        if not is_shallow():
            names = git("branch", "--sort=-committerdate", "--format=%(refname:short)").split("\n")
            names.sort(key=lambda name: name not in ("main", "master"))
            return f". Its branches are: {listed(names)}" if any(names) else ""
        if "~" in given or "^" in given:
            return ". This clone is shallow: fetch its history with `git fetch --unshallow`"
        name = shlex.quote(given.removeprefix("origin/"))
        return (
            f". This clone is shallow: run `git fetch --depth=1 origin {name}`, and give "
            f"--{self.role} FETCH_HEAD"
        )

    def _commit(self, revision: str) -> str | None:
        try:
            return git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except BenchbedError:
            return None

    def admit(self, backend: str, origin: Origin) -> None:
        """Record what a worker imported, and refuse the repository's code from another place."""
        for module, file in origin.modules.items():
            if self.root and Path(file).is_relative_to(self.root):
                self.imported.add(str(Path(file).relative_to(self.root)))
            elif self._is_from_working_tree(Path(file)):
                raise BenchbedError(
                    f"the {self.role} loaded {module} from {file}, not from its own revision. "
                    "Load it with `import`, or by a path relative to the file that loads it."
                )
        self._admit_reads(origin)
        self._require_no_build(origin)
        path = Path(origin.modules.get(origin.adapter_module, ""))
        own = self.root and path.is_relative_to(self.root) and path.relative_to(self.root)
        adapter = str(own) if own else f"{origin.adapter_module} (installed)"
        self.about["imported"][backend] = {
            "adapter": "the script" if origin.adapter_module == "__main__" else adapter,
            "code": origin.software.code,
            "versions": origin.software.versions,
            "tuning": origin.software.tuning,
        }

    def _admit_reads(self, origin: Origin) -> None:
        for file in map(Path, origin.opened):
            if self._top and file.is_relative_to(self._top):
                name = str(file.relative_to(self._top))
                if name not in self._working_files and name not in self.new_files:
                    self.read_ignored.add(name)
            if self.root and file.is_relative_to(self.root):
                self.read |= {str(file.relative_to(self.root))} & {*self.changed, *self.new_files}
            elif self._top and self._is_from_working_tree(file):
                name = str(file.relative_to(self._top))
                if name in self.changed:
                    raise BenchbedError(
                        f"the {self.role} read {name} from the working tree, not from its own "
                        "revision, and that file has changed. Open it by a relative path, or give "
                        "the path in the script's command."
                    )

    def _is_from_working_tree(self, file: Path) -> bool:
        """An untracked file is shared by the sides, unless the revision has a version of it."""
        if not (self._top and file.is_relative_to(self._top)):
            return False
        return str(file.relative_to(self._top)) in self.files

    def _require_no_build(self, origin: Origin) -> None:
        compiled = [name for name, file in origin.borrowed.items() if not file.endswith(".py")]
        sources = [
            n for n in self.changed if not n.endswith(_NEED_NO_BUILD) or n.endswith("setup.py")
        ]
        if compiled and sources:
            raise BenchbedError(
                f"the {self.role} would need a build of its own: it loads the compiled extension "
                f"{compiled[0]}, and {listed(sources)} changed. Build each side into an "
                "environment, and give their interpreters as --base and --head."
            )

    def notes(self) -> list[str]:
        name, commit = self.about["side"], self.about.get("commit", "")
        if commit.startswith(name):
            name = f"commit {commit[:12]}"
        elif commit:
            name += f" (commit {commit[:12]})"
        notes = []
        for found in self.about["imported"].values():
            versions = ", ".join(map(" ".join, found["versions"].items()))
            notes.append(
                f"The {self.role} is {name}. It ran {found['adapter']} with {versions}. The digest "
                f"of its code is {found['code']}."
            )
        return notes


@contextmanager
def open_sides(sweep: Sweep, base: str, head: str | None) -> Iterator[tuple[Side, Side]]:
    hiding.admit(sweep)
    with ExitStack() as stack:
        base_place = Place(sweep, tell=lambda _: None)  # the head says the same
        stack.callback(base_place.scratch.remove)
        head_place = Place(sweep)
        stack.callback(head_place.scratch.remove)
        head_place.choices = base_place.choices  # or chance could give the sides different routes

        old = Side("base", base, base_place, gets_new_files=head is not None)
        new = Side("head", head, head_place, gets_new_files=True)
        old.meet(new)
        new.meet(old)
        old.host = stack.enter_context(Host(sweep, compares=True, place=base_place))
        new.host = stack.enter_context(
            Host(sweep, old.host.inputs, compares=True, place=head_place)
        )
        yield old, new


def _repository() -> tuple[Path | None, str | None]:
    """The top of the working tree, or git's own words for why there is none."""
    try:
        return Path(git("rev-parse", "--show-toplevel")).resolve(), None
    except BenchbedError as error:
        return None, str(error)
