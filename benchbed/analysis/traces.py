"""The top operators or kernels of a Chrome trace."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, TypedDict

_KINDS = {"kernel": "kernel", "gpu_memcpy": "copy", "gpu_memset": "copy", "cpu_op": "operator"}


class Operator(TypedDict):
    name: str
    kind: str
    calls_per_step: float
    self_s_per_step: float
    share: float


def summarize_trace(path: Path, steps: int) -> tuple[list[Operator], dict[str, Any]]:
    """The GPU's rows and then the host's, each by falling time, and the totals."""
    trace = json.loads(path.read_text(errors="replace"), strict=False)
    events = [e for e in trace["traceEvents"] if e.get("ph") == "X" and e.get("cat") in _KINDS]
    on_gpu = [event for event in events if event["cat"] != "cpu_op"]
    on_host = [event for event in events if event["cat"] == "cpu_op"]
    rows = _rows([(event, event["dur"] / 1e6) for event in on_gpu], steps)
    rows += _rows(_self_times(on_host), steps)
    kernels = sum(event["cat"] == "kernel" for event in on_gpu)
    return rows, {
        "kernels_per_step": kernels / steps if on_gpu else None,
        "copies_per_step": (len(on_gpu) - kernels) / steps if on_gpu else None,
        "gpu_busy_share": _busy_share(on_gpu) if on_gpu else None,
    }


def _rows(timed: list[tuple[dict, float]], steps: int) -> list[Operator]:
    """A share is of these events' time alone."""
    calls: dict[tuple[str, str], list[float]] = defaultdict(list)
    for event, seconds in timed:
        calls[event["name"], _KINDS[event["cat"]]].append(seconds)
    total = sum(map(sum, calls.values())) or 1
    return [
        Operator(
            name=name,
            kind=kind,
            calls_per_step=len(times) / steps,
            self_s_per_step=sum(times) / steps,
            share=sum(times) / total,
        )
        for (name, kind), times in sorted(calls.items(), key=lambda item: -sum(item[1]))
    ]


def _self_times(events: list[dict]) -> list[tuple[dict, float]]:
    """Each event's seconds, less those of the events nested in it."""
    own: dict[int, float] = {}
    stacks: dict[tuple, list[dict]] = defaultdict(list)
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        stack = stacks[event.get("pid"), event.get("tid")]
        while stack and stack[-1]["ts"] + stack[-1]["dur"] <= event["ts"]:
            stack.pop()
        if stack:
            own[id(stack[-1])] -= event["dur"]
        own[id(event)] = event["dur"]
        stack.append(event)
    return [(event, max(0, own[id(event)]) / 1e6) for event in events]


def _busy_share(events: list[dict]) -> float:
    """From the first kernel to the last, the share of time in which at least one ran."""
    spans = sorted((event["ts"], event["ts"] + event["dur"]) for event in events)
    busy, reached = 0.0, spans[0][0]
    for start, end in spans:
        busy += max(0, end - max(start, reached))
        reached = max(reached, end)
    return busy / ((reached - spans[0][0]) or 1)
