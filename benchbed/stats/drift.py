"""Tells whether a case's speed changes over the steps that were timed."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

_FEWEST_BLOCKS, _SHORTEST_S = 8, 0.4
# The change that every round must show. A shared machine drifts too, but not alike in each round.
_LEAST_CHANGE_BY_ROUNDS = {1: 1.5, 2: 1.25}
_LEAST_CHANGE = 1.15


def drift_of_rounds(ratios: Sequence[float]) -> float | None:
    """The smallest of the rounds' ratios, if all show a clear change in the same direction."""
    least = _LEAST_CHANGE_BY_ROUNDS.get(len(ratios), _LEAST_CHANGE)
    if min(ratios) >= least:
        return min(ratios)
    if max(ratios) <= 1 / least:
        return max(ratios)
    return None


def late_over_early(
    steps: Sequence[int], work: Sequence[int], seconds: Sequence[float], pass_steps: int | None
) -> float:
    """How many times as long the same work takes at the end of a round as at its start.

    The sequences describe the round's blocks. The result is 1 if the round is too short to tell,
    or if the difference could be a pause that happens to fall into one end.
    """
    total_steps = sum(steps)
    if len(steps) < _FEWEST_BLOCKS or sum(seconds) < _SHORTEST_S:
        return 1.0
    # Whole passes are compared where there are several, since each holds the same batches.
    if pass_steps and total_steps > pass_steps:
        total_steps -= total_steps % pass_steps
    width = total_steps / 4
    if pass_steps and total_steps >= 2 * pass_steps:
        width = max(1, total_steps // pass_steps // 4) * pass_steps
    edges = np.cumsum([0, *steps])
    windows = [(start, start + width) for start in np.linspace(0, total_steps - width, 4)]
    costs = [_within(edges, seconds, w) / _within(edges, work, w) for w in windows]
    ratio = costs[-1] / costs[0]

    change = costs[-1] - costs[0]
    are_separate = 4 * width <= total_steps
    if change and are_separate and all((b - a) / change >= 0.1 for a, b in pairwise(costs)):
        return ratio  # each quarter goes further in the same direction

    # Otherwise most blocks of one end must be slower than most of the other. With periodic work,
    # both ends have blocks with a pause and blocks without one.
    block_costs = np.divide(seconds, work)
    early, late = (block_costs[_overlapping(edges, window)] for window in (windows[0], windows[-1]))
    if ratio > 1:
        return min(ratio, max(1.0, float(np.quantile(late, 0.25) / np.quantile(early, 0.75))))
    return max(ratio, min(1.0, float(np.quantile(late, 0.75) / np.quantile(early, 0.25))))


def _within(edges: NDArray, amounts: Sequence[float], window: tuple[float, float]) -> float:
    """The part of the blocks' amounts that falls between two steps."""
    start, end = np.interp(window, edges, np.cumsum([0, *amounts]))
    return float(end - start)


def _overlapping(edges: NDArray, window: tuple[float, float]) -> NDArray:
    """Which blocks have steps in the window."""
    return (edges[1:] > window[0]) & (edges[:-1] < window[1])
