"""A script that another program has started. It owns its process, so the worker gets a thread."""

import builtins
import os
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol

from benchbed.observer.events import subscribe
from benchbed.observer.patches import Patches
from benchbed.observer.program import Observer
from benchbed.observer.ranks import rank_and_ranks
from benchbed.observer.seen import SeenStep
from benchbed.probes import handoff
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.subjects.script.loop import OTHER_THREAD, Loop
from benchbed.subjects.script.patience import Report, watch_start, what_was_seen
from benchbed.subjects.user.blame import failure_in_code


class Link(Protocol):
    """To the process that has launched the job."""

    def serve(self) -> None: ...

    def allowance(self, steps: int) -> int: ...

    def gather(self, value: Any) -> list[Any]: ...

    def end_without_step(self, seen: str, framework: str | None) -> None: ...

    def fail_without_step(self, failure: CaseFailed, ends_job: bool) -> None: ...


class LaunchedLoop(Loop):
    """Each Python process of the job has one. Most of them never take a step."""

    def __init__(self, observer: Observer, link: Link, report: Report) -> None:
        super().__init__(observer)
        self._link = link
        self._trainee: int | None = None  # the process's id, from its first step on
        self._exit: CaseFailed | None = None
        watch_start(self.steps, self.imported, report, is_only_process=False)
        for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            Patches().wrap(owner, name, self._note_exit)
        subscribe({observer.ended: self.end})

    def _note_exit(self, original: Callable, code: Any = None) -> None:
        """Python does not tell its exit code. Hydra, for one, exits while it handles an error."""
        error = sys.exception()
        if threading.current_thread() is threading.main_thread():
            reason = f"the script exited with {'code ' * isinstance(code, int)}{code}"
            failure = failure_in_code(error) if error else CaseFailed(Status.CRASHED, reason)
            self._exit = failure if code else None
        original(code)

    def allowance(self, steps: int) -> int:
        return self._link.allowance(steps) if self.ranks > 1 and not self.steps.are_over else steps

    def gather(self, value: Any) -> list[Any]:
        return self._link.gather(value) if self.ranks > 1 else [value]

    def _resume_script(self) -> None:
        handoff.resume_script()

    def _pause_script(self) -> None:
        if self._trainee:
            handoff.pause_script()
        else:
            self._trainee = os.getpid()
            handoff.begin(self._link.serve)

    def _end_step(self, step: SeenStep) -> None:
        if not self._trainee:
            self._begin_training()
        self._exit = None
        if self.rank_watch:
            self.rank_watch.end_step(step)
        super()._end_step(step)

    def _begin_training(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            self._refuse_as_unsupported(OTHER_THREAD)
        self.rank, self.ranks = rank_and_ranks()
        if self.ranks > 1:
            self.rank_watch = import_module("benchbed.observer.torch.ranks").RankWatch(self.steps)

    def end(self) -> None:
        error = self.steps.error
        failure = failure_in_code(error) if error else self._exit
        if self._trainee == os.getpid():
            self._failure = self._failure or failure
            handoff.pause_script()
        elif self._trainee:
            return  # it was forked from the one that trains
        elif failure:
            self._link.fail_without_step(failure, ends_job=False)
        elif self.imported:
            self._link.end_without_step(what_was_seen(self.steps, self.imported), self.imported[0])

    def refuse(self, failure: CaseFailed) -> None:
        self._failure = self._failure or failure
        if self._trainee == os.getpid():
            handoff.pause_script()
        self._link.fail_without_step(failure, ends_job=True)
        os._exit(1)
