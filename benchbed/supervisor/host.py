"""Starts the workers of one sweep on this machine."""

import copy
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from benchbed.probes import gpu
from benchbed.probes.machine import describe_machine
from benchbed.spec import Case, Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import (
    Declaration,
    Job,
)
from benchbed.spec.sweep import Sweep, split_subject
from benchbed.spec.training import Comparison
from benchbed.store import hiding
from benchbed.subjects import kind_of
from benchbed.subjects.kind import Inputs
from benchbed.supervisor.cards import Cards
from benchbed.supervisor.child import Child, Result
from benchbed.supervisor.console import warn
from benchbed.supervisor.live import LiveWorker
from benchbed.supervisor.locks import device_lock
from benchbed.supervisor.place import Place
from benchbed.supervisor.scripts import Scripts
from benchbed.supervisor.servers import Servers
from benchbed.supervisor.settings import Settings


class Host:
    """Use it in a `with` block: leaving it ends every process that it started.

    With `compares`, the speeds serve only to compare versions of the code with each other.
    """

    def __init__(
        self,
        sweep: Sweep,
        inputs: Inputs | None = None,
        compares: bool = False,
        place: Place | None = None,
    ) -> None:
        self.machine = describe_machine()
        self.kind = kind_of(sweep)
        self._compares = compares
        self._place = place or Place(sweep)
        self.workspace = self._place.workspace
        self.scratch = self._place.scratch.path
        self.exchange = self._place.scratch.exchange  # for the files that workers write
        self.servers = Servers(sweep, self._place, self.machine)
        self.cards = Cards(self.servers, self.machine)
        self.worker_bytes: dict[str, tuple[int, int]] = {}  # host and GPU, of earlier groups
        self.cold_compiles: dict[str, tuple[float, int]] = {}  # seconds and company, by case
        self.twins: dict[Case, Comparison | CaseFailed] = {}  # what each CPU twin has shown
        # By case: the versions of source files that stand in for its levers.
        self.patched: dict[Case, dict[str, str]] = {}
        self.shared_caches: list[str] = []  # by their variables
        self.traces_memory = False  # in each worker, from its first step on
        self._declared: dict[str, Declaration] = {}
        self._children: set[Child] = set()
        try:
            self.require_scratch_space()
            self._scripts = Scripts(sweep, self._place, has_gpus=bool(self.machine.gpus))
            self.inputs = inputs or self.kind.prepare_inputs(sweep, self.scratch, warn)
        except BaseException:
            self.close()
            raise

    @property
    def sweep(self) -> Sweep:
        return self.servers.sweep

    @property
    def settings(self) -> Settings:
        return Settings(self.sweep, self.machine.cpus, self._compares, self._declared)

    def with_sweep(self, sweep: Sweep, variables: dict[str, str] | None = None) -> "Host":
        """A host for other settings or axes of the same subject and data, whose workers get these
        variables too. It shares this host's servers and scratch folder, and ends with it."""
        other = copy.copy(self)
        other.servers = self.servers.changed(sweep, variables)
        return other

    def __enter__(self) -> "Host":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.servers.stop()
        self._place.scratch.remove()

    def abandon(self) -> None:
        """From another thread: kill the workers, and start no more."""
        self.servers.abandon()
        for child in list(self._children):
            child.signal(signal.SIGKILL)

    def require_scratch_space(self) -> None:
        self._place.scratch.require_space()

    def declarations(self) -> list[Declaration]:
        """The user's subjects, read by a worker. Raises CaseFailed if they do not load."""
        code = self.servers.code
        found = self.servers.read_file(code) if code else self.kind.declarations(self.sweep)
        hiding.remember(self.sweep, found)
        chosen = split_subject(str(self.sweep.subject))[1]
        for one in found:
            if one.command and chosen in (None, one.name):
                self._scripts.complete(self.servers, one)
            self._declared[one.name] = one
        return found

    @contextmanager
    def start(self, case: Case) -> Iterator[LiveWorker]:
        """A fresh process that has loaded the subject, and has not yet built the case."""
        with self.spawn(case, None) as worker:
            worker.prepare()
            yield worker

    def fitted(self, case: Case, work: Callable[[LiveWorker], Result]) -> Result:
        """Do the work in a fresh worker. If it fails because a script has ended, do it once more in
        a worker that knows how many steps there are."""
        with self.start(case) as worker:
            try:
                return work(worker)
            except CaseFailed as failure:
                if not (worker.ended_after and failure.status == Status.UNSUPPORTED):
                    raise
        with self.start(case) as shorter:
            shorter.ends_after = worker.ended_after
            return work(shorter)

    @contextmanager
    def spawn(
        self,
        case: Case,
        pinned_cpu: int | None,
        is_probed: bool = False,
        round_number: int | None = None,
    ) -> Iterator[LiveWorker]:
        """A fresh process that has done nothing yet. No other driver uses its device meanwhile.

        `round_number` counts from 0, and is None for a worker that gives no round.
        """
        absent = self._absence(case)
        if absent and not (self.kind.may_decline_cases and self.machine.gpus):
            raise absent
        card = self.cards.of(case)
        rss_limit = None if case.on_gpu else self.sweep.memory_limit

        def fork() -> tuple[Child, Job]:
            job = self._job(case, pinned_cpu, is_probed)
            threads = job.case.threads if job.sets_threads else None
            child = self.servers.fork_for(case, round_number, threads, rss_limit)
            self._children.add(child)
            stack.callback(self._children.discard, child)
            stack.callback(child.end)
            if job.command:
                stack.enter_context(self._scripts.protection.confining(child))
            return child, job

        def launch() -> tuple[Child, Job]:
            self.servers.launched.add(str(case.subject))
            return fork()

        with ExitStack() as stack:
            stack.enter_context(device_lock(case.device, gpu.uuid(card) if card else case.device))
            yield LiveWorker(*fork(), absent, launch)

    def _job(self, case: Case, pinned_cpu: int | None, is_probed: bool) -> Job:
        settings = self.settings
        job = Job(
            adapter=self.workspace.adapter(case.backend),
            case=settings.resolve(case),
            code=self.servers.code,
            by_epochs=bool(self.sweep.epochs),
            data=str(self.inputs.data.absolute()) if self.inputs.data else None,
            init=str(self.inputs.init) if self.inputs.init else None,
            exchange=str(self.exchange),
            case_id=settings.resolve(case).id,
            stats=self.sweep.stats,
            memory_limit=self.sweep.memory_limit,
            pinned_cpu=pinned_cpu,
            sets_threads=settings.sets_threads(case, self.servers.variables(case.backend)),
            levers=settings.levers(case),
            has_fixed_threads=bool(case.threads),
            is_probed=is_probed,
            shared_caches=self.shared_caches,
            traces_memory=self.traces_memory,
        )
        script = self._declared.get(str(case.subject))
        if script and script.command:
            job.command = self._scripts.command_for(script, job.case.axes, job.adapter)
            job.code = None
            if case in self.patched:
                job.versions, job.levers = self.patched[case], None
            job.keras_backend = self._scripts.keras_backend(self.servers, script, case.backend)
            if script.name in self.servers.launched:
                job.launch = self._scripts.launch_variables(self.servers, script, case.backend)
            job.writable = list(self._scripts.protection.allowed)
        return job

    def _absence(self, case: Case) -> CaseFailed | None:
        """Raises CaseFailed if the case's backend cannot start at all."""
        if case.subject in self.servers.launched:  # its framework may be in another environment
            is_absent = case.on_gpu and case.device_index >= len(self.machine.gpus)
            return (
                CaseFailed(Status.UNAVAILABLE, f"there is no {case.device}") if is_absent else None
            )
        survey = self.servers.surveys([case.backend])[case.backend]
        if isinstance(survey, CaseFailed):
            raise CaseFailed(survey.status, survey.reason)
        found = [device.name for device in survey.devices]
        if case.device in found:
            return None
        why = None
        if case.on_gpu and "gpu" not in found:
            why = survey.why_no_gpu if self.machine.gpus else "no NVIDIA GPU is visible"
        reason = f"{case.backend} finds {', '.join(found) or 'no device'}, and no {case.device}"
        return CaseFailed(Status.UNAVAILABLE, f"{reason}: {why}" if why else reason)
