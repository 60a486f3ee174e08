"""The time that a search has left, and what its workers have cost so far."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_OVERRUN = 0.1  # of the budget, for work that the answer cannot do without


class Budget:
    def __init__(self, seconds: float, began: float | None = None) -> None:
        self.seconds = seconds
        self._end = (began or time.monotonic()) + seconds
        self.worker_s = 0.0  # that one worker took lately, apart from its timed steps

    @property
    def left_s(self) -> float:
        return self._end - time.monotonic()

    @property
    def most_left_s(self) -> float:
        return self.left_s + _OVERRUN * self.seconds

    @contextmanager
    def learning_from(self, workers: int, timed_s: float) -> Iterator[None]:
        """For work that starts so many workers, and times each of them for about `timed_s`."""
        began = time.monotonic()
        yield
        each_s = (time.monotonic() - began) / workers
        self.worker_s = max(each_s - timed_s, each_s / 4)
