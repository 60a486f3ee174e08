"""Intervals and trends. The unit is always the process: blocks within one share its luck."""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy as np
from scipy.special import stdtrit

_LEAST_GROWTH_BYTES = 8 * 2**20


@cache
def t_quantile(degrees: int, tail: float) -> float:
    return float(stdtrit(degrees, 1 - tail))


def mean_interval(values: Sequence[float], tail: float) -> tuple[float, float | None]:
    """The mean, and the half-width that leaves `tail` on each side. One value gives none."""
    mean, count = statistics.fmean(values), len(values)
    if count < 2:
        return mean, None
    variance = sum((value - mean) ** 2 for value in values) / (count - 1)
    return mean, t_quantile(count - 1, tail) * math.sqrt(variance / count)


def geometric_interval(values: Sequence[float]) -> tuple[float, float | None, float | None]:
    """The geometric mean with its 95% interval."""
    centre, half = mean_interval([math.log(value) for value in values], 0.025)
    if half is None:
        return math.exp(centre), None, None
    return math.exp(centre), math.exp(centre - half), math.exp(centre + half)


def growth_per_step(block_steps: Sequence[int], memory: Sequence[int | None]) -> float | None:
    """Bytes a step if memory keeps climbing, 0 if it levels off, None if the run is too short.

    An allocator settles by a few jumps, so each quarter of the run must lie above the last.
    """
    if len(memory) < 4 or None in memory:
        return None
    quarters = np.array_split(np.column_stack([np.cumsum(block_steps), np.array(memory)]), 4)
    steps, levels = np.array([np.median(quarter, axis=0) for quarter in quarters]).T
    total = levels[-1] - levels[0]
    if total < _LEAST_GROWTH_BYTES or any(b - a < total / 10 for a, b in pairwise(levels)):
        return 0.0
    return float(np.median(np.diff(levels) / np.diff(steps)))


def slowdown(epoch_seconds: Sequence[float]) -> float | None:
    """How many times longer late epochs take, counting only what most of them show."""
    third = len(epoch_seconds) // 3
    if third < 2:
        return None
    early, late = epoch_seconds[:third], epoch_seconds[-third:]
    return float(np.quantile(late, 0.25) / np.quantile(early, 0.75))
