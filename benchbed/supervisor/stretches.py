"""How many steps a round times, and in blocks of what size."""

import math
import statistics
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from benchbed.spec.sweep import LONG_STRETCH_STEPS, Sweep
from benchbed.subjects import kind_of

LONGEST_STRETCH_S = 15  # unless a budget is given
_SHARE_OF_BUDGET = 0.75  # the rest is for building and checking
_SHORTEST_STRETCH_S = 1.0
# A stretch that has to be cut short is cut at a multiple of this, which most periods divide.
_ROUND_NUMBER = 200
_LEAST_BLOCKS_A_PASS = 16
_LARGEST_PAUSE_SHARE = 0.05  # of a stretch. A larger pause must be met more often to be weighed
_LEAST_TURN_S = 0.00125  # a turn counts as at least this long, or trivial steps would take for ever


class Length(NamedTuple):
    """How long each round is timed."""

    seconds: float
    is_limit: bool = False  # true for a long stretch, which is counted in steps and may end sooner
    most_steps: int = sys.maxsize  # of a long stretch
    later_steps: int | None = None  # of a later round, in place of those that the first one timed
    later_start: int | None = None  # the untimed steps of a later round, in the same way
    runs_on: bool = False  # it takes all its seconds, unless a script ends
    step_sizes: Mapping[str, int] = {}  # by case id: how many of `later_steps` one of its steps is

    def later_steps_of(self, case_id: str) -> int | None:
        return self.later_steps and math.ceil(self.later_steps / self.step_sizes.get(case_id, 1))


def is_long(sweep: Sweep) -> bool:
    """Whether the sweep's rounds time a long stretch."""
    return kind_of(sweep).has_periodic_work and not (sweep.seconds or sweep.epochs)


def round_length(sweep: Sweep, budget_s: float | None = None, rounds: int = 1) -> Length:
    """The length of each round, if so many rounds of all the cases share the budget."""
    if not is_long(sweep):
        return Length(sweep.round_seconds)
    if budget_s is None:
        return Length(LONGEST_STRETCH_S, is_limit=True)
    return Length(max(sweep.round_seconds, _SHARE_OF_BUDGET * budget_s / rounds), is_limit=True)


class Stretch(ABC):
    """The timed part of one round. `step_s` is a first guess at the time of a step."""

    def __init__(self, step_s: float) -> None:
        self.steps, self.seconds, self.blocks = 0, 0.0, 0
        self.pass_steps: int | None = None
        self._last_block = 0
        self._first_guess_s = step_s

    def note_pause(self, steps: int, seconds: float) -> None:  # noqa: B027
        """Take note of a block's time apart from its wait for batches, which may hold a pause."""

    def add(self, steps: int, seconds: float, pass_steps: int | None) -> None:
        self.steps += steps
        self.seconds += seconds
        self.blocks += 1
        self._last_block = steps
        self.pass_steps = pass_steps

    @property
    def step_s(self) -> float:
        return self.seconds / self.steps if self.steps else self._first_guess_s

    @abstractmethod
    def goal(self) -> int:
        """The steps at which it will end, as far as can be told now."""

    def is_done(self) -> bool:
        return self.steps >= self.goal()

    def next_block(self, wanted_steps: int) -> int:
        """The steps of the next block, if a turn has room for so many."""
        return min(wanted_steps, self.goal() - self.steps)

    def cautious_block(self) -> int:
        """The most steps for a block while the length of a pass is still unknown.

        The stretch may turn out to end within any block. It must have enough blocks by then to
        show drift, and must not run far past its end, which is often a multiple of 1,000 steps.
        """
        small_share = max(LONG_STRETCH_STEPS, self.steps) // _LEAST_BLOCKS_A_PASS
        return min(small_share, LONG_STRETCH_STEPS - self.steps % LONG_STRETCH_STEPS)


class TimedStretch(Stretch):
    """Lasts so many seconds, and has at least so many blocks, as far as `most_steps` allows."""

    def __init__(
        self, step_s: float, seconds: float, least_blocks: int = 1, most_steps: int = sys.maxsize
    ) -> None:
        super().__init__(step_s)
        self._most_steps = most_steps
        self._wanted_s, self._least_blocks = seconds, least_blocks

    def add(self, steps: int, seconds: float, pass_steps: int | None) -> None:
        super().add(steps, max(seconds, _LEAST_TURN_S), pass_steps)

    def goal(self) -> int:
        by_time = math.ceil((self._wanted_s - self.seconds) / self.step_s)
        return min(self.steps + max(0, by_time, self._least_blocks - self.blocks), self._most_steps)

    def next_block(self, wanted_steps: int) -> int:
        # A very short last block would weigh the fixed cost of a block too heavily.
        steps = max(super().next_block(wanted_steps), math.ceil(wanted_steps / 4))
        return min(steps, self._most_steps - self.steps)


class FixedStretch(Stretch):
    """Repeats the steps of an earlier round, so that the two measure the same work."""

    def __init__(self, step_s: float, steps: int) -> None:
        super().__init__(step_s)
        self._goal = steps

    def goal(self) -> int:
        return self._goal


class LongStretch(Stretch):
    """Lasts at least 1,000 steps and a second, rounded up to whole passes over the batches.

    Any run of consecutive steps that is as long as a pass holds each batch once, and one restart.
    A long pause makes the stretch longer, until it is a small part of the whole. If the time limit
    does not allow all of that, the stretch ends at the last round number that it does allow.
    """

    def __init__(
        self,
        step_s: float,
        limit_s: float,
        has_passes: bool,
        pass_steps: int | None,
        most_steps: int = sys.maxsize,
    ) -> None:
        super().__init__(step_s)
        self._most_steps = most_steps
        self._limit_s, self._has_passes, self.pass_steps = limit_s, has_passes, pass_steps
        self._timings: list[tuple[int, float]] = []
        self._least_s = min(_SHORTEST_STRETCH_S, limit_s)

    def note_pause(self, steps: int, seconds: float) -> None:
        self._timings.append((steps, seconds))
        usual_step_s = statistics.median(seconds / steps for steps, seconds in self._timings)
        pause_s = max(seconds - steps * usual_step_s for steps, seconds in self._timings)
        least_s = max(_SHORTEST_STRETCH_S, pause_s / _LARGEST_PAUSE_SHARE)
        self._least_s = min(least_s, self._limit_s)

    def goal(self) -> int:
        by_time = int((self._limit_s - self.seconds) / self.step_s)
        affordable = self.steps + max(0, min(by_time, self._most_steps - self.steps))
        if self._has_passes and not self.pass_steps:
            return max(1, affordable)  # the first pass has not ended yet
        pass_steps = self.pass_steps or 1
        least_by_time = self._least_s / self.step_s
        wanted = _round_up(_round_up(least_by_time, LONG_STRETCH_STEPS), pass_steps)
        if self.steps <= wanted <= affordable:
            return wanted
        if self.steps > wanted:
            # The length of a pass came out only in a block that ran past its end.
            next_end = _round_up(self.steps, pass_steps)
            is_in_next_pass = self.steps - self._last_block > wanted
            return next_end if next_end <= affordable or is_in_next_pass else self.steps

        for unit in (_round_up(_ROUND_NUMBER, pass_steps), pass_steps):
            if (last_end := affordable // unit * unit) >= max(self.steps, 1):
                return last_end
        if self.steps > pass_steps > 1:
            return _round_up(self.steps, pass_steps)  # a part of a pass would weigh too much
        round_end = affordable // _ROUND_NUMBER * _ROUND_NUMBER
        return round_end if round_end >= max(self.steps, 1) else max(1, affordable)


def _round_up(number: float, unit: int) -> int:
    return math.ceil(number / unit) * unit
