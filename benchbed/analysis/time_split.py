"""Where a step's time goes, by phase and by line, from samples of the stack."""

from collections import defaultdict
from typing import Any

from benchbed.spec.protocol import OTHER_PHASE, TimeSample

_USUAL_PHASES = ("loading", "forward", "backward", "optimiser")
_LEAST_LINE_SHARE = 0.005


def split_time(samples: list[TimeSample], steps: int) -> dict[str, Any]:
    """The phases in the order of a step, and the user's lines by falling time."""
    total = sum(sample.seconds for sample in samples) or 1
    by_phase = dict.fromkeys(_USUAL_PHASES, 0.0)
    by_line: dict[tuple, dict[str, float]] = defaultdict(dict)
    for sample in sorted(samples, key=lambda sample: sample.phase == OTHER_PHASE):
        by_phase[sample.phase] = by_phase.get(sample.phase, 0) + sample.seconds
        if sample.file:
            by_line[sample.file, sample.line, sample.function][sample.phase] = sample.seconds

    def figures(seconds: float) -> dict[str, float]:
        return {"s_per_step": seconds / steps, "share": seconds / total}

    # A phase that was never seen may be hidden inside a compiled step, so it is not shown as 0.
    phases = [{"phase": name} | figures(seconds) for name, seconds in by_phase.items() if seconds]
    lines = []
    for (file, line, function), parts in sorted(by_line.items(), key=_falling_time):
        if sum(parts.values()) >= _LEAST_LINE_SHARE * total:
            place = {"file": file, "line": line, "function": function}
            main_phase = max(parts, key=parts.__getitem__)
            lines.append(place | {"phase": main_phase} | figures(sum(parts.values())))
    return {"sampled_steps": steps, "phases": phases, "lines": lines}


def _falling_time(item: tuple[tuple, dict[str, float]]) -> float:
    return -sum(item[1].values())
