"""One case in one process: the answers to a driver's requests."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from time import perf_counter, process_time

from threadpoolctl import threadpool_limits

from benchbed import backends
from benchbed.probes import heap
from benchbed.probes.allocations import count_allocations
from benchbed.probes.churn import measure_churn
from benchbed.probes.memory_lines import profile_memory
from benchbed.sandbox.entry import find_means
from benchbed.spec import requests
from benchbed.spec.errors import wrong
from benchbed.spec.protocol import Block, Job, Opening, SubjectCode, Survey, over_limit
from benchbed.spec.record import Allocations, Usage
from benchbed.subjects import kind_of
from benchbed.subjects.base import Done, Phases, Work
from benchbed.subjects.step.loading import load_subjects, read_preamble, read_subject_file
from benchbed.worker import process
from benchbed.worker.clocks import StoppableClocks
from benchbed.worker.meter import Meter, freed_by_collection, held_per_step
from benchbed.worker.origin import read_origin
from benchbed.worker.peak import measure_peak
from benchbed.worker.pinning import pin
from benchbed.worker.sampler import sample_time

_WAIT_TRIALS = 4
_ENERGY_WINDOW_S = 0.6


class Session:
    def __init__(self, phases: Phases) -> None:
        self._phase = phases
        self._meter: Meter | None = None
        self._cpu_to_pin: int | None = None
        self._clocks = StoppableClocks()
        self._unmeasured: dict[str, str] = {}
        self._loss_curve: list[tuple[int, float]] = []  # up to the last timed step

    def current_step(self) -> int | None:
        """Of a user's code that has been built."""
        with suppress(AttributeError):
            return self._subject.current_step()
        return None

    def ended_after(self) -> int | None:
        """The steps of a script that has ended."""
        return self._subject.ended_after if hasattr(self, "_subject") else None

    def answer(self, request: requests.Request) -> object:
        self._clocks.start()
        try:
            return self._answer(request)
        finally:
            self._clocks.stop()

    def _answer(self, request: requests.Request) -> object:
        match request:
            case requests.SurveyBackend(adapter, code):
                return self._survey(adapter, code)
            case requests.ReadPreamble(adapter, code):
                with self._phase("compiling"):
                    return read_preamble(code, adapter)
            case requests.FindSubjects(adapter, code):
                with self._phase("compiling"):
                    return read_subject_file(code, adapter)
            case requests.FindMeans(own_folder, tries_namespaces):
                with self._phase("compiling"):
                    return find_means(Path(own_folder), tries_namespaces)
            case requests.TryScript():
                from benchbed.subjects.script.trial import try_script

                with self._phase("starting"):
                    return try_script(request)
            case requests.ReadOrigin():
                return read_origin(self._job.adapter, self._job.code, bool(self._job.command))
            case requests.Prepare(job):
                self._prepare(job)
            case requests.Open(cores, ends_after):
                self._subject.ends_after = ends_after
                with self._sharing(cores):
                    return self._open()
            case requests.WarmUp(steps):
                return self._warm_up(steps)
            case requests.BeginMetering():
                self._subject.begin_timing()
                self._meter = Meter(self._subject)
            case requests.Run(steps, lead_in):
                return self._run(steps, lead_in)
            case requests.TimeCalls(count):
                return [self._subject.run(1)[0] for _ in range(count + 1)][1:]  # the first is cold
            case requests.EndMetering():
                usage = self._read_meter()
                self._subject.end_timing()
                self._loss_curve = self._subject.losses.points()
                return usage
            case requests.MeasureEnergy(steps):
                return self._measure_energy(steps)
            case requests.CountAllocations():
                return self._count_allocations()
            case requests.MeasureGrowth(steps):
                return held_per_step(self._subject, steps)
            case requests.Observe():
                return self._subject.observe()
            case requests.FindSymptoms():
                return self._subject.find_symptoms()
            case requests.OfferLevers(names):
                return self._subject.offer_levers(names)
            case requests.Collect():
                return freed_by_collection(self._subject)
            case requests.Evaluate():
                return self._subject.evaluate()
            case requests.Snapshot():
                return self._subject.snapshot()
            case requests.Profile(path, steps):
                with self._phase("compiling"), self._subject.toolkit.profiler(Path(path)):
                    self._watched_block(steps)()
            case requests.ProfileMemory(path, steps):
                with self._phase("checking"):
                    return profile_memory(self._watched_block(steps), steps, Path(path))
            case requests.SampleTime(steps, waits_for_gpu):
                work = self._subject.block(steps, counted=False)
                return sample_time(work, self._subject, waits_for_gpu)
            case requests.Close(steps, cores):
                with self._sharing(cores):
                    closing = self._subject.close(steps)
                closing.loss_curve = self._loss_curve
                return closing
            case requests.Diagnose(epochs):
                return self._subject.diagnose(epochs)
            case requests.RecordTraining(replay):
                return self._subject.record_training(replay)
            case requests.MeasurePeak(job, precisions):
                with self._phase("compiling"):
                    return measure_peak(job, precisions)
            case _:
                raise ValueError(f"{request} is not for a worker")
        return None

    def _survey(self, adapter: str, code: SubjectCode | None) -> Survey:
        with self._phase("compiling"):
            backend = backends.load(adapter)
            if code:
                load_subjects(code, adapter)  # so that its files count in the digest
            why = getattr(backend, "why_no_gpu", None)
            devices, origin = backend.devices(), read_origin(adapter, code)
            return Survey(devices=devices, why_no_gpu=why and why(), origin=origin)

    def _prepare(self, job: Job) -> None:
        """Set up the process. docs/method.md lists every setting that is changed here."""
        self._job, case = job, job.case
        self._phase.capped = bool(job.memory_limit)
        if kind_of(case).allows_process_settings:
            self._put_frameworks_on_equal_terms()
        else:
            self._clocks.install()
        if case.heap == "steady" and not heap.keep_freed_memory():
            self._unmeasured["heap"] = "left at the system's default: a steady one needs glibc"
        os.environ.update(backends.cache_variables(job.compile_cache, job.adapter))
        with self._phase("compiling"):
            if job.command:  # a script imports its own framework
                self._subject = kind_of(case).load(job, self._phase)
                self._set_threads()
            else:
                self._set_threads()
                backends.import_framework(job.adapter)
                for toolkit in backends.toolkits():
                    toolkit.use_cache(job.compile_cache)
                self._subject = kind_of(case).load(job, self._phase)
        if job.sets_threads:  # again, since the user's file may have set other values
            os.environ.update(process.thread_variables(case.threads or 1))

    def _set_threads(self) -> None:
        if self._job.sets_threads:
            process.set_threads(self._job.case.threads or 1)

    def _put_frameworks_on_equal_terms(self) -> None:
        """For the built-in model alone, since these settings would change a user's program."""
        # A full collection would walk every imported module, which is no cost of the model's.
        gc.freeze()
        os.environ["TF_NUM_INTEROP_THREADS"] = "1"
        if not process.flush_denormals():
            self._unmeasured["denormals"] = "not flushed: that needs glibc on x86-64 or Arm"

    @contextmanager
    def _sharing(self, cores: int | None) -> Iterator[None]:
        """For work that is done beside other workers, with only so many cores for this one.

        Threads that spin while they wait take many times as long if they have to share cores. So
        the reference's BLAS keeps to its share, and a framework that spins takes its steps alone.
        """
        case = self._job.case
        if not cores or cores >= (case.threads or 1) or not kind_of(case).allows_process_settings:
            yield
            return
        spins = any(framework.has_spinning_threads for framework in backends.imported())
        self._phase.runs_alone = spins and not case.on_gpu
        try:
            with threadpool_limits(cores, user_api="blas"):
                yield
        finally:
            self._phase.runs_alone = False

    def _open(self) -> Opening:
        opening = self._subject.open()
        opening.device_bytes = self._subject.device_bytes()
        if not opening.prefetches:
            self._cpu_to_pin = self._job.pinned_cpu
        return opening

    def _run(self, steps: int, lead_in: int) -> Block | None:
        job, subject = self._job, self._subject
        if lead_in:
            subject.run(lead_in)
        compiled_before = subject.toolkit.compile_seconds()
        began, cpu_before = perf_counter(), process_time()
        with measure_churn() if job.stats else nullcontext() as churn:
            seconds, done = subject.run(steps, counted=True)
        if not done.is_timed:
            return None
        # Both over the same span, which also holds the untimed checks of the block's outputs.
        busy_cores = (process_time() - cpu_before) / (perf_counter() - began)

        block = Block(
            steps=len(done.losses),
            seconds=seconds,
            loss=float(done.losses.mean()),
            samples=done.samples,
            tokens=done.tokens,
            first_step=done.first_step,
            pass_steps=done.pass_steps,
            ends_epoch=done.ends_epoch,
            input_wait_s=done.input_wait_s,
            churn=churn,
        )
        if subject.ended_after:  # these would hold what the script did after its last step
            block.churn = None
        elif compiled_before is not None:
            block.recompile_s = (subject.toolkit.compile_seconds() or 0) - compiled_before
        if job.stats or job.memory_limit:
            memory = subject.toolkit.memory()
            block.rss_bytes, block.device_bytes = heap.rss(), memory.in_use if memory else None
            self._enforce_limit(memory.peak if memory else None)
        if self._meter:
            self._meter.add(block, busy_cores)
        return block

    def _enforce_limit(self, device_peak: int | None) -> None:
        """By the peak, which a step may reach between two looks of the driver's."""
        if limit := self._job.memory_limit:
            used = device_peak if self._job.case.on_gpu else heap.peak_rss() or heap.rss()
            if used and used > limit:
                raise over_limit(used, limit)

    def _warm_up(self, steps: int) -> float | None:
        if self._cpu_to_pin is not None:  # only now, so that cases can compile side by side
            pin(self._cpu_to_pin)
            self._cpu_to_pin = None
        for _ in range(_WAIT_TRIALS):
            seconds, done = self._subject.run(steps)
            if self._subject.ended_after:
                return None
            # Not "checking", whose end may release memory: the next look would then be slow for
            # having to fault it back in.
            with self._phase("compiling"):
                suspicion = self._subject.unfinished_work(seconds)
            if not suspicion:
                return seconds / len(done.losses)
        raise wrong(str(suspicion))

    def _measure_energy(self, steps: int) -> Usage:
        self._meter, spent = Meter(self._subject), 0.0
        while spent < _ENERGY_WINDOW_S and (block := self._run(steps, lead_in=0)):
            spent += block.seconds
        return self._read_meter()

    def _read_meter(self) -> Usage:
        assert self._meter
        usage, self._meter = self._meter.read(), None
        usage.unmeasured |= self._unmeasured
        return usage

    def _watched_block(self, steps: int) -> Work:
        """For use inside a probe, whose set-up gets the longer timeout. The steps do not."""
        work = self._subject.block(steps, counted=False)

        def watched() -> Done:
            with self._phase("running"):
                return work()

        return watched

    def _count_allocations(self) -> Allocations | str:
        steps = self._subject.allocation_pass_steps()
        # A validation that fell into one short pass would be taken for the cost of every step.
        passes = 2 if kind_of(self._subject.case).has_periodic_work else 1
        try:
            with self._phase("checking"):
                pool = backends.host_pool()
                counts = [
                    count_allocations(self._watched_block, steps, pool) for _ in range(passes)
                ]
                return min(counts, key=lambda count: count.bytes)
        except (ImportError, OSError) as error:
            return f"memray cannot run here: {error}"
