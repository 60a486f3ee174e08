"""What changes over the length of one process."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

_LEAST_GROWTH_BYTES = 8 * 2**20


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


def rise(levels: Sequence[int]) -> float:
    """From the usual level of the first quarter to that of the last."""
    quarter = max(1, len(levels) // 4)
    return float(np.median(levels[-quarter:]) - np.median(levels[:quarter]))


def rises_in_jumps(levels: Sequence[int]) -> bool:
    """Whether three steps in four, from one level to the next, are all but flat."""
    rises = np.diff(levels)
    return bool(np.quantile(rises, 0.75) < rise(levels) / len(rises) / 4)


def slowdown(epoch_seconds: Sequence[float]) -> float | None:
    """How many times longer late epochs take, counting only what most of them show."""
    third = len(epoch_seconds) // 3
    if third < 2:
        return None
    early, late = epoch_seconds[:third], epoch_seconds[-third:]
    return float(np.quantile(late, 0.25) / np.quantile(early, 0.75))


def steady_rise(levels: Sequence[float]) -> float:
    """The usual rise from one level to the next, or 0. A few jumps, or a sawtooth, are none."""
    rises = np.diff(levels)
    if np.count_nonzero(rises <= 0) > 1:
        return 0.0
    return float(max(0, min(np.median(rises), 2 * rises.mean())))
