"""One case in one process. The driver calls the public methods, and some of the subject's.

It calls `prepare` and `open` first, and `close` last. The subject's `diagnose` or `record_training`
stands in for all but the first. A script may end during any call, and every reply then says so.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from time import perf_counter, process_time

from threadpoolctl import threadpool_limits

from benchbed import backends
from benchbed.probes import handoff, heap
from benchbed.probes.allocations import count_allocations
from benchbed.probes.churn import measure_churn
from benchbed.probes.memory_lines import profile_memory
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed, wrong
from benchbed.spec.memory import MemoryPeak, with_step
from benchbed.spec.protocol import (
    Block,
    Closing,
    Job,
    MemoryLine,
    Opening,
    Origin,
    TimeSample,
)
from benchbed.spec.record import Allocations, Recompile, Usage
from benchbed.subjects import kind_of
from benchbed.subjects.base import Done, Phases, Subject, Work
from benchbed.subjects.failures import circumstances, explained_excess
from benchbed.worker import process
from benchbed.worker.clocks import StoppableClocks
from benchbed.worker.meter import Meter, freed_by_collection, held_per_step
from benchbed.worker.origin import read_origin
from benchbed.worker.pinning import pin
from benchbed.worker.sampler import sample_time

_WAIT_TRIALS = 4
_ENERGY_WINDOW_S = 0.6


class Session:
    def __init__(self, phases: Phases, clocks: StoppableClocks) -> None:
        self._phase = phases
        self._meter: Meter | None = None
        self._cpu_to_pin: int | None = None
        self.clocks = clocks
        self._unmeasured: dict[str, str] = {}
        self._loss_curve: list[tuple[int, float]] = []  # up to the last timed step

    def current_step(self) -> int | None:
        """Of a user's code that has been built."""
        with suppress(AttributeError):
            return self.subject.current_step()
        return None

    def ended_after(self) -> int | None:
        """The steps of a script that has ended."""
        return self.subject.ended_after if hasattr(self, "subject") else None

    def origin(self) -> Origin:
        """What the process has imported so far."""
        return read_origin(self._job.adapter, self._job.code, bool(self._job.command))

    def begin_metering(self) -> None:
        """Start the statistics, so that compiling and checking stay out of them."""
        self.subject.begin_timing()
        self._meter = Meter(self.subject)

    def end_metering(self) -> Usage:
        usage = self._read_meter()
        self.subject.end_timing()
        self._loss_curve = self.subject.losses.points()
        return usage

    def time_calls(self, count: int) -> list[float]:
        """The seconds of single steps, each synchronised."""
        return [self.subject.run(1)[0] for _ in range(count + 1)][1:]  # the first is cold

    def held_per_step(self, steps: int) -> float:
        return held_per_step(self.subject, steps)

    def freed_by_collection(self) -> int:
        return freed_by_collection(self.subject)

    def profile(self, path: str, steps: int) -> None:
        """Write a Chrome trace of a block."""
        with self._phase("compiling"), handoff.entered(self.subject.toolkit.profiler(Path(path))):
            self._watched_block(steps)()

    def profile_memory(self, path: str, steps: int) -> list[MemoryLine]:
        try:
            with self._phase("checking"):
                return profile_memory(self._watched_block(steps), steps, Path(path))
        except ImportError as error:
            raise CaseFailed(Status.UNAVAILABLE, _without_memray(error)) from None

    def find_peak(self, most_steps: int, seconds: float) -> MemoryPeak:
        """Where the steps cannot be traced, it goes by the framework's statistics."""
        subject, on_gpu = self.subject, self.subject.case.on_gpu
        if traced := subject.trace_peak(most_steps, seconds):
            return traced
        lasting, memory = subject.lasting_bytes(), subject.toolkit.memory()
        counted = None if on_gpu or subject.ended_after else self.count_allocations()
        passing = counted.passing_bytes if isinstance(counted, Allocations) else None
        parts = with_step(lasting, memory.peak if memory else None, passing)
        reserved = memory.reserved if memory else None
        return MemoryPeak(
            bytes=sum(parts.values()), parts=parts, on_gpu=on_gpu, reserved_bytes=reserved
        )

    def sample_time(self, steps: int, waits_for_gpu: bool) -> list[TimeSample]:
        return sample_time(self.subject.block(steps, counted=False), self.subject, waits_for_gpu)

    def close(self, steps: int, cores: int | None) -> Closing:
        """Check again, after timed blocks of up to this many steps."""
        with self._sharing(cores):
            closing = self.subject.close(steps)
        closing.loss_curve = self._loss_curve
        return closing

    def prepare(self, job: Job) -> None:
        """Set up the process. docs/method.md lists every setting that is changed here."""
        case = job.case
        if kind_of(case).allows_process_settings:
            self._put_frameworks_on_equal_terms()
        else:
            self.clocks.install()
        self._take_on(job)
        os.environ.update(backends.own_cache_variables(job))
        with self._phase("compiling"):
            if job.command:  # a script imports its own framework
                self.subject = kind_of(case).load(job, self._phase)
                self._set_threads()
            else:
                self._set_threads()
                backends.import_framework(job.adapter)
                for toolkit in backends.toolkits():
                    if kind_of(case).allows_process_settings:
                        toolkit.use_cache(job.compile_cache)
                    else:
                        toolkit.cache_start_up(job.compile_cache)
                self.subject = kind_of(case).load(job, self._phase)
        if job.sets_threads:  # again, since the user's file may have set other values
            os.environ.update(process.thread_variables(case.threads or 1))

    def adopt(self, job: Job, subject: Subject) -> None:
        """In place of `prepare`, in a launched process. Its launcher has set its variables."""
        self._take_on(job)
        self.subject = subject

    def _take_on(self, job: Job) -> None:
        self._job = job
        self._phase.capped = bool(job.memory_limit)
        if job.case.heap == "steady" and not heap.keep_freed_memory():
            self._unmeasured["heap"] = "left at the system's default: a steady one needs glibc"

    def keep_up(self, steps: int) -> None:
        """Take steps only because another rank needs them."""
        self.subject.run(steps)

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

    def open(self, cores: int | None, ends_after: int | None) -> Opening:
        """`ends_after` is the steps of a script, if an earlier run has reached its end."""
        self.subject.ends_after = ends_after
        with self._sharing(cores):
            opening = self.subject.open()
        opening.device_bytes = self.subject.device_bytes()
        if not (opening.prefetches or self.subject.rank_facts()):
            self._cpu_to_pin = self._job.pinned_cpu
        return opening

    def run(self, steps: int, lead_in: int) -> Block | None:
        """A timed block, after `lead_in` untimed steps that refill the caches."""
        job, subject = self._job, self.subject
        if lead_in:
            subject.run(lead_in)
        compiled_before = subject.toolkit.compile_seconds()
        subject.toolkit.take_recompiles()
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
            evaluation_s=done.evaluation_s,
            churn=churn,
        )
        if subject.ended_after:  # these would hold what the script did after its last step
            block.churn = None
        elif compiled_before is not None:
            block.recompile_s = (subject.toolkit.compile_seconds() or 0) - compiled_before
            block.recompiles = [Recompile(*one) for one in subject.toolkit.take_recompiles()]
        if job.stats or job.memory_limit:
            memory = subject.toolkit.memory()
            block.rss_bytes, block.device_bytes = heap.rss(), memory.in_use if memory else None
            circumstances.note_level(subject.steps, block.device_bytes or block.rss_bytes)
            self._enforce_limit(memory.peak if memory else None)
        if self._meter:
            self._meter.add(block, busy_cores)
        return block

    def _enforce_limit(self, device_peak: int | None) -> None:
        """By the peak, which a step may reach between two looks of the driver's."""
        if limit := self._job.memory_limit:
            used = device_peak if self._job.case.on_gpu else heap.peak_rss() or heap.rss()
            if used and used > limit:
                raise explained_excess(used, limit, None)

    def warm_up(self, steps: int) -> float | None:
        """An untimed block, which shows that the clock covers all the work. Seconds a step."""
        if self._cpu_to_pin is not None:  # only now, so that cases can compile side by side
            pin(self._cpu_to_pin)
            self._cpu_to_pin = None
        for _ in range(_WAIT_TRIALS):
            seconds, done = self.subject.run(steps)
            if self.subject.ended_after:
                return None
            # Not "checking", whose end may release memory: the next look would then be slow for
            # having to fault it back in.
            with self._phase("compiling"):
                suspicion = self.subject.unfinished_work(seconds)
            if not suspicion:
                return seconds / len(done.losses)
        raise wrong(str(suspicion))

    def measure_energy(self, steps: int) -> Usage:
        self._meter, spent = Meter(self.subject), 0.0
        while spent < _ENERGY_WINDOW_S and (block := self.run(steps, lead_in=0)):
            spent += block.seconds
        return self._read_meter()

    def _read_meter(self) -> Usage:
        assert self._meter
        usage, self._meter = self._meter.read(), None
        usage.unmeasured |= self._unmeasured
        return usage

    def _watched_block(self, steps: int) -> Work:
        """For use inside a probe, whose set-up gets the longer timeout. The steps do not."""
        work = self.subject.block(steps, counted=False)

        def watched() -> Done:
            with self._phase("running"):
                return work()

        return watched

    def count_allocations(self) -> Allocations | str:
        """The count, or why there is none."""
        steps = self.subject.allocation_pass_steps()
        # A validation that fell into one short pass would be taken for the cost of every step.
        passes = 2 if kind_of(self.subject.case).has_periodic_work else 1
        try:
            with self._phase("checking"):
                pool = backends.host_pool()
                counts = [
                    count_allocations(self._watched_block, steps, pool) for _ in range(passes)
                ]
                return min(counts, key=lambda count: count.bytes)
        except (ImportError, OSError) as error:
            return _without_memray(error)


def _without_memray(error: Exception) -> str:
    return f"memray cannot run in the environment of the code: {error}"
