"""Prepares a host's scripts: chooses their protection, and finds their framework and device."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchbed import backends
from benchbed.sandbox.policy import Means
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import NEEDS_LAUNCH, Declaration, ScriptTrial, Variables
from benchbed.spec.script import split_variables
from benchbed.spec.sweep import Sweep
from benchbed.subjects.script import axes
from benchbed.subjects.script.command import read_program
from benchbed.supervisor.place import Place
from benchbed.supervisor.processes import Server
from benchbed.supervisor.protection import Protection
from benchbed.supervisor.servers import Servers
from benchbed.worker.scout import Scout
from benchbed.worker.server import Worker


class Scripts:
    def __init__(self, sweep: Sweep, place: Place, has_gpus: bool) -> None:
        self.protection = Protection(sweep, place.scratch)
        self._place = place
        self._has_gpus = has_gpus
        self._given_backend: set[str] = set()  # the scripts for which the user has named one
        self._trials: dict[tuple, ScriptTrial] = {}

    def complete(self, servers: Servers, script: Declaration) -> None:
        """Add the backend and the device that the script uses, unless they are given.

        Raises CaseFailed if it cannot be started at all.
        """
        if read_program(script.command or ()).is_launched:
            servers.launched.add(script.name)
        given = axes.given_axes(servers.sweep, script, has_siblings=not servers.sweep.command)
        values = {name: given[name][0] for name in given}
        axes.require_values(script, [*given, "batch_size"])
        label = values.get("backend")
        if label:
            self._given_backend.add(script.name)
        adapter = label and servers.workspace.adapter(label)
        takes_device = "device" in script.parameters
        knows_device = takes_device or "device" in given or not self._has_gpus
        command = self.command_for(script, values, adapter)
        until_first_step = not (adapter and knows_device)

        key = (*command, label, until_first_step)
        if key not in self._trials:
            self._choose_protection(servers, label or "numpy")
            self._trials[key] = self._try(
                servers, script, command, label or "numpy", until_first_step
            )
        trial = self._trials[key]
        servers.early_variables[script.name] = trial.early_variables
        script.axes.setdefault("backend", [trial.framework or "numpy"])
        if not knows_device:
            script.axes["device"] = [(trial.device or "cpu").partition(",")[0]]

    def _choose_protection(self, servers: Servers, label: str) -> None:
        def find_means(own_folder: str, tries_namespaces: bool) -> Means:
            with servers.scout(servers.bare_server(label), label) as child:
                return child.call(Scout.find_means, own_folder, tries_namespaces)

        if self.protection.means is None:
            self.protection.choose(find_means)
            self._place.tell(self.protection.notice())

    def _try(
        self, servers: Servers, script: Declaration, command: list[str], label: str, to_step: bool
    ) -> ScriptTrial:
        adapter = servers.workspace.adapter(label) if script.name in self._given_backend else None
        keras_backend = self.keras_backend(servers, script, label)

        def run(server: Server, is_to_step: bool) -> ScriptTrial:
            try:
                with servers.scout(server, label) as child, self.protection.confining(child):
                    if script.name in servers.launched:
                        variables = self.launch_variables(servers, script, label)
                        return child.call(Worker.try_command, command, variables)
                    return child.call(Scout.try_script, command, keras_backend, is_to_step)
            except CaseFailed as failure:
                if failure.reason == NEEDS_LAUNCH:
                    servers.launched.add(script.name)
                    return run(servers.bare_server(label), is_to_step)
                if failure.status in (Status.UNAVAILABLE, Status.STALLED):
                    raise
            return ScriptTrial()  # the worker died, which the cases will report

        if script.name in servers.launched and not to_step:
            return ScriptTrial()
        trial = run(servers.bare_server(label), is_to_step=False)
        if (
            not to_step
            or trial.has_stepped
            or not trial.framework
            or script.name in servers.launched
        ):
            return trial
        server = servers.bare_server(label)
        if _may_preload(trial, adapter):  # the cases need that server anyway
            server = servers.server(label if adapter else trial.framework)
        stepped = run(server, is_to_step=True)
        trial.framework = stepped.framework or trial.framework
        trial.device = stepped.device
        return trial

    def launch_variables(self, servers: Servers, script: Declaration, label: str) -> Variables:
        keras_backend = self.keras_backend(servers, script, label)
        return servers.workspace.command_variables(label) | {"KERAS_BACKEND": keras_backend}

    def keras_backend(self, servers: Servers, script: Declaration, label: str) -> str | None:
        """A script may train in one framework and use Keras in another. So the variable follows
        only a backend that the user has asked for."""
        adapter = servers.workspace.adapter(label)
        if script.name in self._given_backend and adapter in backends.FRAMEWORKS:
            return adapter
        return servers.variables(label).get("KERAS_BACKEND")

    def command_for(
        self, script: Declaration, values: Mapping[str, Any], adapter: str | None
    ) -> list[str]:
        command, workspace = axes.command_for(script, values, adapter), self._place.workspace
        # A gate runs each revision in its own folder, where an absolute path would not lead.
        target = read_program(command).target
        if os.sep in target and Path(target).is_relative_to(workspace.project):
            command[command.index(target)] = os.path.relpath(target, workspace.first_folder)
        program = len(split_variables(command)[0])  # it may be an environment's, inside the project
        return [
            word if at == program else workspace.relocated(word) for at, word in enumerate(command)
        ]


def _may_preload(start: ScriptTrial, adapter: str | None) -> bool:
    """Whether the first framework that a script imports is the same if it is imported earlier."""
    if start.early_variables or adapter not in (None, start.framework):
        return False
    # A framework that imports Keras would settle its backend, which the script may choose later.
    return "keras" not in backends.BUILT_IN[str(start.framework)].unused_imports
