"""A flat row for each case. What was not measured is None, never zero."""

import statistics
from collections.abc import Iterable
from typing import Any

import msgspec

from benchbed.analysis.statistics import geometric_interval, growth_per_step, slowdown
from benchbed.spec import BenchbedError, Status
from benchbed.spec.case import AXES
from benchbed.spec.record import Record, Round
from benchbed.spec.sweep import Sweep
from benchbed.store.sources import Source

Row = dict[str, Any]

FIGURES = (
    *("samples_per_s", "samples_per_s_low", "samples_per_s_high", "step_s", "train_s", "compile_s"),
    *("accuracy", "allocs", "alloc_bytes", "allocs_per_step", "alloc_bytes_per_step"),
    *("gc_s", "gc_share", "page_faults_per_step", "peak_rss_bytes", "peak_device_bytes"),
    *("rounds", "steps", "epochs", "flops_per_s", "loss", "time_to_target_s", "classes_predicted"),
    *("alloc_pass_steps", "gc_gen0", "gc_gen1", "gc_gen2", "system_s"),
    *("reserved_device_bytes", "device_allocs", "device_alloc_bytes", "device_alloc_retries"),
    *("gpu_utilization", "joules_per_sample", "slowdown"),
    *("growth_bytes_per_step", "steps_until_full", "freed_by_collection_bytes"),
)
COLUMNS = (
    *AXES,
    *("status", "reason", "technique", "findings"),
    *FIGURES,
    *("verified", "allocs_estimated", "gpu_throttled", "contention", "unmeasured"),
    *("name", "id", "run", "data", "init", "machine", "versions", "code"),
    *("started", "commit", "commit_time"),
)
# What makes two rows different experiments, beside where and when they ran.
IDENTITY = ("name", *AXES, "data", "init")


def source_rows(source: Source, samples: float | None = None) -> list[Row]:
    """`samples` is how many an imported timing trained on, which its file does not say."""
    if samples is not None and not 0 < samples < float("inf"):
        raise BenchbedError(f"samples must be a positive number, not {samples}")
    rows = [_imported_row(row, samples) for row in source.imported]
    rows += [_record_row(record, source) for record in source.records]
    return [dict.fromkeys(COLUMNS) | row | {"run": source.name, "findings": []} for row in rows]


def _imported_row(row: Row, samples: float | None) -> Row:
    seconds = row.get("train_s") or row.get("step_s")
    return row | {
        "status": Status.IMPORTED.value,
        "reason": "imported and unverified",
        "verified": False,
        "samples_per_s": samples / seconds if samples and seconds else None,
    }


def _record_row(record: Record, source: Source) -> Row:
    manifest, ok = source.manifest, record.status == Status.OK and bool(record.rounds)
    sweep = manifest.sweep if manifest else Sweep()
    row = msgspec.structs.asdict(record.case) | {
        "status": record.status.value,
        "reason": record.reason,
        "technique": record.evidence and record.evidence.technique,
        "verified": ok,
        "id": record.id,
        "machine": record.machine and str(record.machine),
        "versions": record.software and record.software.versions,
        "code": record.software and record.software.code,
    }
    if manifest:
        row |= {name: getattr(manifest, name) for name in ("started", "commit", "commit_time")}
        row |= {"init": manifest.inputs.get("init")}
        row |= {"data": manifest.inputs.get("data")} if record.case.workload == "mnist" else {}
    if ok:
        row |= _speed(record) | _learning(record.rounds, sweep) | _statistics(record.rounds)
    if record.rounds and (sweep.epochs or not ok):
        row |= _growth(record, sweep)
    return row


def _speed(record: Record) -> Row:
    rounds, batch_size = record.rounds, record.case.batch_size
    speed, low, high = geometric_interval([batch_size / one.step_s for one in rounds])
    return {
        "samples_per_s": speed,
        "samples_per_s_low": low,
        "samples_per_s_high": high,
        "step_s": batch_size / speed,
        "train_s": _mean(sum(one.block_seconds) for one in rounds),
        "compile_s": rounds[0].compile_s,  # later rounds may find it cached
        "rounds": len(rounds),
        "steps": _mean(sum(one.block_steps) for one in rounds),
        "flops_per_s": record.flops_per_step and record.flops_per_step * speed / batch_size,
        "contention": next(filter(None, (one.usage.contention for one in rounds)), None),
        "unmeasured": rounds[0].usage.unmeasured or None,
    }


def _learning(rounds: list[Round], sweep: Sweep) -> Row:
    if not all(one.epochs for one in rounds):
        return {}
    reached = [_time_to(sweep.target_accuracy, one) for one in rounds]
    return {
        "epochs": len(rounds[0].epochs),
        "accuracy": _mean(one.epochs[-1].accuracy for one in rounds),
        "loss": _mean(one.epochs[-1].loss for one in rounds),
        "time_to_target_s": None if None in reached else _mean(reached),
        "classes_predicted": rounds[0].classes_predicted,
        "slowdown": _least(slowdown([epoch.seconds for epoch in one.epochs]) for one in rounds),
    }


def _time_to(target: float, one: Round) -> float | None:
    elapsed = 0.0
    for epoch in one.epochs:
        elapsed += epoch.seconds
        if (epoch.accuracy or 0) >= target:
            return elapsed
    return None


def _statistics(rounds: list[Round]) -> Row:
    """Totals are those of one round, like `train_s`."""
    steps = statistics.fmean(sum(one.block_steps) for one in rounds)
    seconds = statistics.fmean(sum(one.block_seconds) for one in rounds)
    usages = [one.usage for one in rounds]
    row: Row = {"peak_rss_bytes": _most(usage.peak_rss_bytes for usage in usages)}
    if counted := next(filter(None, (usage.allocations for usage in usages)), None):
        count, size = counted.count / counted.steps, counted.bytes / counted.steps
        row |= {"allocs_per_step": count, "alloc_bytes_per_step": size}
        row |= {"allocs": round(count * steps), "alloc_bytes": round(size * steps)}
        row |= {"allocs_estimated": True, "alloc_pass_steps": counted.steps}
    if churns := [one.churn for one in rounds if one.churn]:
        row["gc_s"] = _mean(churn.gc_s for churn in churns)
        row["gc_share"] = row["gc_s"] / seconds
        row |= {f"gc_gen{g}": _mean(churn.gc_collections[g] for churn in churns) for g in range(3)}
        row["page_faults_per_step"] = statistics.fmean(c.page_faults for c in churns) / steps
        row["system_s"] = _mean(churn.system_s for churn in churns)
    if memories := [usage.device_memory for usage in usages if usage.device_memory]:
        row["peak_device_bytes"] = _most(memory.peak for memory in memories)
        row["reserved_device_bytes"] = _most(memory.reserved for memory in memories)
        row["device_allocs"] = _mean(memory.allocations for memory in memories)
        row["device_alloc_retries"] = _most(memory.retries for memory in memories)
    if cards := [usage.gpu for usage in usages if usage.gpu]:
        row["gpu_utilization"] = _mean(card.utilization for card in cards)
        row["gpu_throttled"] = _most(card.throttled for card in cards)
        row["joules_per_sample"] = _mean(card.joules_per_sample for card in cards)
    return row


def _growth(record: Record, sweep: Sweep) -> Row:
    """Of the device's memory if that grows, or else of the host's."""
    last, on_gpu = record.rounds[-1], record.case.on_gpu
    card = last.usage.gpu.memory_bytes if last.usage.gpu else None
    host = record.machine.memory_bytes if record.machine else None
    pools = [(last.block_rss_bytes, (not on_gpu and sweep.memory_limit) or host)]
    if on_gpu:
        pools.insert(0, (last.block_device_bytes, sweep.memory_limit or card))
    rate = None
    for memory, room in pools:
        if rate := growth_per_step(last.block_steps, memory):
            return {
                "growth_bytes_per_step": rate,
                "steps_until_full": room and max(0, round((room - (memory[-1] or 0)) / rate)),
                "freed_by_collection_bytes": last.usage.freed_by_collection_bytes,
                "steps": sum(last.block_steps),
            }
    return {"growth_bytes_per_step": rate}


def _measured(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if value is not None]


def _mean(values: Iterable[float | None]) -> float | None:
    return statistics.fmean(known) if (known := _measured(values)) else None


def _most(values: Iterable[Any]) -> Any:
    return max(_measured(values), default=None)


def _least(values: Iterable[Any]) -> Any:
    return min(_measured(values), default=None)
