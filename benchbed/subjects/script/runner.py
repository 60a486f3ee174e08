"""A script's steps, timed and counted."""

import sys
from typing import Any

import numpy as np

from benchbed.backends.toolkit import Toolkit
from benchbed.observer.seen import SeenStep
from benchbed.observer.tally import Passes, Tally
from benchbed.spec import Case
from benchbed.subjects.base import Done
from benchbed.subjects.script.loop import Loop
from benchbed.subjects.user.stepper import Stepper, now

_LARGEST_DOUBT = 0.02  # of a block's time
_SHORT_STEP_S = 0.003
_OBJECTS_A_PART = 600  # the collector starts at 700
_OBJECTS_A_STEP = 6  # and as many again for each call of a model
_FEWEST_STEPS_A_PART = 32


class ScriptRunner(Stepper):
    """`first` is the script's first step, which it has already taken."""

    may_end = True

    def __init__(self, loop: Loop, case: Case, toolkit: Toolkit, first: SeenStep) -> None:
        self._loop, self.case, self.toolkit = loop, case, toolkit
        self.tally: Tally | None = None
        self.passes = Passes()
        self._part_steps = sys.maxsize
        self.first_steps: list[SeenStep] = []  # until there is a tally
        self.result = first.losses[-1] if first.losses else None
        self.first_loss = float(self._read([first], 0.0).losses[0])

    @property
    def has_ended(self) -> bool:
        return self._loop.steps.are_over

    @property
    def ended_after(self) -> int | None:
        return self._loop.steps.count if self.has_ended else None

    @property
    def planned_steps(self) -> int | None:
        return self._loop.steps.best_known_plan

    @property
    def has_fixed_task(self) -> bool:
        """A script without passes may make its own data, as in reinforcement learning."""
        if self.passes.data_sets > 2:  # a new one for each rollout
            return False
        return bool(self.pass_steps) and not self._loop.steps.leader.may_change_task

    @property
    def rank(self) -> int:
        return self._loop.rank

    def gather(self, value: Any) -> list[Any]:
        return self._loop.gather(value)

    def holder(self) -> Any:
        return self._loop.steps.weights()

    def take(self, steps: int, to_end_of_pass: bool = False) -> Done:
        """What is seen of a step is kept until the clock has stopped. Python's collector counts
        those objects, so short steps are taken in parts that are too small to set it off."""
        parts = [self._take_part(min(steps, self._part_steps))]
        taken = len(parts[0].losses)
        while taken < steps and not self.has_ended:
            parts.append(self._take_part(min(steps - taken, self._part_steps)))
            taken += len(parts[-1].losses)
        return _joined(parts)

    def _take_part(self, steps: int) -> Done:
        """The clock covers all that the script does, and the wait for the device."""
        steps = self._loop.allowance(steps)
        began = now()
        seen = self._loop.advance(steps)
        if not seen:
            return Done(np.empty(0), samples=0, is_timed=False)
        self.result = seen[-1].losses[-1] if seen[-1].losses else None
        done = self._read(seen, self._wait() - began)
        if self.has_ended:
            self._leave_out_ending(done, self._loop.last_step_ended - began)
        self._part_steps = sys.maxsize
        if (done.seconds or 0) < _SHORT_STEP_S * len(seen):
            objects = _OBJECTS_A_STEP * (1 + len(seen[-1].calls)) + len(seen[-1].fetches)
            self._part_steps = max(_FEWEST_STEPS_A_PART, _OBJECTS_A_PART // objects)
        return done

    def _leave_out_ending(self, done: Done, steps_s: float) -> None:
        """What a script does after its last step is no part of the steps' time. But a device that
        works in the background finished them at some unknown moment during that ending."""
        assert done.seconds is not None
        if self.toolkit.is_asynchronous():
            done.is_timed = done.seconds <= (1 + _LARGEST_DOUBT) * steps_s
        else:
            done.seconds = steps_s

    def _read(self, seen: list[SeenStep], seconds: float) -> Done:
        for finder in self._loop.steps.finders:
            finder.finish_block(seen)
        self.passes.add(seen)
        done = Done(self._losses(seen), samples=len(seen), seconds=seconds)
        done.pass_steps = self.pass_steps
        waited_s = sum(step.input_wait_s for step in seen)
        if waited_s or self.passes.has_loader:
            done.input_wait_s = waited_s
        done.evaluation_s = sum(step.evaluation_s for step in seen)
        if self.tally:
            done.samples = self.tally.samples(seen)
            tokens = self.tally.tokens(seen)
            done.tokens = None if tokens is None else int(tokens)
        else:
            self.first_steps += seen
        return done

    @property
    def pass_steps(self) -> int | None:
        return self._loop.steps.leader.pass_steps or self.passes.steps

    def _losses(self, seen: list[SeenStep]) -> np.ndarray:
        """A step's loss is the sum over its backward passes. Where none was seen, it is 0."""
        parts = [loss for step in seen for loss in step.losses]
        parts = [part[0] if getattr(part, "ndim", 0) else part for part in parts]
        values = iter(self.toolkit.numbers(parts) if parts else ())
        return np.array([sum(next(values) for _ in step.losses) for step in seen], np.float64)


def _joined(parts: list[Done]) -> Done:
    """A last part whose time is not known is left out of the timing, if there are others."""
    timed = [part for part in parts if part.is_timed] or parts
    if len(timed) == 1:
        return timed[0]
    done = Done(np.concatenate([part.losses for part in timed]), sum(p.samples for p in timed))
    done.seconds = sum(part.seconds or 0 for part in timed)
    done.evaluation_s = sum(part.evaluation_s for part in timed)
    done.pass_steps = timed[-1].pass_steps
    if all(part.tokens is not None for part in timed):
        done.tokens = sum(part.tokens or 0 for part in timed)
    if any(part.input_wait_s is not None for part in timed):
        done.input_wait_s = sum(part.input_wait_s or 0 for part in timed)
    return done
