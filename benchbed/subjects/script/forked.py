"""A script that the worker runs itself, in a greenlet. That spares each round its imports."""

import _thread
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

import psutil
from greenlet import getcurrent, greenlet

from benchbed.observer.events import subscribe
from benchbed.observer.patches import Patches
from benchbed.observer.program import Observer
from benchbed.observer.seen import SeenStep
from benchbed.probes import allocations
from benchbed.sandbox.family import family_of
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed, too_few_steps
from benchbed.spec.protocol import NEEDS_LAUNCH
from benchbed.subjects.base import Phases
from benchbed.subjects.script.command import Program
from benchbed.subjects.script.loop import OTHER_THREAD, Loop
from benchbed.subjects.script.patience import watch_start, what_was_seen
from benchbed.subjects.script.program import run_program

_LOOK_INTERVAL_S = 0.5
_IDLE_SHARE = 0.05  # of a core


class ForkedLoop(Loop):
    def __init__(self, program: Program, phase: Phases) -> None:
        super().__init__(Observer())
        self._program = program
        self._phase = phase
        self._worker = getcurrent()
        self._script = greenlet(self._run)
        self._process = os.getpid()
        self._thread = threading.get_ident()
        self._until_first_step = Patches()
        subscribe({self.observer.imported: self._watch_for_ranks})

    def _resume_script(self) -> None:
        self._script.switch()

    def _pause_script(self) -> None:
        self._until_first_step.undo()
        self._worker.switch()
        allocations.follow_resumed_frames()

    def _run(self) -> None:
        try:
            self.observer.start()
            watch_start(self.steps, self.imported, self._phase.report)
            self._watch_for_other_processes()
            children_s = os.times().children_user
            run_program(self._program, self.refuse)
            if any(finder.has_unfinished_step for finder in self.steps.finders):
                if not self.steps.count:
                    raise too_few_steps(1)
            elif not self.steps.count:
                # Python would now wait for a process that the script has left running.
                has_run_others = os.times().children_user > children_s or _python_children()
                raise _needs_launch() if has_run_others else self._never_stepped()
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

    def _watch_for_ranks(self, framework: str) -> None:
        if framework == "torch":
            events = import_module("benchbed.observer.torch.events")
            ranks = events.on_other_ranks(lambda: self.refuse(_needs_launch()))
            self._until_first_step.on_undo(ranks.close)

    def _watch_for_other_processes(self) -> None:
        """A script that becomes another program, or only waits for one, may be a launcher."""

        def replace_program(original: Callable, *arguments: Any) -> None:
            if os.getpid() == self._process:
                self.refuse(_needs_launch())
            original(*arguments)

        def look() -> None:
            earlier: set[int] = set()
            while True:
                cpu_s = time.process_time()
                time.sleep(_LOOK_INTERVAL_S)
                if self.steps.count or self.steps.are_over or self._failure:
                    return
                is_idle = time.process_time() - cpu_s < _IDLE_SHARE * _LOOK_INTERVAL_S
                pythons = _python_children() if is_idle and not self._is_loading() else set()
                if pythons & earlier:
                    self._phase.report(NEEDS_LAUNCH, True)
                    return
                earlier = pythons

        for name in ("execv", "execve"):
            self._until_first_step.wrap(os, name, replace_program)
        # Not one of `threading`'s, which a script may list or join.
        _thread.start_new_thread(look, ())

    def _is_loading(self) -> bool:
        """Whether it waits for the processes of a loader or of a compiler."""
        frames = traceback.walk_stack(sys._current_frames()[self._thread])
        return any(f"{os.sep}torch{os.sep}" in frame.f_code.co_filename for frame, _ in frames)

    def _end_step(self, step: SeenStep) -> None:
        if os.getpid() != self._process:
            self._phase.report(NEEDS_LAUNCH, True)
            os._exit(1)
        if threading.get_ident() != self._thread:
            self._refuse_as_unsupported(OTHER_THREAD)
        super()._end_step(step)

    def refuse(self, failure: CaseFailed) -> None:
        self._failure = self._failure or failure
        if os.getpid() != self._process or threading.get_ident() != self._thread:
            raise SystemExit(failure.reason)
        self._worker.switch()


def _needs_launch() -> CaseFailed:
    return CaseFailed(Status.UNSUPPORTED, NEEDS_LAUNCH)


def _python_children() -> set[int]:
    found = set()
    for process in family_of(os.getpid())[1:]:
        with suppress(psutil.Error):  # it has just ended
            if "python" in process.exe():
                found.add(process.pid)
    return found
