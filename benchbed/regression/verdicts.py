"""Verdicts on a change, from paired processes or from unpaired ones."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from benchbed.spec.errors import unknown
from benchbed.spec.metrics import METRICS, Gate
from benchbed.spec.record import Round
from benchbed.spec.text import parse_share
from benchbed.stats.changes import (
    FIRST_LOOK,
    Estimate,
    common_change,
    group_margin,
    lone_change,
    outlying_group,
    paired_change,
    unpaired_change,
)

FALSE_ALARMS = 0.01  # over all cases, metrics and looks together
DRIFT = 0.02  # Two stored runs may differ by this much without their own rounds showing it.
_DEPARTURE = 3  # standard deviations
OUTLIER_NOTE = "this may be an outlier: measure it again, or use `benchbed gate`"
GATED = {metric.gate.name: metric for metric in METRICS.values() if metric.gate}
GATES = {metric.gate.name: metric.gate for metric in METRICS.values() if metric.gate}

Readings = dict[str, float]  # One process's figures, under the gate's name for each metric.


class Verdict(StrEnum):
    SLOWER = "slower"
    FASTER = "faster"
    WORSE = "worse"
    BETTER = "better"
    SAME = "same"
    NOT_WORSE = "not worse"
    INCONCLUSIVE = "inconclusive"
    BROKEN = "broken"
    NOT_COMPARED = "not compared"
    NOT_MEASURED = "not measured"
    NOT_RUN = "not run"
    NEW = "new"
    MISSING = "missing"


REGRESSIONS = {Verdict.SLOWER, Verdict.WORSE, Verdict.BROKEN, Verdict.MISSING}


class Judgement(NamedTuple):
    case: str
    metric: str
    verdict: Verdict
    change: float | None = None  # the head against the base; a fraction for time and memory
    low: float | None = None
    high: float | None = None
    processes: int | None = None  # on each side
    note: str | None = None

    def to_columns(self) -> dict[str, Any]:
        return self._asdict() | {"verdict": str(self.verdict)}


def readings_of(one: Round) -> Readings:
    readings = {}
    for name, gate in GATES.items():
        read = gate.of_round or GATED[name].of_round
        if read and (value := read(one)) is not None:
            readings[name] = value
    return readings


class Rule:
    """Judges `metrics` in a number of cases, with false alarms held to 1% over all of them."""

    def __init__(self, threshold: float | str, cases: int, metrics: Iterable[str] = GATES) -> None:
        self.threshold = parse_threshold(threshold)
        self._cases, self.metrics = cases, list(metrics)
        for name in set(self.metrics) - set(GATES):
            raise unknown("metric", name, GATES)

    def paired(
        self,
        case: str,
        pairs: Sequence[tuple[Readings, Readings]],
        required: Mapping[str, str] = {},
    ) -> list[Judgement]:
        """Judges the pairs measured so far. It is safe to ask again after each new pair.

        A metric without readings is left out, unless it is in `required`. It is then reported
        as `not measured`, with the reason that `required` gives for it.
        """
        judgements = []
        step_s = statistics.fmean(base["time"] for base, _ in pairs)
        for name in self.metrics:
            changes = _changes(name, pairs)
            count = len(changes)
            if count >= FIRST_LOOK:
                estimate = paired_change(changes, self._alpha(name))
                level = statistics.fmean(base[name] for base, _ in pairs if name in base)
                judgements.append(self._judge(case, name, step_s, estimate, count, level))
            elif count:
                judgements.append(Judgement(case, name, Verdict.INCONCLUSIVE, processes=count))
            elif name in required:
                note = required[name]
                judgements.append(Judgement(case, name, Verdict.NOT_MEASURED, note=note))
        return judgements

    def departs(
        self,
        name: str,
        pairs: Sequence[tuple[Readings, Readings]],
        other: tuple[Readings, Readings],
    ) -> bool:
        """Whether one other pair is further from these than the floor, and than their noise."""
        changes, lone = _changes(name, pairs), _changes(name, [other])
        if len(changes) < 2 or not lone:
            return False
        floor = math.log1p(GATES[name].floor(self.threshold, 0))
        noise = _DEPARTURE * statistics.stdev(changes)
        return abs(lone[0] - statistics.fmean(changes)) > max(floor, noise)

    def unpaired(self, case: str, base: list[Readings], head: list[Readings]) -> list[Judgement]:
        """Judges two sides whose processes were measured at different times."""
        judgements = []
        step_s = statistics.fmean(readings["time"] for readings in base)
        for name in self.metrics:
            old = [_scaled(name, readings) for readings in base if name in readings]
            new = [_scaled(name, readings) for readings in head if name in readings]
            if not old or not new:
                continue
            gate, alpha = GATES[name], self._alpha(name)
            if gate.is_timing and len(old) == len(new) == 1:
                estimate = lone_change(new[0] - old[0], alpha, gate.lone_noise, DRIFT)
                judgements.append(self._judge_lone(case, name, estimate))
            else:
                drift = DRIFT if gate.is_timing else 0
                estimate = unpaired_change(old, new, alpha, gate.lone_noise, drift)
                count = min(len(old), len(new))
                judgements.append(self._judge(case, name, step_s, estimate, count))
        return judgements

    def suite(
        self, name: str, cases: Sequence[str], pairs: Sequence[tuple[Readings, Readings]]
    ) -> list[Judgement]:
        """Judges the timing `name` in two or more cases that have one process a side.

        One outlier among them is common, so it takes at least two to get `slower` or `faster`.
        """
        changes, noise = _changes(name, pairs), GATES[name].lone_noise
        alpha = self._alpha(name) * len(changes)
        judgements = {}
        for sign in (1, -1):
            rises = [sign * change for change in changes]
            size = outlying_group(rises, alpha, noise, DRIFT)
            # If no group stands out, the interval shows what a group of two would have needed.
            margin = group_margin(rises, size or 2, alpha, noise, DRIFT)
            for at, change in enumerate(changes):
                if math.copysign(1, change) != sign:
                    continue
                one = self._judge_lone(cases[at], name, Estimate(change, margin, margin))
                stands_out = size and one.verdict != Verdict.INCONCLUSIVE
                if not stands_out and self._would_count_alone(name, change):
                    one = one._replace(verdict=Verdict.INCONCLUSIVE, note=OUTLIER_NOTE)
                judgements[at] = one
        return [judgements[at] for at in range(len(changes))]

    def whole_set(self, name: str, pairs: Sequence[tuple[Readings, Readings]]) -> Judgement:
        """Judges the time of many benchmarks with one process a side, taken as one case."""
        alpha, noise = FALSE_ALARMS / self._cases, GATES["time"].lone_noise
        estimate = common_change(_changes("time", pairs), alpha, noise, DRIFT)
        return self._judge_lone(name, "time", estimate)

    def _alpha(self, name: str) -> float:
        """Returns the share of the false alarms that this metric gets in one case."""
        shares = sum(gate.alpha_share for gate in GATES.values())
        return FALSE_ALARMS * GATES[name].alpha_share / shares / self._cases

    def _would_count_alone(self, name: str, change: float) -> bool:
        """Whether this change would be `slower` or `faster` if it were the only case."""
        alpha = self._alpha(name) * self._cases
        estimate = lone_change(change, alpha, GATES[name].lone_noise, DRIFT)
        return self._judge_lone("", name, estimate).verdict != Verdict.INCONCLUSIVE

    def _judge_lone(self, case: str, name: str, estimate: Estimate) -> Judgement:
        """Judges a timing whose noise is assumed, not measured. That can never show `same`."""
        return self._judge(case, name, 0, estimate._replace(same_margin=math.inf), 1)

    def _judge(
        self,
        case: str,
        name: str,
        step_s: float,
        estimate: Estimate,
        processes: int,
        base_level: float = 0,
    ) -> Judgement:
        gate = GATES[name]
        floor = max(gate.floor(self.threshold, step_s), gate.least_share * base_level)
        change = _unscaled(name, estimate.centre)
        low, high = _interval(name, estimate.centre, estimate.same_margin)
        if gate.more_is_better:
            is_harmful, largest_harm = change < 0, -low
        else:
            is_harmful, largest_harm = change > 0, high

        # Each verdict is shown with the interval that it rests on.
        if abs(change) > floor and abs(estimate.centre) > estimate.change_margin:
            verdict, margin = _direction(gate, is_harmful), estimate.change_margin
        elif -floor <= low and high <= floor:
            verdict, margin = Verdict.SAME, estimate.same_margin
        elif not gate.is_timing and largest_harm <= floor:
            verdict, margin = Verdict.NOT_WORSE, estimate.same_margin
        else:
            verdict, margin = Verdict.INCONCLUSIVE, estimate.change_margin
        interval = _interval(name, estimate.centre, margin)
        return Judgement(case, name, verdict, change, *interval, processes)


def _direction(gate: Gate, is_harmful: bool) -> Verdict:
    if gate.is_timing:
        return Verdict.SLOWER if is_harmful else Verdict.FASTER
    return Verdict.WORSE if is_harmful else Verdict.BETTER


def _changes(name: str, pairs: Sequence[tuple[Readings, Readings]]) -> list[float]:
    """Returns the head minus the base, for each pair in which both sides have this metric."""
    changes = []
    for base, head in pairs:
        if name in base and name in head:
            changes.append(_scaled(name, head) - _scaled(name, base))
    return changes


def _scaled(name: str, readings: Readings) -> float:
    """Returns the reading on the scale of the statistics: a relative metric as its logarithm."""
    if GATES[name].relative:
        return math.log(readings[name])
    return readings[name]


def _unscaled(name: str, difference: float) -> float:
    if GATES[name].relative:
        return math.expm1(min(difference, 50))  # The limit keeps a huge margin from overflowing.
    return difference


def _interval(name: str, centre: float, margin: float) -> tuple[float, float]:
    return _unscaled(name, centre - margin), _unscaled(name, centre + margin)


def is_settled(judgements: list[Judgement]) -> bool:
    """Whether measuring can stop: there is a regression, or nothing is inconclusive."""
    verdicts = {judgement.verdict for judgement in judgements}
    return bool(verdicts & REGRESSIONS) or Verdict.INCONCLUSIVE not in verdicts


def parse_threshold(given: float | str) -> float:
    return parse_share("threshold", given)
