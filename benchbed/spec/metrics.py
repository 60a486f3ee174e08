"""Every figure of a row, defined once. Columns, tables, charts, exports and the gate read this."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import itemgetter
from statistics import fmean, quantiles
from typing import Any, Literal

from benchbed.spec.record import Round

LEAST_LEAK_BYTES = 8 * 1024  # a step

Unit = Literal["count", "bytes", "seconds", "share", "ratio", "flops", "number"]
Reading = Callable[[Round], float | None]


@dataclass(frozen=True)
class Gate:
    """How a change in a metric is judged."""

    name: str  # in `--metrics`
    alpha_share: float  # of the false alarms
    # The smallest change that matters, from the threshold and the base's seconds a step.
    floor: Callable[[float, float], float]
    least_share: float = 0  # of the base's own figure, where that is more than the floor
    lone_noise: float = 0  # the spread assumed of a figure that only one process gave
    relative: bool = False
    more_is_better: bool = False
    is_timing: bool = False  # timings drift between runs, and get `slower` or `faster`
    of_round: Reading | None = None  # where it judges another figure than the column's


@dataclass(frozen=True)
class Metric:
    title: str
    unit: Unit
    of_round: Reading | None = None  # without it, `analysis/rows.py` derives the figure
    combine: Callable[[list[float]], float] = fmean
    weight: Callable[[Round], float] | None = None  # of each round, in a mean of rates
    log_scale: bool = False
    heading: str | None = None  # in tables for people, if it is shown there
    wide_only: bool = False  # shown in the report's table, and not in a terminal's
    exported: bool = False  # in pytest-benchmark's `extra_info`
    gate: Gate | None = None

    def of_rounds(self, rounds: list[Round]) -> float | None:
        read = self.of_round
        known = [(v, one) for one in rounds if read and (v := read(one)) is not None]
        values = [value for value, _ in known]
        if values and self.weight:
            return fmean(values, [self.weight(one) for _, one in known])
        return self.combine(values) if values else None


def _metric(title: str, unit: Unit, of_round: Reading | None = None, **more: Any) -> Any:
    return field(default=None, metadata={"metric": Metric(title, unit, of_round, **more)})


def _stored(path: str) -> Reading:
    """Reads a round's field, such as `usage.gpu.utilization`. None if any part is absent."""

    def read(one: Round) -> float | None:
        value: Any = one
        for name in path.split("."):
            value = None if value is None else getattr(value, name)
        return value

    return read


def _ratio(top: str, bottom: str) -> Reading:
    def read(one: Round) -> float | None:
        above, below = _stored(top)(one), _stored(bottom)(one)
        return above / below if above is not None and below else None

    return read


def _collections(generation: int) -> Reading:
    return lambda one: one.churn.gc_collections[generation] if one.churn else None


def percentile(calls: list[float], percent: int) -> float | None:
    """None unless five calls or more lie beyond it: 10 for the median, and 500 for p99."""
    return quantiles(calls, n=100)[percent - 1] if len(calls) * (100 - percent) >= 500 else None


def _peak_on_own_device(one: Round) -> float | None:
    return one.usage.device_memory.peak if one.usage.device_memory else one.usage.peak_rss_bytes


_FIRST = itemgetter(0)
_BY_STEPS, _BY_SECONDS = _stored("steps"), _stored("seconds")


@dataclass(kw_only=True, eq=False)
class Figures:
    """What was not measured is None, never zero. Totals are those of one round."""

    samples_per_s: float | None = _metric(
        "samples/s", "count", log_scale=True, heading="samples/s", exported=True
    )
    samples_per_s_low: float | None = _metric("samples/s, low end", "count")
    samples_per_s_high: float | None = _metric("samples/s, high end", "count")
    tokens_per_s: float | None = _metric("tokens/s", "count", log_scale=True, heading="tokens/s")
    speedup: float | None = _metric("speed-up", "ratio", log_scale=True, heading="speed-up")
    speedup_low: float | None = _metric("speed-up, low end", "ratio")
    speedup_high: float | None = _metric("speed-up, high end", "ratio")
    step_s: float | None = _metric(
        "time a step",
        "seconds",
        heading="step",
        exported=True,
        gate=Gate(
            "time",
            0.8,
            lambda threshold, _: threshold,
            lone_noise=0.1,
            relative=True,
            is_timing=True,
            of_round=_stored("step_s"),
        ),
    )
    latency_p50_s: float | None = _metric(
        "median latency",
        "seconds",
        log_scale=True,
        heading="p50",
        exported=True,
        gate=Gate(
            "latency",
            0.1,
            lambda threshold, _: threshold,
            lone_noise=0.1,
            relative=True,
            is_timing=True,
            of_round=lambda one: percentile(one.call_seconds, 50),
        ),
    )
    latency_p99_s: float | None = _metric(
        "99th-percentile latency",
        "seconds",
        log_scale=True,
        heading="p99",
        exported=True,
        gate=Gate(
            "p99",
            0.03,
            lambda threshold, _: max(threshold, 0.25),
            lone_noise=0.3,
            relative=True,
            of_round=lambda one: percentile(one.call_seconds, 99),
        ),
    )
    train_s: float | None = _metric(
        "training time", "seconds", _stored("seconds"), log_scale=True, heading="time"
    )
    compile_s: float | None = _metric(
        "set-up and compiling",
        "seconds",
        _stored("compile_s"),
        combine=_FIRST,  # later rounds may find it cached
        heading="set-up",
        wide_only=True,
        # Stored runs build several cases at once, so only the gate's pairs give a reading.
        gate=Gate("start", 0.02, lambda *_: 1.0, least_share=0.25, of_round=lambda _: None),
    )
    accuracy: float | None = _metric(
        "test accuracy",
        "share",
        _stored("last_epoch.accuracy"),
        heading="accuracy",
        gate=Gate("accuracy", 0.05, lambda *_: 0.01, lone_noise=0.002, more_is_better=True),
    )
    allocs: float | None = _metric("allocations", "count", log_scale=True)
    alloc_bytes: float | None = _metric("allocated", "bytes", log_scale=True, heading="allocated")
    allocs_per_step: float | None = _metric(
        "allocations a step",
        "count",
        _stored("usage.allocations.count_per_step"),
        combine=_FIRST,
        log_scale=True,
        exported=True,
    )
    alloc_bytes_per_step: float | None = _metric(
        "allocated a step",
        "bytes",
        _stored("usage.allocations.bytes_per_step"),
        combine=_FIRST,
        log_scale=True,
        heading="allocated/step",
        exported=True,
        gate=Gate("bytes", 0.05, lambda *_: 256 * 1024),
    )
    gc_s: float | None = _metric(
        "time in GC",
        "seconds",
        _stored("churn.gc_s"),
        gate=Gate(
            "gc",
            0.05,
            lambda threshold, step_s: threshold * step_s,
            of_round=_ratio("churn.gc_s", "steps"),
        ),
    )
    gc_share: float | None = _metric(
        "share of time in GC",
        "share",
        _ratio("churn.gc_s", "seconds"),
        weight=_BY_SECONDS,
        heading="GC",
        exported=True,
    )
    page_faults_per_step: float | None = _metric(
        "page faults a step", "number", _ratio("churn.page_faults", "steps"), weight=_BY_STEPS
    )
    peak_rss_bytes: float | None = _metric(
        "peak host memory (RSS)",
        "bytes",
        _stored("usage.peak_rss_bytes"),
        combine=max,
        heading="peak RSS",
        wide_only=True,
        gate=Gate(
            "memory",
            0.05,
            lambda threshold, _: max(threshold, 0.05),
            lone_noise=0.01,
            relative=True,
            of_round=_peak_on_own_device,
        ),
    )
    peak_device_bytes: float | None = _metric(
        "peak device memory in use",
        "bytes",
        _stored("usage.device_memory.peak"),
        combine=max,
        heading="peak device",
        wide_only=True,
    )
    rounds: float | None = _metric("rounds", "number", lambda _: 1, combine=sum)
    steps: float | None = _metric("steps", "count", _stored("steps"))
    epochs: float | None = _metric(
        "epochs", "number", lambda one: len(one.epochs) or None, combine=_FIRST
    )
    flops_per_s: float | None = _metric("useful FLOP/s", "flops", heading="GFLOP/s")
    peak_share: float | None = _metric(
        "share of the device's peak rate", "share", heading="of peak"
    )
    input_wait_share: float | None = _metric(
        "share of time waiting for batches",
        "share",
        _ratio("input_wait_s", "seconds"),
        weight=_BY_SECONDS,
        heading="input wait",
    )
    recompile_share: float | None = _metric(
        "share of time compiling", "share", _ratio("recompile_s", "seconds"), weight=_BY_SECONDS
    )
    loss: float | None = _metric("loss", "number", _stored("last_epoch.loss"))
    time_to_target_s: float | None = _metric(
        "time to the target accuracy", "seconds", log_scale=True, heading="to target"
    )
    gpu_payback_steps: float | None = _metric(
        "steps until the GPU has paid for its set-up", "count"
    )
    compile_payback_steps: float | None = _metric(
        "steps until compiling has paid, against eager", "count"
    )
    classes_predicted: float | None = _metric(
        "classes predicted", "number", _stored("classes_predicted"), combine=_FIRST
    )
    alloc_pass_steps: float | None = _metric(
        "steps in the allocation pass", "number", _stored("usage.allocations.steps"), combine=_FIRST
    )
    gc_gen0: float | None = _metric("young collections", "count", _collections(0))
    gc_gen1: float | None = _metric("middle collections", "count", _collections(1))
    gc_gen2: float | None = _metric("full collections", "count", _collections(2))
    system_s: float | None = _metric("system time", "seconds", _stored("churn.system_s"))
    reserved_device_bytes: float | None = _metric(
        "reserved device memory", "bytes", _stored("usage.device_memory.reserved"), combine=max
    )
    device_allocs: float | None = _metric(
        "device allocations", "count", _stored("usage.device_memory.allocations")
    )
    device_alloc_bytes: float | None = _metric("allocated on the device", "bytes")
    device_gc_share: float | None = _metric("share of time managing GPU memory", "share")
    device_alloc_retries: float | None = _metric(
        "retried device allocations", "count", _stored("usage.device_memory.retries"), combine=max
    )
    gpu_utilization: float | None = _metric(
        "GPU utilisation", "share", _stored("usage.gpu.utilization")
    )
    joules_per_sample: float | None = _metric(
        "joules a sample", "number", _stored("usage.gpu.joules_per_sample")
    )
    slowdown: float | None = _metric("late epochs' time ÷ early ones'", "ratio")
    growth_bytes_per_step: float | None = _metric(
        "memory growth a step",
        "bytes",
        gate=Gate(
            "growth",
            0.05,
            lambda *_: LEAST_LEAK_BYTES,
            of_round=_stored("usage.held_bytes_per_step"),
        ),
    )
    steps_until_full: float | None = _metric("steps until memory is full", "count")
    freed_by_collection_bytes: float | None = _metric("freed by a collection", "bytes")
    wall_s: float | None = _metric("wall clock", "seconds", heading="wall clock")
    training_share: float | None = _metric(
        "share of the wall clock in training steps", "share", heading="in training"
    )
    scaling_efficiency: float | None = _metric(
        "speed of a rank, over that with the fewest ranks", "share", heading="efficiency"
    )


METRICS: dict[str, Metric] = {one.name: one.metadata["metric"] for one in fields(Figures)}
