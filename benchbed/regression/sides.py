"""A side of the gate: a git revision, the working tree, or another interpreter."""

import contextlib
import os
import shutil
from pathlib import Path

from benchbed.probes.git import git
from benchbed.spec import BenchbedError
from benchbed.spec.protocol import Origin
from benchbed.store.privacy import scrub_text
from benchbed.supervisor.host import Host


class Side:
    """Points a host at the side's code. `given` is None for the working tree."""

    def __init__(self, role: str, given: str | None, host: Host) -> None:
        self.role, self.host = role, host
        self.about: dict = {"side": "the working tree", "imported": {}}
        self._top, self._why_no_repository = _repository()
        self._root = self._top
        self._own_files: set[str] = set()  # of the revision
        self.used_repository = False  # whether a worker has imported any of them
        self._tracked: set[str] = set()
        workspace = host.workspace
        workspace.env["PYTHONDONTWRITEBYTECODE"] = "1"  # the user's tree is left as it is
        if self._top:
            self._tracked = set(git("ls-files", "-z", cwd=self._top).split("\0"))
        if given is not None:
            self._open(given)
        if self._top and self._root:
            workspace.folder = self._root / Path.cwd().resolve().relative_to(self._top)
            if self.is_revision:
                workspace.projects.append(self._root)
            workspace.folder.mkdir(parents=True, exist_ok=True)
            workspace.import_path[:0] = map(str, (workspace.folder, self._root, self._root / "src"))
            file = workspace.source_file
            if file and file.parent.resolve().is_relative_to(self._top):
                in_repository = (file.parent.resolve() / file.name).relative_to(self._top)
                workspace.source_file = self._root / in_repository

    @property
    def is_revision(self) -> bool:
        return "commit" in self.about

    @property
    def has_source_file(self) -> bool:
        """Whether the side has the file. An untracked file is only linked into a revision."""
        file, root = self.host.workspace.source_file, self._root
        if file and root and self.is_revision and file.is_relative_to(root):
            return str(file.relative_to(root)) in self._own_files
        return not file or file.is_file()

    def _open(self, given: str) -> None:
        path = os.path.expanduser(given)  # noqa: PTH111
        commit = None if os.sep in given and Path(path).is_file() else self._commit(given)
        if commit:
            self._check_out(commit)
            self.about |= {"side": given, "commit": commit}
        elif python := shutil.which(path) or shutil.which(f"./{path}"):
            # Not resolved: a virtual environment's python is a link that must stay one.
            workspace = self.host.workspace
            workspace.python, workspace.import_path = str(Path(python).absolute()), []
            self.about |= {"side": scrub_text(given)}
        else:
            where = "of this repository" if self._top else f"({self._why_no_repository})"
            raise BenchbedError(
                f"the {self.role} {given!r} is neither a git revision {where} nor an executable "
                "Python interpreter"
            )

    def _commit(self, revision: str) -> str | None:
        try:
            return git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except BenchbedError:
            return None

    def _check_out(self, commit: str) -> None:
        """Check the commit out through a separate index, which leaves the repository unchanged."""
        self._root = self.host.scratch.resolve() / "tree"
        self._root.mkdir()
        env = os.environ | {"GIT_INDEX_FILE": str(self.host.scratch / "index")}
        git("read-tree", commit, cwd=self._top, env=env)
        git("checkout-index", "--all", f"--prefix={self._root}/", cwd=self._top, env=env)
        self._own_files = set(git("ls-files", "-z", cwd=self._top, env=env).split("\0"))
        self._tracked |= self._own_files
        self._link_untracked()

    def _link_untracked(self) -> None:
        """Every revision needs the data that git does not hold, which only the working tree has."""
        assert self._top and self._root
        names = git("ls-files", "-z", "--others", "--directory", cwd=self._top).split("\0")
        pending = [Path(name) for name in names if name]
        while pending:
            name = pending.pop()
            source, link = self._top / name, self._root / name
            if name.name == "__pycache__" or link.is_symlink() or link.is_file():
                continue
            if link.is_dir():
                pending += [name / member.name for member in source.glob("*")]
            else:
                with contextlib.suppress(OSError):  # the revision has a file where a folder is now
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(source)

    def admit(self, backend: str, origin: Origin) -> None:
        """Record what a worker imported, and refuse the repository's code from another place."""
        for module, file in origin.modules.items():
            if self._root and Path(file).is_relative_to(self._root):
                self.used_repository = True
            elif self._root:
                is_adapter = module == origin.adapter_module
                if self._is_tracked(Path(file)) or (
                    is_adapter and self.is_revision and self._holds(module)
                ):
                    raise BenchbedError(
                        f"the {self.role} imported {module} from {file}, "
                        "not from its own revision. An installed copy (editable, perhaps) was "
                        "found: run the gate from the folder that holds the module."
                    )
        path = Path(origin.modules.get(origin.adapter_module, ""))
        own = self._root and path.is_relative_to(self._root) and path.relative_to(self._root)
        self.about["imported"][backend] = {
            "adapter": str(own) if own else f"{origin.adapter_module} (installed)",
            "code": origin.software.code,
            "versions": origin.software.versions,
            "tuning": origin.software.tuning,
        }

    def _is_tracked(self, file: Path) -> bool:
        top = self._top
        return bool(
            top and file.is_relative_to(top) and str(file.relative_to(top)) in self._tracked
        )

    def _holds(self, module: str) -> bool:
        stem = "/" + module.replace(".", "/")
        return any(
            f"/{name}".endswith((f"{stem}.py", f"{stem}/__init__.py")) for name in self._tracked
        )

    def notes(self) -> list[str]:
        commit = f" ({self.about['commit'][:12]})" if "commit" in self.about else ""
        return [
            f"The {self.role}, {self.about['side']}{commit}, ran {found['adapter']}, code "
            f"{found['code']}, with {', '.join(map(' '.join, found['versions'].items()))}."
            for found in self.about["imported"].values()
        ]


def _repository() -> tuple[Path | None, str | None]:
    """The top of the working tree, or git's own words for why there is none."""
    try:
        return Path(git("rev-parse", "--show-toplevel")).resolve(), None
    except BenchbedError as error:
        return None, str(error)
