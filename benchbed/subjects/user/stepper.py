"""What the checks need from a user's code, whether it is a `Step` or a script."""

from abc import ABC, abstractmethod
from numbers import Real
from time import perf_counter
from typing import Any

import numpy as np

from benchbed.backends.toolkit import Toolkit
from benchbed.spec import Case
from benchbed.subjects.base import Done
from benchbed.subjects.user.blame import blamed
from benchbed.subjects.user.tensors import Weight, arrays_in, find_weights


def now() -> float:
    """A module that is imported after the worker has replaced the clocks gets another
    `perf_counter`, so a block's start and end must both be read here."""
    return perf_counter()


class Stepper(ABC):
    case: Case
    toolkit: Toolkit
    trains = True
    may_end = False
    result: Any = None  # of the last step

    @property
    def has_ended(self) -> bool:
        """Whether the code has no more steps to give."""
        return False

    @property
    def ended_after(self) -> int | None:
        return None

    @property
    def planned_steps(self) -> int | None:
        return None

    @property
    def pass_steps(self) -> int | None:
        """The steps in one pass over its batches, where that is known."""
        return None

    @property
    def has_fixed_task(self) -> bool:
        """Whether it is known to train one loss on a fixed data set."""
        return True

    @property
    def rank(self) -> int:
        return 0

    def gather(self, value: Any) -> list[Any]:
        """The value that each rank gives here, the lowest rank's first."""
        return [value]

    @abstractmethod
    def holder(self) -> Any:
        """What holds the weights: a model, a collection, or a function that gives one."""

    def weights(self) -> dict[str, Weight]:
        with blamed():
            return find_weights(self.toolkit, self.holder())

    def keras_dtypes(self) -> list[str]:
        """Those that a Keras model's layers compute in."""
        model = self.holder()
        if not hasattr(model, "compute_dtype"):
            return []
        return [layer.compute_dtype for layer in [model, *getattr(model, "layers", ())]]

    @abstractmethod
    def take(self, steps: int, to_end_of_pass: bool = False) -> Done:
        """Take steps and wait for them. There are fewer if the code ends."""

    def _wait(self) -> float:
        """Wait for the device, and give the clock's reading at the moment when it had finished."""
        self.toolkit.wait(self.result)
        ended = now()
        if self.trains and self.toolkit.waits_for_each_tensor:
            # Finding the weights takes time, which counts only if the device is still busy then.
            tensors = [weight.tensor for weight in self.weights().values()]
            if pending := self.toolkit.unfinished(tensors):
                self.toolkit.wait(pending)
                ended = now()
        return ended

    def outputs(self) -> list[np.ndarray]:
        """The last step's result, on the host."""
        toolkit = self.toolkit
        arrays = [self.result] if isinstance(self.result, Real) else arrays_in(self.result)
        return [toolkit.to_host(a) if toolkit.is_tensor(a) else np.asarray(a) for a in arrays]
