"""Where one way of training overtakes another."""

import math
from collections.abc import Sequence
from itertools import pairwise


def crossover(points: Sequence[tuple[float, float]]) -> float | None:
    """The x at which a ratio first passes 1, interpolated on log scales. None if it never does.

    `points` are (x, ratio) pairs, in rising x.
    """
    for (left, left_ratio), (right, right_ratio) in pairwise(points):
        if (left_ratio < 1) != (right_ratio < 1):
            share = math.log(left_ratio) / math.log(left_ratio / right_ratio)
            return left * (right / left) ** share
    return None
