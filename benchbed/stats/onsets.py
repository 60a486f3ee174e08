"""Where a level series begins to rise, at once or by degrees."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOST_CANDIDATES = 400


class Onset(NamedTuple):
    place: float  # on the scale of the points' places
    is_gradual: bool


def find_onset(places: NDArray, values: NDArray, weights: NDArray, may_jump: bool = True) -> Onset:
    """The best fit of a level followed by a higher level, or by a slope. It needs three points."""
    candidates = places[:-1]
    if len(candidates) > _MOST_CANDIDATES:
        candidates = candidates[np.linspace(0, len(candidates) - 1, _MOST_CANDIDATES).astype(int)]
    ramps = np.maximum(0, places[None, :] - candidates[:, None]).astype(float)
    best_gain, best = -np.inf, Onset(float(places[0]), True)
    for is_gradual in (True, False) if may_jump else (True,):
        shapes = ramps if is_gradual else (ramps > 0).astype(float)
        centred = shapes - (shapes * weights).sum(axis=1, keepdims=True) / weights.sum()
        spread = np.sqrt((centred**2 * weights).sum(axis=1))
        gains = (centred * weights * values).sum(
            axis=1
        ) / spread  # the correlation, but for a scale
        if gains.max() > best_gain:
            best_gain, best = gains.max(), Onset(float(candidates[gains.argmax()]), is_gradual)
    return best


def without_spikes(values: NDArray) -> NDArray:
    """The median of each value and its four neighbours, which keeps a jump where it is."""
    padded = np.pad(values, 2, mode="reflect")
    return np.median(np.lib.stride_tricks.sliding_window_view(padded, 5), axis=1)


def weighted_quantile(values: NDArray, weights: NDArray, share: float) -> float:
    order = np.argsort(values)
    reached = np.cumsum(weights[order])
    return float(values[order][np.searchsorted(reached, share * reached[-1])])
