"""Compares two stored runs. The verdicts are the gate's, with wider intervals."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchbed.analysis.coverage import timed_steps
from benchbed.analysis.labels import group, identity, label, naming_axes, varying, warm_rows
from benchbed.analysis.results import Results
from benchbed.analysis.row import Row
from benchbed.regression.outcome import Outcome
from benchbed.regression.verdicts import GATES, Judgement, Readings, Rule, Verdict, readings_of
from benchbed.spec import BenchbedError, Status
from benchbed.spec.record import Round, tuning_differences, version_differences
from benchbed.store.sources import Warn

_FEWEST_FOR_A_SET = 3

# Each of these metrics is comparable only if both sides have the same value in this column.
_MUST_MATCH = {"bytes": "alloc_pass_steps", "accuracy": "epochs"}


class _Entry(NamedTuple):
    row: Row
    processes: list[Readings]  # This is empty if the case failed or was not verified.


Pair = tuple[_Entry, _Entry]


def compare_runs(
    base_path: str | os.PathLike, head_path: str | os.PathLike, threshold: float | str, warn: Warn
) -> Outcome:
    sides = [warm_rows(Results([path], warn).rows) for path in (base_path, head_path)]
    axes = _matching_axes(sides)
    base, head = (_entries(side, axes) for side in sides)
    shared: dict[tuple, Pair] = {}
    for key, entry in base.items():
        if key in head and entry.processes:
            shared[key] = entry, head[key]
    if not shared:
        raise BenchbedError(
            f"nothing to compare: no case that is ok in {base_path} is also in {head_path}"
            + "".join(_unshared_axes(sides, axes))
        )

    judgements = _judge_all(base, head, shared, threshold)
    notes: list[str] = []
    for pair in shared.values():
        notes += _notes(*pair)
    if not any(map(_on_unlike_machines, shared.values())):
        notes += _what_could_be_seen(judgements)
    return Outcome(judgements, list(dict.fromkeys(notes)))


def _matching_axes(sides: list[list[Row]]) -> list[str]:
    """Returns the axes on which two cases must agree to be compared."""
    axes = list(identity(sides[0] + sides[1]))
    # The default number of threads is the machine's, and the default heap of a user's code has
    # changed between releases. Neither should keep cases from matching.
    for axis in ("threads", "heap"):
        if not any(varying(side, [axis]) for side in sides):
            axes.remove(axis)
    return axes


def _judge_all(
    base: dict[tuple, _Entry],
    head: dict[tuple, _Entry],
    shared: dict[tuple, Pair],
    threshold: float | str,
) -> list[Judgement]:
    lone: dict[tuple, tuple[Readings, Readings]] = {}
    for key, (old, new) in shared.items():
        if _is_lone((old, new)) and not _on_unlike_machines((old, new)):
            lone[key] = old.processes[0], new.processes[0]

    judgements = []
    if len(lone) >= _FEWEST_FOR_A_SET:
        # The set as a whole gets one half of the false alarms, and its cases the other.
        name = f"all {len(lone)} benchmarks"
        judgements.append(Rule(threshold, 2).whole_set(name, list(lone.values())))
        rule = Rule(threshold, 2 * len(shared))
    else:
        rule = Rule(threshold, len(shared))

    axes = naming_axes([entry.row for entry in (head | base).values()])
    names = {key: label(entry.row, axes) or "timing" for key, entry in (base | head).items()}
    in_suite = _judge_as_suite(rule, lone, names)
    for key, name in names.items():
        for judgement in _judge(rule, name, base.get(key), head.get(key)):
            judgements.append(in_suite.get((key, judgement.metric), judgement))
    return judgements


def _judge_as_suite(
    rule: Rule, lone: dict[tuple, tuple[Readings, Readings]], names: dict[tuple, str]
) -> dict[tuple[tuple, str], Judgement]:
    """Judges together the timings that have one process a side, and keys them by case and metric.

    A timing that only one such case has is left out, and is judged alone.
    """
    judgements = {}
    for metric, gate in GATES.items():
        keys = [key for key, (old, new) in lone.items() if metric in old and metric in new]
        if not gate.is_timing or len(keys) < 2:
            continue
        judged = rule.suite(metric, [names[key] for key in keys], [lone[key] for key in keys])
        for key, judgement in zip(keys, judged, strict=True):
            judgements[key, metric] = judgement
    return judgements


def _entries(rows: list[Row], axes: list[str]) -> dict[tuple, _Entry]:
    entries = {}
    for key, (row, *others) in group(rows, axes).items():
        if others:
            raise BenchbedError(
                f"{label(row, naming_axes([row])) or 'a timing'} is in both {row.run} and "
                f"{others[0].run}: give one run for each side"
            )
        processes = []
        if row.status == Status.IMPORTED and row.seconds:
            processes = [{"time": row.seconds}]
        elif row.record and row.verified:
            processes = [readings_of(one) for one in row.record.rounds]
        entries[key] = _Entry(row, processes)
    return entries


def _unshared_axes(sides: list[list[Row]], axes: list[str]) -> Iterator[str]:
    for axis in axes:
        old = list(dict.fromkeys(str(row.get(axis)) for row in sides[0]))
        new = list(dict.fromkeys(str(row.get(axis)) for row in sides[1]))
        if set(old).isdisjoint(new):
            yield f"; {axis} differs ({', '.join(old[:3])} against {', '.join(new[:3])})"


def _is_lone(pair: Pair) -> bool:
    """Whether each side has only one process, so that the noise cannot be measured."""
    return len(pair[0].processes) == len(pair[1].processes) == 1


def _on_unlike_machines(pair: Pair) -> bool:
    old, new = (entry.row.machine for entry in pair)
    return bool(old and new and old != new)


def _have_unlike_heaps(pair: Pair) -> bool:
    old, new = (entry.row.get("heap") for entry in pair)
    return bool(old and new and old != new)


def _judge(rule: Rule, name: str, base: _Entry | None, head: _Entry | None) -> list[Judgement]:
    if not base or not base.processes:
        state = _state(base) if base else "missing"
        return [Judgement(name, "status", Verdict.NOT_COMPARED, note=f"{state} on the base")]
    if not head:
        return [Judgement(name, "status", Verdict.MISSING, note="it was not run on the head")]
    if not head.processes:
        return [Judgement(name, "status", Verdict.BROKEN, note=f"{_state(head)} on the head")]
    judgements = []
    old, new, timed = _for_same_work(base, head)
    for one in rule.unpaired(name, old, new):
        column = _MUST_MATCH.get(one.metric)
        if column and base.row.get(column) != head.row.get(column):
            continue
        if GATES[one.metric].is_timing and _on_unlike_machines((base, head)):
            one = one._replace(verdict=Verdict.INCONCLUSIVE, note="the machines differ")
        elif GATES[one.metric].is_timing and _have_unlike_heaps((base, head)):
            one = one._replace(verdict=Verdict.INCONCLUSIVE, note="the heaps differ")
        elif one.metric == "time" and timed:
            one = one._replace(note=f"over {timed}")
            doubt = base.row.speed_note or head.row.speed_note
            if doubt and base.row.first_timed_step != head.row.first_timed_step:
                one = one._replace(verdict=Verdict.INCONCLUSIVE, note=f"{doubt}; {one.note}")
        if base.row.course or head.row.course:
            one = one._replace(low=None, high=None)
        judgements.append(one)
    return judgements


def _for_same_work(base: _Entry, head: _Entry) -> tuple[list[Readings], list[Readings], str | None]:
    """Both sides' readings, with their times for the same steps and samples as far as the runs
    allow. The last item names the steps of a user's code that those times cover."""
    old, new = base.row, head.row
    if not (old.first_timed_step or new.first_timed_step):
        return base.processes, head.processes, None
    phrases = [timed_steps([row]) or "its first steps" for row in (old, new)]
    timed = f"{phrases[0]} on the base, and {phrases[1]} on the head"
    if not (old.first_timed_step and new.first_timed_step and old.record and new.record):
        return base.processes, head.processes, timed

    steps = None
    if old.first_timed_step == new.first_timed_step:
        shorter = min(old, new, key=lambda row: row.last_timed_step or 0)
        steps = (shorter.last_timed_step or 0) - old.first_timed_step + 1
        timed = str(timed_steps([shorter]))
    # Seconds for the samples in one of the base's steps, or for a step if a count is unknown.
    samples = None
    if old.samples_per_s and new.samples_per_s and old.step_s:
        samples = old.samples_per_s * old.step_s
    sides = []
    for entry, record in ((base, old.record), (head, new.record)):
        times = [_seconds_for(one, steps, samples) for one in record.rounds]
        sides.append([known | {"time": t} for known, t in zip(entry.processes, times, strict=True)])
    return sides[0], sides[1], timed


def _seconds_for(one: Round, first_steps: int | None, samples: float | None) -> float:
    """The mean time of a step, or of so many samples, over the round's first steps."""
    steps, edges = first_steps or one.steps, np.cumsum([0, *one.block_steps])
    seconds = np.interp(steps, edges, np.cumsum([0, *one.block_seconds]))
    if samples is None:
        return float(seconds / steps)
    return float(seconds * samples / np.interp(steps, edges, np.cumsum([0, *one.block_samples])))


def _state(entry: _Entry) -> str:
    return f"{entry.row.status} ({entry.row.reason})"


def _what_could_be_seen(judgements: list[Judgement]) -> Iterator[str]:
    sizes = []
    for one in judgements:
        is_doubtful = one.metric == "time" and one.verdict == Verdict.INCONCLUSIVE
        if is_doubtful and one.high is not None and one.change is not None:
            sizes.append((1 + one.high) / (1 + one.change) - 1)
    if sizes:
        span = dict.fromkeys(f"{size:+.0%}" for size in (min(sizes), max(sizes)))
        yield f"Where time is inconclusive, it takes a change of {' to '.join(span)} to be seen."


def _notes(base: _Entry, head: _Entry) -> Iterator[str]:
    old, new = base.row, head.row
    subjects = {"machine": "The machines", "threads": "The numbers of threads", "heap": "The heaps"}
    for column, words in subjects.items():
        before, after = old.get(column), new.get(column)
        if before != after and None not in (before, after):
            yield f"{words} differ: {before} → {after}."
    for difference in version_differences(old.versions or {}, new.versions or {}):
        yield f"The versions differ: {difference}."
    for difference in tuning_differences(old.tuning or {}, new.tuning or {}):
        yield f"What sets the speed differs: {difference}."
    if old.commit and new.commit and old.commit != new.commit:
        yield f"The commits differ: {str(old.commit)[:12]} → {str(new.commit)[:12]}."
    elif old.code != new.code and not (old.course or new.course):
        yield "The code of benchbed, of the adapter or of the subject differs."
    if old.course or new.course:
        yield (
            "A watched run is one run, so there is no interval. Times are assumed to differ by "
            f"{GATES['time'].lone_noise:.0%} on their own, and only a far larger change in time "
            "gets a verdict. Over many runs, `benchbed history` finds smaller ones."
        )
    elif _is_lone((base, head)):
        yield (
            "One process a side proves little: the interval assumes that processes differ by "
            f"{GATES['time'].lone_noise:.0%} on their own, and now and then by far more. In a "
            "suite, one outlying benchmark is not enough for a verdict. `benchbed gate` measures "
            "in pairs."
        )
