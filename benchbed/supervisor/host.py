"""Starts the workers of one sweep on this machine."""

import copy
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from benchbed import backends
from benchbed.backends.choices import CHOICES_VARIABLE
from benchbed.probes import gpu
from benchbed.probes.environment import THREAD_VARIABLES
from benchbed.probes.machine import describe_machine
from benchbed.spec import BenchbedError, Case, Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import (
    Declaration,
    Job,
    Preamble,
    SubjectCode,
    SubjectFile,
    Survey,
    Variables,
)
from benchbed.spec.record import Machine, Software
from benchbed.spec.requests import FindSubjects, Fork, Prepare, ReadPreamble, Request, SurveyBackend
from benchbed.spec.sweep import Environment, Sweep
from benchbed.spec.text import user_path
from benchbed.store.privacy import restore_text
from benchbed.subjects.own.loading import import_root
from benchbed.supervisor.inputs import Inputs, prepare_inputs, subject_file
from benchbed.supervisor.live import LiveWorker
from benchbed.supervisor.locks import device_lock
from benchbed.supervisor.pool import NO_IMPORTS, Imports, ServerPool
from benchbed.supervisor.processes import Child, Launch, Limits, Server
from benchbed.supervisor.sources import SourceLedger

_ENV_DEFAULTS = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # NVML's order
    "PYTHONUNBUFFERED": "1",
}
# 2**24 cycles. By default the threads of the reference spin on into the first timed block.
_BUILT_IN_MODEL_ENV = {"OPENBLAS_THREAD_TIMEOUT": "24"}
_LEAST_SCRATCH_BYTES = 16 * 2**20


class Host:
    """Use it in a `with` block: leaving it ends every process that it started."""

    def __init__(self, sweep: Sweep, inputs: Inputs | None = None) -> None:
        self._sweep, self.machine = sweep, describe_machine()
        self.scratch = Path(tempfile.mkdtemp(prefix="benchbed-")).absolute()
        self.python = sys.executable  # for backends that name none
        self.import_path = [os.path.abspath(entry) for entry in sys.path]  # noqa: PTH100
        self.folder = Path.cwd()  # in which workers run
        self.subject_file = subject_file(sweep)
        self.env: dict[str, str] = dict(os.environ)
        self.choices = self.scratch / "choices"  # where adapters note the routes that they chose
        self.pool = ServerPool()
        self.sources = SourceLedger()
        self._surveys: dict[str, Survey | CaseFailed] = {}
        self._preambles: dict[Launch, Preamble] = {}
        self._file_variables: Variables = {}
        self._children: set[Child] = set()
        self._abandoned = threading.Event()
        self._reading_preamble = threading.Lock()
        try:
            self.require_scratch_space()
            self.inputs = inputs or prepare_inputs(sweep, self.scratch)
        except BaseException:
            self.close()
            raise

    @property
    def sweep(self) -> Sweep:
        return self._sweep

    def with_sweep(self, sweep: Sweep) -> "Host":
        """A host for other settings or axes of the same subject and data. It shares this host's
        servers and scratch folder, and ends with it."""
        other = copy.copy(self)
        other._sweep = sweep
        return other

    def __enter__(self) -> "Host":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.pool.release()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def abandon(self) -> None:
        """From another thread: kill the workers, and start no more."""
        self._abandoned.set()
        for child in list(self._children):
            child.signal(signal.SIGKILL)

    def stop_light_servers(self) -> None:
        """Stop the servers that hold no large framework, so that the next round gets new ones.

        Workers of one server share its layout in memory, which changes the time of a NumPy step by
        several percent. A framework's step barely changes, and its server takes seconds to start.
        """
        heavy = {framework.module for framework in backends.BUILT_IN.values()}
        for label in self._surveys:
            software = self.software(label)
            if software and not heavy & software.versions.keys():
                self.pool.stop(self._launch(label), self._imports(label))

    def require_scratch_space(self) -> None:
        """Without it compilers and probes fail, and honest cases would take the blame."""
        if shutil.disk_usage(self.scratch).free < _LEAST_SCRATCH_BYTES:
            raise BenchbedError(
                f"the temporary folder {self.scratch.parent} is full: clear it, or set TMPDIR"
            )

    @property
    def code(self) -> SubjectCode | None:
        if not self.sweep.subject:
            return None
        file = str(self.subject_file) if self.subject_file else None
        return SubjectCode(file, self.sweep.function)

    @property
    def source_root(self) -> Path:
        """The folder against which the user's source files are named."""
        return import_root(self.subject_file) if self.subject_file else self.folder

    def declarations(self) -> list[Declaration]:
        """The user's subjects, read by a worker. Raises CaseFailed if their file does not load."""
        assert self.code
        given = [*self.sweep.axes.get("backend", ()), *self.sweep.backends]
        missing = backends.missing()
        installed = [name for name in ("jax", "torch", "tensorflow") if name not in missing]
        label = [*given, *installed, "numpy"][0]
        framework = self._preamble(label).framework
        if not given and framework:
            label = framework
        # A subject's framework is told from what its file imports, so no other may be loaded.
        if framework == self.adapter(label):
            server = self.server(label)
        else:
            server = self._server(self._launch(label), NO_IMPORTS)
        request = FindSubjects(self.adapter(label), self.code)
        found: SubjectFile = self._ask_once(server, label, request, SubjectFile)
        self._file_variables.update(found.variables)
        return found.declarations

    def _preamble(self, label: str) -> Preamble:
        if not (self.code and self.subject_file):
            return Preamble({}, None)
        launch = self._plain_launch(label)
        with self._reading_preamble:
            if launch not in self._preambles:
                server = self._server(launch, NO_IMPORTS)
                request = ReadPreamble(self.adapter(label), self.code)
                self._preambles[launch] = self._ask_once(server, label, request, Preamble)
                if self._preambles[launch].variables:
                    self.pool.stop(launch, NO_IMPORTS)  # it imported NumPy without them
        return self._preambles[launch]

    def devices(self, labels: list[str]) -> dict[str, list[str]]:
        """A backend that cannot start gets a device too, so that its cases are there to say why."""
        devices = {}
        for label, survey in self.surveys(labels).items():
            if isinstance(survey, Survey):
                devices[label] = [device.name for device in survey.devices] or ["gpu"]
            else:
                devices[label] = ["cpu"]
        return devices

    def surveys(self, labels: list[str]) -> dict[str, Survey | CaseFailed]:
        new = [label for label in labels if label not in self._surveys]
        threads = ThreadPoolExecutor(self.machine.cpus)
        try:
            self._surveys.update(zip(new, threads.map(self._survey, new), strict=True))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return {label: self._surveys[label] for label in labels}

    def software(self, label: str) -> Software | None:
        survey = self._surveys.get(label)
        return survey.origin.software if isinstance(survey, Survey) else None

    def _survey(self, label: str) -> Survey | CaseFailed:
        request = SurveyBackend(self.adapter(label), self.code)
        try:
            return self._ask_once(self.server(label), label, request, Survey)
        except CaseFailed as failure:
            return failure

    def _ask_once(self, server: Server, label: str, request: Request, returns: Any) -> Any:
        """Ask a throwaway worker, since finding a GPU makes a process unfit to fork."""
        child = self._fork(server, label)
        try:
            return child.call(request, returns)
        finally:
            child.end()

    def _fork(
        self, server: Server, label: str, threads: int | None = None, rss_limit: int | None = None
    ) -> Child:
        environment = {CHOICES_VARIABLE: str(self.choices)}
        fork = Fork(str(self.folder), environment, self._variables_from_file(label), threads)
        limits = Limits(self.sweep.timeout, self.sweep.start_timeout, rss_limit)
        root = self.source_root
        return Child(server, fork, limits, lambda files: self.sources.add_imported(root, files))

    def server(self, label: str) -> Server:
        """The running server that has imported the backend's framework."""
        return self._server(self._launch(label), self._imports(label))

    def _server(self, launch: Launch, imports: Imports) -> Server:
        if self._abandoned.is_set():
            raise BenchbedError("the driver has gone")
        return self.pool.server(launch, imports, self.sweep.start_timeout)

    def _plain_launch(self, label: str) -> Launch:
        python = self._environment(label).python or self.python
        if os.sep in python:
            python = str(user_path(python).absolute())
        return Launch(python, str(self.folder), tuple(sorted(self._start_variables(label).items())))

    def _launch(self, label: str) -> Launch:
        plain = self._plain_launch(label)
        early = tuple(sorted(self._preamble(label).variables.items()))
        return Launch(plain.python, plain.folder, plain.variables, early)

    def _imports(self, label: str) -> Imports:
        """A plug-in may compute when it is imported, so it gets only what it names itself."""
        adapter, software = self.adapter(label), self.software(label)
        imported = software.versions if software else {}
        compiles = self.sweep.subject or set(self.sweep.axes.get("mode", [])) - {"tuned"}
        modules = ["memray"]
        if adapter in backends.BUILT_IN:
            modules.append(backends.target(adapter).partition(":")[0])
        for framework in backends.frameworks_for(adapter):
            if framework.name == adapter or framework.module in imported:
                modules += framework.preloads
                if compiles:
                    modules += framework.compiler_preloads

        variables = {}
        if self.sweep.subject and adapter in backends.FRAMEWORKS:
            variables["KERAS_BACKEND"] = (
                self._preamble(label).variables.get("KERAS_BACKEND") or adapter
            )
        return Imports(tuple(modules), tuple(variables.items()))

    def _environment(self, label: str) -> Environment:
        return self.sweep.backends.get(label, Environment())

    def adapter(self, label: str) -> str:
        return self._environment(label).adapter or label

    def _start_variables(self, label: str) -> dict[str, str]:
        """The environment in which the label's interpreter starts."""
        environment, variables = self._environment(label), dict(_ENV_DEFAULTS)
        if not self.sweep.subject:
            variables |= _BUILT_IN_MODEL_ENV
        for framework in backends.frameworks_for(self.adapter(label)):
            variables |= framework.variables
        variables |= self.env
        if self.import_path and not environment.python:
            variables["PYTHONPATH"] = os.pathsep.join(self.import_path)
        return variables | {name: restore_text(value) for name, value in environment.env.items()}

    def _variables_from_file(self, label: str) -> Variables:
        """What the user's file sets. Its own import is the last word where the label has a value
        too, since the file may only give a default."""
        preamble = self._preambles.get(self._plain_launch(label), Preamble({}, None))
        own = self._environment(label).env
        later = {name: value for name, value in self._file_variables.items() if name not in own}
        return later | preamble.variables

    def variables(self, label: str) -> dict[str, str]:
        """The environment of the label's workers, once the user's file has been imported."""
        variables = self._start_variables(label) | self._variables_from_file(label)
        return {name: value for name, value in variables.items() if value is not None}

    def card(self, case: Case) -> Any:
        """NVML's handle of the case's GPU, if it has one."""
        if not case.on_gpu:
            return None
        return gpu.find_card(case.device_index, self.variables(case.backend))

    def machine_of(self, case: Case) -> Machine:
        """A label or a user's file may choose another card with CUDA_VISIBLE_DEVICES."""
        if not case.on_gpu:
            return self.machine
        variables = self.variables(case.backend)
        if variables.get("CUDA_VISIBLE_DEVICES") == self.env.get("CUDA_VISIBLE_DEVICES"):
            return self.machine
        return describe_machine(variables)

    def resolve(self, case: Case) -> Case:
        return msgspec.structs.replace(case, threads=case.threads or self.machine.cpus)

    def _sets_threads(self, case: Case) -> bool:
        """Unless the case asks for a number of threads, a user's own variables choose it."""
        if case.threads or not case.subject:
            return True
        return not self.variables(case.backend).keys() & set(THREAD_VARIABLES)

    @contextmanager
    def start(
        self,
        case: Case,
        pinned_cpu: int | None = None,
        tries_twin: bool = False,
        is_probed: bool = False,
    ) -> Iterator[LiveWorker]:
        """A fresh process that has not yet built the case. No other driver uses its device."""
        survey, sweep = self.surveys([case.backend])[case.backend], self.sweep
        if isinstance(survey, CaseFailed):
            raise CaseFailed(survey.status, survey.reason)
        absent = self._absence(case, survey)
        if absent and (case.subject or not self.machine.gpus):
            raise absent

        job = Job(
            adapter=self.adapter(case.backend),
            case=self.resolve(case),
            code=self.code if case.subject else None,
            by_epochs=bool(sweep.epochs),
            tries_twin=tries_twin,
            data=str(self.inputs.data.absolute()) if self.inputs.data else None,
            init=str(self.inputs.init) if self.inputs.init else None,
            scratch=str(self.scratch),
            stats=sweep.stats,
            memory_limit=sweep.memory_limit,
            pinned_cpu=pinned_cpu,
            sets_threads=self._sets_threads(case),
            is_probed=is_probed,
        )
        card = self.card(case)
        threads = job.case.threads if job.sets_threads else None
        rss_limit = None if case.on_gpu else sweep.memory_limit
        with ExitStack() as stack:
            stack.enter_context(device_lock(case.device, gpu.uuid(card) if card else case.device))
            child = self._fork(self.server(case.backend), case.backend, threads, rss_limit)
            self._children.add(child)
            stack.callback(self._children.discard, child)
            stack.callback(child.end)
            child.call(Prepare(job))
            if absent:
                raise absent
            yield LiveWorker(child, job.case)

    def _absence(self, case: Case, survey: Survey) -> CaseFailed | None:
        found = [device.name for device in survey.devices]
        if case.device in found:
            return None
        why = None
        if case.on_gpu and "gpu" not in found:
            why = survey.why_no_gpu if self.machine.gpus else "no NVIDIA GPU is visible"
        reason = f"{case.backend} finds {', '.join(found) or 'no device'}, and no {case.device}"
        return CaseFailed(Status.UNAVAILABLE, f"{reason}: {why}" if why else reason)
