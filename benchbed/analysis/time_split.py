"""Where a step's time goes, by phase and by line, from samples of the stack."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from benchbed.spec.protocol import COMMUNICATION_PHASE, OTHER_PHASE, TimeSample
from benchbed.spec.record import TimeSplit

_USUAL_PHASES = ("loading", "forward", "backward", "optimiser")
_LEAST_LINE_SHARE = 0.005
_LINES_KEPT = 10  # of each rank
_LEAST_SEEN = 0.7  # of the timed step. A machine's drift can explain a smaller shortfall
UNSEEN = "not seen in the sample"


def split_time(samples: list[TimeSample], steps: int) -> dict[str, Any]:
    """The phases in the order of a step, and the user's lines by falling time."""
    total = sum(sample.seconds for sample in samples) or 1
    by_phase = dict.fromkeys(_USUAL_PHASES, 0.0)
    for sample in sorted(samples, key=lambda sample: sample.phase == OTHER_PHASE):
        by_phase[sample.phase] = by_phase.get(sample.phase, 0) + sample.seconds

    def figures(seconds: float) -> dict[str, float]:
        return {"s_per_step": seconds / steps, "share": seconds / total}

    # A phase that was never seen may be hidden inside a compiled step, so it is not shown as 0.
    phases = [{"phase": name} | figures(seconds) for name, seconds in by_phase.items() if seconds]
    # A line that spans several phases, as a call of `fit` does, gets a row for each.
    by_line: dict[tuple, float] = defaultdict(float)
    for sample in samples:
        by_line[sample.file, sample.line, sample.function, sample.phase] += sample.seconds
    lines = []
    for place, seconds in sorted(by_line.items(), key=lambda item: -item[1]):
        if place[0] and seconds >= _LEAST_LINE_SHARE * total:
            names = dict(zip(("file", "line", "function", "phase"), place, strict=True))
            lines.append(names | figures(seconds))
    return {"sampled_steps": steps, "phases": phases, "lines": lines}


def phase_shares(split: TimeSplit, timed_step_s: float) -> dict[str, float]:
    """Each phase's share of a step. If the sampled steps were much quicker than the timed ones,
    they missed some work that comes rarely, and that gets a share of its own."""
    seconds = dict(split.seconds)
    sampled_s = sum(seconds.values())
    if sampled_s < _LEAST_SEEN * timed_step_s:
        seconds[UNSEEN] = timed_step_s - sampled_s
    total = sum(seconds.values())
    return {phase: part / total for phase, part in seconds.items()}


def seconds_with_other_ranks(samples: list[TimeSample]) -> float:
    """In the phases in which a rank may wait for the others. The slowest rank waits least."""
    return sum(one.seconds for one in samples if one.phase in (COMMUNICATION_PHASE, "backward"))


def slowest_lines(samples: list[TimeSample], steps: int) -> dict[str, float]:
    """Seconds a step, by the user's line."""
    seconds = Counter[str]()
    for one in samples:
        if one.file:
            seconds[f"{Path(one.file).name}:{one.line} in {one.function}"] += one.seconds / steps  # type: ignore[assignment]
    return dict(seconds.most_common(_LINES_KEPT))
