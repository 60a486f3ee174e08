"""Runs a script as Python would, inside the worker."""

import io
import os
import runpy
import sys
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from benchbed.observer.places import users_line
from benchbed.probes import sources
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.subjects.script.command import Program
from benchbed.subjects.user.blame import blamed


def run_program(program: Program, refuse: Callable[[CaseFailed], None]) -> None:
    """Returns if the script ends well. Raises CaseFailed if it fails."""
    sys.stdin = _NoInput(refuse)
    sys.argv = [program.target, *program.arguments]
    with blamed():
        try:
            if program.form == "module":
                _run_module(program.target)
            else:
                _run_file(_file_of(program))
        except SystemExit as ending:
            if isinstance(ending.code, int) and ending.code:
                reason = f"the script exited with code {ending.code}"
                raise CaseFailed(Status.CRASHED, reason) from None
            if ending.code:
                raise
        except KeyboardInterrupt:
            raise CaseFailed(Status.CRASHED, "the script raised KeyboardInterrupt") from None


def _run_module(name: str) -> None:
    sys.path.insert(0, str(Path.cwd()))
    if not name.partition(".")[0] or find_spec(name.partition(".")[0]) is None:
        raise CaseFailed(Status.UNAVAILABLE, f"there is no module named {name}")
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_file(file: Path) -> None:
    sys.path.insert(0, str(file.resolve().parent))
    sources.note(str(file))
    runpy.run_path(str(file), run_name="__main__")


def _file_of(program: Program) -> Path:
    file = Path(program.target).expanduser().absolute()
    if program.form == "installed":
        file = Path(sysconfig.get_path("scripts"), program.target)
    if not file.exists():
        is_module = Path(f"{program.target.replace('.', os.sep)}.py").is_file()
        hint = f". For the module, write `python -m {program.target}`" if is_module else ""
        raise CaseFailed(Status.UNAVAILABLE, f"cannot read {program.target}: no such file{hint}")
    return file


class _NoInput(io.TextIOBase):
    def __init__(self, refuse: Callable[[CaseFailed], None]) -> None:
        self._refuse = refuse

    def fileno(self) -> int:
        return 0

    def read(self, size: int | None = -1) -> str:
        place = users_line()
        reason = (
            f"the script waits for input{f' at {place}' if place else ''}, and nobody can answer. "
            "Give it the answer with an argument, or turn the question off"
        )
        self._refuse(CaseFailed(Status.CRASHED, reason))
        return ""

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        return self.read()
