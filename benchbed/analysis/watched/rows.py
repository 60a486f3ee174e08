"""The row of a watched training, and a row for each of its stretches."""

from collections.abc import Iterator
from typing import Any

from benchbed.analysis.row import Row
from benchbed.analysis.speeds import add_speed
from benchbed.analysis.watched.course import course_of
from benchbed.analysis.watched.wall_clock import parts_of
from benchbed.spec import Status
from benchbed.spec.levers import NONE
from benchbed.spec.metrics import METRICS
from benchbed.spec.timeline import PARTS, TRAINING, Timeline

# The steps before such an end have passed the checks, so their time counts.
_TIMED = (Status.OK, Status.CRASHED, Status.OUT_OF_MEMORY)
_ANY_STATUS = ("peak_rss_bytes", "peak_device_bytes")
_NOT_WATCHED = ("gc_gen0", "gc_gen1", "gc_gen2", "system_s", "page_faults_per_step")
_COPIED = ("samples", "tokens", "loss", "learning_rate", "rss_bytes", "device_bytes", "gc_s")
STRETCH_COLUMNS = (
    *("rank", "first_step", "last_step", "steps", "began_s", "seconds", "step_s", "longest_step_s"),
    *("samples_per_s", *_COPIED, *(f"{part.replace('-', '_')}_s" for part in PARTS)),
)


def add_timeline(row: Row, timeline: Timeline) -> None:
    record = row.record
    assert record
    is_timed = record.status in _TIMED and bool(record.rounds)
    for name in METRICS if is_timed else _ANY_STATUS:
        setattr(row, name, METRICS[name].of_rounds(record.rounds))
    for name in _NOT_WATCHED:
        setattr(row, name, None)
    if is_timed:
        add_speed(row, record)
    # The whole run was timed, so its speed does not depend on a choice of steps.
    row.drift = row.speed_note = row.heap_luck = row.compiled_beside = None
    row.levers = None if timeline.lead.launch.levers == NONE else timeline.lead.launch.levers

    course = row.course = course_of(timeline)
    row.steps = timeline.lead.steps
    row.wall_s = sum(course.parts.values())
    row.training_share = course.parts[TRAINING] / row.wall_s if row.wall_s else None
    losses = [one.loss for one in timeline.lead.stretches if one.loss is not None]
    row.loss = losses[-1] if losses and timeline.lead.training.loss_is_finite else None
    leak = course.leak
    row.growth_bytes_per_step = leak.bytes_per_step if leak else None
    row.steps_until_full = leak.steps_until_full if leak else None
    row.grows_on_device = leak.is_on_device if leak else None


def stretch_rows(timeline: Timeline) -> Iterator[dict[str, Any]]:
    for rank in timeline.ranks:
        for one in rank.stretches:
            is_timed = one.first_step > 1 and one.seconds > 0  # the first holds the start-up
            is_counted = bool(one.samples) and not rank.training.uncounted
            row = {name: getattr(one, name) for name in _COPIED}
            row |= {f"{part.replace('-', '_')}_s": s for part, s in parts_of(one).items()}
            yield row | {
                "rank": rank.process.rank,
                "first_step": one.first_step,
                "last_step": one.last_step,
                "steps": one.steps,
                "began_s": one.began_s,
                "seconds": one.seconds,
                "samples": one.samples if is_counted else None,
                "step_s": one.seconds / one.steps if is_timed else None,
                "longest_step_s": one.longest_s if is_timed else None,
                "samples_per_s": one.samples / one.seconds if is_timed and is_counted else None,
            }
