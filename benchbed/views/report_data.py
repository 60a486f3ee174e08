"""What the page's scripts are given: the rows, and how to name, compare and draw them."""

from typing import Any

from benchbed.analysis.coverage import limits_of, timed_steps
from benchbed.analysis.curves import curves_of, thinned
from benchbed.analysis.labels import (
    alike_but_for,
    causes_first,
    differing,
    group,
    heading,
    identity,
    in_order,
    label,
    naming_axes,
    own_axes,
    phrase,
    varying,
)
from benchbed.analysis.payback import sparse_and_dense
from benchbed.analysis.ranks import rank_lines
from benchbed.analysis.results import Results
from benchbed.analysis.row import Row
from benchbed.analysis.speedups import ratio
from benchbed.analysis.time_split import phase_shares
from benchbed.analysis.training import checks_passed
from benchbed.analysis.watched.answers import PART_NAMES
from benchbed.spec.case import AXES, subject_name
from benchbed.spec.levers import sets_threads
from benchbed.spec.metrics import METRICS
from benchbed.stats.intervals import t_quantile
from benchbed.subjects import kind_of
from benchbed.views.colours import PALETTE, backend_looks
from benchbed.views.tables import shown_figure, verified_by
from benchbed.views.training_words import NOT_CHECKED, training_word

_PLOTTED = (
    *("samples_per_s", "tokens_per_s", "speedup", "latency_p50_s", "latency_p99_s"),
    *("time_to_target_s", "step_s"),
    *("train_s", "peak_share", "compile_s", "gpu_payback_steps", "compile_payback_steps"),
    *("alloc_bytes_per_step", "alloc_bytes", "gc_share", "page_faults_per_step"),
    *("peak_rss_bytes", "peak_device_bytes", "input_wait_share", "wall_s", "training_share"),
)
_INTERVAL_ENDS = ("samples_per_s_low", "samples_per_s_high", "speedup_low", "speedup_high")
_SPARSE_SPEEDUP = {"title": "sparse speed ÷ dense speed", "unit": "ratio", "log": True}
# The cases share these points, so that a page of thousands of cases stays small.
_POINTS_A_CURVE, _LEAST_POINTS, _MOST_POINTS = 20_000, 16, 200


def page_data(results: Results) -> dict[str, Any]:
    rows = results.rows
    axes = [
        a for a in (*causes_first(identity(rows)), "run", "machine") if len(group(rows, [a])) > 1
    ]
    axes = list(
        dict.fromkeys([*axes, *(["batch_size"] if any(r.batch_size for r in rows) else [])])
    )
    if _threads_follow_levers(rows):
        axes.remove("threads")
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
    metrics: dict[str, dict[str, Any]] = {}
    for name in shown:
        metric = METRICS[name]
        unit = "accuracy" if name == "accuracy" else metric.unit
        metrics[name] = {"title": metric.title, "heading": metric.heading, "unit": unit}
        metrics[name]["log"] = metric.log_scale
    plotted = [name for name in _PLOTTED if name in shown]
    if against_dense := _against_dense(rows):
        metrics["sparse_speedup"] = _SPARSE_SPEEDUP
        plotted.append("sparse_speedup")

    manifests = [source.manifest for source in results.sources if source.manifest]
    recommended = {one.search.recommended for one in manifests if one.search} - {None}
    most_points = max(_LEAST_POINTS, min(_MOST_POINTS, _POINTS_A_CURVE // (len(rows) or 1)))
    looks = backend_looks(row.backend for row in rows)
    described = []
    for row in rows:
        one = _row(row, axes, shown, most_points)
        one["figures"] |= against_dense.get(row, {})
        one["look"] = looks[row.backend]._asdict()
        is_recommended = row.get("levers") in recommended
        described.append(one | {"name": label(row, naming), "isRecommended": is_recommended})
    has_history = repeats > 1 and len({run.commit for run in runs} - {None}) > 1
    return {
        "axes": {
            axis: {
                "title": heading(axis),
                "values": found,
                "phrases": [None if value is None else phrase(axis, value) for value in found],
                "follows": _follows(axis, own_axes(rows)),
            }
            for axis, found in values.items()
        },
        "metrics": metrics,
        "plotted": plotted,
        "openingView": "history" if has_history and repeats >= 2 else _opening_view(results),
        "isWatched": all(row.course for row in rows),
        "tabled": [name for name in tabled if name in shown],
        "history": [[run.run, (run.commit or str(run.run))[:8]] for run in runs if has_history],
        "ownBaseline": ", ".join(
            f"{heading(axis)} = {value}" for axis, value in results.baseline.items()
        ),
        "defaultBaseline": _default_baseline(rows),
        "palette": [look._asdict() for look in PALETTE],
        "studentT": [round(t_quantile(tenths / 10, 0.025), 4) for tenths in range(10, 601)],
        "rows": described,
    }


def _default_baseline(rows: list[Row]) -> str:
    """In words, what the rows were compared with where the run names no baseline."""
    pairs = [(row, row.baseline) for row in rows if row.baseline and row.baseline is not row]
    if pairs and all(len(alike_but_for(pair, "backend")) == 1 for pair in pairs):
        return "the fastest on the same work"
    return "the fastest on its device"


def _threads_follow_levers(rows: list[Row]) -> bool:
    """Whether the thread count varies only because a lever sets it.

    It is then no choice of its own. As an axis of the page, it would keep such a try from being
    compared with the others when the reader picks a baseline.
    """
    if not (varying(rows, ["threads"]) and any(sets_threads(row.get("levers")) for row in rows)):
        return False
    return len(group(rows, ["levers", "threads"])) == len(group(rows, ["levers"]))


def _follows(axis: str, own: list[str]) -> list[str]:
    """The axes with whose values this one comes and goes."""
    if axis in own:
        return ["subject"]
    return list(AXES[axis].only_with) if axis in AXES else []


def _opening_view(results: Results) -> str:
    """The plot that answers the run's question. Without that one, the page opens on its first."""
    rows = results.rows
    findings = {code for row in rows for code in row.findings}
    if results.baseline and not any(kind_of(row).has_reference for row in rows):
        return "speedup"
    if "memory-growth" in findings:
        return "memory"
    if findings & {"slowdown", "speeds-up"} or all(row.course for row in rows):
        return "time"
    if varying(rows, ["density"]):
        return "sparse_speedup"
    if any(row.time_to_target_s for row in rows) and varying(rows, ["batch_size"]):
        return "time_to_target_s"
    if all(row.get("task") == "infer" for row in rows):
        return "latency_p50_s"
    if len(rows) == 1:
        return "split"
    return "speedup" if results.baseline else "samples_per_s"


def _against_dense(rows: list[Row]) -> dict[Row, dict[str, float]]:
    names = "sparse_speedup", "sparse_speedup_low", "sparse_speedup_high"
    figures = {}
    for row, dense in sparse_and_dense(rows):
        if found := ratio(row, dense):
            figures[row] = _rounded(dict(zip(names, found, strict=True)))
    return figures


def _rounded(figures: dict[str, float | None]) -> dict[str, float]:
    return {name: float(f"{value:.8g}") for name, value in figures.items() if value is not None}


def _row(row: Row, axes: list[str], metrics: list[str], most_points: int) -> dict[str, Any]:
    curves = {}
    for name, curve in curves_of(row).items():
        kept = thinned(curve, most_points)
        curves[name] = [[float(f"{x:.9g}"), float(f"{y:.6g}")] for x, y in kept]
    record = row.record
    return {
        "axes": {axis: row.get(axis) for axis in axes},
        "status": row.status,
        "findings": row.findings,
        "training": training_word(row),
        "figures": _rounded(
            {name: shown_figure(row, name) for name in (*metrics, *_INTERVAL_ENDS)}
        ),
        "logSpeeds": row.log_speeds,
        "unit": None if row.speed_note else row.unit,
        "noise": row.noise,
        "hasOwnBatchSize": row.has_own_batch_size,
        "hasOwnThreads": row.has_own_threads,
        "curves": curves,
        "split": [[phase, round(share, 4)] for phase, share in _split(row).items()],
        "evidence": _evidence(row),
        "log": "\n".join(filter(None, [record.stacks, record.log])) if record else "",
    }


def _split(row: Row) -> dict[str, float]:
    if row.course and row.wall_s:
        parts = row.course.parts.items()
        return {PART_NAMES.get(part, part): s / row.wall_s for part, s in parts if s > 0}
    if row.step_s and row.record and row.record.time_split:
        return phase_shares(row.record.time_split, row.step_s)
    return {}


def _percentage(share: float) -> str:
    return "under 1%" if 0 < share < 0.01 else f"{share:.0%}"


def _evidence(row: Row) -> list[str]:
    lines = [row.reason, row.description and f"{subject_name(row.axes)} {row.description}"]
    if by := verified_by(row.verification, row.training):
        lines.append(f"Verified by: {by}")
    elif row.verification:
        lines.append(f"It {checks_passed(row)}.")
    lines.append(row.verification_note)
    if training_word(row) == NOT_CHECKED:  # the note says so itself
        lines.append(f"Training: {row.training_note}")
    elif row.training:
        lines.append(f"Training: {row.training}. {row.training_note}")
    if steps := timed_steps([row]):
        lines.append(" ".join([f"Timed: {steps}.", *limits_of([] if row.course else [row])]))
    if shares := _split(row):
        parts = ", ".join(f"{phase} {_percentage(share)}" for phase, share in shares.items())
        lines.append(f"The wall clock: {parts}." if row.course else f"A step's time: {parts}.")
    lines += rank_lines(row.rank_uses)
    lines.append(row.speed_note and f"Not ranked: {row.speed_note}")
    lines.append(row.technique and f"Technique: {row.technique}")
    if (record := row.record) and (seen := record.evidence):
        lines.append(
            f"Read from the live tensors: {seen.device}, {seen.dtype}, {seen.layout}, "
            f"{seen.stored_values} values in {seen.tensors} tensors, "
            f"{seen.optimizer_values} optimiser values"
        )
    for check in record.rounds[0].checks if record and record.rounds else ():
        name = check.name.replace("opening ", "Before timing, ").replace(
            "closing ", "After timing, "
        )
        lines.append(f"{name}: error {check.error:.2g}, limit {check.limit:.2g}")
    lines += [f"{figure}: {why}" for figure, why in (row.unmeasured or {}).items()]
    return list(filter(None, lines))
