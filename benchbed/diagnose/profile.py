"""Runs one case under a profiler of its time or of its memory."""

import linecache
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from benchbed import backends
from benchbed.analysis.time_split import split_time
from benchbed.spec import BenchbedError, Case
from benchbed.spec.memory import MemoryPeak
from benchbed.spec.protocol import MemoryLine
from benchbed.spec.sweep import LONG_STRETCH_STEPS, Sweep
from benchbed.store.folder import write_file
from benchbed.store.hiding import hide
from benchbed.store.secrets import hide_in_file
from benchbed.subjects import kind_of
from benchbed.supervisor.host import Host
from benchbed.supervisor.live import LiveWorker
from benchbed.sweep.plan import plan
from benchbed.worker.session import Session

_PROFILE_DEFAULTS: dict[str, list] = {"batch_size": [100], "weights": ["dense"]}
_MOST_PROFILED_STEPS = 24
_SAMPLED_S = 5.0

Found = TypeVar("Found")
# Given a warm worker, the steps to trace, the most steps to sample, and a scratch file.
Profiler = Callable[[LiveWorker, int, int, Path], Found]


def profile_case(sweep: Sweep, trace: Path) -> tuple[Case, int, dict[str, Any]]:
    """Writes the trace. Gives the case, the steps in the trace, and for a user's code the split of
    its time."""

    def profile(worker: LiveWorker, steps: int, most_sampled: int, capture: Path) -> tuple:
        split = {}
        if "time_split" in kind_of(sweep).further_passes:
            sampled = min(most_sampled, worker.block_steps(sweep.seconds or _SAMPLED_S))
            samples = worker.sample_time(sampled)
            worker.require_more_steps()
            split = split_time(samples, sampled)
            for line in split["lines"]:
                line["source"] = _source_line(line["file"], line["line"])
        worker.profile(str(capture), steps)
        return steps, split, capture.read_bytes()

    case, description, (steps, split, content) = _profiled(sweep, profile)
    write_file(trace, hide_in_file(content))
    if description:
        split["description"] = description
    return hide((case, steps, split))


def _source_line(file: str, number: int) -> str:
    linecache.checkcache(file)
    return linecache.getline(file, number).strip()


def profile_memory(
    sweep: Sweep, flame_graph: Path
) -> tuple[Case, int, list[MemoryLine], MemoryPeak]:
    """Writes memray's flame graph, and beside it any snapshot of torch's. Gives the case, the
    steps that memray saw, its lines, and the peak."""

    def profile(worker: LiveWorker, steps: int, _: int, capture: Path) -> tuple:
        capture.unlink(missing_ok=True)  # from a first attempt, in which a script ended too soon
        steps = worker.affordable(max(steps, 8), parts=3)
        lines = worker.profile_memory(str(capture), steps)
        with ThreadPoolExecutor(1) as background:
            page = background.submit(_draw_flame_graph, capture)
            most_steps = sys.maxsize if sweep.seconds else LONG_STRETCH_STEPS
            peak = worker.call(Session.find_peak, most_steps, sweep.seconds or _SAMPLED_S)
        snapshot = capture.with_name(peak.snapshot).read_bytes() if peak.snapshot else None
        return steps, lines, peak, page.result(), snapshot

    case, _, (steps, lines, peak, page, snapshot) = _profiled(sweep, profile, traces_memory=True)
    write_file(flame_graph, hide_in_file(page))  # it names the command
    if snapshot:
        peak.snapshot = str(flame_graph.with_name(f"{flame_graph.stem}-snapshot.pickle"))
        write_file(Path(peak.snapshot), snapshot)
    return hide((case, steps, lines, peak))


def _draw_flame_graph(capture: Path) -> bytes:
    page = capture.with_suffix(".html")
    # Temporary allocations too: by default it shows only what was alive at the peak.
    command = ["flamegraph", "--temporary-allocation-threshold=1000", f"--output={page}"]
    done = subprocess.run(
        [sys.executable, "-m", "memray", *command, capture], capture_output=True, text=True
    )
    if done.returncode:
        raise BenchbedError(f"memray cannot draw the flame graph: {done.stderr[-300:]}")
    return page.read_bytes()


def _profiled(
    sweep: Sweep, profiler: Profiler[Found], traces_memory: bool = False
) -> tuple[Case, str | None, Found]:
    """Of a subject's declared values, it takes the first."""
    for axis, values in (sweep.axes | sweep.own_axes).items():
        if len(values) > 1:
            raise BenchbedError(f"profile runs one case: give one value for {axis}")
    if "backend" not in sweep.axes and not kind_of(sweep).declares_axes:
        frameworks = [name for name in backends.FRAMEWORKS if name not in backends.missing()]
        backend = [*sweep.backends, *frameworks, "numpy"][0]
        sweep = msgspec.structs.replace(sweep, axes=sweep.axes | {"backend": [backend]})
    with Host(sweep) as host:
        host.traces_memory = traces_memory
        cases = plan(host, _PROFILE_DEFAULTS)
        case = next((case for case in cases if case.on_gpu), cases[0])
        return host.fitted(case, lambda worker: _profile_once(host, worker, profiler))


def _profile_once(
    host: Host, worker: LiveWorker, profiler: Profiler[Found]
) -> tuple[Case, str | None, Found]:
    description = worker.open().description
    steps = worker.affordable(min(_MOST_PROFILED_STEPS, worker.block_steps(1)), parts=4)
    worker.warm_up(steps)
    most_sampled = worker.affordable(LONG_STRETCH_STEPS, parts=2)
    found = profiler(worker, steps, most_sampled, host.exchange / "profile.json")
    worker.check_waiting()
    worker.close()
    return worker.case, description, found
