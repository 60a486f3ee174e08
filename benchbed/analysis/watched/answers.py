"""The answers on watched trainings."""

from collections.abc import Callable, Iterator

from benchbed.analysis.answers import Section
from benchbed.analysis.labels import case_name, differing
from benchbed.analysis.row import Row
from benchbed.analysis.watched.course import Course
from benchbed.analysis.watched.wall_clock import parts_of, seconds_left
from benchbed.spec import Status
from benchbed.spec.text import format_bytes, format_count, format_duration, format_seconds, joined
from benchbed.spec.timeline import DATA, OTHER, TRAINING, Rank
from benchbed.store.timeline_records import is_interrupted, timed_stretches

PART_NAMES = {DATA: "waiting for data", OTHER: "the rest"}
_MOST_TRAININGS = 5
_LEAST_SHOWN_SHARE = 0.0005
_NOTABLE_SHARE = 0.03
_LEAST_RECENT_S, _RECENT_S = 2, 60


def watched_answers(rows: list[Row]) -> Iterator[Section]:
    """With many trainings, those on the latest. The table has them all."""
    watched = [(row, row.course) for row in rows if row.course]
    axes = differing([row for row, _ in watched])
    answers: dict[str, Callable[[Row, Course], str | None]] = {
        "Run": _state,
        "Wall clock": _wall_clock,
        "Speed": _speed,
        "Memory": _memory,
        "Checks": _checks,
    }
    for title, answer in answers.items():
        said = [(row, text) for row, course in watched if (text := answer(row, course))]
        if len(said) == len(watched) > 1 and len({text for _, text in said}) == 1:
            lines = [f"{said[0][1]} This holds for each of the {len(said):,} trainings."]
        else:
            shown = said[-_MOST_TRAININGS:]
            lines = [f"{case_name(row, axes)}: {text}" if axes else text for row, text in shown]
            if earlier := len(said) - len(shown):
                lines.append(f"The table also has {earlier:,} before these.")
        if lines:
            yield Section(title, lines)


def _state(row: Row, course: Course) -> str:
    ranks = course.timeline.ranks
    lead = course.timeline.lead
    planned = lead.training.planned_steps or 0
    steps = f"{lead.steps:,} of {planned:,}" if planned > lead.steps else f"{lead.steps:,}"
    steps += " step" if lead.steps == 1 and planned <= 1 else " steps"
    if any(rank.process.why_stopped for rank in ranks):
        why = next(filter(None, (rank.process.why_stopped for rank in ranks)))
        words = f"Only its first {lead.steps:,} steps were seen. Then watching stopped: {why}."
    elif lead.is_running:
        words = f"It is still running, and has taken {steps}."
        if (left_s := seconds_left(lead)) and "stall" not in course.changes:
            words += f" About {format_duration(left_s)} to go."
    elif is_interrupted(lead):
        words = f"It was interrupted after {steps}."
    elif row.status in (Status.CRASHED, Status.OUT_OF_MEMORY):
        words = f"It failed after {'' if lead.process.has_ended else 'at least '}{steps}."
    else:
        words = f"It ended after {steps}."
    if row.levers:
        words += f" It was started with `--levers {row.levers}`."
    if len(ranks) < lead.process.ranks:
        words += f" This folder has {len(ranks)} of its {lead.process.ranks} ranks, and only their "
        words += "samples are counted."
    if lead.training.has_later_models:
        words += " They include those of all later models, which are too many to list."
    return words


def _wall_clock(row: Row, course: Course) -> str:
    total = sum(course.parts.values()) or 1.0
    parts = []
    for part, seconds in sorted(course.parts.items(), key=lambda item: -item[1]):
        if seconds / total >= _LEAST_SHOWN_SHARE:
            name = PART_NAMES.get(part, part)
            parts.append(f"{name} {seconds / total:.1%} ({format_duration(seconds)})")
    return f"{format_duration(total)}: {', '.join(parts)}."


def _speed(row: Row, course: Course) -> str | None:
    if not row.step_s:
        return None
    rates = [f"{format_seconds(row.step_s)} a step"]
    if row.tokens_per_s:
        rates.insert(0, f"{format_count(row.tokens_per_s)} tokens/s")
    if row.samples_per_s:
        rates.insert(0, f"{format_count(row.samples_per_s)} samples/s")
    words = f"{joined(rates)}, from step {row.first_timed_step:,} on."
    timed = timed_stretches(course.timeline.lead.stretches)
    alone_s = sum(parts_of(one)[TRAINING] for one in timed) / sum(one.steps for one in timed)
    if alone_s < (1 - _NOTABLE_SHARE) * row.step_s:
        words += " That includes all that happens between the steps. The training alone takes "
        words += f"{format_seconds(alone_s)} a step."
    return words


def _memory(row: Row, course: Course) -> str | None:
    if not row.peak_rss_bytes:
        return None
    words = f"At most {format_bytes(row.peak_rss_bytes)} on the host"
    if row.peak_device_bytes:
        words += f" and {format_bytes(row.peak_device_bytes)} on the GPU"
    if len(course.timeline.ranks) > 1:
        words += ", on the fullest rank"
    if row.status in (Status.CRASHED, Status.OUT_OF_MEMORY):
        fullest = max(course.timeline.ranks, key=lambda rank: rank.process.rss_bytes or 0)
        words += f". {_last_memory(fullest)}"
    return f"{words}."


def _last_memory(rank: Rank) -> str:
    """What the memory did just before a failure."""
    last = rank.stretches[-1]
    from_s = max(last.ended_s - _RECENT_S, (rank.stretches[0].ended_s + last.ended_s) / 2)
    from_s = min(from_s, last.ended_s - _LEAST_RECENT_S)
    recent = [one for one in rank.stretches if one.ended_s >= from_s]
    host = [one.rss_bytes for one in recent if one.rss_bytes]
    if not rank.process.has_ended and rank.process.rss_bytes:
        host.append(rank.process.rss_bytes)
    device = [one.device_bytes for one in recent if one.device_bytes]
    clauses = []
    for name, levels in (("host memory", host), ("GPU memory", device)):
        if levels and abs(levels[-1] / levels[0] - 1) < _NOTABLE_SHARE:
            clauses.append(f"{name} was steady at {format_bytes(levels[-1])}")
        elif levels:
            verb = "rose" if levels[-1] > levels[0] else "fell"
            ends = f"from {format_bytes(levels[0])} to {format_bytes(levels[-1])}"
            clauses.append(f"{name} {verb} {ends}")
    seconds = format_duration(rank.process.seen_s - recent[0].ended_s)
    return f"In the last {seconds} that were recorded, {joined(clauses) or 'it was not read'}"


def _checks(row: Row, course: Course) -> str:
    training = course.timeline.lead.training
    passed, unknown = [f"It ran on the {training.device.upper()}"], []
    if training.loss_is_finite is None:
        unknown.append("the loss")
    elif training.loss_is_finite and training.not_finite_at:
        passed.append(f"its loss was not finite at step {training.not_finite_at:,} but recovered")
    elif training.loss_is_finite:
        passed.append("its loss stayed finite")
    if training.weights_moved and training.weights_are_finite:
        passed.append("its weights changed")
    elif row.status not in (Status.WRONG_RESULT, Status.DIVERGED):
        unknown.append("whether the weights change")
    words = f"{joined(passed)}."
    if row.status in (Status.WRONG_RESULT, Status.DIVERGED):
        words = f"It failed a check, and so gets no speed: {row.reason}."
    return f"{words} benchbed could not see {' or '.join(unknown)}." if unknown else words
