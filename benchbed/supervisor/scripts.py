"""Prepares a host's scripts: protects their project, and finds their framework and device."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchbed.spec import BenchbedError, Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import Declaration, Protection, ScriptRun, ScriptTrial, Variables
from benchbed.spec.requests import TryProtection, TryScript
from benchbed.store.privacy import scrub_text
from benchbed.subjects.script import axes
from benchbed.subjects.script.command import read_program
from benchbed.subjects.script.surroundings import TRACKERS
from benchbed.supervisor.console import warn

if TYPE_CHECKING:
    from benchbed.supervisor.host import Host

_REDIRECTED = "What the script writes in {project} goes to a scratch folder, and is discarded."
_NOTICES: dict[Protection, str] = {
    "overlay": _REDIRECTED,
    "guarded copy": (
        f"{_REDIRECTED} This system allows no overlay, so the script runs in a copy, and a write "
        "that would reach the original fails."
    ),
    "copy": (
        "warning: this system cannot guarantee that {project} stays unchanged. The script runs in "
        "a copy, but a write by an absolute path reaches the original, and so may a native "
        "library's write to a file of over 1 MiB. Back up what matters."
    ),
}


class Scripts:
    def __init__(self, host: "Host") -> None:
        self._host = host
        self.tell: Callable[[str], None] = warn
        self._protection: Protection | None = None
        self._trials: dict[tuple, ScriptTrial] = {}
        self._early_variables: dict[str, Variables] = {}

    def early_variables(self, subject: str | None) -> Variables:
        """Those that the script sets before it imports its framework."""
        return self._early_variables.get(str(subject), {})

    def complete(self, host: "Host", script: Declaration) -> None:
        """Add the backend and the device that the script uses, unless they are given.

        Raises CaseFailed if it cannot be started at all.
        """
        if read_program(script.command or ()).interpreter and not host.sweep.is_script:
            raise BenchbedError(
                f"{script.name} names its own interpreter. In a file of subjects, write `python`, "
                "and choose the interpreter in a sweep file's backends table."
            )
        given = axes.given_axes(host.sweep, script, has_siblings=not host.sweep.is_script)
        values = {name: given[name][0] for name in given}
        axes.require_values(script, [*given, "batch_size"])
        label = values.get("backend")
        adapter = label and host.workspace.adapter(label)
        takes_device = "device" in script.parameters
        knows_device = takes_device or "device" in given or not host.machine.gpus
        command = axes.command_for(script, values, adapter)
        until_first_step = not (adapter and knows_device)

        key = (*command, label, until_first_step)
        if key not in self._trials:
            self._trials[key] = self._try(command, label or "numpy", adapter, until_first_step)
        trial = self._trials[key]
        self._early_variables[script.name] = trial.early_variables
        script.axes.setdefault("backend", [trial.framework or "numpy"])
        if not knows_device:
            script.axes["device"] = [(trial.device or "cpu").partition(",")[0]]

    def _try(
        self, command: list[str], label: str, adapter: str | None, until_first_step: bool
    ) -> ScriptTrial:
        if self._protection is None:
            with self._run_of(command) as run:
                protection = self._host.ask_afresh(label, TryProtection(run), Protection)
            self._protection = protection
            self.tell(self._notice(protection))
        with self._run_of(command) as run:
            try:
                request = TryScript(run, adapter, until_first_step)
                return self._host.ask_afresh(label, request, ScriptTrial)
            except CaseFailed as failure:
                if failure.status in (Status.UNAVAILABLE, Status.STALLED):
                    raise
        return ScriptTrial()  # the worker died, which the cases will report

    def _notice(self, protection: Protection) -> str:
        project = scrub_text(str(self._host.workspace.projects[0]))
        *others, last = TRACKERS
        return (
            f"{_NOTICES[protection].format(project=project)} Writes outside that folder are not "
            f"redirected. {', '.join(others)} and {last} are switched to offline mode."
        )

    def run_for(
        self, script: Declaration, values: Mapping[str, Any], adapter: str
    ) -> contextlib.AbstractContextManager[ScriptRun]:
        """Leave the `with` block only when the process has ended: it deletes what that wrote."""
        return self._run_of(axes.command_for(script, values, adapter))

    @contextlib.contextmanager
    def _run_of(self, command: list[str]) -> Iterator[ScriptRun]:
        scratch, workspace = self._host.scratch.resolve(), self._host.workspace
        # A gate runs each revision in its own folder, where an absolute path would not lead.
        target = read_program(command).target
        if os.sep in target and Path(target).is_relative_to(workspace.projects[0]):
            command[command.index(target)] = os.path.relpath(target, workspace.first_folder)
        command = [command[0], *map(workspace.relocated, command[1:])]
        with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as own_folder:
            yield ScriptRun(
                command=command,
                projects=list(map(str, workspace.projects)),
                scratch=str(scratch),
                own_folder=own_folder,
                protection=self._protection or "overlay",
            )
