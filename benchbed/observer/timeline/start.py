"""Decides whether a process is recorded. Launchers, compilers and pip are started in the same way,
so nothing more is imported until a framework is, or a step is marked."""

import json
import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from benchbed.observer.events import Event, diverted_faults, shielded, subscribe
from benchbed.observer.program import Observer

VARIABLE = "BENCHBED_WATCH"  # the settings, as JSON


class Watch:
    """`settings` has the `folder` to write in, the `launch`'s id, and its `origin` on the monotonic
    clock. Create it before the observer starts."""

    def __init__(self, observer: Observer, settings: dict[str, Any]) -> None:
        self._observer = observer
        self._settings = settings
        self._recorder: Any = None
        self._is_over = False
        observer.steps.may_wait = False
        handlers: dict[Event, Any] = {
            observer.importing: self._begin,
            observer.imported: self._begin,
            observer.steps.ended: self._end_step,
            observer.ended: self.end,
        }
        self._subscriptions = subscribe(handlers)
        self._subscriptions.enter_context(diverted_faults(self.give_up))
        os.register_at_fork(after_in_child=self._begin_in_child)

    def _begin(self, _: object = None) -> None:
        if self._recorder is None and not self._is_over:
            recorder = import_module("benchbed.observer.timeline.recorder")
            self._recorder = recorder.Recorder(self._observer.steps, self._settings, self.give_up)

    def _begin_in_child(self) -> None:
        """A loader's process takes no step, but its stack is wanted if the training stalls."""
        if self._recorder is not None and not self._is_over:
            self._recorder.stop()
            self._recorder = None
            shielded(self._begin)

    def _end_step(self, step: Any) -> None:
        if self._recorder is None:
            self._begin()
        if not self._is_over:
            self._recorder.end_step(step)

    def end(self) -> None:
        if self._recorder is not None and not self._is_over:
            self._recorder.end()
        self._is_over = True

    def close(self) -> None:
        self._subscriptions.close()

    def give_up(self, error: BaseException) -> None:
        """Whatever goes wrong in benchbed, the training goes on."""
        if self._is_over:
            return
        self._is_over = True
        reason = error.strerror if isinstance(error, OSError) else None
        reason = reason or f"{type(error).__name__} in benchbed's own code"
        with suppress(Exception):
            message = f"benchbed has stopped watching this process, which goes on: {reason}."
            print(message, file=sys.stderr, flush=True)
        with suppress(Exception):
            self._recorder.stop(because=reason)
        with suppress(Exception):
            self._observer.stop()


def watch_this_process(observer: Observer) -> None:
    settings = json.loads(os.environ[VARIABLE])
    Watch(observer, settings)
    if names := settings.get("levers"):
        known = import_module("benchbed.observer.levers").all_levers()
        import_module("benchbed.observer.applying").apply_levers([known[name] for name in names])
