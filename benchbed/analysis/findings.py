"""Findings: plain sentences with their figures and a next step."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from benchbed.analysis.labels import alike_but_for, label, naming_axes
from benchbed.analysis.rows import Row
from benchbed.spec.text import format_bytes, format_seconds

_PAGE_BYTES = 4096
NEXT_STEPS = {
    "collapsed": "Run `benchbed verify` on this case to see where it goes wrong.",
    "memory-growth": "Look for tensors that are kept from step to step, such as a list of losses.",
    "gpu-idle": "Check that both the model and the data are moved to the GPU.",
    "gc-heavy": "Reuse buffers, or make fewer short-lived objects a step.",
    "heap-churn": "Reuse buffers. Running with --heap steady,default shows what it costs.",
    "slowdown": "Plot the epochs, and check memory, heat and other load.",
    "launch-bound": "Use a larger batch, or mode tuned if this is not it.",
    "throughput-drop": "Use the smaller batch; `benchbed profile` shows what grew.",
    "noisy": "Stop other work, or raise --rounds and --seconds.",
}


class Finding(NamedTuple):
    code: str
    case: str
    sentence: str


Found = Iterator[tuple[Row, str]]


def find(rows: list[Row]) -> list[Finding]:
    """Also sets each row's `findings` to its codes."""
    axes, findings = naming_axes(rows), []
    for code, rule in _RULES.items():
        for row, sentence in rule(rows):
            row["findings"].append(code)
            findings.append(Finding(code, label(row, axes), sentence))
    return findings


def _collapsed(rows: list[Row]) -> Found:
    for row in rows:
        if row["classes_predicted"] == 1 and row["accuracy"] < 1:
            yield row, f"every test row is given one class (accuracy {row['accuracy']:.1%})."


def _memory_growth(rows: list[Row]) -> Found:
    for row in rows:
        if not (rate := row["growth_bytes_per_step"]):
            continue
        sentence, left = f"memory grows by {format_bytes(rate)} a step", row["steps_until_full"]
        if row["status"] == "out-of-memory":
            sentence += f", and ran out after about {row['steps']:,.0f} steps"
        elif left is not None:
            when = f" ({format_seconds(left * row['step_s'])})" if row["step_s"] else ""
            sentence += f", and would run out in {left:,} more steps{when}"
        freed = row["freed_by_collection_bytes"]
        if freed is not None and freed > rate * row["steps"] / 3:
            sentence += f". A collection frees {format_bytes(freed)}: a reference cycle holds it"
        elif freed is not None:
            sentence += ". A collection does not free it"
        yield row, sentence + "."


def _gpu_idle(rows: list[Row]) -> Found:
    """A verified GPU row has shown where it ran, so only imported rows can be suspected."""
    for twins in alike_but_for((row for row in rows if row["status"] == "imported"), "device"):
        cpu = next((row for row in twins if row["device"] == "cpu"), None)
        for row in twins:
            if cpu and str(row["device"]).startswith("gpu") and _repeats(row, cpu):
                yield row, (
                    f"its time ({format_seconds(row['train_s'])}) and allocated host bytes "
                    f"({format_bytes(row['alloc_bytes'])}) repeat the CPU's, so it probably "
                    "never ran on the GPU."
                )  # fmt: skip


def _repeats(gpu: Row, cpu: Row) -> bool:
    return all(
        gpu[column] and cpu[column] and abs(gpu[column] / cpu[column] - 1) < within
        for column, within in (("train_s", 0.1), ("alloc_bytes", 0.05))
    )


def _gc_heavy(rows: list[Row]) -> Found:
    for row in rows:
        if (row["gc_share"] or 0) >= 0.2:
            yield row, f"the collector takes {row['gc_share']:.0%} of the time."


def _heap_churn(rows: list[Row]) -> Found:
    for row in rows:
        faults = row["page_faults_per_step"] or 0
        # Touching each page once is a start, or a leak. Churn is touching them again.
        if faults < 100 or faults * row["steps"] * _PAGE_BYTES < (row["peak_rss_bytes"] or 0):
            continue
        if row["system_s"] >= 0.05 * row["train_s"]:
            system, step = (
                format_seconds(row["system_s"] / row["steps"]),
                format_seconds(row["step_s"]),
            )
            yield row, f"{faults:,.0f} page faults and {system} of system time in a step of {step}."


def _slowdown(rows: list[Row]) -> Found:
    for row in rows:
        if (times := row["slowdown"] or 0) >= 1.5:
            yield row, f"late epochs take at least {times:.1f} times as long as early ones."


def _by_batch_size(rows: list[Row]) -> Iterator[list[Row]]:
    timed = (row for row in rows if row["samples_per_s"] and row["batch_size"])
    for series in alike_but_for(timed, "batch_size"):
        yield sorted(series, key=lambda row: row["batch_size"])


def _launch_bound(rows: list[Row]) -> Found:
    on_gpu = [row for row in rows if row["verified"] and row["device"].startswith("gpu")]
    for series in _by_batch_size(on_gpu):
        for row in series:
            larger = next((r for r in series if r["batch_size"] >= 2 * row["batch_size"]), None)
            if not larger:
                continue
            more_samples = larger["batch_size"] / row["batch_size"] - 1
            if larger["step_s"] / row["step_s"] - 1 < 0.1 * more_samples:
                yield row, (
                    f"a step takes {format_seconds(row['step_s'])}, and at batch "
                    f"{larger['batch_size']} only {format_seconds(larger['step_s'])}, so launching "
                    "kernels sets the time."
                )  # fmt: skip


def _throughput_drop(rows: list[Row]) -> Found:
    for series in _by_batch_size(rows):
        for smaller, row in pairwise(series):
            loss = 1 - row["samples_per_s"] / smaller["samples_per_s"]
            # Without intervals, only a drop too large for noise counts.
            clear = beats(smaller, row) if row["samples_per_s_high"] else loss > 0.25
            if loss > 0.1 and clear and row["batch_size"] > (before := smaller["batch_size"]):
                yield row, f"{loss:.0%} fewer samples a second than at batch {before}."


def _noisy(rows: list[Row]) -> Found:
    for row in rows:
        if row["contention"]:
            yield row, f"{row['contention']} while it was timed."
        elif row["samples_per_s_high"] and (spread := half_width(row)) > 0.25:
            yield row, f"its interval is ±{spread:.0%} over {row['rounds']} rounds."


def half_width(row: Row) -> float:
    return (row["samples_per_s_high"] - row["samples_per_s_low"]) / 2 / row["samples_per_s"]


def beats(row: Row, other: Row) -> bool:
    """Whether the intervals show one to be faster."""
    low, high = row["samples_per_s_low"], other["samples_per_s_high"]
    return bool(low and high and low > high)


_RULES: dict[str, Callable[[list[Row]], Found]] = {
    "collapsed": _collapsed,
    "memory-growth": _memory_growth,
    "gpu-idle": _gpu_idle,
    "gc-heavy": _gc_heavy,
    "heap-churn": _heap_churn,
    "slowdown": _slowdown,
    "launch-bound": _launch_bound,
    "throughput-drop": _throughput_drop,
    "noisy": _noisy,
}
