"""Compares two stored runs. The verdicts are the gate's, with wider intervals."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from benchbed.analysis.coverage import timed_steps
from benchbed.analysis.labels import group, identity, label, naming_axes, varying, warm_rows
from benchbed.analysis.results import Results
from benchbed.analysis.row import Row
from benchbed.regression.outcome import Outcome
from benchbed.regression.verdicts import GATES, Judgement, Readings, Rule, Verdict, readings_of
from benchbed.spec import BenchbedError, Status
from benchbed.spec.record import tuning_differences, version_differences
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
    # The default number of threads is the machine's, and should not keep cases from matching.
    if "threads" in axes and not any(varying(side, ["threads"]) for side in sides):
        axes.remove("threads")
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


def _judge(rule: Rule, name: str, base: _Entry | None, head: _Entry | None) -> list[Judgement]:
    if not base or not base.processes:
        state = _state(base) if base else "missing"
        return [Judgement(name, "status", Verdict.NOT_COMPARED, note=f"{state} on the base")]
    if not head:
        return [Judgement(name, "status", Verdict.MISSING, note="it was not run on the head")]
    if not head.processes:
        return [Judgement(name, "status", Verdict.BROKEN, note=f"{_state(head)} on the head")]
    judgements = []
    for one in rule.unpaired(name, base.processes, _for_same_samples(head, base)):
        column = _MUST_MATCH.get(one.metric)
        if column and base.row.get(column) != head.row.get(column):
            continue
        if GATES[one.metric].is_timing and _on_unlike_machines((base, head)):
            one = one._replace(verdict=Verdict.INCONCLUSIVE, note="the machines differ")
        elif one.metric == "time":
            one = _with_timed_steps(one, base.row, head.row)
        judgements.append(one)
    return judgements


def _for_same_samples(entry: _Entry, other: _Entry) -> list[Readings]:
    """The entry's readings, with its time scaled to the samples in a step of the other's."""
    counts = []
    for row in (entry.row, other.row):
        if not (row.first_timed_step and row.samples_per_s and row.step_s):
            return entry.processes  # the count is unknown, or an earlier release guessed it
        counts.append(row.samples_per_s * row.step_s)
    scale = counts[1] / counts[0]
    return [readings | {"time": readings["time"] * scale} for readings in entry.processes]


def _with_timed_steps(judgement: Judgement, base: Row, head: Row) -> Judgement:
    """A verdict on a user's code holds for the steps that were timed."""
    old, new = timed_steps([base]), timed_steps([head])
    if not (old or new):
        return judgement
    if old == new:
        return judgement._replace(note=f"over {new}")
    note = (
        f"over {old or 'its first steps'} on the base, and {new or 'its first steps'} on the head"
    )
    if base.speed_note or head.speed_note:
        note = f"{base.speed_note or head.speed_note}, and it was timed {note}"
        return judgement._replace(verdict=Verdict.INCONCLUSIVE, note=note)
    return judgement._replace(note=note)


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
    for column, words in (("machine", "The machines"), ("threads", "The numbers of threads")):
        before, after = old.get(column), new.get(column)
        if before != after and None not in (before, after):
            yield f"{words} differ: {before} → {after}."
    for difference in version_differences(old.versions or {}, new.versions or {}):
        yield f"The versions differ: {difference}."
    for difference in tuning_differences(old.tuning or {}, new.tuning or {}):
        yield f"What sets the speed differs: {difference}."
    if old.commit != new.commit:
        yield f"The commits differ: {str(old.commit)[:12]} → {str(new.commit)[:12]}."
    elif old.code != new.code:
        yield "The code of benchbed, of the adapter or of the subject differs."
    if _is_lone((base, head)):
        yield (
            "One process a side proves little: the interval assumes that processes differ by "
            f"{GATES['time'].lone_noise:.0%} on their own, and now and then by far more. In a "
            "suite, one outlying benchmark is not enough for a verdict. `benchbed gate` measures "
            "in pairs."
        )
