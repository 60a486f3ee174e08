"""Verdicts on a change, from paired processes or from unpaired ones."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchbed.analysis.statistics import mean_interval, t_quantile
from benchbed.spec import BenchbedError
from benchbed.spec.errors import unknown
from benchbed.spec.record import Round
from benchbed.spec.text import format_bytes, format_seconds

FALSE_ALARMS = 0.01  # over all cases, metrics and looks together
SAME_TAIL = 0.025  # `same` raises no alarm, so it rests on a plain 95% interval
FIRST_LOOK = 4  # pairs
DRIFT = 0.02  # between two stored runs, which their own rounds cannot show
REGRESSIONS = ("slower", "worse", "broken")

Figures = dict[str, float]  # of one process, by metric


@dataclass(frozen=True)
class Metric:
    share: float  # of the false alarms
    floor: Callable[[float, float], float]  # from the threshold and the base's seconds a step
    show: Callable[[float], str]
    lone_noise: float  # the spread assumed of a figure that only one process gave
    relative: bool = False
    sign: int = 1  # -1 where more is better


def _signed(show: Callable[[float], str]) -> Callable[[float], str]:
    return lambda value: ("-" if value < 0 else "+") + (show(abs(value)) if value else "0")


METRICS = {
    "time": Metric(0.8, lambda threshold, _: threshold, "{:+.1%}".format, 0.1, relative=True),
    "bytes": Metric(0.05, lambda *_: 256 * 1024, _signed(format_bytes), 0),
    "memory": Metric(0.05, lambda t, _: max(t, 0.05), "{:+.1%}".format, 0.01, relative=True),
    "gc": Metric(0.05, lambda threshold, step_s: threshold * step_s, _signed(format_seconds), 0),
    "accuracy": Metric(0.05, lambda *_: 0.01, lambda v: f"{100 * v:+.2f} points", 0.002, sign=-1),
}


class Judgement(NamedTuple):
    case: str
    metric: str
    verdict: str
    change: float | None = None  # head against base: relative for time and memory
    low: float | None = None
    high: float | None = None
    processes: int | None = None  # on each side
    note: str | None = None


def figures_of(one: Round) -> Figures:
    counted, on_device = one.usage.allocations, one.usage.device_memory
    figures = {
        "time": one.step_s,
        "bytes": counted and counted.bytes / counted.steps,
        "memory": on_device.peak if on_device else one.usage.peak_rss_bytes,
        "gc": one.churn and one.churn.gc_s / sum(one.block_steps),
        "accuracy": one.epochs[-1].accuracy if one.epochs else None,
    }
    return {name: value for name, value in figures.items() if isinstance(value, int | float)}


class Rule:
    def __init__(
        self, threshold: float | str, cases: int, metrics: Iterable[str] = METRICS
    ) -> None:
        self.threshold = parse_threshold(threshold)
        self._cases, self._metrics = cases, list(metrics)
        for name in set(self._metrics) - set(METRICS):
            raise unknown("metric", name, METRICS)

    def paired(self, case: str, pairs: Sequence[tuple[Figures, Figures]]) -> list[Judgement]:
        """One look of the sequential rule. Look n spends 3/(n(n-1)) of the false alarms, and these
        shares sum to 1, so stopping at any look is safe."""
        judgements, step_s = [], statistics.fmean(base["time"] for base, _ in pairs)
        for name in self._metrics:
            known = [(base, head) for base, head in pairs if name in base and name in head]
            changes, count = [_scaled(name, h) - _scaled(name, b) for b, h in known], len(known)
            if count >= FIRST_LOOK:
                tail = self._tail(name) * (FIRST_LOOK - 1) / (count * (count - 1))
                (centre, alarm), (_, calm) = (mean_interval(changes, t) for t in (tail, SAME_TAIL))
                judgement = self._judge(name, step_s, centre, alarm or 0, calm or 0)
                judgements.append(judgement._replace(case=case, processes=count))
            elif count:
                judgements.append(Judgement(case, name, "inconclusive", processes=count))
        return judgements

    def unpaired(self, case: str, base: list[Figures], head: list[Figures]) -> list[Judgement]:
        judgements, step_s = [], statistics.fmean(figures["time"] for figures in base)
        for name in self._metrics:
            old, new = ([_scaled(name, f) for f in side if name in f] for side in (base, head))
            if not old or not new:
                continue
            degrees = len(old) + len(new) - 2
            squares = sum(len(side) * statistics.pvariance(side) for side in (old, new))
            spread = math.sqrt(squares / degrees) if degrees else METRICS[name].lone_noise
            error = spread * math.sqrt(1 / len(old) + 1 / len(new))
            alarm, calm = (
                t_quantile(degrees or 10**6, tail) * error + DRIFT * (name == "time")
                for tail in (self._tail(name), SAME_TAIL)
            )
            centre = statistics.fmean(new) - statistics.fmean(old)
            judgement = self._judge(name, step_s, centre, alarm, calm)
            judgements.append(judgement._replace(case=case, processes=min(len(old), len(new))))
        return judgements

    def _tail(self, name: str) -> float:
        return FALSE_ALARMS * METRICS[name].share / self._cases

    def _judge(
        self, name: str, step_s: float, centre: float, alarm: float, calm: float
    ) -> Judgement:
        """`alarm` and `calm` are the half-widths that a change, and the lack of one, must clear."""
        metric = METRICS[name]
        floor = metric.floor(self.threshold, step_s)

        def plain(value: float) -> float:
            return math.expm1(min(value, 50)) if metric.relative else value

        change, half = plain(centre), alarm
        if abs(change) > floor and abs(centre) > alarm:
            good, bad = ("faster", "slower") if name == "time" else ("better", "worse")
            verdict = bad if change * metric.sign > 0 else good
        elif -floor <= plain(centre - calm) and plain(centre + calm) <= floor:
            verdict, half = "same", calm
        elif name != "time" and change * metric.sign <= floor:
            verdict = "not worse"  # doubt about these holds the gate up only past the floor
        else:
            verdict = "inconclusive"
        return Judgement("", name, verdict, change, plain(centre - half), plain(centre + half))


def _scaled(name: str, figures: Figures) -> float:
    return math.log(figures[name]) if METRICS[name].relative else figures[name]


def is_settled(judgements: list[Judgement]) -> bool:
    verdicts = {judgement.verdict for judgement in judgements}
    return bool(verdicts & set(REGRESSIONS)) or "inconclusive" not in verdicts


def parse_threshold(given: float | str) -> float:
    text = str(given).strip()
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 < value < (math.inf if text.endswith("%") else 1):
        raise BenchbedError(f"threshold cannot be {given!r}: write it like 3% or 0.03")
    return value
