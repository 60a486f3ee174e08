"""Follows each benchmark over many runs, and names the commit at which each step began."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from benchbed.analysis.labels import group, identity, in_order, label, naming_axes, warm_rows
from benchbed.analysis.row import Row
from benchbed.spec import BenchbedError
from benchbed.spec.errors import FAILURES
from benchbed.spec.record import version_differences
from benchbed.stats.steps import (
    FEWEST_RUNS,
    LATEST_RUNS,
    LevelChange,
    find_new_step,
    find_steps,
    machine_offsets,
)


class Change(NamedTuple):
    """A step as it is reported. The fields are the keys of `history --format json`."""

    benchmark: str
    index: int  # type: ignore[assignment]
    commit: str | None
    change: float  # the relative change in time; positive is slower
    run: str
    versions: list[str]  # the libraries whose version changed with this run
    lasting: bool  # false for a possible step in the last runs


@dataclass
class BenchmarkHistory:
    """One benchmark's timings over many runs, with the steps found in them."""

    name: str
    rows: list[Row]
    indices: list[int]  # the position of each row's run among all the runs
    seconds: list[float]
    steps: list[LevelChange] = field(default_factory=list)
    new_step: LevelChange | None = None

    @property
    def is_short(self) -> bool:
        return len(self.rows) < FEWEST_RUNS

    @property
    def all_steps(self) -> list[LevelChange]:
        if self.new_step:
            return [*self.steps, self.new_step]
        return self.steps

    @property
    def changes(self) -> list[Change]:
        return [self._change(step) for step in self.all_steps]

    def has_slowed_lately(self, threshold: float) -> bool:
        """Whether the steps among the latest runs add up to a slowdown past `threshold`."""
        first_recent_run = len(self.rows) - LATEST_RUNS
        recent = [step for step in self.all_steps if step.index >= first_recent_run]
        if not recent:
            return False
        return recent[-1].after / recent[0].before - 1 > threshold

    def _change(self, step: LevelChange) -> Change:
        earlier, row = self.rows[step.index - 1], self.rows[step.index]
        versions = version_differences(earlier.versions or {}, row.versions or {})
        index, lasting = self.indices[step.index], step is not self.new_step
        return Change(self.name, index, row.commit, step.change, str(row.run), versions, lasting)


def trace_history(rows: list[Row], threshold: float) -> list[BenchmarkHistory]:
    run_index: dict[Row, int] = {}
    for at, run in enumerate(in_order(rows)):
        for row in warm_rows(run):
            if row.seconds and row.status not in FAILURES:
                run_index[row] = at
    if not run_index:
        raise BenchbedError("nothing to follow: no run has a timing")
    for row in run_index:
        version = (row.versions or {}).get("python")
        row.extra["python"] = version and ".".join(version.split(".")[:2])

    benchmarks = list(group(run_index, [*identity(run_index), "python"]).values())
    first_rows = [members[0] for members in benchmarks]
    axes = [axis for axis in naming_axes(first_rows) if axis not in ("run", "machine")]
    if len({row.get("python") for row in first_rows}) > 1:
        axes.append("python")
    history = []
    for members in benchmarks:
        history += _by_machine(label(members[0], axes), members, run_index, threshold)
    return history


def _by_machine(
    name: str, rows: list[Row], run_index: dict[Row, int], threshold: float
) -> list[BenchmarkHistory]:
    """Returns a history for each machine, or a pooled one if the machines take turns, as in CI.

    In a pooled history, each machine's timings are scaled to those of the first machine. A
    machine's own history is then kept only if it has a step that the pooled one lacks.
    """

    def trace(name: str, rows: list[Row], seconds: list[float]) -> BenchmarkHistory:
        steps = find_steps(seconds, threshold)
        level_start = steps[-1].index if steps else 0
        new_step = find_new_step(seconds, level_start, threshold)
        indices = [run_index[row] for row in rows]
        return BenchmarkHistory(name, rows, indices, seconds, steps, new_step)

    by_machine = group(rows, ["machine"])
    separate = []
    for (machine,), members in by_machine.items():
        own_name = f"{name} {machine}".strip() if len(by_machine) > 1 else name
        separate.append(trace(own_name, members, _seconds(members)))

    machines = [row.machine for row in rows]
    machines_take_turns = len(list(groupby(machines))) > len(by_machine)
    if not machines_take_turns:
        return separate
    logs = np.log(_seconds(rows))
    scaled = np.exp(logs - machine_offsets(logs.tolist(), machines)).tolist()
    pooled = trace(f"{name} on {len(by_machine)} machines".strip(), rows, scaled)
    return [pooled, *(own for own in separate if _has_other_step(own, pooled))]


def _has_other_step(own: BenchmarkHistory, pooled: BenchmarkHistory) -> bool:
    """Whether one machine's history has a lasting step where the pooled history has none."""
    for step in own.steps:
        last_before, first_after = own.indices[step.index - 1], own.indices[step.index]
        if not any(last_before < change.index <= first_after for change in pooled.changes):
            return True
    return False


def _seconds(rows: list[Row]) -> list[float]:
    return [row.seconds or 0 for row in rows]
