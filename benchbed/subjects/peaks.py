"""Leads a trace of torch's memory through a subject's steps, and picks the highest peak."""

import os
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchbed.observer.memory import ledger
from benchbed.observer.memory.ledger import Line
from benchbed.probes import handoff
from benchbed.spec.memory import HeldAt, Level, MemoryPeak, SourceLine
from benchbed.subjects.base import Subject

_FEWEST_STEPS = 4  # that are recorded, so that a leak shows
_RECORDED_S, _RECORDED_ALLOCATIONS = 1.5, 5000  # at most, after those
_FIRST_PHASES = {ledger.UPDATE: "first update", ledger.EVALUATION: "first evaluation"}


def trace_steps(
    subject: Subject,
    trace: Any,
    most_steps: int,
    seconds: float,
    label: Callable[[], None] = lambda: None,
) -> MemoryPeak | None:
    """Record some usual steps, and then wait for an evaluation for the rest of the time.

    `label` is called between the steps, to give the roles that the trace cannot find itself.
    """
    began = time.perf_counter()
    trace.step = subject.steps + 1
    handoff.call(trace.start)
    try:
        label()
        for taken in range(1, most_steps + 1):
            handoff.call(trace.begin_step, subject.steps + 1)
            with subject.phase("compiling"):
                subject.run(1)
            label()
            spent_s = time.perf_counter() - began
            if subject.ended_after or (taken >= _FEWEST_STEPS and spent_s >= seconds):
                break
            is_enough = spent_s > _RECORDED_S or trace.allocations > _RECORDED_ALLOCATIONS
            if trace.has_seen_new_call or (taken >= _FEWEST_STEPS and is_enough):
                trace.has_seen_new_call = False
                handoff.call(trace.end_recording)
    finally:
        with subject.phase("compiling"):
            handoff.call(trace.stop)
    return _highest(subject, trace.peaks) if trace.peaks else None


def _highest(subject: Subject, peaks: list[dict[str, Any]]) -> MemoryPeak:
    for peak in peaks:
        if peak["step"] == 1:
            _name_first_phases(peak)
    # Of equal ones the later, which is the more usual.
    fields = dict(max(reversed(peaks), key=lambda peak: peak["bytes"]))
    phases: dict[str, int] = {}
    for peak in peaks:
        for name, level in peak["phases"].items():
            phases[name] = max(phases.get(name, 0), level)
    fields["phases"] = phases
    fields["kept"] = [line for peak in peaks for line in _held_at(peak["kept"])]
    fields["lines"] = _held_at(fields["lines"])
    fields["course"] = [Level(**point) for point in fields["course"]]
    if snapshot := fields.pop("snapshot", None):
        path = Path(subject.job.exchange, f"snapshot-{os.getpid()}.pickle")
        path.write_bytes(pickle.dumps(snapshot))
        fields["snapshot"] = path.name
    found = MemoryPeak(**fields)
    found.on_gpu = subject.case.on_gpu
    found.ran_eagerly = bool(subject.toolkit.compile_seconds())
    if memory := subject.toolkit.memory():
        found.allocator_peak_bytes = memory.peak
    return found


def _held_at(sizes: dict[tuple[Line, Line | None], int]) -> list[HeldAt]:
    found = []
    for (line, caller), size in sizes.items():
        found.append(HeldAt(*line, size, SourceLine(*caller) if caller else None))
    return found


def _name_first_phases(peak: dict[str, Any]) -> None:
    """The first step has levels of its own: no optimiser's state yet, and cuDNN's trials."""

    def renamed(phase: str) -> str:
        return _FIRST_PHASES.get(phase, "first step")

    peak["phase"] = renamed(peak["phase"])
    ascending = sorted(peak["phases"].items(), key=lambda item: item[1])
    peak["phases"] = {renamed(phase): level for phase, level in ascending}
