"""Runs one case under a profiler of its time or of its memory."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from benchbed import backends
from benchbed.spec import BenchbedError, Case
from benchbed.spec.protocol import MemoryLine
from benchbed.spec.sweep import Sweep
from benchbed.store.folder import write_file
from benchbed.subjects import kind_of
from benchbed.supervisor.host import Host
from benchbed.supervisor.live import LiveWorker
from benchbed.sweep.plan import plan

_PROFILE_DEFAULTS: dict[str, list] = {"batch_size": [100], "weights": ["dense"]}
_MOST_PROFILED_STEPS = 24


def profile_case(sweep: Sweep, trace: Path) -> tuple[Case, int]:
    """Writes the trace, and gives the case and the steps in it."""
    with _profiled(sweep) as (worker, steps, capture):
        worker.profile(str(capture), steps)
        content = capture.read_bytes()
    write_file(trace, content)
    return worker.case, steps


def profile_memory(sweep: Sweep, flame_graph: Path) -> tuple[Case, list[MemoryLine]]:
    """Writes memray's flame graph, and gives the case and its lines."""
    with _profiled(sweep) as (worker, steps, capture):
        lines = worker.profile_memory(str(capture), max(steps, 8))
        page = capture.with_suffix(".html")
        # Temporary allocations too: by default it shows only what was alive at the peak.
        command = ["flamegraph", "--temporary-allocation-threshold=1000", f"--output={page}"]
        done = subprocess.run(
            [sys.executable, "-m", "memray", *command, capture], capture_output=True, text=True
        )
        if done.returncode:
            raise BenchbedError(f"memray cannot draw the flame graph: {done.stderr[-300:]}")
        content = page.read_bytes()
    write_file(flame_graph, content)
    return worker.case, lines


@contextmanager
def _profiled(sweep: Sweep) -> Iterator[tuple[LiveWorker, int, Path]]:
    """A warm, verified worker, the steps to profile, and a scratch file. Of a subject's declared
    values, it takes the first."""
    for axis, values in (sweep.axes | sweep.own_axes).items():
        if len(values) > 1:
            raise BenchbedError(f"profile runs one case: give one value for {axis}")
    if "backend" not in sweep.axes and not kind_of(sweep).has_source_file:
        frameworks = [name for name in backends.FRAMEWORKS if name not in backends.missing()]
        backend = [*sweep.backends, *frameworks, "numpy"][0]
        sweep = msgspec.structs.replace(sweep, axes=sweep.axes | {"backend": [backend]})
    with Host(sweep) as host:
        cases = plan(host, _PROFILE_DEFAULTS)
        case = next((case for case in cases if case.on_gpu), cases[0])
        with host.start(case) as worker:
            worker.open()
            steps = min(_MOST_PROFILED_STEPS, worker.block_steps(1))
            worker.warm_up(steps)
            yield worker, steps, host.scratch / "profile.json"
            worker.check_waiting()
            worker.close()
