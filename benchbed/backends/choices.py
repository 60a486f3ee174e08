"""The faster of two routes, measured once in a run, so that every round takes the same."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

CHOICES_VARIABLE = "BENCHBED_CHOICES"  # a folder that the run's workers share
_LEAST_TRIES, _SECONDS = 3, 0.03


# The worker replaces this with a context in which no other worker runs.
alone: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext


def is_faster(name: str, rival: Callable[[], object], usual: Callable[[], object]) -> bool:
    """Whether the rival route is the faster. Equal names get equal answers within a run."""
    folder = os.environ.get(CHOICES_VARIABLE)
    if not folder:
        return _race(rival, usual)
    file = Path(folder, name)
    with alone():  # which also keeps two workers from making the same choice at once
        if file.exists():
            return file.read_text() == "rival"
        wins = _race(rival, usual)
        with contextlib.suppress(OSError):
            file.parent.mkdir(exist_ok=True)
            file.write_text("rival" if wins else "usual")
    return wins


def _race(rival: Callable[[], object], usual: Callable[[], object]) -> bool:
    best, tries, deadline = [float("inf")] * 2, 0, time.perf_counter() + _SECONDS
    while tries <= _LEAST_TRIES or time.perf_counter() < deadline:  # the first try sets things up
        tries += 1
        for index, route in enumerate((rival, usual)):
            began = time.perf_counter()
            route()
            best[index] = min(best[index], time.perf_counter() - began)
    return best[0] < 0.97 * best[1]
