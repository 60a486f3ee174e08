"""The checks and probes that all users' code gets, whether it is a `Step` or a script."""

import gc
import time
from numbers import Real

import numpy as np

from benchbed.spec.errors import CaseFailed, ScriptEnded, wrong
from benchbed.spec.levers import Offer
from benchbed.spec.protocol import Closing, Diagnosis, Observation
from benchbed.spec.record import Level
from benchbed.spec.training import Symptoms
from benchbed.subjects.base import Done, Subject, Work
from benchbed.subjects.step import invariants
from benchbed.subjects.step.levers import Levers
from benchbed.subjects.step.stepper import Stepper
from benchbed.subjects.step.tensors import count_parameters

_STEPS_TO_MOVE = 128  # gradients may accumulate, and a rate may warm up from zero
_CONVERGED = 1e-6  # of the first loss. Below it, updates may be too small to change a weight
_STEPS_FOR_FLOPS = 3
_SECONDS_FOR_SYMPTOMS = 0.5


class UsersSubject(Subject):
    _runner: Stepper
    _start: invariants.Digests
    _first_loss: float
    _levers: Levers | None = None
    _before_timing: invariants.Digests | None = None
    _after_timing: invariants.Digests | None = None

    def _collect_garbage(self) -> None:
        """The first full collection after a fork copies every page that it visits."""
        if gc.isenabled():
            with self.phase("compiling"):
                gc.collect()

    def _moves_from(self, earlier: invariants.Digests) -> bool:
        """Whether a weight has moved since then, or does so in some more steps."""
        taken = 0
        while not invariants.moved(earlier, invariants.digests(self._runner)):
            if taken >= _STEPS_TO_MOVE:
                return False
            # Few steps at a time while that is likely to do, since each wait has its timeout.
            steps = 2 if taken < 16 else 8
            self.run(steps)
            taken += steps
        return True

    def block(self, steps: int, counted: bool) -> Work:
        def work() -> Done:
            done = self._runner.take(steps, to_end_of_pass=counted and self.job.by_epochs)
            done.first_step = self.steps + 1
            self.steps += len(done.losses)
            self._last_loss = float(done.losses[-1])
            return done

        return work

    def begin_timing(self) -> None:
        if self._runner.trains:
            with self.phase("compiling"):
                self._before_timing = invariants.digests(self._runner)

    def end_timing(self) -> None:
        if self._runner.trains:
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
        moved = invariants.moved(self._start, invariants.digests(self._runner))
        closing.unmoved = [name for name in self._start if name not in moved]

    def _check_timed_updates(self, closing: Closing) -> None:
        if self._before_timing is None or self._after_timing is None:
            return
        moved_while_timed = bool(invariants.moved(self._before_timing, self._after_timing))
        still_moves = self._moves_from(self._after_timing)
        has_converged = abs(self._last_loss) < _CONVERGED * abs(self._first_loss)
        if still_moves:
            closing.missed_updates = not moved_while_timed
        elif has_converged:
            return
        elif moved_while_timed:
            closing.stopped_updating = True
        else:
            raise wrong(
                "the weights moved in the first steps, but no timed step updated any. Does a "
                "gradient scaler skip the updates, or has the learning rate reached zero?"
            )

    def find_symptoms(self, most_steps: int) -> Symptoms | None:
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
            for taken in range(most_steps if watch and tensors else 0):
                is_late = taken >= 2 and time.perf_counter() - began > _SECONDS_FOR_SYMPTOMS
                if watch is None or watch.has_seen_enough or is_late:
                    break
                self.run(1)
                found = watch.symptoms()
        if found.without_optimizer:  # the code may update them itself
            moved = invariants.moved(self._start, invariants.digests(runner))
            found.without_optimizer = [n for n in found.without_optimizer if n not in moved]
        found.scaler_updates, found.scaler_skips = self.toolkit.take_scaler_counts()
        return found

    def offer_levers(self, names: list[str]) -> list[Offer]:
        return self._levers.offers(names) if self._levers else []

    def _diagnosis(self, notes: list[str]) -> Diagnosis:
        trainable, frozen = count_parameters(self._runner.weights())
        found = Diagnosis(steps=self.steps, verification=Level.INVARIANTS, notes=notes)
        found.trains, found.weights_unseen = self._runner.trains, not self._start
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
            except ScriptEnded:
                raise
            except CaseFailed:  # the step is known to work, so the counter is at fault
                return "the framework's counter fails on this step"
            if isinstance(count, str) or count in counts:
                return count
            counts.append(count)
        return "they differ from step to step"

    def allocation_pass_steps(self) -> int:
        return 4


def closing_notes(closing: Closing) -> list[str]:
    notes = []
    if closing.unmoved:
        notes.append(f"these trainable tensors never moved: {', '.join(closing.unmoved)}")
    if closing.stopped_updating:
        notes.append("the weights were no longer updated at the end")
    return notes
