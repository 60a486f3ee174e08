"""The size of a change between two sides, with the margins that a verdict on it needs."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from benchbed.stats.intervals import mean_interval, t_quantile

FIRST_LOOK = 4  # The sequential test gives no verdict on fewer pairs than this.
_SAME_TAIL = 0.025  # `same` and `not worse` raise no alarm, so they use an ordinary 95% interval.
_NORMAL_DEGREES = 10**6  # With this many degrees of freedom, Student's t is normal.

# Now and then a process is far slower than its peers. Student's t with this many degrees of
# freedom describes the difference between two processes, where a normal distribution does not.
_HEAVY_TAIL_DEGREES = 3
_LARGEST_OUTLIER_TAIL = 0.005  # However many benchmarks agree, each must be at least this unusual.
_LEAST_EARLY_SHARE = 0.05  # of all steps


class Estimate(NamedTuple):
    centre: float
    change_margin: float  # A change is shown if the centre is further than this from zero.
    same_margin: float  # This is the half-width of the 95% interval.


def paired_change(differences: Sequence[float], alpha: float) -> Estimate:
    """Takes one look of a sequential test, which spends `alpha` over all its looks.

    The look at n pairs gets 3/(n(n-1)) of `alpha`. From the first look on these shares sum to 1,
    so it is safe to stop at any look.
    """
    count = len(differences)
    spent = alpha * (FIRST_LOOK - 1) / (count * (count - 1))
    centre, change_margin = mean_interval(differences, spent)
    _, same_margin = mean_interval(differences, _SAME_TAIL)
    return Estimate(centre, change_margin or 0, same_margin or 0)


def unpaired_change(
    old: Sequence[float], new: Sequence[float], alpha: float, lone_noise: float, drift: float
) -> Estimate:
    """Compares two sides by a two-sample t test.

    `lone_noise` is the standard deviation to assume if each side has only one value. `drift` is
    added to the margins, for a difference between the runs that their own values cannot show.
    """
    degrees = len(old) + len(new) - 2
    if degrees:
        squares = len(old) * statistics.pvariance(old) + len(new) * statistics.pvariance(new)
        spread = math.sqrt(squares / degrees)
    else:
        spread, degrees = lone_noise, _NORMAL_DEGREES
    error = spread * math.sqrt(1 / len(old) + 1 / len(new))
    centre = statistics.fmean(new) - statistics.fmean(old)
    return _estimate(centre, error, degrees, alpha, drift)


def lone_change(difference: float, alpha: float, lone_noise: float, drift: float) -> Estimate:
    """Judges the difference between two single processes, under heavy-tailed noise.

    `lone_noise` is the standard deviation of one process.
    """
    variance_of_t = _HEAVY_TAIL_DEGREES / (_HEAVY_TAIL_DEGREES - 2)
    scale = lone_noise * math.sqrt(2 / variance_of_t)
    return _estimate(difference, scale, _HEAVY_TAIL_DEGREES, alpha, drift)


def group_margin(
    rises: Sequence[float], size: int, alpha: float, lone_noise: float, drift: float
) -> float:
    """Returns how far each of a suite's `size` largest rises must go to be beyond chance together.

    The more benchmarks rise together, the less each has to rise. A rise that the rest of the
    suite shares may come from a slow process, so it is added to the margin.
    """
    rest = sorted(rises)[:-size]
    shared_rise = max(statistics.median(rest), 0) if rest else 0
    tail = _group_tail(size, len(rises), alpha)
    return shared_rise + lone_change(0, tail, lone_noise, drift).change_margin


def outlying_group(
    rises: Sequence[float], alpha: float, lone_noise: float, drift: float
) -> int | None:
    """Returns the size of the largest group of two or more rises that is beyond chance, if any."""
    ascending = sorted(rises)
    for size in range(len(rises), 1, -1):
        if ascending[-size] > group_margin(ascending, size, alpha, lone_noise, drift):
            return size
    return None


def _group_tail(size: int, count: int, alpha: float) -> float:
    """Returns how unusual each of a group of benchmarks must be, in a suite of `count`.

    A group of k gets 1/(k(k-1)) of `alpha`, and from k = 2 on these shares sum to 1. The result
    is the probability at which k or more of `count` independent events have just that share.
    """
    spent = alpha / (size * (size - 1))
    tail = float(betaincinv(size, count - size + 1, spent))
    return min(tail, _LARGEST_OUTLIER_TAIL)


def common_change(
    differences: Sequence[float], alpha: float, lone_noise: float, drift: float
) -> Estimate:
    """Estimates the change that many benchmarks share, when each was timed once a side.

    It is their median, which a few wild benchmarks cannot move. One slow process slows all of a
    side's benchmarks, so `lone_noise` does not shrink with their number.
    """
    centre = statistics.median(differences)
    deviations = [abs(difference - centre) for difference in differences]
    spread = 1.4826 * statistics.median(deviations)  # the standard deviation, if they are normal
    variance_of_median = math.pi / 2 * spread**2 / len(differences)
    error = math.sqrt(2 * lone_noise**2 + variance_of_median)
    return _estimate(centre, error, _NORMAL_DEGREES, alpha, drift)


def _estimate(centre: float, error: float, degrees: int, alpha: float, drift: float) -> Estimate:
    change_margin = t_quantile(degrees, alpha) * error + drift
    same_margin = t_quantile(degrees, _SAME_TAIL) * error + drift
    return Estimate(centre, change_margin, same_margin)


def late_onset(steps: Sequence[int], old_s: Sequence[float], new_s: Sequence[float]) -> int | None:
    """For two sides' times of the same blocks: the steps before the new side began to lose time.

    None unless it loses far less in each of those steps than in the later ones.
    """
    extra = np.cumsum(np.subtract(new_s, old_s))
    taken = np.cumsum(steps)
    at = int(np.argmin(extra - extra[-1] * taken / taken[-1]))
    if extra[-1] <= 0 or not _LEAST_EARLY_SHARE * taken[-1] <= taken[at] < taken[-1]:
        return None
    early = extra[at] / taken[at]
    late = (extra[-1] - extra[at]) / (taken[-1] - taken[at])
    return int(taken[at]) if early < late / 4 else None
