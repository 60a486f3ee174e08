"""The gate: add pairs of processes until every case has a clear verdict or the budget ends."""

import itertools
import random
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchbed.analysis import coverage
from benchbed.analysis.rows import record_row
from benchbed.regression.explain import explain
from benchbed.regression.long_run import judge_long_run
from benchbed.regression.outcome import Outcome
from benchbed.regression.pairs import Pairs
from benchbed.regression.reach import Reach, find_unreached
from benchbed.regression.sides import Side, open_sides
from benchbed.regression.verdicts import GATES, Judgement, Rule, Verdict, is_settled
from benchbed.spec import BenchbedError, Case, Status
from benchbed.spec.case import subject_name
from benchbed.spec.errors import CaseFailed
from benchbed.spec.sweep import Sweep, split_subject
from benchbed.spec.text import listed
from benchbed.spec.training import Comparison
from benchbed.stats.changes import FIRST_LOOK
from benchbed.subjects import kind_of
from benchbed.supervisor.console import warn
from benchbed.supervisor.stretches import Length, round_length
from benchbed.supervisor.training import require_script, script_seconds
from benchbed.sweep.plan import expand, plan, require_source_file
from benchbed.sweep.runner import exclusive_note

BUDGET_A_CASE_S = 160
_DEFAULTS = {"batch_size": [512]}
_WHY_UNMEASURED = {
    "start": "it is judged for your own code only",
    "accuracy": "this case has no test rows, and no Step with score=",
    "latency": "it needs a case that only predicts, and 10 calls a pair",
    "p99": "it needs a case that only predicts, and 500 calls a pair: raise --seconds",
}
Sides = tuple[Side, Side]


def run_gate(
    sweep: Sweep,
    base: str,
    head: str | None = None,
    threshold: float | str = 0.03,
    budget: float | None = None,
    metrics: Iterable[str] | None = None,
    whole: bool = False,
) -> Outcome:
    """Without `metrics`, each case is judged by all that apply to it. With `whole`, each script is
    timed and compared up to its own end."""
    began, asked = time.monotonic(), None if metrics is None else list(metrics)
    judged_metrics = [*asked, "p99"] if asked and "latency" in asked else asked or list(GATES)
    Rule(threshold, 1, judged_metrics)  # refuses bad input before any work
    if sweep.epochs:
        raise BenchbedError("the gate times short blocks: give seconds, not epochs")
    with open_sides(sweep, base, head) as sides:
        cases, judged, notes = _plan(sides)
        if whole and cases:
            require_script(cases)
        if budget is None:
            budget = len(cases) * BUDGET_A_CASE_S
        length = Length(sweep.round_seconds)
        if {"time", "gc", "memory"} & set(judged_metrics):
            length = round_length(sweep, budget, 2 * FIRST_LOOK * max(1, len(cases)))
        every = [Pairs(sides, case, length) for case in cases]
        rule = Rule(threshold, len(cases) or 1, dict.fromkeys(judged_metrics))
        gpu_note = exclusive_note(sides[0].host, cases)
        verdicts = _measure(sides, every, rule, asked, began + budget)
        trainings, explanations, reaches, limits = {}, {}, [], list[str]()
        for pairs in every:
            furthest = pairs
            if kind_of(pairs.case).has_end:
                judge = partial(_judge, rule=rule, asked=asked)
                seconds = script_seconds(sweep, whole)
                if found := judge_long_run(pairs, verdicts[pairs], rule, seconds, judge):
                    furthest, verdicts[pairs] = found
            if training := pairs.compare_training(whole):
                trainings[str(pairs.case)] = training
            deciding = furthest if furthest.decides and furthest.is_ok else pairs
            if explanation := explain(sides, deciding, verdicts[pairs]):
                explanations[str(pairs.case)] = explanation
            if furthest.is_ok and not kind_of(pairs.case).has_reference:
                reaches.append(_reach_of(furthest, training))
            if "time" in judged_metrics:
                limits += _limits_of_timing(furthest, sweep)
        unreached = find_unreached(sides, reaches)

    notes += _unreached_change(sides, every)
    notes += _untracked_files(sides, [*judged, *itertools.chain(*verdicts.values())])
    notes += [note for pairs in every for note in _descriptions(pairs)]
    notes += limits
    notes += filter(None, [gpu_note])
    notes += [note for side in sides for note in side.notes()]
    old, new = (side.about["imported"] for side in sides)
    if old and old == new and not any(side.is_revision for side in sides):
        notes.insert(0, "Both sides ran the same code and libraries, so no change can show.")
        warn(f"warning: {notes[0]}")
    judgements = [one for pairs in every for one in verdicts[pairs]] + judged
    abouts = {side.role: side.about for side in sides}
    return Outcome(judgements, notes, abouts, trainings, explanations, unreached)


def _reach_of(pairs: Pairs, training: Comparison | None) -> Reach:
    last_step = max(pairs.last_timed_step, (training and training.last_step) or 0)
    has_ended = pairs.is_whole or bool(training and training.is_whole)
    return Reach(pairs.case, max(last_step, pairs.ends_after or 0), has_ended)


def _plan(sides: Sides) -> tuple[list[Case], list[Judgement], list[str]]:
    """The cases to measure, verdicts on those that one side lacks, and notes."""
    sweep = sides[0].host.sweep
    if not sides[0].host.kind.declares_axes:
        with ThreadPoolExecutor(2) as pool:
            plans = pool.map(lambda side: plan(side.host, _DEFAULTS), sides)
            return list(dict.fromkeys(itertools.chain(*plans))), [], []
    if not any(side.has_source_file for side in sides):
        require_source_file(sides[1].host)
    with ThreadPoolExecutor(2) as pool:
        old, new = pool.map(_subject_cases, sides, (False, True))
    if sweep.command and isinstance(old, CaseFailed) and isinstance(new, CaseFailed):
        raise BenchbedError(f"cannot run {sweep.subject}: {new.reason}")
    name = str(sweep.subject)
    if isinstance(old, CaseFailed):
        return [], [Judgement(name, "status", Verdict.NOT_COMPARED, note=f"on the base, {old}")], []
    if isinstance(new, CaseFailed):
        if not old:
            raise BenchbedError(f"cannot load {sweep.subject}: {new.reason}")
        return [], [Judgement(name, "status", Verdict.BROKEN, note=f"on the head, {new}")], []
    if sweep.command:  # a head that fails at once has not shown its framework or its device
        return old or new, [], []
    if not old and not new:
        plan(sides[1].host)  # it says what is wrong with the name
    return _match(old, new)


def _match(old: list[Case], new: list[Case]) -> tuple[list[Case], list[Judgement], list[str]]:
    """Where the head has replaced the values of an axis, both sides run the head's."""
    gone = [case for case in old if case not in new]
    added = [case for case in new if case not in old]
    replaced = {_form(case) for case in gone} & {_form(case) for case in added}
    notes = []
    for form in sorted(replaced):
        before, after = ([case for case in cases if _form(case) == form] for cases in (old, new))
        for axis in after[0].axes:
            was, now = (
                list(dict.fromkeys(str(c.axes[axis]) for c in one)) for one in (before, after)
            )
            if set(was) != set(now):
                notes.append(
                    f"{after[0].subject}: {axis} has changed from {', '.join(was)} to "
                    f"{', '.join(now)}. Both sides ran with the new values."
                )
    judged = []
    for cases, verdict, side in ((added, Verdict.NEW, "base"), (gone, Verdict.MISSING, "head")):
        for case in cases:
            if _form(case) not in replaced:
                note = f"the {side} does not have it"
                judged.append(Judgement(str(case), "status", verdict, note=note))
    return [case for case in new if case in old or _form(case) in replaced], judged, notes


def _form(case: Case) -> tuple[str, ...]:
    """What two cases must share for one side to be able to run the other's."""
    return str(case.subject), case.backend, case.device, *(name for name, _ in case.own_axes)


def _subject_cases(side: Side, is_head: bool) -> list[Case] | CaseFailed:
    host = side.host
    name = split_subject(str(host.sweep.subject))[1]
    try:
        declared = host.declarations() if side.has_source_file else []
        subjects = [one for one in declared if name in (None, one.name)]
        return (
            expand(host.sweep, host.inputs, host.servers.devices, None, subjects)
            if subjects
            else []
        )
    except CaseFailed as failure:
        return failure
    except BenchbedError:
        if is_head:
            raise
        return []  # the base lacks an axis that the head has gained


def _measure(
    sides: Sides, every: list[Pairs], rule: Rule, asked: list[str] | None, deadline: float
) -> dict[Pairs, list[Judgement]]:
    judged: dict[Pairs, list[Judgement]] = {pairs: [] for pairs in every}
    still_open = list(every)
    while still_open:
        for pairs in random.Random().sample(still_open, len(still_open)):
            settled = {j.metric for j in judged[pairs] if j.verdict != Verdict.INCONCLUSIVE}
            pairs.add(set(rule.metrics) - settled)
            if pairs.readings:
                _require_repository_code(sides)
            judged[pairs] = _judge(pairs, rule, asked)
            count = len(pairs.readings)
            if is_settled(judged[pairs]) or (count >= FIRST_LOOK and time.monotonic() > deadline):
                still_open.remove(pairs)
            if pairs.is_ok:
                warn(f"{pairs.case}: measured pair {count}")
    return judged


def _judge(pairs: Pairs, rule: Rule, asked: list[str] | None) -> list[Judgement]:
    name = str(pairs.case)
    failures = zip(
        pairs.records, ("base", "head"), (Verdict.NOT_COMPARED, Verdict.BROKEN), strict=True
    )
    for record, role, verdict in failures:
        if record.status != Status.OK:
            return [
                Judgement(
                    name, "status", verdict, note=f"on the {role}, {record.status}: {record.reason}"
                )
            ]
    unmeasured = pairs.records[1].rounds[0].usage.unmeasured
    required = asked or [metric for metric in GATES if metric not in _WHY_UNMEASURED]
    reasons = {
        m: _WHY_UNMEASURED.get(m) or unmeasured.get("allocs", "a side gave no figure")
        for m in required
    }
    judgements = rule.paired(name, pairs.readings, reasons)
    return [_with_note(one, pairs) for one in judgements]


def _with_note(judgement: Judgement, pairs: Pairs) -> Judgement:
    if judgement.metric == "time":
        return _with_timed_steps(judgement, pairs)
    if judgement.metric in ("bytes", "gc", "growth") and pairs.changed_step_size:
        return judgement._replace(note=judgement.note or "per step, not per sample")
    return judgement


def _with_timed_steps(judgement: Judgement, pairs: Pairs) -> Judgement:
    """A verdict on time holds for the steps that were timed, so it names them."""
    rows = [record_row(record) for record in pairs.records]
    if not (steps := coverage.timed_steps(rows[1:])):
        return judgement
    note = f"over {steps}"
    if any(row.timed_passes is not None and row.timed_passes < 1 for row in rows):
        note += ", which is not a whole pass"
    if sizes := pairs.changed_step_size:
        note += f"; per sample, since {sizes}"
    return judgement._replace(note=note)


def _limits_of_timing(pairs: Pairs, sweep: Sweep) -> Iterator[str]:
    if not pairs.is_ok:
        return
    rows = [record_row(record) for record in pairs.records]
    sentences = [] if pairs.is_whole else coverage.limits_of(rows)
    if base_crash := pairs.records[0].crash:
        sentences.append(f"Few steps were timed, because the base crashed later on: {base_crash}.")
    elif ends_after := pairs.ends_after:
        sentences.append(f"The script ends after {ends_after:,} steps.")
    elif kind_of(pairs.case).has_end:
        last_step = pairs.last_timed_step
        sentences.append(f"The script goes on after step {last_step:,}: --whole times all of it.")
    elif any(map(coverage.is_cut_short, rows)):
        sentences.append(coverage.how_to_cover_more(bool(sweep.seconds)))
    if sentences:
        yield " ".join([f"{pairs.case}:", *sentences])
    for role, row, record in zip(("base", "head"), rows, pairs.records, strict=True):
        where = f"{pairs.case}: on the {role}"
        if row.speed_note:
            yield f"{where}, {row.speed_note}. Other steps may compare differently."
        if record.weights_unseen:
            yield f"{where}, the weights were not checked: pass them to benchbed.mark as weights=."
        if any(one.stopped_updating for one in record.rounds):
            yield f"{where}, the weights stopped changing during the timed steps."
    kind = kind_of(pairs.case)
    if sizes := pairs.changed_step_size:
        note = (
            f"{pairs.case}: {sizes}. The times are compared per sample, so a larger batch can hide "
            f"slower code. To run both sides with one batch size, {kind.how_to_set_batch_size()}."
        )
        warn(f"warning: {note}")
        yield note
    if not pairs.have_one_unit:
        advice = kind.how_to_state_samples(pairs.records[1].has_batches)
        yield (
            f"{pairs.case}: the sides' steps may hold different numbers of samples, and were "
            f"compared step for step. To compare them sample for sample, {advice}."
        )


def _require_repository_code(sides: Sides) -> None:
    if any(side.is_revision and not side.imported for side in sides):
        raise BenchbedError(
            "nothing of this repository was measured, so no commit could change the result. Gate "
            "your own code, from a tracked file: `benchbed gate --base ... -- python train.py`, or "
            "`benchbed gate bench.py --base ...` for a @benchbed.subject. To compare libraries, "
            "give an interpreter for each side."
        )


def _unreached_change(sides: Sides, every: list[Pairs]) -> list[str]:
    changed = sides[1].changed
    if read := sides[0].read | sides[1].read:
        return [f"The benchmark reads files that have changed: {listed(sorted(read))}."]
    for pairs in every:
        old, new = (sorted(record.sources.values()) for record in pairs.records)
        if old != new or not old:
            return []
    if not (changed and every):
        return []
    note = (
        f"Both sides loaded identical code, although {listed(changed)} changed. The benchmark does "
        "not reach the change, unless it reads such a file later on, or through native code."
    )
    warn(f"warning: {note}")
    return [note]


def _untracked_files(sides: Sides, judgements: list[Judgement]) -> Iterator[str]:
    if shared := sides[0].read_ignored & sides[1].read_ignored:
        yield (
            f"Both sides read the working tree's {listed(sorted(shared))}, which git does not "
            "hold. So a change there cannot show."
        )
    has_failed = any(one.verdict == Verdict.NOT_COMPARED for one in judgements)
    if has_failed and sides[0].new_files:
        yield (
            f"The base did not get {listed(sorted(sides[0].new_files))}, which git neither tracks "
            "nor ignores. If the base needs such a file as data, add it to .gitignore."
        )


def _descriptions(pairs: Pairs) -> Iterator[str]:
    old, new = (record.description for record in pairs.records)
    if old and new and old != new:
        yield f"On the base, {subject_name(pairs.case.axes)} {old}"
        yield f"On the head, it {new}"
    elif new:
        yield f"{subject_name(pairs.case.axes)} {new}"
