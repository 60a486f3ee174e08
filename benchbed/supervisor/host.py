"""This machine's fork servers, one for each backend, and the way to start a case on them."""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from benchbed import backends
from benchbed.backends.choices import CHOICES_VARIABLE
from benchbed.probes import gpu
from benchbed.probes.machine import describe_machine
from benchbed.spec import BenchbedError, Case, Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import Declaration, Job, SubjectCode, Survey
from benchbed.spec.record import Machine, Software
from benchbed.spec.requests import FindSubjects, Preload, Prepare, Request, SurveyBackend
from benchbed.spec.sweep import Environment, Sweep
from benchbed.spec.text import user_path
from benchbed.store.privacy import restore_text
from benchbed.supervisor.inputs import Inputs, prepare_inputs, subject_file
from benchbed.supervisor.live import LiveWorker
from benchbed.supervisor.locks import device_lock
from benchbed.supervisor.processes import Child, Server

_ENV_DEFAULTS = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # NVML's order
    # 2**24 cycles. By default the reference's threads spin on into the first timed block.
    "OPENBLAS_THREAD_TIMEOUT": "24",
    "PYTHONUNBUFFERED": "1",
}
_LEAST_SCRATCH_BYTES = 16 * 2**20


class Host:
    """Use it in a `with` block: leaving it ends every process that it started."""

    def __init__(self, sweep: Sweep, inputs: Inputs | None = None) -> None:
        self.sweep, self.machine = sweep, describe_machine()
        self.scratch = Path(tempfile.mkdtemp(prefix="benchbed-")).absolute()
        self.python = sys.executable  # for backends that name none
        self.import_path = [os.path.abspath(entry) for entry in sys.path]  # noqa: PTH100
        self.folder = Path.cwd()  # in which workers run
        self.subject_file = subject_file(sweep)
        self.env: dict[str, str] = dict(os.environ)
        self.env[CHOICES_VARIABLE] = str(self.scratch / "choices")
        self._servers: dict[str, Server] = {}
        self._surveys: dict[str, Survey | CaseFailed] = {}
        self._children: set[Child] = set()
        self._abandoned = False
        try:
            self.require_scratch_space()
            self.inputs = inputs or prepare_inputs(sweep, self.scratch)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Host":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.stop_servers()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def abandon(self) -> None:
        """From another thread: kill the workers, and start no more."""
        self._abandoned = True
        for child in list(self._children):
            child.signal(signal.SIGKILL)

    def stop_servers(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()

    def stop_light_servers(self) -> None:
        """Workers of one server share its layout in memory, which moves a step of NumPy's by
        several percent. A framework's barely moves, and its server takes seconds to start."""
        heavy = {framework.module for framework in backends.BUILT_IN.values()}
        for label in list(self._servers):
            if (software := self.software(label)) and not heavy & software.versions.keys():
                self._servers.pop(label).close()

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
        return SubjectCode(
            str(self.subject_file) if self.subject_file else None, self.sweep.function
        )

    def declarations(self) -> list[Declaration]:
        """The user's subjects, read by a worker. Raises CaseFailed if their file does not load."""
        assert self.code
        installed = [
            name for name in ("jax", "torch", "tensorflow") if name not in backends.missing()
        ]
        label = [*self.sweep.axes.get("backend", ()), *self.sweep.backends, *installed, "numpy"][0]
        try:
            return self._ask_once(
                label, FindSubjects(self.adapter(label), self.code), list[Declaration]
            )
        finally:
            self.stop_servers()  # the subjects may need another

    def devices(self, labels: list[str]) -> dict[str, list[str]]:
        """A backend that cannot start gets the CPU, so that its cases are there to say why."""
        return {
            label: [d.name for d in survey.devices] or ["gpu"]
            if isinstance(survey, Survey)
            else ["cpu"]
            for label, survey in self.surveys(labels).items()
        }

    def surveys(self, labels: list[str]) -> dict[str, Survey | CaseFailed]:
        new = [label for label in labels if label not in self._surveys]
        pool = ThreadPoolExecutor(self.machine.cpus)
        try:
            self._surveys.update(zip(new, pool.map(self._survey, new), strict=True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return {label: self._surveys[label] for label in labels}

    def software(self, label: str) -> Software | None:
        survey = self._surveys.get(label)
        return survey.origin.software if isinstance(survey, Survey) else None

    def _survey(self, label: str) -> Survey | CaseFailed:
        try:
            self.server(label)
            return self._ask_once(label, SurveyBackend(self.adapter(label), self.code), Survey)
        except CaseFailed as failure:
            return failure

    def _ask_once(self, label: str, request: Request, returns: Any) -> Any:
        """In a throwaway process, since finding a GPU makes a process unfit to fork."""
        child = Child(self._bare_server(label), self.sweep)
        try:
            return child.call(request, returns)
        finally:
            child.end()

    def server(self, label: str) -> Server:
        """Running, with the backend's framework imported."""
        server = self._bare_server(label)
        server.ask(Preload(["memray", *self._preloads(label)]))
        return server

    def _bare_server(self, label: str) -> Server:
        if self._abandoned:
            raise BenchbedError("the driver has gone")
        if label in self._servers and not self._servers[label].alive:
            self._servers.pop(label).close()
        if label not in self._servers:
            python = self._environment(label).python or self.python
            python = str(user_path(python).absolute()) if os.sep in python else python
            timeout = self.sweep.start_timeout
            self._servers[label] = Server(python, self.variables(label), self.folder, timeout)
        return self._servers[label]

    def _preloads(self, label: str) -> list[str]:
        """A plug-in may compute when it is imported, so it gets only what it names itself."""
        adapter, software = self.adapter(label), self.software(label)
        imported = software.versions if software else {}
        own_module = (
            backends.target(adapter).partition(":")[0] if adapter in backends.BUILT_IN else None
        )
        modules = [own_module] if own_module else []
        for framework in backends.frameworks_for(adapter):
            if framework.name == adapter or framework.module in imported:
                modules += framework.preloads
                if self.sweep.subject or set(self.sweep.axes.get("mode", [])) - {"tuned"}:
                    modules += framework.compiler_preloads
        return modules

    def _environment(self, label: str) -> Environment:
        return self.sweep.backends.get(label, Environment())

    def adapter(self, label: str) -> str:
        return self._environment(label).adapter or label

    def variables(self, label: str) -> dict[str, str]:
        environment, variables = self._environment(label), dict(_ENV_DEFAULTS)
        for framework in backends.frameworks_for(self.adapter(label)):
            variables |= framework.variables
        variables |= self.env
        if self.sweep.subject and self.adapter(label) in backends.FRAMEWORKS:
            variables["KERAS_BACKEND"] = self.adapter(label)
        if self.import_path and not environment.python:
            variables["PYTHONPATH"] = os.pathsep.join(self.import_path)
        return variables | {name: restore_text(value) for name, value in environment.env.items()}

    def card(self, case: Case) -> Any:
        """NVML's handle of the case's GPU, if it has one."""
        return (
            gpu.find_card(case.device_index, self.variables(case.backend)) if case.on_gpu else None
        )

    def machine_of(self, case: Case) -> Machine:
        """A label's own CUDA_VISIBLE_DEVICES may give it another card."""
        has_own_cards = (
            case.on_gpu and "CUDA_VISIBLE_DEVICES" in self._environment(case.backend).env
        )
        return describe_machine(self.variables(case.backend)) if has_own_cards else self.machine

    def resolve(self, case: Case) -> Case:
        return msgspec.structs.replace(case, threads=case.threads or self.machine.cpus)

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
            is_probed=is_probed,
        )
        card = self.card(case)
        with ExitStack() as stack:
            stack.enter_context(device_lock(case.device, gpu.uuid(card) if card else case.device))
            child = Child(self.server(case.backend), sweep, job.case)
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
