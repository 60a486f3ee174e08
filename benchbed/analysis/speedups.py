"""Each row's speed against its baseline."""

import math
from collections.abc import Mapping
from typing import Any

from benchbed.analysis.labels import alike_but_for, group, identity
from benchbed.analysis.row import Row
from benchbed.spec import BenchbedError
from benchbed.spec.case import AXES
from benchbed.spec.errors import unknown
from benchbed.stats.speedups import (
    Interval,
    paired_speedup,
    pooled_noise,
    speed,
    unpaired_speedup,
    with_own_pauses,
)

_PAUSES_THAT_MATTER = 0.02  # of the time


def share_noise(rows: list[Row]) -> None:
    """Cases of one run, on one device with the same threads, tell each other about the noise."""
    timed = (row for row in rows if row.whole_series)
    for alike in group(timed, ("run", "machine", "device", "threads")).values():
        whole = [row.whole_series for row in alike]
        known = [_known_pauses(row) >= _PAUSES_THAT_MATTER for row in alike]
        adjusted = with_own_pauses([row.quiet_series for row in alike], whole, known)
        noise = pooled_noise(adjusted, whole)
        for row, series in zip(alike, adjusted, strict=True):
            row.series, row.noise = series, noise
            if row.was_grouped:  # earlier runs keep the intervals that they were given
                _, row.samples_per_s_low, row.samples_per_s_high = speed(
                    list(row.whole_series.values()), noise.alone
                )


def _known_pauses(row: Row) -> float:
    return (row.gc_share or 0) + (row.input_wait_share or 0) + (row.recompile_share or 0)


def speed_half_width(row: Row) -> float | None:
    low, value, high = row.samples_per_s_low, row.samples_per_s, row.samples_per_s_high
    return (high - low) / 2 / value if low and value and high else None


def ratio(row: Row, other: Row) -> Interval | None:
    """One row's speed over another's. Rows from a user's frame have only their own intervals."""
    if row.series and other.series:
        noise = max(row.noise, other.noise)
        paired = paired_speedup(row.series, other.series, noise)
        return paired or unpaired_speedup(row.whole_series, other.whole_series, noise)
    if not (row.samples_per_s and other.samples_per_s):
        return None
    value = row.samples_per_s / other.samples_per_s
    if not (row.samples_per_s_high and other.samples_per_s_high):
        return Interval(value)
    own, others = (
        row.samples_per_s_high / row.samples_per_s,
        other.samples_per_s_high / other.samples_per_s,
    )
    spread = math.exp(math.hypot(math.log(own), math.log(others)))
    return Interval(value, value / spread, value * spread)


def beats(row: Row, other: Row) -> bool:
    """Whether the interval of their ratio shows one to be the faster, and their throughputs keep
    half of that lead. Those count every pause, so no case wins by what the ratio took for noise."""
    found = ratio(row, other)
    if not (found and found.low and row.samples_per_s and other.samples_per_s):
        return False
    return found.low > 1 and row.samples_per_s / other.samples_per_s > math.sqrt(found.value)


def ranked(rows: list[Row]) -> list[Row]:
    """The rows that have a speed, fastest first."""
    timed = [row for row in rows if row.samples_per_s]
    anchor = max(timed, key=lambda row: len(row.series), default=None)
    values = {row: found.value for row in timed if anchor and (found := ratio(row, anchor))}
    return sorted(timed, key=lambda row: -values[row])


def add_speedups(rows: list[Row], baseline: Mapping[str, Any]) -> None:
    """Against the row that differs in the baseline's values alone, or the fastest on its device.
    Rows of other subjects, workloads or tasks do other work, so they are no baseline."""
    if baseline:
        for rivals in alike_but_for(rows, *baseline, *_decided_by(baseline)):
            bases = [row for row in rivals if row.samples_per_s and is_baseline(row, baseline)]
            for row in rivals:
                _set(row, next((base for base in bases if _compatible(row, base, baseline)), None))
        return
    same_work = ("run", "machine", "device", "name", "subject", "workload", "task")
    for rivals in group((row for row in rows if row.samples_per_s), same_work).values():
        fastest = ranked(rivals)[0]
        for row in rivals:
            _set(row, fastest)


def _decided_by(baseline: Mapping[str, Any]) -> list[str]:
    """Axes that come and go with a baseline's, as density does with weights."""
    return [name for name, axis in AXES.items() if axis.only_with.keys() & baseline.keys()]


def _compatible(row: Row, base: Row, baseline: Mapping[str, Any]) -> bool:
    pairs = (
        (row.get(name), base.get(name)) for name in _decided_by(baseline) if name not in baseline
    )
    return all(a == b or None in (a, b) for a, b in pairs)


def is_baseline(row: Row, baseline: Mapping[str, Any]) -> bool:
    return all(same_value(row.get(axis), value) for axis, value in baseline.items())


def same_value(value: Any, given: Any) -> bool:
    """`given` may be as it was typed."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        try:
            return value == float(given)
        except (TypeError, ValueError):
            return False
    return str(value).lower() == str(given).lower()


def check_baseline(rows: list[Row], baseline: Mapping[str, Any]) -> None:
    """Raises BenchbedError if no row can be the baseline."""
    for axis, value in baseline.items():
        if axis not in (axes := identity(rows)):
            raise unknown("baseline axis", axis, axes)
        if not any(is_baseline(row, {axis: value}) for row in rows):
            values = ", ".join(dict.fromkeys(str(row.get(axis)) for row in rows))
            raise BenchbedError(f"no case has the baseline {axis}={value}. They have: {values}.")


def _set(row: Row, base: Row | None) -> None:
    found = base and ratio(row, base)
    row.baseline = base if found else None
    if found:
        row.speedup, row.speedup_low, row.speedup_high = (1, 1, 1) if row is base else found
