"""A script as a subject."""

import threading
import time

import msgspec
import psutil

from benchbed import backends
from benchbed.observer.events import subscribe
from benchbed.observer.tally import Tally
from benchbed.probes import handoff
from benchbed.spec import Status
from benchbed.spec.case import Scalar
from benchbed.spec.errors import CaseFailed, too_few_steps, wrong
from benchbed.spec.memory import MemoryPeak
from benchbed.spec.protocol import Closing, Job, Observation, Opening
from benchbed.spec.ranks import RankFacts
from benchbed.spec.record import Level, Uncounted
from benchbed.spec.training import Replay, Symptoms, Trace
from benchbed.subjects.base import Phases
from benchbed.subjects.equivalence.recording import Recorder
from benchbed.subjects.script.description import describe_training
from benchbed.subjects.script.loop import Loop
from benchbed.subjects.script.runner import ScriptRunner
from benchbed.subjects.script.trial import framework_and_device
from benchbed.subjects.step.counting import checked_count
from benchbed.subjects.step.loading import seed_host
from benchbed.subjects.user import invariants
from benchbed.subjects.user.levers import Levers
from benchbed.subjects.user.subject import STEPS_TO_VERIFY, UsersSubject

_FIRST_STEPS = 10
_FEWEST_STEPS = 5  # two to see the weights move, two to warm up, and one to time


class ScriptSubject(UsersSubject):
    _runner: ScriptRunner

    def __init__(self, job: Job, phase: Phases, loop: Loop, replay: Replay | None = None) -> None:
        """A launched script is under way before it is asked to record, so it needs its `replay`."""
        super().__init__(job, phase)
        self.seed = job.case.seed
        self._closing: Closing | None = None
        self._recorder: Recorder | None = None
        self._loop = loop
        self._expect(replay)
        self._threads_before = set(threading.enumerate())
        if self.case.on_gpu:  # the script's first GPU is the one that was asked for
            self.case = msgspec.structs.replace(self.case, device="gpu")
        subscribe({loop.observer.imported: self._set_up_framework})

    def _expect(self, replay: Replay | None) -> None:
        self._replay = replay
        self._loop.steps.batches_a_step = replay.batches_a_step if replay else 1

    @property
    def ended_after(self) -> int | None:
        return self._loop.steps.count if self._loop.steps.are_over else None

    def _set_up_framework(self, name: str) -> None:
        if name == "keras":
            self._prepare_recorder()
            if self._recorder:
                self._recorder.probe.replace_keras_dropout()
            return
        toolkit = backends.toolkit_of(name)
        toolkit.cache_start_up(self.job.compile_cache)
        toolkit.seed(self.seed)
        if self.job.sets_threads and self.case.threads:
            toolkit.set_threads(self.case.threads)
        if self.job.memory_limit and self.case.on_gpu and name == self.job.adapter:
            toolkit.limit_memory(self.case, self.job.memory_limit)
        if name == self.job.adapter:
            toolkit.take_scaler_counts()
            self._prepare_recorder()
            self._prepare_levers()
            if self.job.traces_memory and (trace := toolkit.peak_trace(self.case.on_gpu)):
                self._first_trace = trace
                trace.record_from_optimizer()

    def _prepare_levers(self) -> None:
        if self.job.levers is not None and not self._levers:
            self._levers = Levers(self.job, backends.toolkit_of(self.job.adapter))
            self._levers.site.begin_first_step()

    def _pull_levers(self) -> None:
        if self._levers and self._loop.ranks > 1:
            raise CaseFailed(Status.UNSUPPORTED, "levers, and so `faster`, need a single rank")
        if self._levers:
            with self.phase("compiling"):
                handoff.call(self._levers.pull)

    def _prepare_recorder(self) -> None:
        if self._replay and not self._recorder:
            toolkit = backends.toolkit_of(self.job.adapter)
            self._recorder = Recorder(self._replay, toolkit, self.case.seed, self.phase)
            self._recorder.probe.withholds_updates = True

    def record_training(self, replay: Replay) -> Trace:
        """A script shows its weights only by taking steps. Until then, its updates are withheld."""
        self._expect(replay)
        self._start_script()
        self._prepare_recorder()  # NumPy's import is not watched
        assert self._recorder
        if self._recorder.probe.has_withheld:
            with self.phase("compiling"):
                self._runner.take(1)  # a GAN's second optimiser appears only now
        last = self._runner.first_steps[-1:]
        tally = Tally(last, None, self._loop.steps.leader, _stated_count)
        counts = self._runner.gather(sum(tally.usual_step(last)))
        for finder in self._loop.steps.finders:
            finder.watch_only(None)
        self._pull_levers()
        trace = self._recorder.record(self._runner, self._loop.steps.count)
        trace.samples_a_step = sum(counts) if all(counts) else None
        return trace

    def open(self) -> Opening:
        if self.job.by_epochs:
            reason = "a script runs its own epochs, so leave out --epochs"
            raise CaseFailed(Status.UNSUPPORTED, reason)
        return self._open()

    def _open(self) -> Opening:
        start_s = self._start_script()
        self._pull_levers()
        runner = self._runner
        self._first_loss = runner.first_loss
        self.losses.add([runner.first_loss])
        self._start = invariants.digests(runner)
        began = time.perf_counter()
        for _ in range(self._first_steps() - 1):
            with self.phase("compiling"):  # one at a time, since each may compile
                self.run(1)
        later_s = time.perf_counter() - began
        if self.ended_after and self.ended_after < _FEWEST_STEPS:
            raise too_few_steps(self.ended_after)
        self._check_devices()

        # The very first steps are unlike the others, until every model and optimiser has appeared.
        steps = runner.first_steps[max(1, len(runner.first_steps) // 3) :]
        told = None if self.case.chooses_batch_size else self.case.batch_size
        tally = runner.tally = Tally(steps, told, self._loop.steps.leader, _stated_count)
        runner.first_steps = []
        counted_model = tally.rule.place.model if tally.rule and tally.rule.place else None
        for finder in self._loop.steps.finders:
            finder.watch_only(counted_model)
        self._check_first_movement()
        self._end_start_up()

        batches = tally.usual_step(steps)
        batch_size = max(batches, default=None)
        has_batches = runner.passes.has_loader or bool(runner.pass_steps)
        return Opening(
            verification=Level.INVARIANTS,
            first_batch=told if told == sum(batches) else batch_size,
            observed_axes=self._observed_axes(batch_size),
            start_s=start_s,
            compile_s=start_s + later_s,
            compiling_steps=self._first_steps() - 1,
            may_end=True,
            prefetches=self._has_helpers(),
            steps_taken=self.steps,
            has_batches=has_batches,
            restarts_batches=has_batches,
            pass_steps=runner.pass_steps,
            description=describe_training(runner, self._loop, tally.describe(steps)),
            weights_unseen=not self._start,
        )

    def _first_steps(self) -> int:
        """A script that is known to be short keeps most of its steps for timing."""
        if self.ends_after:
            return max(2, min(_FIRST_STEPS, self.ends_after // 3))
        return _FIRST_STEPS

    def _start_script(self) -> float:
        """Run it up to the end of its first step, and give the seconds that this took."""
        if not self._loop.steps.count:
            seed_host(self.seed)
        with self.phase("starting"):
            began = time.perf_counter()
            (first,) = self._loop.advance(1)
            start_s = time.perf_counter() - began
        self.steps = 1
        with self.phase("compiling"):
            if self._first_trace:
                handoff.call(self._first_trace.stop)
            used = self._loop.framework(first.losses[-1] if first.losses else None)
            adapter = self.job.adapter
            if used not in (None, adapter) or adapter not in [*self._loop.imported, "numpy"]:
                reason = f"the script trains in {used or 'another framework'}, not in {adapter}"
                raise CaseFailed(Status.UNSUPPORTED, reason)
            self.toolkit = backends.toolkit_of(adapter)
            if self.case.on_gpu and self._loop.ranks > 1:  # each has chosen its own
                device = str(framework_and_device(self._loop, first)[1])
                own = device if device.startswith("gpu") else self.case.device
                self.case = msgspec.structs.replace(self.case, device=own)
            self.toolkit.attach(self.case)
            self._runner = ScriptRunner(self._loop, self.case, self.toolkit, first)
            self._check_devices()
            self._prepare_levers()
            if self._levers:
                self._levers.observe(self._runner)
        return start_s

    def _check_devices(self) -> None:
        runner = self._runner
        # After its last step, a script may well move its model, as it does to save it.
        if runner.has_ended or invariants.check_weights_device(runner):
            return
        if self.toolkit.is_tensor(runner.result):
            invariants.check_devices(runner)
        elif self.case.on_gpu:
            raise wrong(
                "nothing shows that the script trains on the GPU. Give benchbed.mark the loss as a "
                "tensor, or the weights"
            )
        elif runner.result is None and self.toolkit.is_asynchronous():
            raise wrong(
                f"{self.job.adapter} computes in the background, so the end of a step cannot be "
                "seen. Give benchbed.mark the loss or the weights"
            )

    def _check_first_movement(self) -> None:
        now = invariants.digests(self._runner)
        # A second model, such as a GAN's generator, changes the names of the first one's weights.
        self._start = {name: self._start.get(name, digest) for name, digest in now.items()}
        if self._start and not self._moves_from(self._start):
            steps = self._loop.steps.count
            raise wrong(
                f"no weight moved in {steps} steps. Are the gradients or the learning rate zero?"
            )

    def _has_helpers(self) -> bool:
        """Whether other processes or threads may prepare its batches."""
        new = set(threading.enumerate()) - self._threads_before
        has_threads = any(not type(one).__module__.startswith("tqdm") for one in new)
        return has_threads or bool(psutil.Process().children()) or self.job.adapter == "tensorflow"

    def _observed_axes(self, batch_size: int | None) -> dict[str, Scalar]:
        axes: dict[str, Scalar] = {}
        if self.case.chooses_batch_size:
            axes["batch_size"] = batch_size
        if not self.job.sets_threads and (threads := self.toolkit.threads()):
            axes["threads"] = threads
        return axes

    def begin_timing(self) -> None:
        super().begin_timing()
        if self._loop.rank_watch:
            self._loop.rank_watch.waits.restart()

    def find_symptoms(self) -> Symptoms | None:
        facts = self.rank_facts()
        if facts and facts.is_split:  # the gradients of shards do not pass the usual hooks
            return Symptoms(has_fixed_task=self._runner.has_fixed_task)
        return super().find_symptoms()

    def trace_peak(self, most_steps: int, seconds: float) -> MemoryPeak | None:
        facts = self.rank_facts()
        peak = None if facts and facts.is_split else super().trace_peak(most_steps, seconds)
        if peak and not self.ended_after:
            peak.awaited_until = self.steps
        return peak

    def rank_facts(self) -> RankFacts | None:
        if watch := self._loop.rank_watch:
            watch.collect()
            return RankFacts(**watch.facts())
        return None

    def current_step(self) -> int:
        return self._loop.steps.count + 1

    def observe(self) -> Observation:
        # The FLOP counter can break a script, which cannot then go on to the closing checks.
        self._closing = self.close(1)
        return super().observe()

    def close(self, steps: int) -> Closing:
        if self._closing:
            return self._closing
        self._check_devices()
        closing, tally = Closing(), self._runner.tally
        if self._start:
            self._check_updates(closing)
        assert tally
        closing.uncounted = Uncounted(*tally.uncounted) if tally.uncounted else None
        closing.count_is_assumed = tally.is_assumed
        return closing

    def _take_epochs(self, epochs: int) -> None:
        runner = self._runner
        while self.steps < epochs * (runner.pass_steps or STEPS_TO_VERIFY) and not runner.has_ended:
            with self.phase("running"):
                self.run(1)


def _stated_count(name: str, value: object) -> int:
    return checked_count(f"benchbed.mark's {name}", value, least=0)
