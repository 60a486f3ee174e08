"""Finds the steps that a script marks itself, with `benchbed.mark`."""

from collections.abc import Callable
from typing import Any

from benchbed.observer.events import Event, subscribe
from benchbed.observer.finder import StepFinder, Steps
from benchbed.observer.losses import is_traced, keep

marked = Event()


class MarkedSteps(StepFinder):
    priority = 2

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self._weights: Any = None
        self._loss_types: set[type] = set()  # those that have been checked
        self._handler: Callable = self._mark
        self.subscriptions = subscribe({marked: self._handler})

    def hide_from_compiler(self, untraced: Callable[[Callable], Callable]) -> None:
        self.subscriptions.close()
        self._handler = untraced(self._handler)
        self.subscriptions = subscribe({marked: self._handler})

    def weights(self) -> Any:
        return self._weights

    def _mark(self, loss: Any, samples: Any, tokens: Any, weights: Any) -> None:
        step = self.steps.current
        if loss is not None:
            if type(loss) not in self._loss_types and (mistake := _mistake_in(loss)):
                self.steps.misused.publish(f"benchbed.mark {mistake}")
                return
            self._loss_types.add(type(loss))
            step.losses = [keep(loss)]
        if samples is not None:  # otherwise those count that another finder has seen
            step.samples = samples
            step.batches = None
        self.states_everything = samples is not None and loss is not None
        step.tokens = tokens
        if weights is not None:
            self._weights = list(weights) if hasattr(weights, "__next__") else weights
        self.steps.end(self)


def _mistake_in(loss: Any) -> str | None:
    if is_traced(loss):
        return "was called inside a compiled function. Call it in the loop outside"
    shape = tuple(getattr(loss, "shape", ()))
    if shape in ((), (1,)) and hasattr(loss, "__float__"):
        return None
    what = f"shape {shape}" if shape else type(loss).__name__
    return f"was given {what} as the loss, which must be one number"
