"""The fork servers of one sweep: what each imports, and what throwaway workers find out there."""

import copy
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

from benchbed import backends
from benchbed.backends.choices import CHOICES_VARIABLE
from benchbed.spec import BenchbedError, Case
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import (
    SOCKETS_VARIABLE,
    Declaration,
    Fork,
    Preamble,
    SubjectCode,
    Survey,
    Variables,
)
from benchbed.spec.record import Machine, Software
from benchbed.spec.sweep import Sweep
from benchbed.subjects import kind_of
from benchbed.supervisor.child import Child, Limits
from benchbed.supervisor.place import Place
from benchbed.supervisor.pool import NO_IMPORTS, Imports, ServerPool
from benchbed.supervisor.processes import Launch, Server
from benchbed.supervisor.sources import SourceLedger
from benchbed.worker.scout import Scout


class Servers:
    def __init__(self, sweep: Sweep, place: Place, machine: Machine) -> None:
        self.sweep = sweep
        self.kind = kind_of(sweep)
        self.workspace = place.workspace
        self.sources = SourceLedger()
        # By script: the variables that it sets before it imports its framework.
        self.early_variables: dict[str, Variables] = {}
        self.launched: set[str] = set()  # the scripts that a worker cannot run in its own process
        self._place = place
        self._cpus = machine.cpus
        self._has_gpus = bool(machine.gpus)
        self._pool = ServerPool()
        self._extra_variables: dict[str, str] = {}
        self._surveys: dict[str, Survey | CaseFailed] = {}
        self._preambles: dict[Launch, Preamble] = {}
        self._file_variables: Variables = {}
        self._imported: dict[str, Imports] = {}  # by label. A survey can show that more is needed
        self._abandoned = threading.Event()
        self._reading_preamble = threading.Lock()

    def changed(self, sweep: Sweep, variables: dict[str, str] | None = None) -> "Servers":
        """The same servers, for another sweep's limits, or with more variables for the workers."""
        other = copy.copy(self)
        other.sweep = sweep
        other._extra_variables = variables or self._extra_variables
        return other

    def stop(self) -> None:
        self._pool.stop_all()

    def abandon(self) -> None:
        """Start no more."""
        self._abandoned.set()

    def renew(self, cases: list[Case]) -> None:
        """Start, side by side, the new servers that further rounds of these cases need."""
        keys = {}
        for case in [case for case in cases if case.subject not in self.launched]:
            key = self._server_key(case)
            self._pool.retire_if_used(*key, case.id)
            keys[key] = case

        def start(case: Case) -> None:
            with suppress(CaseFailed):  # the case that needs it meets this again
                self._server_for(case)

        threads = ThreadPoolExecutor(self._cpus)
        try:
            list(threads.map(start, keys.values()))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def fork_for(
        self, case: Case, round_number: int | None, threads: int | None, rss_limit: int | None
    ) -> Child:
        """`round_number` counts from 0, and is None for a worker that gives no round."""
        if round_number and case.subject not in self.launched:  # that starts afresh anyway
            self._pool.retire_if_used(*self._server_key(case), case.id)
        server = self._server_for(case)
        if round_number is not None:
            server.timed_cases.add(case.id)
        return self._fork(server, case.backend, threads, rss_limit)

    @property
    def code(self) -> SubjectCode | None:
        file = self.workspace.source_file
        if not (file or self.sweep.function):
            return None
        return SubjectCode(str(file) if file else None, self.sweep.function)

    def read_file(self, code: SubjectCode) -> list[Declaration]:
        """The subjects in the user's file. Raises CaseFailed if it does not load."""
        given = [*self.sweep.axes.get("backend", ()), *self.sweep.backends]
        missing = backends.missing()
        installed = [name for name in ("jax", "torch", "tensorflow") if name not in missing]
        label = [*given, *installed, "numpy"][0]
        framework = self._preamble(label).framework
        if not given and framework:
            label = framework
        # A subject's framework is told from what its file imports, so no other may be loaded.
        if framework == self.workspace.adapter(label):
            server = self.server(label)
        else:
            server = self.bare_server(label)
        with self.scout(server, label) as child:
            found = child.call(Scout.find_subjects, self.workspace.adapter(label), code)
        self._file_variables.update(found.variables)
        return found.declarations

    def _preamble(self, label: str) -> Preamble:
        if not (self.code and self.workspace.source_file):
            return Preamble({}, None)
        launch = self.workspace.launch(label)
        with self._reading_preamble:
            if launch not in self._preambles:
                adapter = self.workspace.adapter(label)
                with self.scout(self._server(launch, NO_IMPORTS), label) as child:
                    self._preambles[launch] = child.call(Scout.read_preamble, adapter, self.code)
                if self._preambles[launch].variables:
                    self._pool.stop(launch, NO_IMPORTS)  # it imported NumPy without them
        return self._preambles[launch]

    def devices(self, labels: list[str]) -> dict[str, list[str]]:
        """A backend that cannot start gets a device too, so that its cases are there to say why."""
        if self.sweep.command and self.launched:  # its framework may be in another environment
            return {label: ["cpu", "gpu"][: 1 + self._has_gpus] for label in labels}
        devices = {}
        for label, survey in self.surveys(labels).items():
            if isinstance(survey, Survey):
                devices[label] = [device.name for device in survey.devices] or ["gpu"]
            else:
                devices[label] = ["cpu"]
        return devices

    def surveys(self, labels: list[str]) -> dict[str, Survey | CaseFailed]:
        new = [label for label in labels if label not in self._surveys]
        threads = ThreadPoolExecutor(self._cpus)
        try:
            self._surveys.update(zip(new, threads.map(self._survey, new), strict=True))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return {label: self._surveys[label] for label in labels}

    def software(self, label: str) -> Software | None:
        survey = self._surveys.get(label)
        return survey.origin.software if isinstance(survey, Survey) else None

    def _survey(self, label: str) -> Survey | CaseFailed:
        try:
            with self.scout(self.server(label), label) as child:
                return child.call(Scout.survey, self.workspace.adapter(label), self.code)
        except CaseFailed as failure:
            return failure

    def bare_server(self, label: str) -> Server:
        """A running server that has imported no framework."""
        return self._server(self._launch(label), NO_IMPORTS)

    @contextmanager
    def scout(self, server: Server, label: str) -> Iterator[Child]:
        """A throwaway worker, since finding a GPU makes a process unfit to fork."""
        child = self._fork(server, label)
        try:
            yield child
        finally:
            child.end()

    def _fork(
        self, server: Server, label: str, threads: int | None = None, rss_limit: int | None = None
    ) -> Child:
        exchange = self._place.scratch.exchange
        environment = {CHOICES_VARIABLE: str(self._place.choices), SOCKETS_VARIABLE: str(exchange)}
        environment |= backends.cache_variables(exchange / "compiled")
        environment |= self.workspace.worker_variables | self._extra_variables
        fork = Fork(
            str(self.workspace.folder), environment, self._variables_from_file(label), threads
        )
        limits = Limits(self.sweep.timeout, self.sweep.start_timeout, rss_limit)
        root = self.workspace.source_root
        return Child(server, fork, limits, lambda files: self.sources.add_imported(root, files))

    def server(self, label: str) -> Server:
        """The running server that has imported the backend's framework."""
        imports, so_far = self._imports(label), self._imported.get(label, NO_IMPORTS)
        self._imported[label] = imports
        return self._server(self._launch(label), imports, so_far)

    def _server_for(self, case: Case) -> Server:
        if self.early_variables.get(str(case.subject)) or case.subject in self.launched:
            return self._server(*self._server_key(case))
        return self.server(case.backend)

    def _server_key(self, case: Case) -> tuple[Launch, Imports]:
        launch = self._launch(case.backend)
        if case.subject in self.launched:
            return launch, NO_IMPORTS
        early = self.early_variables.get(str(case.subject))
        if not early:
            return launch, self._imports(case.backend)
        # The script must import its framework itself, after it has set them.
        with_variables = (*launch.early_variables, *sorted(early.items()))
        return replace(launch, early_variables=with_variables), NO_IMPORTS

    def _server(self, launch: Launch, imports: Imports, so_far: Imports = NO_IMPORTS) -> Server:
        if self._abandoned.is_set():
            raise BenchbedError("the driver has gone")
        return self._pool.server(launch, imports, self.sweep.start_timeout, so_far)

    def _launch(self, label: str) -> Launch:
        plain = self.workspace.launch(label)
        early = tuple(sorted(self._preamble(label).variables.items()))
        return Launch(plain.python, plain.folder, plain.variables, early)

    def _imports(self, label: str) -> Imports:
        """A plug-in may compute when it is imported, so it gets only what it names itself."""
        adapter, software = self.workspace.adapter(label), self.software(label)
        imported = software.versions if software else {}
        compiles = self.kind.may_compile(self.sweep)
        modules = ["memray", *self.kind.worker_modules]
        if adapter in backends.BUILT_IN:
            modules.append(backends.target(adapter).partition(":")[0])
        for framework in backends.frameworks_for(adapter):
            if framework.name == adapter or framework.module in imported:
                modules += framework.preloads
                if compiles:
                    modules += framework.compiler_preloads

        variables = {}
        if adapter in backends.FRAMEWORKS and not self.kind.allows_process_settings:
            variables["KERAS_BACKEND"] = (
                self._preamble(label).variables.get("KERAS_BACKEND") or adapter
            )
        left_out: tuple[str, ...] = ()
        if adapter in backends.BUILT_IN and self.kind.allows_process_settings:
            left_out = backends.BUILT_IN[adapter].unused_imports
        return Imports(tuple(modules), tuple(variables.items()), left_out)

    def _variables_from_file(self, label: str) -> Variables:
        """What the user's file sets. Its own import is the last word where the label has a value
        too, since the file may only give a default."""
        preamble = self._preambles.get(self.workspace.launch(label), Preamble({}, None))
        own = self.workspace.environment(label).env
        later = {name: value for name, value in self._file_variables.items() if name not in own}
        return later | preamble.variables

    def variables(self, label: str) -> dict[str, str]:
        """The environment of the label's workers, once the user's file has been imported."""
        variables = self.workspace.variables(label) | self._variables_from_file(label)
        return {name: value for name, value in variables.items() if value is not None}
