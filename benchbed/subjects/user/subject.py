"""The checks and probes that all users' code gets, whether it is a `Step` or a script."""

import gc
import time
from abc import abstractmethod
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from benchbed import backends
from benchbed.observer.memory.shortage import STEPS_WITH_LEVELS
from benchbed.probes import heap, sources
from benchbed.spec.errors import CaseFailed, wrong
from benchbed.spec.levers import Offers
from benchbed.spec.memory import MemoryPeak
from benchbed.spec.protocol import Closing, Diagnosis, Job, Observation, Opening
from benchbed.spec.record import Level
from benchbed.spec.training import Symptoms
from benchbed.subjects.base import Done, Phases, Subject, Work
from benchbed.subjects.failures import circumstances
from benchbed.subjects.peaks import trace_steps
from benchbed.subjects.user import invariants
from benchbed.subjects.user.levers import Levers
from benchbed.subjects.user.stepper import Stepper
from benchbed.subjects.user.tensors import count_parameters

STEPS_TO_VERIFY = 100  # an epoch, where there are no batches to make one
_STEPS_TO_MOVE = 128  # gradients may accumulate, and a rate may warm up from zero
_CONVERGED = 1e-6  # of the first loss. Below it, updates may be too small to change a weight
_STEPS_FOR_FLOPS = 3
_STEPS_FOR_SYMPTOMS = 16  # it takes two updates, and gradients may accumulate
_SECONDS_FOR_SYMPTOMS = 0.5
_WEIGHTS_UNSEEN = "the weights were not checked: pass them to benchbed.mark as weights="


class UsersSubject(Subject):
    _runner: Stepper
    _start: invariants.Digests
    _first_loss: float
    _levers: Levers | None = None
    _first_trace: Any = None  # of the first step's memory
    _before_timing: invariants.Digests | None = None
    _after_timing: invariants.Digests | None = None

    def __init__(self, job: Job, phase: Phases) -> None:
        super().__init__(job, phase)
        # With --allow-writes /, the settings lie under a writable path too.
        writable = [path for path in job.writable if not Path.cwd().is_relative_to(path)]
        sources.watch_reads([job.exchange, *writable])
        circumstances.weights = self._weight_arrays

    @abstractmethod
    def _open(self) -> Opening:
        """Build the code, and check its first steps."""

    @abstractmethod
    def _take_epochs(self, epochs: int) -> None:
        """One step at a time, so that each is checked."""

    def open(self) -> Opening:
        return self._open()

    def _end_start_up(self) -> None:
        for toolkit in backends.toolkits():
            toolkit.end_start_up()
        # The first full collection after a fork copies every page that it visits.
        if gc.isenabled():
            with self.phase("compiling"):
                gc.collect()

    def _moves_from(self, earlier: invariants.Digests) -> bool:
        """Whether a weight has moved since then, or does so in some more steps."""
        taken = 0
        while not invariants.moved(earlier, now := invariants.digests(self._runner)):
            if invariants.is_other_model(earlier, now):
                earlier = now
            if taken >= _STEPS_TO_MOVE:
                return False
            # Few steps at a time while that is likely to do, since each wait has its timeout.
            steps = 2 if taken < 16 else 8
            self.run(steps)
            taken += steps
            if self._runner.has_ended:  # its ending may change the weights, as by converting them
                return False
        return True

    def block(self, steps: int, counted: bool) -> Work:
        def work() -> Done:
            done = self._runner.take(steps, to_end_of_pass=counted and self.job.by_epochs)
            done.first_step = self.steps + 1
            self.steps += len(done.losses)
            if len(done.losses):
                self._last_loss = float(done.losses[-1])
            return done

        return work

    def run(self, steps: int, counted: bool = False) -> tuple[float, Done]:
        taken = super().run(steps, counted)
        if self.steps <= STEPS_WITH_LEVELS:
            memory = self.toolkit.memory()
            circumstances.note_level(self.steps, memory.in_use if memory else heap.rss())
        return taken

    def begin_timing(self) -> None:
        self._steps_before_timing = self.steps
        if self._runner.trains:
            with self.phase("compiling"):
                self._before_timing = invariants.digests(self._runner)

    def end_timing(self) -> None:
        if self._runner.trains and self.steps > self._steps_before_timing:
            with self.phase("compiling"):
                self._after_timing = invariants.digests(self._runner)

    def unfinished_work(self, block_seconds: float) -> str | None:
        at_once = invariants.digests(self._runner)
        time.sleep(min(0.02 + block_seconds / 10, 0.1))
        if moved := invariants.moved(at_once, invariants.digests(self._runner)):
            return f"the step returned before its work was done: {moved[0]} changed afterwards"
        return None

    def _check_updates(self, closing: Closing) -> None:
        self._check_timed_updates(closing)
        now = invariants.digests(self._runner)
        closing.unmoved = [name for name, first in self._start.items() if now.get(name) == first]

    def _check_timed_updates(self, closing: Closing) -> None:
        if not (self._before_timing and self._after_timing):
            return
        timed = self._before_timing, self._after_timing
        moved_while_timed = bool(invariants.moved(*timed)) or invariants.is_other_model(*timed)
        still_moves = self._moves_from(self._after_timing)
        has_converged = abs(self._last_loss) < _CONVERGED * abs(self._first_loss)
        if still_moves:
            closing.missed_updates = not moved_while_timed
        elif has_converged or (moved_while_timed and self._runner.has_ended):
            return
        elif moved_while_timed:
            closing.stopped_updating = True
        else:
            raise wrong(
                "the weights moved in the first steps, but no timed step updated any. Does a "
                "gradient scaler skip the updates, or has the learning rate reached zero?"
            )

    def find_symptoms(self) -> Symptoms | None:
        runner = self._runner
        if not runner.trains:
            return None
        weights = runner.weights()
        tensors = {n: w.tensor for n, w in weights.items() if w.keras_variable is None}
        found, began = Symptoms(), time.perf_counter()
        with (
            self.phase("compiling"),
            self.toolkit.watch_symptoms(tensors, runner.holder()) as watch,
        ):
            for taken in range(_STEPS_FOR_SYMPTOMS if watch and tensors else 0):
                is_late = taken >= 2 and time.perf_counter() - began > _SECONDS_FOR_SYMPTOMS
                if watch is None or watch.has_seen_enough or is_late or runner.has_ended:
                    break
                self.run(1)
                found = Symptoms(**watch.symptoms())
        if found.without_optimizer:  # the code may update them itself
            moved = invariants.moved(self._start, invariants.digests(runner))
            found.without_optimizer = [n for n in found.without_optimizer if n not in moved]
        found.has_fixed_task = runner.has_fixed_task
        found.scaler_updates, found.scaler_skips = self.toolkit.take_scaler_counts()
        return found

    def trace_peak(self, most_steps: int, seconds: float) -> MemoryPeak | None:
        trace = self._first_trace or self.toolkit.peak_trace(self.case.on_gpu)
        return trace_steps(self, trace, most_steps, seconds) if trace else None

    def lasting_bytes(self) -> dict[str, int]:
        return self.toolkit.lasting_bytes(self._weight_arrays())

    def _weight_arrays(self) -> list[Any]:
        weights = self._runner.weights() if hasattr(self, "_runner") else {}
        return [
            one.tensor if one.keras_variable is None else one.keras_variable
            for one in weights.values()
        ]

    def offer_levers(self, names: list[str]) -> Offers:
        return self._levers.offers(names) if self._levers else Offers()

    def diagnose(self, epochs: int, ends_after: int | None) -> Diagnosis:
        self.ends_after = ends_after
        opening = self._open()
        # Some bugs begin after the first evaluation, but a script may end with its first epoch.
        early = self.find_symptoms() if opening.may_end else None
        if self._runner.has_ended:
            early = None
        self.begin_timing()
        if opening.may_end and epochs > 1:
            self._take_epochs(1)
            after_evaluation = self.find_symptoms()
            early = early if self._runner.has_ended else after_evaluation
        self._take_epochs(epochs)
        self.end_timing()
        found = self._diagnosis()
        found.description = opening.description
        found.symptoms = self.find_symptoms()
        if self._runner.has_ended:
            found.symptoms = early and early.with_scaler_counts_of(found.symptoms)
        found.score = self.evaluate()
        closing = self.close(1)
        found.device_bytes = self.device_bytes()
        if opening.weights_unseen:
            found.notes.append(_WEIGHTS_UNSEEN)
        excused = found.symptoms.may_rest if found.symptoms else []
        if unmoved := [name for name in closing.unmoved if name not in excused]:
            found.notes.append(f"these trainable tensors never moved: {', '.join(unmoved)}")
        if closing.stopped_updating:
            found.notes.append("the weights were no longer updated at the end")
        if self.ended_after and not found.symptoms:
            found.notes.append("the script has too few steps to look for silent bugs")
        if self.ended_after:
            found.notes.append(f"the script ended after {self.ended_after:,} steps")
        return found

    def _diagnosis(self) -> Diagnosis:
        trainable, frozen = count_parameters(self._runner.weights())
        found = Diagnosis(steps=self.steps, verification=Level.INVARIANTS)
        found.trains = self._runner.trains
        found.weights_unseen = not self._start
        if trainable or frozen:
            found.trainable_parameters, found.frozen_parameters = trainable, frozen
        if curve := self.losses.points():
            found.first_loss, found.last_loss = self.losses.first, self.losses.last
            found.loss_curve = curve
        return found

    def observe(self) -> Observation:
        step, found = self.block(1, counted=False), Observation()
        with self.phase("compiling"):
            if self.case.on_gpu:
                found.host_syncs = self.toolkit.host_syncs(step)
                if not found.host_syncs and isinstance(self._runner.result, Real | np.ndarray):
                    found.host_syncs = ["the step's return of its result on the host"]
            flops = self._count_flops(step)
        if isinstance(flops, str):
            found.why_no_flops = flops
        else:
            found.flops_per_step = flops
        return found

    def _count_flops(self, step: Work) -> int | str:
        """The FLOPs that two steps agree on, or why there is no count. A single step could be
        an unusual one, such as a short last batch."""
        counts: list[int] = []
        for _ in range(_STEPS_FOR_FLOPS):
            try:
                count = self.toolkit.count_flops(step)
            except CaseFailed:  # the step is known to work, so the counter is at fault
                return "the framework's counter fails on this step"
            if isinstance(count, str) or count in counts:
                return count
            counts.append(count)
        return "they differ from step to step"

    def allocation_pass_steps(self) -> int:
        return 4
