"""Takes a script's steps in blocks, although the script owns its loop.

The script runs in a greenlet, and the end of a block's last step switches back to the worker. A
second thread would not do, since profilers and FLOP counters watch only their own thread.
"""

import os
import threading
from typing import Any

from greenlet import getcurrent, greenlet

from benchbed import backends
from benchbed.observer.events import subscribe
from benchbed.observer.program import FRAMEWORKS, Observer
from benchbed.observer.seen import SeenStep
from benchbed.probes import allocations
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed, too_few_steps
from benchbed.subjects.base import Phases
from benchbed.subjects.script.command import Program
from benchbed.subjects.script.patience import watch_start, what_was_seen
from benchbed.subjects.script.program import run_program
from benchbed.subjects.user.stepper import now
from benchbed.subjects.user.tensors import find_weights


class Loop:
    """Subscribe to the events of `observer` before the first call of `advance`."""

    def __init__(self, program: Program, phase: Phases) -> None:
        self._program = program
        self._phase = phase
        self.imported: list[str] = []  # the frameworks, in the order in which the script began to
        self.observer = Observer()
        self.steps = self.observer.steps
        self.last_step_ended = 0.0  # by the clock of `now`
        self._block: list[SeenStep] = []
        self._wanted = 0
        self._failure: CaseFailed | None = None
        self._worker = getcurrent()
        self._script = greenlet(self._run)
        self._process = os.getpid()
        self._thread = threading.get_ident()
        subscribe(
            {
                self.observer.importing: self._note_import,
                self.observer.imported: self._note_import,
                self.steps.ended: self._end_step,
                self.steps.misused: lambda why: self.refuse(CaseFailed(Status.CRASHED, why)),
                self.steps.unsupported: self._refuse_as_unsupported,
            }
        )

    def _note_import(self, name: str) -> None:
        if name in FRAMEWORKS and name not in self.imported:
            self.imported.append(name)

    def advance(self, steps: int) -> list[SeenStep]:
        """Let the script take so many steps, or fewer if it ends. Raises CaseFailed if it fails."""
        self._wanted = steps
        if not (self._failure or self.steps.are_over):
            self._script.switch()
        if self._failure:
            raise self._failure
        block = self._block
        self._block = []
        return block

    def _run(self) -> None:
        try:
            self.observer.start()
            watch_start(self.steps, self.imported, self._phase.report)
            run_program(self._program, self.refuse)
            if any(finder.has_unfinished_step for finder in self.steps.finders):
                if not self.steps.count:
                    raise too_few_steps(1)
            elif not self.steps.count:
                raise self._never_stepped()
            self.observer.end()
        except CaseFailed as failure:
            self._failure = self._failure or failure
        if os.getpid() != self._process:  # the script forked, and this is its child
            os._exit(0)

    def _never_stepped(self) -> CaseFailed:
        reason = "the script ended without taking a training step"
        seen = what_was_seen(self.steps, self.imported)
        advice = "If it resumed from a finished checkpoint, give it more epochs"
        return CaseFailed(Status.UNSUPPORTED, f"{reason}. {seen}. {advice}")

    def _end_step(self, step: SeenStep) -> None:
        if threading.get_ident() != self._thread:
            reason = "the script trains on another thread than its main one, and cannot be paused"
            self._refuse_as_unsupported(reason)
        self.last_step_ended = now()
        self._block.append(step)
        if len(self._block) >= self._wanted:
            self._worker.switch()
            allocations.follow_resumed_frames()

    def _refuse_as_unsupported(self, reason: str) -> None:
        self.refuse(CaseFailed(Status.UNSUPPORTED, reason))

    def refuse(self, failure: CaseFailed) -> None:
        """Stop the script for good. An exception could be caught by the script itself."""
        self._failure = self._failure or failure
        if os.getpid() != self._process or threading.get_ident() != self._thread:
            raise SystemExit(failure.reason)
        self._worker.switch()

    def framework(self, loss: Any) -> str | None:
        """The one that trains, going by the finders, the loss and the weights."""
        if framework := self.steps.best_informed().framework:
            return framework
        for name in [*self.imported, "numpy"]:
            toolkit = backends.toolkit_of(name)
            if toolkit.is_tensor(loss) and name != "numpy":
                return name
            if find_weights(toolkit, self.steps.weights()):
                return name
        return None
