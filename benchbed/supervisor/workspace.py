"""Where a sweep's workers run: their interpreter, folder, import path and environment."""

import os
import re
import sys
from functools import cached_property
from pathlib import Path

from benchbed import backends
from benchbed.observer.environment import without_observer
from benchbed.probes.git import project_of
from benchbed.spec.sweep import Environment, Sweep
from benchbed.spec.text import user_path
from benchbed.store.privacy import restore_text
from benchbed.subjects import kind_of
from benchbed.subjects.script.command import read_program
from benchbed.subjects.step.loading import import_root
from benchbed.supervisor.processes import Launch

_DEFAULTS = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # NVML's order
    "PYTHONUNBUFFERED": "1",
}


class Workspace:
    def __init__(self, sweep: Sweep) -> None:
        self.python = sys.executable  # for labels that name none
        self.import_path = [os.path.abspath(entry) for entry in sys.path]  # noqa: PTH100
        self.folder = self.first_folder = Path.cwd()
        self.side_path: list[str] = []  # the folders of a gate's side, which come before all others
        self._command = sweep.command
        self.source_file = kind_of(sweep).source_file(sweep)
        self.env = without_observer(os.environ)  # `watch` may be running this very command
        self.worker_variables: dict[str, str] = {}  # for the workers, and not for their servers
        self.moved: tuple[Path, Path] | None = None  # the working tree, and a revision's copy of it
        self._labels = sweep.backends
        self._defaults = {**_DEFAULTS, **kind_of(sweep).default_variables}

    @property
    def source_root(self) -> Path:
        """The folder against which the user's source files are named."""
        return import_root(self.source_file) if self.source_file else self.folder

    @cached_property
    def project(self) -> Path:
        """The repository in which benchbed was started, or else that folder itself."""
        # A container often starts in /, which is nobody's project.
        if self.first_folder == Path("/") and self._command:
            program = read_program(self._command)
            if program.form == "file" and Path(program.target).is_file():
                return project_of(Path(program.target).resolve().parent)
        return project_of(self.first_folder)

    def relocated(self, word: str) -> str:
        """A word of a command, with its absolute paths into the working tree led into the copy."""
        if not self.moved:
            return word
        top, copy = map(str, self.moved)
        return re.sub(rf"(?<![\w.-]){re.escape(top)}(?=[/,:]|$)", lambda _: copy, word)

    def environment(self, label: str) -> Environment:
        return self._labels.get(label, Environment())

    def adapter(self, label: str) -> str:
        return self.environment(label).adapter or label

    def variables(self, label: str) -> dict[str, str]:
        """The environment in which the label's interpreter starts."""
        environment, variables = self.environment(label), dict(self._defaults)
        for framework in backends.frameworks_for(self.adapter(label)):
            variables |= framework.variables
        variables |= self.env
        if (self.side_path or self.import_path) and not environment.python:
            variables["PYTHONPATH"] = os.pathsep.join(self.side_path + self.import_path)
        for name, value in environment.env.items():
            variables[name] = restore_text(value)
        return variables

    def command_variables(self, label: str) -> dict[str, str | None]:
        """What a launched command gets in place of the worker's own. It may start any Python."""
        environment = self.environment(label)
        given = environment.env.get("PYTHONPATH") or self.env.get("PYTHONPATH") or ""
        path = filter(None, [*self.side_path, self.relocated(restore_text(given))])
        variables = {"PYTHONPATH": os.pathsep.join(path) or None}
        if (python := self.launch(label).python) != sys.executable and os.sep in python:
            variables["PATH"] = os.pathsep.join([str(Path(python).parent), *os.get_exec_path()])
        return variables

    def launch(self, label: str) -> Launch:
        python = self.environment(label).python or self.python
        if os.sep in python:
            python = str(user_path(python).absolute())
        return Launch(python, str(self.folder), tuple(sorted(self.variables(label).items())))
