"""What the work of a search for levers is likely to cost, and the time left for each part."""

import math

from benchbed.search.budget import Budget
from benchbed.stats.changes import FIRST_LOOK

_DEFAULT_BUDGET_S = 300
_SHARE_FOR_FINALS = 0.4  # at least, for checking and confirming the winner
RUNS_A_CHECK = 3  # the finalist's own, and two that show what rounding explains
_EXTENSION = 2  # times the default budget, which its finals may add to it
_CORES_A_COMPILER = 2
_MANY_CORES = 8
_LONGEST_IMPORT_S = 4.0  # a first import may take far longer than later ones, from a cold disk


class LeverBudget(Budget):
    """One that the user gives is firm. The default one limits only the tries, since a search that
    cannot check its best try has nothing to show."""

    def __init__(self, given_s: float | None, began: float, cpus: int) -> None:
        """Make it once the framework has been imported."""
        super().__init__(given_s or _DEFAULT_BUDGET_S, began)
        self.extension_s = 0 if given_s else _EXTENSION * self.seconds
        self.compilers = max(1, cpus // _CORES_A_COMPILER)  # that can work side by side
        # If so, work that may turn out needless is done while others build.
        self.has_many_cores = cpus >= _MANY_CORES
        self.at_once = self.compilers if self.has_many_cores else 1
        self._server_s = min(self.spent_s, _LONGEST_IMPORT_S)
        self.try_s = 0.0  # for which a try is timed
        self.curve_s = 0.0  # for which a training is recorded
        self.measured_recording_s: float | None = None

    @property
    def left_for_tries_s(self) -> float:
        kept_s = max(_SHARE_FOR_FINALS * self.seconds, self.least_finals_s - self.extension_s)
        return self.left_s - kept_s

    def needed_to_try_for(self, seconds: float) -> float:
        """The budget to give, so that so many seconds would now be left for tries."""
        tries_s = self.spent_s + seconds
        return max(tries_s / (1 - _SHARE_FOR_FINALS), tries_s + self.least_finals_s)

    @property
    def most_left_s(self) -> float:
        return super().most_left_s + self.extension_s

    @property
    def recording_s(self) -> float:
        return self.measured_recording_s or self.worker_s + self.curve_s

    @property
    def confirming_s(self) -> float:
        """For one finalist. With many cores, its rounds are built during the recordings."""
        return self.rounds_s(2 * FIRST_LOOK, self.try_s) - self.worker_s * self.has_many_cores

    @property
    def least_finals_s(self) -> float:
        """To check and confirm one finalist, with the plain code's own recording."""
        waves = 1 + math.ceil(RUNS_A_CHECK / self.at_once)
        # Workers are built side by side, but each round's fork server starts after the last.
        servers_s = FIRST_LOOK * self._server_s * self.has_many_cores
        return waves * self.recording_s + self.confirming_s + servers_s
