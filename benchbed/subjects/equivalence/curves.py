"""Judges the curves that follow the first steps: the loss, the update's size and the rate."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchbed.spec.training import Trace

_WINDOW = 10  # steps. Medians over so many ignore a spike
_FACTOR = 5.0
_LOOK_AHEAD = 0.25  # two honest runs may drift apart this much sooner than two others
_SAME_RATE = 1e-4
_JUMP = 1e-3
_NOTABLE_DRIFT = 0.01

Curve = Sequence[float | None]


class Gap(NamedTuple):
    """Where a curve first leaves the baseline's."""

    index: int  # type: ignore[assignment]
    own: float
    baselines: float


def first_gap(
    baselines: Curve, own: Curve, yardsticks: Sequence[Curve], floor: float
) -> Gap | None:
    """`floor` is relative to the size of the baseline's first values.

    Training is chaotic, so honest runs drift apart. The limit follows the yardsticks' drift.
    """
    count = min(len(curve) for curve in (baselines, own, *yardsticks))
    if not count or None in (*baselines[:count], *own[:count]):
        return None
    theirs, mine = (np.array(curve[:count], np.float64) for curve in (baselines, own))
    drift = np.zeros(count)
    for yardstick in yardsticks:
        distance = np.abs(np.array(yardstick[:count], np.float64) - theirs)
        drift = np.fmax(drift, np.maximum.accumulate(distance))

    scale = max(np.abs(theirs[:_WINDOW]).mean(), np.abs(theirs).mean())
    for start in range(0, max(1, count - _WINDOW + 1), _WINDOW // 2):
        end = min(start + _WINDOW, count)
        limit = floor * scale + _FACTOR * drift[min(count, round(end * (1 + _LOOK_AHEAD))) - 1]
        differences = mine[start:end] - theirs[start:end]
        if abs(np.median(differences)) > limit:
            index = start + int(np.argmax(np.abs(differences) > limit))
            return Gap(index, float(mine[index]), float(theirs[index]))
    return None


def sudden_gap(leader: Trace, candidate: Trace) -> Gap | None:
    """Two runs that have been equal to the last bit have no rounding errors for chaos to magnify.
    A new source of rounding begins small, so a jump is a change in the program."""
    pairs = list(zip(candidate.losses, leader.losses, strict=False))
    index = next((at for at, (mine, theirs) in enumerate(pairs) if mine != theirs), 0)
    if index < len(leader.steps) + _WINDOW:
        return None
    mine, theirs = pairs[index]
    scale = max(abs(theirs), np.abs(leader.losses[:index]).mean() / 10)
    return Gap(index, mine, theirs) if abs(mine - theirs) > _JUMP * scale else None


def tolerated_drift(baselines: Sequence[float], own: Sequence[float]) -> tuple[int, float] | None:
    """Where the losses first differ notably, and their largest difference, as a share."""
    count = min(len(baselines), len(own))
    scale = np.abs(baselines[:count]).mean() if count else 0
    if not scale:
        return None
    shares = np.abs(np.subtract(own[:count], baselines[:count])) / scale
    if shares.max() <= _NOTABLE_DRIFT:
        return None
    return int(np.argmax(shares > _NOTABLE_DRIFT)), float(shares.max())


def learning_rate_gap(leader: Trace, candidate: Trace) -> Gap | None:
    pairs = zip(candidate.learning_rates, leader.learning_rates, strict=False)
    for index, (mine, theirs) in enumerate(pairs):
        if mine is not None and theirs is not None and not np.isclose(mine, theirs, _SAME_RATE, 0):
            return Gap(index, mine, theirs)
    return None


def loss_factor(leader: Trace, candidate: Trace, tolerance: float) -> float | None:
    """The factor between the two runs' first losses, if it is the same in each of those steps."""
    count = min(len(leader.steps), len(candidate.steps))
    pairs = list(zip(candidate.losses[:count], leader.losses[:count], strict=True))
    if not pairs or not all(mine and theirs for mine, theirs in pairs):
        return None
    ratios = [mine / theirs for mine, theirs in pairs]
    factor = statistics.median(ratios)
    if any(abs(ratio / factor - 1) > tolerance for ratio in ratios):
        return None
    return 1.0 if abs(factor - 1) <= tolerance else factor
