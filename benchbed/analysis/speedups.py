"""Each row's speed against its baseline."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import permutations
from typing import Any

from benchbed.analysis.labels import alike_but_for, group, identity, own_axes
from benchbed.analysis.row import SAMPLES, Row
from benchbed.spec import BenchbedError
from benchbed.spec.case import AXES
from benchbed.spec.errors import unknown
from benchbed.spec.levers import sets_threads
from benchbed.spec.text import half_width
from benchbed.stats.speedups import (
    TAIL,
    Interval,
    Variance,
    mean_speedup,
    noisier,
    paired_noise,
    pooled_noise,
    speed,
    speedup,
)
from benchbed.stats.standing import Standing, standing

_CLEARLY_NOISIER = 2  # times the variance of the run's cases, which chance seldom gives


def share_noise(rows: list[Row]) -> None:
    """Cases of one run, on one device with the same threads, tell each other about the noise."""
    timed = [row for row in rows if row.log_speeds]
    for alike in group(timed, ("run", "machine", "device", "threads")).values():
        noise = pooled_noise([row.log_speeds for row in alike])
        of_backends = _noise_of_backends(alike)
        for row in alike:
            row.noise = noise
            # The calm backends must not vouch for a noisy one, whose rounds may agree by luck.
            own = of_backends.get(row.backend, Variance())
            if own.value > _CLEARLY_NOISIER * noise.paired.value:
                # With more weight than the run's, it would narrow a stalled case's interval.
                degrees = min(own.degrees, noise.paired.degrees)
                row.noise = noise._replace(paired=Variance(own.value, degrees))
            if row.samples_per_s:
                interval = speed(list(row.log_speeds.values()), noise.alone)
                row.samples_per_s_low, row.samples_per_s_high = interval.low, interval.high


def _noise_of_backends(rows: list[Row]) -> dict[str | None, Variance]:
    """The noise of each backend's ratios to its calmest rival, on the same work.

    Ratios within a backend would miss whatever slows all its cases in a group at once.
    """
    pairs = defaultdict(list)
    for rivals in alike_but_for(rows, "backend"):
        for row, other in permutations(rivals, 2):
            pairs[row.backend, other.backend].append((row.log_speeds, other.log_speeds))
    calmest: dict[str | None, Variance] = {}
    for (backend, _), speeds in pairs.items():
        found = paired_noise(speeds)
        if found.degrees:
            calmest[backend] = min(found, calmest.get(backend, found))
    return calmest


def speed_half_width(row: Row) -> float | None:
    low, high = row.samples_per_s_low, row.samples_per_s_high
    return half_width(low, high) if low and high else None


def ratio(row: Row, other: Row, tail: float = TAIL) -> Interval | None:
    """One row's speed over another's, or None if the two cannot be compared."""
    if not (row.is_ranked and other.is_ranked) or row.unit != other.unit:
        return None
    if row.log_speeds and other.log_speeds:
        return speedup(row.log_speeds, other.log_speeds, noisier([row.noise, other.noise]), tail)

    # Rows from a user's frame have only their own intervals.
    assert row.samples_per_s and other.samples_per_s
    value = row.samples_per_s / other.samples_per_s
    if not (row.samples_per_s_high and other.samples_per_s_high):
        return Interval(value)
    own_margin = math.log(row.samples_per_s_high / row.samples_per_s)
    other_margin = math.log(other.samples_per_s_high / other.samples_per_s)
    spread = math.exp(math.hypot(own_margin, other_margin))
    return Interval(value, value / spread, value * spread)


def mean_ratio(pairs: list[tuple[Row, Row]]) -> Interval:
    """The geometric mean of several ratios of speeds. Each pair must have a `ratio`."""
    if len(pairs) == 1:
        only = ratio(*pairs[0])
        assert only
        return only
    if all(row.log_speeds and other.log_speeds for row, other in pairs):
        noise = noisier(row.noise for pair in pairs for row in pair)
        return mean_speedup([(row.log_speeds, other.log_speeds) for row, other in pairs], noise)
    # Imported timings have no rounds from which to take an interval.
    values = [found.value for pair in pairs if (found := ratio(*pair))]
    return Interval(statistics.geometric_mean(values))


def beats(row: Row, other: Row) -> bool:
    """Whether the interval of their ratio shows the first row to be the faster."""
    found = ratio(row, other)
    return bool(found and standing(found) == Standing.FASTER)


def ranked(rows: list[Row]) -> list[Row]:
    """The rows that can be ranked, fastest first. They must all have the same unit."""

    def log_speed(row: Row) -> float:
        if row.log_speeds:
            return statistics.fmean(row.log_speeds.values())
        return math.log(row.samples_per_s or 1)

    return sorted((row for row in rows if row.is_ranked), key=log_speed, reverse=True)


def add_speedups(rows: list[Row], baseline: Mapping[str, Any]) -> None:
    """Set each row against the one that differs from it in the baseline's values alone.

    Without a baseline, a row is set against the fastest backend that does the same work. Where no
    two backends do the same work, it is set against the fastest case of its subject on its device.
    """
    for row in rows:
        row.baseline = row.speedup = row.speedup_low = row.speedup_high = None
    if baseline:
        for row, base in baseline_pairs([row for row in rows if row.is_ranked], baseline):
            _set(row, base)
        return
    same_subject = ("run", "machine", "device", "name", "subject", "workload", "task")
    for alike in group(rows, same_subject).values():
        comparable = [row for row in alike if row.unit == SAMPLES]
        if len({row.unit for row in alike}) == 1:
            comparable = alike
        for rivals in _default_rivals(ranked(comparable)):
            _set_against_fastest(rivals)


def _default_rivals(rows: list[Row]) -> list[list[Row]]:
    """Backends that do the same work share a group, so the machine's drift cancels between them.

    A case that no other backend could run is left out, since a speed-up of 1 would read as a win.
    """
    same_work = [rivals for rivals in alike_but_for(rows, "backend") if len(rivals) > 1]
    return same_work or [rows]


def _set_against_fastest(rows: list[Row]) -> None:
    """The fastest of several equal cases is the luckiest, so the others would look slower too
    often. Bonferroni's correction allows for every case that could have come out on top."""
    if not rows:
        return
    fastest, contenders = rows[0], []
    for row in rows:
        found = ratio(row, fastest, TAIL / max(1, len(rows) - 1))
        if row is fastest or (found and (found.high or 1) >= 1):
            contenders.append(row)
    for row in rows:
        others = len(contenders) - (row in contenders)
        _set(row, fastest, TAIL / max(1, others))


def baseline_pairs(rows: list[Row], baseline: Mapping[str, Any]) -> Iterator[tuple[Row, Row]]:
    """Each row with its baseline, if it has one. A baseline is paired with itself."""
    if not baseline:
        return
    # These axes come and go with the baseline's, as density does with weights.
    optional = [name for name, axis in AXES.items() if axis.only_with.keys() & baseline.keys()]
    free = ["batch_size"]
    if "subject" in baseline:
        optional += own_axes(rows)
        free.append("backend")
    if "threads" not in baseline:
        free.append("threads")
    optional = [name for name in optional if name not in baseline]

    for rivals in alike_but_for(rows, *baseline, *optional, *free):
        bases = [row for row in rivals if is_baseline(row, baseline)]
        for row in rivals:
            fitting = [base for base in bases if _agree_where_given(row, base, optional)]
            # The threads may differ only where a lever or the code itself has chosen them.
            is_by_lever = "levers" in baseline and sets_threads(row.get("levers"))
            if "threads" in free and not is_by_lever:
                alike = [base for base in fitting if base.get("threads") == row.get("threads")]
                fitting = alike or [b for b in fitting if b.has_own_threads and row.has_own_threads]
            if base := _closest(row, fitting, baseline):
                yield row, base


def _agree_where_given(row: Row, base: Row, axes: list[str]) -> bool:
    pairs = ((row.get(name), base.get(name)) for name in axes)
    return all(a == b or None in (a, b) for a, b in pairs)


def _closest(row: Row, bases: list[Row], baseline: Mapping[str, Any]) -> Row | None:
    """The one with the row's batch size, unless the code chose that, and best with its backend."""
    if "batch_size" not in baseline:
        alike = [base for base in bases if base.batch_size == row.batch_size]
        bases = alike or [b for b in bases if b.has_own_batch_size or row.has_own_batch_size]
    return min(bases, key=lambda base: base.backend != row.backend, default=None)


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


def _set(row: Row, base: Row | None, tail: float = TAIL) -> None:
    found = base and ratio(row, base, tail)
    if found:
        row.baseline = base
        row.speedup, row.speedup_low, row.speedup_high = (1, 1, 1) if row is base else found
