"""What each plot shows, and the ratios that two of them need."""

import math
from collections.abc import Callable

from benchbed.analysis.canvas import Chart, Quantity
from benchbed.analysis.labels import group
from benchbed.analysis.rows import IDENTITY, Row

BATCH_SIZE = Quantity("batch_size", "batch size", "plain", log=True)
EPOCH = Quantity("epoch", "epoch", "plain")

THROUGHPUT = Chart(
    "Training throughput",
    BATCH_SIZE,
    (Quantity("samples_per_s", "samples/s (bars: 95% interval)", log=True),),
)
TIME = Chart("Training time", BATCH_SIZE, (Quantity("train_s", "time", "seconds", log=True),))
GPU_SPEEDUP = Chart(
    "GPU speed-up",
    BATCH_SIZE,
    (Quantity("ratio", "GPU ÷ CPU speed", "ratio", log=True),),
    parity=("break-even", "batch {:,.0f}"),
)
SPARSE = Chart(
    "Sparse against dense",
    Quantity("density", "density", "plain", log=True),
    (Quantity("ratio", "speed ÷ dense speed", "ratio", log=True),),
    parity=("crossover", "density {:.2g}"),
)
ALLOCATIONS = Chart(
    "Host allocations",
    BATCH_SIZE,
    (
        Quantity("alloc_bytes_per_step", "allocated a step", "bytes", log=True),
        Quantity("allocs_per_step", "allocations a step", log=True),
    ),
)
TOTAL_ALLOCATIONS = Chart(
    "Host allocations in all",
    BATCH_SIZE,
    (
        Quantity("alloc_bytes", "allocated", "bytes", log=True),
        Quantity("allocs", "allocations", log=True),
    ),
)
GC = Chart(
    "Garbage collection and page faults",
    BATCH_SIZE,
    (
        Quantity("gc_share", "share of time in GC", "share"),
        Quantity("page_faults_per_step", "page faults a step", "plain"),
    ),
)
MEMORY = Chart(
    "Peak memory",
    BATCH_SIZE,
    (
        Quantity("peak_rss_bytes", "peak host memory (RSS)", "bytes"),
        Quantity("peak_device_bytes", "peak device memory in use", "bytes"),
    ),
)
EPOCHS = Chart(
    "Memory and time by epoch",
    EPOCH,
    (
        Quantity("rss_bytes", "host memory (RSS)", "bytes"),
        Quantity("device_bytes", "device memory in use", "bytes"),
        Quantity("seconds", "time an epoch", "seconds"),
    ),
)
ACCURACY = Chart(
    "Accuracy against time",
    Quantity("train_s", "training time", "seconds", log=True),
    (Quantity("accuracy", "test accuracy", "share"),),
)


def gpu_over_cpu(rows: list[Row]) -> list[Row]:
    return _ratios(rows, ("device",), lambda row: row.get("device") == "cpu")


def sparse_over_dense(rows: list[Row]) -> list[Row]:
    ignored = "weights", "density", "pattern", "layout"
    return _ratios(rows, ignored, lambda row: row.get("weights") == "dense")


def _ratios(rows: list[Row], ignored: tuple[str, ...], is_base: Callable[[Row], bool]) -> list[Row]:
    """Each row's speed over that of its twin on the same machine, from its own run if possible."""
    ratios = []
    for twins in group(rows, [a for a in (*IDENTITY, "machine") if a not in ignored]).values():
        bases = {row.get("run"): row for row in twins if is_base(row)}
        for row in twins if bases else ():
            if not is_base(row):
                ratios.append(row | _ratio(row, bases.get(row.get("run")) or [*bases.values()][-1]))
    return ratios


def _ratio(row: Row, base: Row) -> Row:
    if row.get("samples_per_s") and base.get("samples_per_s"):
        ratio = row["samples_per_s"] / base["samples_per_s"]
    elif row.get("train_s") and base.get("train_s"):  # imported times of the same work
        return {"ratio": base["train_s"] / row["train_s"]}
    else:
        return {"ratio": None, "status": base["status"] if row["status"] == "ok" else row["status"]}
    if not (row.get("samples_per_s_high") and base.get("samples_per_s_high")):
        return {"ratio": ratio}
    spread = math.hypot(
        *(math.log(r["samples_per_s_high"] / r["samples_per_s"]) for r in (row, base))
    )
    return {
        "ratio": ratio,
        "ratio_low": ratio / math.exp(spread),
        "ratio_high": ratio * math.exp(spread),
    }
