"""A case's speed: the work of its timed steps, over all the time that they took."""

import math
import statistics

from benchbed.analysis.row import SAMPLES, Row
from benchbed.spec.metrics import percentile
from benchbed.spec.record import Record, Round
from benchbed.stats.drift import drift_of_rounds, late_over_early
from benchbed.stats.intervals import geometric_interval
from benchbed.subjects import kind_of


def add_speed(row: Row, record: Record) -> None:
    rounds = record.rounds
    row.step_s = statistics.geometric_mean([one.step_s for one in rounds])
    if all(one.tokens for one in rounds):
        rates = [(one.tokens or 0) / one.seconds for one in rounds]
        row.tokens_per_s = statistics.geometric_mean(rates)

    speeds = [work_of(record, one) / one.seconds for one in rounds]
    groups = [one.group or f"{record.id} {index}" for index, one in enumerate(rounds)]
    row.log_speeds = dict(zip(groups, map(math.log, speeds), strict=True))
    row.unit = unit_of(record)
    if record.uncounted:
        row.unmeasured = (row.unmeasured or {}) | {"samples_per_s": how_to_count(record)}
        row.joules_per_sample = None
    else:
        interval = geometric_interval(speeds)
        row.samples_per_s, row.samples_per_s_low, row.samples_per_s_high = interval

    if all(one.tokens == 0 for one in rounds):
        row.tokens_per_s = 0.0
    if record.flops_per_step:
        row.flops_per_s = record.flops_per_step / row.step_s
        row.peak_share = record.peak_flops_per_s and row.flops_per_s / record.peak_flops_per_s
    calls = [call for one in rounds for call in one.call_seconds]
    row.latency_p50_s, row.latency_p99_s = percentile(calls, 50), percentile(calls, 99)
    if all(one.first_step for one in rounds):
        _add_coverage(row, record)
        _add_doubts(row, record)


def unit_of(record: Record) -> str:
    """What the case's work is measured in. Only speeds with the same unit can be compared."""
    if not record.uncounted:
        return SAMPLES
    if all(one.tokens for one in record.rounds):
        return "tokens"
    return f"steps at batch size {record.case.batch_size}, of shapes {record.uncounted.shapes}"


def work_of(record: Record, one: Round) -> int:
    """The work of a round's timed steps, in the case's unit."""
    if not record.uncounted:
        return sum(one.block_samples)
    return (one.tokens or 0) if unit_of(record) == "tokens" else one.steps


def how_to_count(record: Record) -> str:
    assert record.uncounted
    advice = kind_of(record.case).how_to_state_samples(record.has_batches)
    return f"{record.uncounted.reason}. To get samples/s, {advice}"


def _add_coverage(row: Row, record: Record) -> None:
    first_steps = [one.first_step or 1 for one in record.rounds]
    ends = [first + one.steps - 1 for first, one in zip(first_steps, record.rounds, strict=True)]
    row.first_timed_step, row.last_timed_step = min(first_steps), min(ends)
    if record.has_batches:
        passes = [one.steps / one.pass_steps if one.pass_steps else 0 for one in record.rounds]
        row.timed_passes = min(passes)


def _add_doubts(row: Row, record: Record) -> None:
    ratios = []
    for one in record.rounds:
        work = one.block_steps if record.uncounted else one.block_samples
        ratios.append(late_over_early(one.block_steps, work, one.block_seconds, one.pass_steps))
    row.drift = drift_of_rounds(ratios)
    if any(one.missed_updates for one in record.rounds):
        row.speed_note = "no timed step updated the weights"
    elif row.drift:
        row.speed_note = "its speed changes from the first timed steps to the last"
        # One whole pass has a true speed however its batches are ordered. One round may have
        # drifted with the machine.
        is_one_pass = 1 <= (row.timed_passes or 0) < 2
        if len(record.rounds) > 1 and not is_one_pass:
            row.samples_per_s = row.samples_per_s_low = row.samples_per_s_high = None
            row.tokens_per_s = None
            row.unmeasured = {"samples_per_s": row.speed_note} | (row.unmeasured or {})
