"""What the page's scripts are given: the rows, and how to name, compare and draw them."""

from typing import Any

from benchbed.analysis.coverage import limits_of, timed_steps
from benchbed.analysis.labels import (
    differing,
    group,
    heading,
    identity,
    in_order,
    label,
    naming_axes,
    phrase,
)
from benchbed.analysis.results import Results
from benchbed.analysis.row import Row
from benchbed.analysis.training import checks_passed
from benchbed.spec.case import AXES
from benchbed.spec.metrics import METRICS
from benchbed.stats.intervals import t_quantile
from benchbed.views.colours import OTHER_COLOURS, colour
from benchbed.views.tables import shown_figure, verified_by

_PLOTTED = (
    *("samples_per_s", "tokens_per_s", "speedup", "latency_p50_s", "latency_p99_s"),
    *("time_to_target_s", "step_s"),
    *("train_s", "peak_share", "compile_s", "gpu_payback_steps", "compile_payback_steps"),
    *("alloc_bytes_per_step", "alloc_bytes", "gc_share", "page_faults_per_step"),
    *("peak_rss_bytes", "peak_device_bytes", "input_wait_share"),
)
_INTERVAL_ENDS = ("samples_per_s_low", "samples_per_s_high", "speedup_low", "speedup_high")
_MOST_EPOCHS_DRAWN = 60


def page_data(results: Results) -> dict[str, Any]:
    rows = results.rows
    axes = [a for a in (*identity(rows), "run", "machine") if len(group(rows, [a])) > 1]
    axes = list(
        dict.fromkeys([*axes, *(["batch_size"] if any(r.batch_size for r in rows) else [])])
    )
    values = {axis: [key[0] for key in group(rows, [axis])] for axis in axes}
    runs = [run[0] for run in in_order(rows)]
    repeats = len(rows) / (len(group(rows, identity(rows))) or 1)  # of a case, on average
    naming = differing(rows) or naming_axes(rows)
    tabled = [name for name, metric in METRICS.items() if metric.heading]
    shown = [
        name
        for name in dict.fromkeys([*_PLOTTED, *tabled])
        if any(shown_figure(r, name) is not None for r in rows)
    ]
    return {
        "axes": {
            axis: {
                "title": heading(axis),
                "values": found,
                "phrases": [None if value is None else phrase(axis, value) for value in found],
                "follows": list(AXES[axis].only_with) if axis in AXES else [],
            }
            for axis, found in values.items()
        },
        "metrics": {
            name: {"title": m.title, "heading": m.heading, "unit": m.unit, "log": m.log_scale}
            for name in shown
            if (m := METRICS[name])
        },
        "plotted": [name for name in _PLOTTED if name in shown],
        "tabled": [name for name in tabled if name in shown],
        "history": [[run.run, (run.commit or str(run.run))[:8]] for run in runs]
        if repeats > 1 and len({run.commit for run in runs} - {None}) > 1
        else [],
        "historyLeads": repeats >= 2,
        "ownBaseline": ", ".join(f"{axis} {value}" for axis, value in results.baseline.items()),
        "palette": OTHER_COLOURS,
        "studentT": [round(t_quantile(tenths / 10, 0.025), 4) for tenths in range(10, 601)],
        "rows": [{"name": label(row, naming)} | _row(row, axes, shown) for row in rows],
    }


def _row(row: Row, axes: list[str], metrics: list[str]) -> dict[str, Any]:
    figures = {name: shown_figure(row, name) for name in (*metrics, *_INTERVAL_ENDS)}
    epochs = row.record.rounds[0].epochs if row.record and row.record.rounds else []
    elapsed, curve = 0.0, []
    for number, epoch in enumerate(epochs, 1):
        elapsed += epoch.seconds
        if number % (1 + len(epochs) // _MOST_EPOCHS_DRAWN) == 0 or number in (1, len(epochs)):
            curve.append([number, elapsed, epoch.accuracy, epoch.device_bytes or epoch.rss_bytes])
    return {
        "axes": {axis: row.get(axis) for axis in axes},
        "colour": colour(row.backend),
        "status": row.status,
        "findings": [*row.findings, *([f"training {row.training}"] if row.training else [])],
        "figures": {
            name: float(f"{value:.6g}") for name, value in figures.items() if value is not None
        },
        "logSpeeds": row.log_speeds,
        "unit": None if row.speed_note else row.unit,
        "noise": row.noise,
        "curve": curve,
        "evidence": _evidence(row),
    }


def _evidence(row: Row) -> list[str]:
    lines = [row.reason]
    if by := verified_by(row.verification, row.training):
        lines.append(f"Verified by: {by}")
    elif row.verification:
        lines.append(f"It {checks_passed(row)}.")
    lines.append(row.verification_note)
    lines.append(row.training and f"Training: {row.training}. {row.training_note}")
    if steps := timed_steps([row]):
        lines.append(" ".join([f"Timed: {steps}.", *limits_of([row])]))
    lines.append(row.speed_note and f"Not ranked: {row.speed_note}")
    lines.append(row.technique and f"Technique: {row.technique}")
    if (record := row.record) and (seen := record.evidence):
        lines.append(
            f"Read from the live tensors: {seen.device}, {seen.dtype}, {seen.layout}, "
            f"{seen.stored_values} values in {seen.tensors} tensors, "
            f"{seen.optimizer_values} optimiser values"
        )
    if record and record.rounds:
        lines += [
            f"{c.name}: error {c.error:.2g}, limit {c.limit:.2g}" for c in record.rounds[0].checks
        ]
    lines += [f"{figure}: {why}" for figure, why in (row.unmeasured or {}).items()]
    return list(filter(None, [*lines, *((record.stacks, record.log) if record else ())]))
