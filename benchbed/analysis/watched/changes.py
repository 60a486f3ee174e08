"""What changed during a watched training, and from which step."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from benchbed.observer.timeline.background import LONG_INTERVAL_S
from benchbed.spec.timeline import CHECKPOINTS, COMPILING, DATA, EVALUATION, Rank, Stretch
from benchbed.stats.onsets import find_onset, weighted_quantile, without_spikes
from benchbed.stats.trends import growth_per_step
from benchbed.store.timeline_records import timed_stretches

_FEWEST_STRETCHES = 8
_FEWEST_STEPS = 10  # on each side of a change
_LEAST_LASTING_S = 1.5
_END_SHARE = 0.1  # of the steps, which stand for each end of a gradual change
# Other work on the machine slows every line alike, and often passes.
_LEAST_RATIO_OF_LINE, _LEAST_RISE_IN_SHARE = 1.3, 0.15
_LEAST_SHARE_OF_RISE, _LEAST_SHARE_OF_UNSIZED_RISE = 0.5, 0.8
_LEAST_RATIO_OF_ALL, _LEAST_LASTING_OF_ALL_S = 1.5, 30.0
_LEAST_GROWTH_BYTES, _LEAST_BYTES_A_STEP = 32 * 2**20, 1024
_FEWEST_RECOMPILES, _LEAST_COMPILING_SHARE = 5, 0.02


class Slowdown(NamedTuple):
    step: int
    is_gradual: bool
    before_s: float  # a step
    after_s: float
    line: str | None  # None if every line has slowed alike
    is_data: bool  # the wait for data has grown
    added_s: float  # by that wait, or else by the line


class Leak(NamedTuple):
    step: int
    bytes_per_step: float
    is_on_device: bool
    level_bytes: int
    room_bytes: int | None

    @property
    def steps_until_full(self) -> int | None:
        if not self.room_bytes:
            return None
        return max(0, round((self.room_bytes - self.level_bytes) / self.bytes_per_step))


class Recompiling(NamedTuple):
    step: int
    share: float  # of the time since


def find_slowdown(rank: Rank) -> Slowdown | None:
    """One that lasts up to the latest step."""
    stretches = timed_stretches(rank.stretches)
    if len(stretches) < _FEWEST_STRETCHES:
        return None
    steps = np.array([one.steps for one in stretches])
    ends = np.array([one.last_step for one in stretches])
    times = without_spikes(np.array([_loop_seconds(one) for one in stretches]) / steps)
    onset = find_onset(ends, times, steps)
    is_early, is_late = ends <= onset.place, ends > onset.place
    if onset.is_gradual:
        is_early |= ends <= ends[0] + _END_SHARE * (ends[-1] - ends[0])
        is_late = ends > ends[-1] - _END_SHARE * (ends[-1] - onset.place)
    early = [one for one, wanted in zip(stretches, is_early, strict=True) if wanted]
    late = [one for one, wanted in zip(stretches, is_late, strict=True) if wanted]
    lasting = [one for one in stretches if one.last_step > onset.place]
    if min(_steps(early), _steps(lasting)) < _FEWEST_STEPS:
        return None

    # Only what most of the steps on both sides show counts, and only for the same work.
    slow_before = weighted_quantile(times[is_early], steps[is_early], 0.75)
    quick_after = min(weighted_quantile(times[is_late], steps[is_late], 0.25), times[-1])
    ratio = quick_after / max(slow_before, 1e-9) / max(1.0, _work(late) / _work(early))
    before_s = weighted_quantile(times[is_early], steps[is_early], 0.5)
    after_s = weighted_quantile(times[is_late], steps[is_late], 0.5)
    line, added_s = _grown_line(early, late, before_s, after_s)
    waits = [sum(one.parts.get(DATA, 0.0) for one in side) / _steps(side) for side in (early, late)]
    is_data = waits[1] / after_s - waits[0] / max(before_s, 1e-9) >= _LEAST_RISE_IN_SHARE
    # A step of unknown size, such as an episode, may have grown. Then several lines grow with it.
    is_same_work = not rank.training.uncounted
    least_share = _LEAST_SHARE_OF_RISE if is_same_work else _LEAST_SHARE_OF_UNSIZED_RISE
    if is_data:
        added_s = waits[1] - waits[0]
    has_cause = added_s >= least_share * (after_s - before_s) > 0
    lasting_s = sum(one.seconds for one in lasting)
    if has_cause:
        is_clear = ratio >= _LEAST_RATIO_OF_LINE and lasting_s >= _LEAST_LASTING_S
    else:
        is_clear = ratio >= _LEAST_RATIO_OF_ALL and lasting_s >= _LEAST_LASTING_OF_ALL_S
    if not (is_clear and (has_cause or is_same_work)):
        return None
    step = int(onset.place) + 1
    return Slowdown(step, onset.is_gradual, before_s, after_s, line, is_data, added_s)


def _loop_seconds(stretch: Stretch) -> float:
    apart = (stretch.parts.get(part, 0.0) for part in (COMPILING, EVALUATION, CHECKPOINTS))
    return stretch.seconds - sum(apart)


def _steps(stretches: list[Stretch]) -> int:
    return sum(one.steps for one in stretches)


def _work(stretches: list[Stretch]) -> float:
    """Of one step."""
    return sum(one.tokens or one.samples or one.steps for one in stretches) / _steps(stretches)


def _grown_line(
    early: list[Stretch], late: list[Stretch], before_s: float, after_s: float
) -> tuple[str | None, float]:
    before, after = _line_shares(early), _line_shares(late)
    line = max(after, key=lambda one: after[one] - before.get(one, 0.0), default=None)
    if not line:
        return None, 0.0
    variance = 0.0  # of the rise, since each share rests on some samples of the stack
    for share, stretches in ((before.get(line, 0.0), early), (after[line], late)):
        samples = max(1.0, sum(one.seconds for one in stretches) / LONG_INTERVAL_S)
        variance += share * max(0.0, 1 - share) / samples
    if after[line] - before.get(line, 0.0) < max(_LEAST_RISE_IN_SHARE, 3 * variance**0.5):
        return None, 0.0
    return line, after[line] * after_s - before.get(line, 0.0) * before_s


def _line_shares(stretches: list[Stretch]) -> dict[str, float]:
    seconds: Counter[str] = Counter()
    for one in stretches:
        seconds.update(one.lines)
    total = max(sum(seconds.values()), sum(map(_loop_seconds, stretches)), 1e-9)
    return {line: spent / total for line, spent in seconds.items()}


def find_leak(rank: Rank) -> Leak | None:
    """Growth that goes on up to the latest step. A cache that fills, and then rests, is none."""
    stretches = timed_stretches(rank.stretches)
    host_bytes = rank.launch.machine.memory_bytes if rank.launch.machine else None
    pools = ("device_bytes", rank.training.device_size_bytes), ("held_bytes", host_bytes)
    for field, room_bytes in pools:
        known = [one for one in stretches if getattr(one, field) is not None]
        if len(known) < _FEWEST_STRETCHES:
            continue
        ends = np.array([one.last_step for one in known])
        levels = np.array([getattr(one, field) for one in known], dtype=float)
        onset = find_onset(ends, levels, np.ones(len(known)), may_jump=False)
        since = [one for one in known if one.last_step >= onset.place]
        if len(since) < _FEWEST_STRETCHES or _steps(since) < 2 * _FEWEST_STEPS:
            continue
        rate, recent_rate = (_growth(part, field) for part in (since, since[len(since) // 2 :]))
        is_large = rate >= _LEAST_BYTES_A_STEP and rate * _steps(since) >= _LEAST_GROWTH_BYTES
        # Memory that rises and falls with each epoch has been this high before.
        earlier_high = np.quantile(levels[ends <= onset.place], 0.9)
        is_new = levels[-1] - earlier_high >= rate * _steps(since) / 2
        if is_large and is_new and recent_rate >= rate / 2:
            level = getattr(known[-1], field)
            return Leak(int(onset.place) + 1, rate, field == "device_bytes", level, room_bytes)
    return None


def _growth(stretches: list[Stretch], field: str) -> float:
    levels = [getattr(one, field) for one in stretches]
    return growth_per_step([one.steps for one in stretches], levels) or 0.0


def find_recompiling(rank: Rank) -> Recompiling | None:
    """A few compilations, as for an evaluation and a short last batch, are a cost of setting up."""
    stretches = timed_stretches(rank.stretches)
    compiling = [one for one in stretches if one.parts.get(COMPILING)]
    if len(compiling) < _FEWEST_RECOMPILES or not rank.training.recompiles:
        return None
    # It begins after the last gap that is far longer than the usual one.
    gaps = np.diff([one.first_step for one in compiling])
    long_gaps = np.flatnonzero(gaps[: 1 - _FEWEST_RECOMPILES] > 10 * np.median(gaps))
    first = compiling[long_gaps[-1] + 1 if len(long_gaps) else 0]
    since = [one for one in stretches if one.first_step >= first.first_step]
    share = sum(one.parts.get(COMPILING, 0.0) for one in since) / sum(one.seconds for one in since)
    return Recompiling(first.first_step, share) if share >= _LEAST_COMPILING_SHARE else None
