"""Profiles as Chrome trace files, which Perfetto opens."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Span(NamedTuple):
    name: str
    category: str  # cpu_op, kernel or gpu_memcpy
    track: str
    start_ns: float
    duration_ns: float


def xla_category(plane: str, line: str, name: str) -> str | None:
    """What an event of the XLA profiler is, or None for bookkeeping and derived tracks."""
    if plane.startswith("/device:GPU"):
        if not line.startswith("Stream"):
            return None
        return "gpu_memcpy" if name.lower().startswith(("memcpy", "memset")) else "kernel"
    bookkeeping = name.startswith(("$", "end:", "BlockUntilReady")) or "::" in name
    return "cpu_op" if plane == "/host:CPU" and not bookkeeping else None


def write_trace(path: Path, spans: Iterable[Span]) -> None:
    tracks: dict[str, int] = {}
    events: list[dict] = [
        {
            "ph": "X",
            "name": span.name,
            "cat": span.category,
            "pid": 1,
            "tid": tracks.setdefault(span.track, len(tracks) + 1),
            "ts": span.start_ns / 1000,
            "dur": span.duration_ns / 1000,
        }
        for span in spans
    ]
    events += [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": track}}
        for track, number in tracks.items()
    ]
    path.write_text(json.dumps({"traceEvents": events}))
