"""Finds the points at which a series of timings changes its level.

The work is done on the logarithms of the timings, so that noise and steps are both relative.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchbed.spec import BenchbedError
from benchbed.stats.intervals import t_quantile

_SHORTEST_LEVEL = 3  # runs
FEWEST_RUNS = 2 * _SHORTEST_LEVEL
LATEST_RUNS = 5  # A step counts as new while it is among this many last runs.
_WINDOW = 15  # This many runs on each side of a step give its size.
_NOISE_WINDOW = 60  # This many runs before a new step give the spread that it must exceed.

_ASSUMED_NOISE = 0.1  # This stands in for the noise where there are too few runs to measure it.
_LEAST_NOISE = 1e-6

# The correlations between neighbouring runs that noise may have. A correlation near 1 is left
# out, because it would explain any step as noise.
_CORRELATIONS = np.linspace(0, 0.8, 17)
_LARGEST_JUMP = 2  # One jump counts as evidence for this many deviations at most.

# These two set the rate of false steps, which benchmarks/calibrate_statistics.py measures.
_EVIDENCE_FACTOR = 3.5  # A lasting step needs this much evidence, times the log of the length.
_NEW_STEP_DEVIATIONS = 5


class LevelChange(NamedTuple):
    """A step from one level to another."""

    index: int  # type: ignore[assignment]
    before: float  # the median seconds of the runs from `start` up to `index`
    after: float  # the median seconds of the runs from `index` up to `end`
    start: int
    end: int

    @property
    def change(self) -> float:
        return self.after / self.before - 1


def find_steps(seconds: Sequence[float], threshold: float) -> list[LevelChange]:
    """Returns the lasting steps of at least `threshold`, in order."""
    try:
        import ruptures
    except ImportError:
        raise BenchbedError("history needs ruptures; add with: pip install ruptures") from None
    if len(seconds) < FEWEST_RUNS:
        return []
    values = np.log(seconds)
    noise = _noise(values)
    values = _without_spikes(values, noise)
    signal = (values - values[0]) / noise
    search = ruptures.KernelCPD("linear", min_size=_SHORTEST_LEVEL).fit(signal)
    edges = [0, *map(int, search.predict(pen=4 * math.log(len(values))))]

    # A longer series offers more places for a false step, so it needs more evidence.
    least_evidence = _EVIDENCE_FACTOR * math.log(len(values))

    # The search assumes independent noise, so it also cuts up slow drifts and wandering noise.
    # Removing an edge lengthens the levels beside it, so the rest are then judged again.
    while True:
        steps, doubtful = [], []
        for start, edge, end in zip(edges, edges[1:], edges[2:], strict=False):
            step = _measure_step(values, start, edge, end)
            steps.append(step)
            is_small = abs(step.change) < threshold
            if is_small or not _is_real(signal[start:end], edge - start, least_evidence):
                doubtful.append(step)
        if not doubtful:
            return steps
        smallest = min(doubtful, key=lambda step: abs(step.change))
        edges.remove(smallest.index)


def find_new_step(
    seconds: Sequence[float], level_start: int, threshold: float
) -> LevelChange | None:
    """Returns a possible step in the latest runs, which is too new for `find_steps` to confirm.

    `level_start` is the index of the last lasting step, or 0 if there is none.
    """
    values, count = np.log(seconds), len(seconds)
    first = max(level_start + 1, count - LATEST_RUNS)
    for at in range(first, count):
        start = max(level_start, at - _WINDOW)
        level = np.median(values[start:at])
        changes = values[at:] - level
        least = max(math.log1p(threshold), _reach_of_noise(values[:at], level_start))
        if (changes > least).all() or (changes < -least).all():
            new_level = np.median(values[at:])
            return LevelChange(at, math.exp(level), math.exp(new_level), start, count)
    return None


def machine_offsets(values: Sequence[float], machines: Sequence[object]) -> list[float]:
    """Returns, for each run, how much its machine adds to the log of the time.

    The first machine adds nothing. Each other machine's runs are compared with their nearest
    neighbours, because a step rarely falls between two neighbouring runs.
    """
    offsets = {machines[0]: 0.0}
    for machine in machines:
        if machine in offsets:
            continue
        known_runs = [at for at, other in enumerate(machines) if other in offsets]
        own_runs = [at for at, other in enumerate(machines) if other == machine]
        differences = []
        for at in own_runs:
            nearest = min(known_runs, key=lambda other: abs(other - at))
            on_first_machine = values[nearest] - offsets[machines[nearest]]
            differences.append(values[at] - on_first_machine)
        offsets[machine] = float(np.median(differences))
    return [offsets[machine] for machine in machines]


def _noise(values: NDArray) -> float:
    """Estimates the standard deviation from the differences between neighbouring runs.

    A step or a spike barely moves this estimate. It is too low if neighbours are correlated.
    """
    if len(values) < 2:
        return _ASSUMED_NOISE
    typical_difference = float(np.median(np.abs(np.diff(values))))
    return max(typical_difference / 0.954, _LEAST_NOISE)  # 0.954 is its value for N(0, 1)


def _reach_of_noise(earlier: NDArray, level_start: int) -> float:
    """Returns how far from the current level noise alone may take the next run."""
    noise = _noise(earlier)
    if len(earlier) < FEWEST_RUNS:
        return 4 * max(noise, _ASSUMED_NOISE / 2)
    # The spread around the level includes the slow wandering that neighbours' differences miss.
    level = earlier[level_start:][-_NOISE_WINDOW:]
    spread = float(np.std(_without_spikes(level, 2 * noise)))
    # A spread that comes from few runs may be too low by chance.
    allowance = t_quantile(len(earlier) // 2, 0.005) / t_quantile(10**6, 0.005)
    return _NEW_STEP_DEVIATIONS * allowance * max(noise, spread)


def _without_spikes(values: NDArray, noise: float) -> NDArray:
    """Replaces each value that is far from the median of its five neighbours by that median."""
    padded = np.pad(values, 2, mode="reflect")
    local = np.median(np.lib.stride_tricks.sliding_window_view(padded, 5), axis=1)
    return np.where(np.abs(values - local) > 4 * noise, local, values)


def _measure_step(values: NDArray, start: int, edge: int, end: int) -> LevelChange:
    start, end = max(start, edge - _WINDOW), min(end, edge + _WINDOW)
    before = math.exp(np.median(values[start:edge]))
    after = math.exp(np.median(values[edge:end]))
    return LevelChange(edge, before, after, start, end)


def _is_real(signal: NDArray, at: int, least_evidence: float) -> bool:
    """Whether the two levels that meet at this index have no better explanation than a step."""
    if _evidence_of_step(signal, at) < least_evidence:
        return False
    return not _is_drift(signal, at) and not _is_padded(signal[:at], signal[at:])


def _evidence_of_step(signal: NDArray, at: int) -> float:
    """Returns the likelihood-ratio statistic of two levels against one, under AR(1) noise.

    Each model gets the correlation that suits it best. Noise that wanders away and back is then
    explained well by one level, and gives little evidence.
    """
    runs = np.arange(len(signal))
    columns = np.column_stack([np.ones(len(runs)), runs >= at, signal - signal.mean()])

    # Taking from each run the part that the run before predicts leaves independent noise.
    # The axes are the correlation, the run and the column.
    correlations = _CORRELATIONS[:, None, None]
    first_run = np.sqrt(1 - correlations**2) * columns[:1]
    later_runs = columns[1:] - correlations * columns[:-1]
    whitened = np.concatenate([first_run, later_runs], axis=1)

    # A disturbance that fades also begins with a large jump. The jump's weight is limited, so
    # that the evidence has to come from the runs that stay at the new level.
    jump = abs(signal[at] - signal[at - 1])
    if jump > _LARGEST_JUMP:
        whitened[:, at] *= _LARGEST_JUMP / jump

    # The last column of R has the signal's parts along the level, along the step, and left over.
    triangles = np.asarray(np.linalg.qr(whitened, mode="r"))
    parts = triangles[:, :, 2] ** 2
    left_by_two_levels = parts[:, 2] + _LEAST_NOISE
    left_by_one_level = left_by_two_levels + parts[:, 1]

    def deviance(squares: NDArray) -> float:
        return float(np.min((len(runs) - 2) * np.log(squares) - np.log(1 - _CORRELATIONS**2)))

    return deviance(left_by_one_level) - deviance(left_by_two_levels)


def _is_drift(signal: NDArray, at: int) -> bool:
    """Whether a straight line fits about as well as a line that jumps at this index."""
    runs = np.arange(len(signal))
    terms = np.column_stack([np.ones(len(runs)), runs, runs >= at])
    left_by_straight_line = np.linalg.lstsq(terms[:, :2], signal)[1].sum()
    left_by_jumping_line = np.linalg.lstsq(terms, signal)[1].sum()
    return bool(left_by_straight_line - left_by_jumping_line < 3 * math.log(len(signal)))


def _is_padded(before: NDArray, after: NDArray) -> bool:
    """Whether a level has the shortest length only because it took a run of the other level."""
    for level, other in ((before, after), (after, before)):
        if len(level) != _SHORTEST_LEVEL:
            continue
        closer_to_other = np.abs(level - np.median(other)) < np.abs(level - np.median(level))
        if closer_to_other.any():
            return True
    return False
