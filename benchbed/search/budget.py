"""The time that a search has left, and what its workers have cost so far."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

_OVERRUN = 0.1  # of the budget, for work that the answer cannot do without


class Budget:
    def __init__(self, seconds: float, began: float | None = None) -> None:
        self.seconds = seconds
        self._began = began or time.monotonic()
        self.worker_s = 0.0  # that one worker took lately, apart from its timed steps
        self.at_once = 1  # so many workers are built in the time of one

    @property
    def spent_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def left_s(self) -> float:
        return self.seconds - self.spent_s

    @property
    def most_left_s(self) -> float:
        return self.left_s + _OVERRUN * self.seconds

    def rounds_s(self, workers: int, timed_s: float) -> float:
        """Of starting so many workers, and timing each of them for `timed_s`."""
        return math.ceil(workers / self.at_once) * self.worker_s + workers * timed_s

    @contextmanager
    def learning_from(self, workers: int, timed_s: float) -> Iterator[None]:
        """For work of that kind."""
        began = time.monotonic()
        yield
        spent_s = time.monotonic() - began
        building_s = max(spent_s - workers * timed_s, spent_s / 4)
        self.worker_s = building_s / math.ceil(workers / self.at_once)
