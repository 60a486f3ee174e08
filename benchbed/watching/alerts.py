"""Tells of each serious finding once, while the training goes on."""

import threading
import time
from pathlib import Path

from benchbed.analysis.labels import case_name
from benchbed.analysis.ranks import WRONG_TRAINING
from benchbed.analysis.results import Results
from benchbed.spec import Status
from benchbed.supervisor.console import warn

_SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S = 3.0, 30.0
_INTERVAL_TO_COST = 1000  # so that looking takes next to nothing from the training
_FAILED_CHECKS = (Status.DIVERGED, Status.WRONG_RESULT)


class Alerts:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._suspected: set[tuple] = set()
        self._told: set[tuple] = set()

    def follow(self, ended: threading.Event) -> None:
        began = time.monotonic()
        interval_s = _SHORTEST_INTERVAL_S
        while not ended.wait(interval_s):
            cpu_s = time.thread_time()
            for line in self.look():
                warn("")  # a progress bar leaves its line open
                warn(f"benchbed: {line}")
            affordable_s = _INTERVAL_TO_COST * (time.thread_time() - cpu_s)
            soon_s = min((time.monotonic() - began) / 2, _LONGEST_INTERVAL_S)
            interval_s = max(_SHORTEST_INTERVAL_S, min(affordable_s, soon_s))
            if self._suspected - self._told:
                interval_s = _SHORTEST_INTERVAL_S

    def look(self) -> list[str]:
        """A trend may pass, as a cache's growth does, so it must be seen twice running."""
        found: dict[tuple, str] = {}
        results = Results([self._folder], lambda _: None)
        for one in results.findings:
            if one.code in WRONG_TRAINING:
                found[one.case, one.code, 0] = f"{one.code}: {one.case}: {one.with_next_step}"
        for number, row in enumerate(results.rows):
            name = case_name(row, ["subject", *row.own_axes])
            if row.status in _FAILED_CHECKS:
                found[number, row.status, 0] = f"{row.status}: {name}: {row.reason}."
            for code, change in row.course.changes.items() if row.course else ():
                key = number, code, change.step if code == "stall" else 0
                found[key] = f"{code}: {name}: {change.sentence} {change.next_step}".strip()
        sure = [key for key in found if key in self._suspected or key[1] == "stall"]
        lines = [found[key] for key in sure if key not in self._told]
        self._suspected = set(found)
        self._told.update(sure)
        return lines
