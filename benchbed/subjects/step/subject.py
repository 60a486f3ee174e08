"""A user's step as a subject."""

import inspect
import math
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import psutil

from benchbed import backends
from benchbed.probes import environment
from benchbed.spec import Status
from benchbed.spec.case import Scalar
from benchbed.spec.errors import CaseFailed, wrong
from benchbed.spec.protocol import Closing, Job, Opening, Score
from benchbed.spec.record import Level
from benchbed.spec.training import Replay, Trace
from benchbed.subjects.base import Done, Phases
from benchbed.subjects.equivalence.recording import Recorder
from benchbed.subjects.step.loading import load_subjects
from benchbed.subjects.step.runner import Runner, seed_everything
from benchbed.subjects.user import invariants
from benchbed.subjects.user.blame import blamed
from benchbed.subjects.user.levers import Levers
from benchbed.subjects.user.subject import STEPS_TO_VERIFY, UsersSubject

_FIRST_STEPS = 8
_READ_AT_START_UP = re.compile(
    r"(JAX|XLA|TF|TORCH\w*|PYTORCH|CUDA|NVIDIA|OMP|MKL|KMP|OPENBLAS|ONEDNN|DNNL|ATEN)_"
)


class StepSubject(UsersSubject):
    _runner: Runner

    def __init__(self, job: Job, phase: Phases) -> None:
        super().__init__(job, phase)
        assert job.code and self.case.subject
        self.toolkit = backends.toolkit_of(job.adapter)
        if job.memory_limit and self.case.on_gpu:
            self.toolkit.limit_memory(self.case, job.memory_limit)
        if job.sets_threads:
            self.toolkit.use(self.case)
        else:
            self.toolkit.use(msgspec.structs.replace(self.case, threads=None))
        seed_everything(self.toolkit, self.case.seed)  # for data that the file makes on import
        self.toolkit.take_scaler_counts()
        if job.levers is not None:
            self._levers = Levers(job, self.toolkit)
        self._function = load_subjects(job.code, job.adapter)[self.case.subject]

    def _open(self) -> Opening:
        threads_before, variables_before = threading.active_count(), dict(os.environ)
        with self.phase("compiling"):
            began = time.perf_counter()
            runner = self._runner = Runner(self._function, self.case, self.toolkit)
            start_s = time.perf_counter() - began
            self._require_possible()
            invariants.check_weights_device(runner)
            self._start = invariants.digests(runner)
            with self._first_step(runner):
                steps_s, first = self.run(1)
            invariants.check_devices(runner)
        for _ in range(_FIRST_STEPS - 1):
            with self.phase("compiling"):  # one at a time, since each may compile
                steps_s += self.run(1)[0]
        self._check_first_movement()
        self._first_loss = float(first.losses[0])
        feed = runner.feed
        has_helpers = bool(psutil.Process().children()) or threading.active_count() > threads_before
        prefetches = has_helpers or self.toolkit.prefetches(runner.step.batches)
        runner.works_in_background |= prefetches
        self._end_start_up()
        return Opening(
            verification=Level.INVARIANTS,
            first_batch=runner.inferred.first_batch if runner.inferred else first.samples,
            observed_axes=self._observed_axes(first),
            start_s=start_s,
            compile_s=start_s + steps_s,
            compiling_steps=_FIRST_STEPS,
            trains=runner.trains,
            prefetches=prefetches,
            steps_taken=self.steps,
            has_batches=feed is not None,
            restarts_batches=bool(feed and feed.can_restart),
            pass_steps=feed.pass_steps if feed else None,
            late_variables=self._late_variables(variables_before),
        )

    @contextmanager
    def _first_step(self, runner: Runner) -> Iterator[None]:
        """It shows the levers what the code trains, and they are pulled after it."""
        levers = self._levers
        if levers:
            levers.site.begin_first_step()
        if self.job.traces_memory and (trace := self.toolkit.peak_trace(self.case.on_gpu)):
            self._first_trace = trace
            trace.start()
        yield
        if self._first_trace:
            self._first_trace.stop()
        if levers:
            levers.observe(runner)
            levers.pull()
            runner.step.run = levers.wrap_step(runner.step.run)

    def _late_variables(self, before: dict[str, str]) -> list[str]:
        """The framework's variables that the subject's function set, too late to be read."""
        try:
            source = inspect.getsource(self._function)
        except (OSError, TypeError):
            source = str(getattr(getattr(self._function, "__code__", None), "co_consts", ""))
        changed = sorted(environment.changes_since(before))
        return [name for name in changed if _READ_AT_START_UP.match(name) and name in source]

    def _require_possible(self) -> None:
        feed = self._runner.feed
        if self.job.by_epochs and not (feed and feed.can_restart):
            reason = "an epoch is one pass over batches, and this Step has none that can restart"
            raise CaseFailed(Status.UNSUPPORTED, reason)
        if self.case.task == "infer" and self._runner.trains:
            reason = "it trains: take a task parameter, and return trains=False for infer"
            raise CaseFailed(Status.UNSUPPORTED, reason)

    def _observed_axes(self, first: Done) -> dict[str, Scalar]:
        axes: dict[str, Scalar] = {} if self._runner.trains else {"task": "infer"}
        if not self._runner.has_batch_size:
            axes["batch_size"] = first.samples
        return axes

    def _check_first_movement(self) -> None:
        runner = self._runner
        self._start = invariants.digests(runner) | self._start  # some are made in the first step
        if not runner.trains:
            self._check_still()
            return
        if not self._start:
            raise wrong(f"the Step's weights hold no trainable {self.job.adapter} tensor")
        if not self._moves_from(self._start):
            raise wrong(
                f"no weight moved in {self.steps} steps. Is the optimiser's step taken? "
                "Weights that are replaced, as in JAX, must be given as a function"
            )

    def _check_still(self) -> None:
        invariants.check_outputs(self._runner)
        if moved := invariants.moved(self._start, invariants.digests(self._runner)):
            raise wrong(f"trains=False, and yet {moved[0]} moved")

    def current_step(self) -> int:
        in_block = len(self._runner.block_losses) if hasattr(self, "_runner") else 0
        return self.steps + in_block + 1

    def begin_timing(self) -> None:
        if self.job.by_epochs and self._runner.feed:
            self._runner.feed.restart()
        super().begin_timing()

    def close(self, steps: int) -> Closing:
        invariants.check_devices(self._runner)
        closing = Closing()
        if self._runner.trains:
            self._check_updates(closing)
        else:
            self._check_still()
        self._check_count(closing)
        return closing

    def _check_count(self, closing: Closing) -> None:
        """Compare the inferred count with what the model receives in one more step."""
        inferred = self._runner.inferred
        if inferred is None:
            return
        with self.phase("compiling"), self.toolkit.model_calls(self._runner.trains) as calls:
            samples = self.run(1)[1].samples
        closing.uncounted = inferred.judge(calls, samples)
        closing.count_is_assumed = inferred.is_assumed(calls)

    def evaluate(self) -> Score | None:
        score = self._runner.step.score
        if score is None:
            return None
        with self.phase("compiling"), blamed():
            given = score()
        is_number = hasattr(given, "__float__") and math.prod(getattr(given, "shape", ())) == 1
        accuracy = float(given.item() if hasattr(given, "item") else given) if is_number else None
        if accuracy is None or not 0 <= accuracy <= 1:
            what = type(given).__name__ if accuracy is None else f"{accuracy:g}"
            raise CaseFailed(Status.CRASHED, f"score returns {what}, not an accuracy from 0 to 1")
        return Score(accuracy=accuracy)

    def _take_epochs(self, epochs: int) -> None:
        feed = self._runner.feed
        if not (feed and feed.can_restart):
            for _ in range(epochs * STEPS_TO_VERIFY):
                self.run(1)
            return
        for _ in range(epochs):
            feed.restart()
            with blamed():
                while not feed.at_end():
                    with self.phase("running"):
                        self.run(1)

    def record_training(self, replay: Replay) -> Trace:
        recorder = Recorder(replay, self.toolkit, self.case.seed, self.phase)
        with self.phase("compiling"):
            runner = Runner(self._function, self.case, self.toolkit)
            recorder.probe.replace_keras_dropout()
            if (runner.weights() or not runner.trains) and not self._levers:
                return recorder.record(runner)
            # The first step makes the weights, or shows them to the levers.
            recorder.probe.withholds_updates = True
            with self._first_step(runner):
                runner.take(1)
            return recorder.record(runner, steps_taken=1)
