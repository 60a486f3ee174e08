"""A script's steps, timed and counted."""

from typing import Any

import numpy as np

from benchbed.backends.hooks import SeenStep
from benchbed.backends.toolkit import Toolkit
from benchbed.spec import Case
from benchbed.subjects.base import Done
from benchbed.subjects.script.loop import Loop
from benchbed.subjects.script.tally import Passes, Tally
from benchbed.subjects.step.stepper import Stepper


class ScriptRunner(Stepper):
    """`first` is the script's first step, which it has already taken."""

    def __init__(self, loop: Loop, case: Case, toolkit: Toolkit, first: SeenStep) -> None:
        self._loop, self.case, self.toolkit = loop, case, toolkit
        self.tally: Tally | None = None
        self.passes = Passes()
        self.first_steps: list[SeenStep] = []  # until there is a tally
        self.result = first.losses[-1] if first.losses else None
        self.first_loss = float(self._read([first], 0.0).losses[0])

    def holder(self) -> Any:
        return self._loop.weights()

    def take(self, steps: int, to_end_of_pass: bool = False) -> Done:
        """The clock covers all that the script does, and the wait for the device."""
        began = self._now()
        seen = self._loop.advance(steps)
        self.result = seen[-1].losses[-1] if seen[-1].losses else None
        return self._read(seen, self._wait() - began)

    def _read(self, seen: list[SeenStep], seconds: float) -> Done:
        for hooks in self._loop.hooks:
            hooks.finish_block(seen)
        self.passes.add(seen)
        done = Done(self._losses(seen), samples=len(seen), seconds=seconds)
        done.pass_steps = self.pass_steps
        if self.passes.has_loader:
            done.input_wait_s = sum(step.input_wait_s for step in seen)
        if self.tally:
            done.samples, done.tokens = self.tally.samples(seen), self.tally.tokens(seen)
        else:
            self.first_steps += seen
        return done

    @property
    def pass_steps(self) -> int | None:
        return self._loop.leader.pass_steps or self.passes.steps

    def _losses(self, seen: list[SeenStep]) -> np.ndarray:
        """A step's loss is the sum over its backward passes. Where none was seen, it is 0."""
        parts = [loss for step in seen for loss in step.losses]
        parts = [part[0] if getattr(part, "ndim", 0) else part for part in parts]
        values = iter(self.toolkit.numbers(parts) if parts else ())
        return np.array([sum(next(values) for _ in step.losses) for step in seen], np.float64)
