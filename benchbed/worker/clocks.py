"""Stops the clocks of Python's `time` module while a worker waits for its turn.

Code that saves a checkpoint every few seconds would otherwise count the other cases' turns as its
own time, and would save more often for each step than it does in a plain run.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CLOCKS = ("time", "monotonic", "perf_counter")
_real_ns = time.monotonic_ns


class StoppableClocks:
    def __init__(self) -> None:
        self._hidden_ns = 0
        self._stopped_at_ns: int | None = None

    def install(self) -> None:
        for name in _CLOCKS:
            real = getattr(time, f"{name}_ns")
            setattr(time, f"{name}_ns", _Clock(self, real, in_seconds=False))
            setattr(time, name, _Clock(self, real, in_seconds=True))
        os.register_at_fork(after_in_child=self.start)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self._stopped_at_ns = _real_ns()

    def start(self) -> None:
        self._hidden_ns, self._stopped_at_ns = self.hidden_ns(), None

    def hidden_ns(self) -> int:
        stopped_at = self._stopped_at_ns
        if stopped_at is None:
            return self._hidden_ns
        return self._hidden_ns + _real_ns() - stopped_at


class _Clock:
    """An object and not a function, so that storing it in a class does not make it a method."""

    def __init__(self, clocks: StoppableClocks, real: Callable[[], int], in_seconds: bool) -> None:
        self._clocks, self._real, self._in_seconds = clocks, real, in_seconds
        self.__name__ = real.__name__.removesuffix("_ns") if in_seconds else real.__name__
        self.__module__ = "time"

    def __call__(self) -> float:
        nanoseconds = self._real() - self._clocks.hidden_ns()
        return nanoseconds / 1e9 if self._in_seconds else nanoseconds

    def __reduce__(self) -> str:
        return self.__name__  # it is pickled by name, like the function that it replaces
