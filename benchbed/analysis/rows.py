"""From a run's records, or another tool's figures, to rows."""

import statistics
from typing import Any

from benchbed.analysis.heap_luck import heap_luck
from benchbed.analysis.row import Row
from benchbed.analysis.speeds import add_speed
from benchbed.analysis.watched.rows import add_timeline
from benchbed.spec import BenchbedError, Status, levers
from benchbed.spec.metrics import LEAST_LEAK_BYTES, METRICS
from benchbed.spec.record import Manifest, Record, Round
from benchbed.spec.sweep import Sweep
from benchbed.stats.trends import growth_per_step, slowdown
from benchbed.store.sources import Source
from benchbed.subjects import kind_of


def source_rows(source: Source, samples: float | None = None) -> list[Row]:
    """`samples` is how many an imported timing trained on, which its file does not say."""
    if samples is not None and not 0 < samples < float("inf"):
        raise BenchbedError(f"samples must be a positive number, not {samples}")
    rows = [_imported_row(columns, samples) for columns in source.imported]
    rows += [record_row(record, source.manifest) for record in source.records]
    for row in rows:
        row.run = source.name
        if row.id in source.timelines:
            add_timeline(row, source.timelines[row.id])
    return rows


def _imported_row(columns: dict[str, Any], samples: float | None) -> Row:
    row = Row.from_columns(columns)
    row.status, row.reason = Status.IMPORTED.value, "imported and unverified"
    if samples and (seconds := row.train_s or row.step_s):
        row.samples_per_s = samples / seconds
    return row


def record_row(record: Record, manifest: Manifest | None = None) -> Row:
    """The row of one record. Speed-ups and findings need other rows, and are added later."""
    sweep = manifest.sweep if manifest else Sweep()
    kind = kind_of(record.case)
    row = Row(
        axes=record.case.axes | record.observed_axes,
        own_axes=[name for name, _ in record.case.own_axes],
        record=record,
        status=record.status.value,
        reason=record.reason,
        technique=record.evidence.technique if record.evidence else None,
        verified=record.status == Status.OK and bool(record.rounds),
        id=record.id,
        ranks=record.ranks,
        description=record.description,
        levers=levers.NONE if kind.takes_levers else None,
        has_own_batch_size="batch_size" in record.observed_axes,
        has_own_threads="threads" in record.observed_axes,
        machine=str(record.machine) if record.machine else None,
    )
    if record.software:
        row.versions, row.code = record.software.versions, record.software.code
        row.tuning = record.software.tuning or None
    if manifest:
        row.started, row.commit = manifest.started, manifest.commit
        row.commit_time, row.init = manifest.commit_time, manifest.inputs.get("init")
        row.data = manifest.inputs.get("data") if record.case.workload == "mnist" else None
    if row.verified:
        _add_measured(row, record.rounds)
        row.verification, row.verification_note = record.verification.value, record.why_no_twin
        row.heap_luck = heap_luck(record)
        add_speed(row, record)
        _add_learning(row, record.rounds, sweep)
    may_leak = sweep.epochs or "growth" in kind.further_passes or not row.verified
    if record.rounds and may_leak:
        _add_growth(row, record, sweep)
    return row


def _add_measured(row: Row, rounds: list[Round]) -> None:
    for name, metric in METRICS.items():
        setattr(row, name, metric.of_rounds(rounds))
    if row.steps and row.allocs_per_step is not None and row.alloc_bytes_per_step is not None:
        row.allocs = round(row.allocs_per_step * row.steps)
        row.alloc_bytes = round(row.alloc_bytes_per_step * row.steps)
        row.allocs_estimated = True
    cards = [one.usage.gpu for one in rounds if one.usage.gpu]
    row.gpu_throttled = max((c.throttled for c in cards if c.throttled is not None), default=None)
    row.contention = next(filter(None, (one.usage.contention for one in rounds)), None)
    row.compiled_beside = rounds[0].compiled_beside
    row.unmeasured = rounds[0].usage.unmeasured or None


def _add_learning(row: Row, rounds: list[Round], sweep: Sweep) -> None:
    times_to_target, slowdowns = [], []
    for one in rounds:
        if (seconds := _time_to(sweep.target_accuracy, one)) is not None:
            times_to_target.append(seconds)
        if ratio := slowdown([epoch.seconds for epoch in one.epochs]):
            slowdowns.append(ratio)
    if len(times_to_target) == len(rounds):
        row.time_to_target_s = statistics.fmean(times_to_target)
    row.slowdown = min(slowdowns, default=None)


def _time_to(target: float, one: Round) -> float | None:
    """The training time until the accuracy first reached the target."""
    for _, seconds, accuracy in one.curve:
        if accuracy >= target:
            return seconds
    seconds = 0.0
    for epoch in one.epochs:
        seconds += epoch.seconds
        if (epoch.accuracy or 0) >= target:
            return seconds
    return None


def _add_growth(row: Row, record: Record, sweep: Sweep) -> None:
    """Add the growth of the device's memory if that grows, and otherwise that of the host's."""
    last, on_gpu = record.rounds[-1], record.case.on_gpu
    card = last.usage.gpu.memory_bytes if last.usage.gpu else None
    host = record.machine.memory_bytes if record.machine else None
    pools = [(last.block_rss_bytes, (not on_gpu and sweep.memory_limit) or host)]
    if on_gpu:
        pools.insert(0, (last.block_device_bytes, sweep.memory_limit or card))
    for memory, room in pools:
        rate = growth_per_step(last.block_steps, memory)
        if rate and memory is last.block_rss_bytes and last.usage.refilled_free_heap:
            rate = 0.0
        row.growth_bytes_per_step = rate
        if rate:
            row.grows_on_device = memory is last.block_device_bytes
            row.steps_until_full = room and max(0, round((room - (memory[-1] or 0)) / rate))
            row.freed_by_collection_bytes = last.usage.freed_by_collection_bytes
            row.steps = last.steps
            return
    # Too slow a leak for the RSS to show in one round.
    if (held := record.rounds[0].usage.held_bytes_per_step) is not None:
        row.grows_on_device = None if on_gpu else False
        row.growth_bytes_per_step = held if held >= LEAST_LEAK_BYTES else 0.0
        if row.growth_bytes_per_step and not on_gpu and (room := pools[-1][1]):
            row.steps_until_full = max(0, round((room - (row.peak_rss_bytes or 0)) / held))
