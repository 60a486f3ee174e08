"""Follows a whole program: each framework that it imports, its steps, and its end."""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module

from benchbed.observer.events import Event, shielded
from benchbed.observer.finder import Steps
from benchbed.observer.imports import ImportWatcher
from benchbed.observer.marks import MarkedSteps
from benchbed.observer.patches import Patches

FRAMEWORKS = ("torch", "tensorflow", "jax")


class Observer:
    """Subscribe to its events and those of `steps`, and then call `start`."""

    def __init__(self) -> None:
        self.importing = Event()  # with the name of a framework, or "keras"
        self.imported = Event()  # the same, before the program can use it
        self.ended = Event()
        self.steps = Steps(self.end)
        self._patches = Patches()
        self._has_keras = False

    def start(self) -> None:
        self._marks = MarkedSteps(self.steps)
        self.steps.finders.append(self._marks)
        watcher = ImportWatcher(
            [*FRAMEWORKS, "keras"], self.importing.publish, partial(shielded, self._watch)
        )
        self._patches.on_undo(watcher.remove)
        os.register_at_fork(after_in_child=self._continue_in_child)

    def _continue_in_child(self) -> None:
        """A process that is forked during the training, such as a loader's, takes no steps."""
        if self.steps.count:
            self._stop_finders()
            self.steps.count = self.steps.model_calls = 0

    def end(self, error: BaseException | None = None) -> None:
        """The program has run to its end, or has been ended by this exception."""
        if self.steps.are_over:
            return
        self.steps.are_over = True
        self.steps.error = error
        self.steps.count += self.steps.leader.has_unfinished_step
        self.ended.publish()

    def stop(self) -> None:
        """Undo every patch that only this observer needs."""
        self._stop_finders()
        self._patches.undo()

    def _stop_finders(self) -> None:
        for finder in self.steps.finders:
            finder.stop()

    def _watch(self, name: str) -> None:
        if name == "torch" and not self.steps.is_under_way:
            import_module("benchbed.observer.torch.untracing").wait_for_compiler(self._patches)
        self.imported.publish(name)
        self._marks.hide_from_compiler(lambda function: untraced(function, name))
        if name == "torch":
            found = import_module("benchbed.observer.torch.steps")
            self.steps.finders.append(found.TorchSteps(self.steps))
        elif name == "keras" and not sys.modules[name].__version__.startswith("2."):
            found = import_module("benchbed.observer.keras.steps")
            self.steps.finders.append(found.KerasSteps(self.steps))
            self._has_keras = True
        elif name == "tensorflow":
            found = import_module("benchbed.observer.tensorflow.steps")
            self.steps.finders.append(found.TapeSteps(self.steps))
        elif name == "jax":
            found = import_module("benchbed.observer.jax.steps")
            self.steps.finders.append(found.JaxSteps(self.steps))
        if self._has_keras:
            for finder in self.steps.finders if name == "keras" else self.steps.finders[-1:]:
                if not finder.is_stopped:
                    finder.watch_keras()


def untraced(function: Callable, framework: str) -> Callable:
    """The function, marked so that the framework's compiler runs it as plain Python."""
    if framework == "torch":
        return import_module("benchbed.observer.torch.untracing").untraced(function)
    if framework == "tensorflow":
        return sys.modules[framework].autograph.experimental.do_not_convert(function)
    return function
