"""What `benchbed verify` and `benchbed profile` print."""

from pathlib import Path
from textwrap import shorten
from typing import Any

import msgspec

from benchbed.analysis.answers import Section
from benchbed.analysis.labels import label, naming_axes
from benchbed.analysis.row import Row
from benchbed.analysis.traces import Operator
from benchbed.analysis.training import describe_checks
from benchbed.spec import Status
from benchbed.spec.memory import MemoryPeak
from benchbed.spec.protocol import MemoryLine, Verification
from benchbed.spec.text import format_bytes, format_count, format_seconds
from benchbed.views.peaks import peak_sections
from benchbed.views.tables import Column, figures, filled, text_sections, text_table, verified_by

_SCORES = {
    "accuracy": "accuracy",
    "mean_precision": "precision",
    "mean_recall": "recall",
    "f1": "F1",
}
_TOP_OPERATORS, _TOP_LINES = 15, 10
_LONGEST_NAME = 80
_LONGEST_SOURCE = 60


def verification_text(cases: list[Verification]) -> str:
    rows = [Row.of_case(one.case) for one in cases]
    axes = naming_axes(rows)
    names = [label(row, axes) for row in rows]
    scores = [one.found.score for one in cases]
    columns = [
        Column("case", names),
        figures("steps", [one.found.steps or None for one in cases], str),
        Column("loss", list(map(_loss_range, cases)), []),
        figures("trainable", [one.found.trainable_parameters for one in cases], "{:,}".format),
        figures("frozen", [one.found.frozen_parameters for one in cases], "{:,}".format),
        *(
            figures(title, [score and getattr(score, key) for score in scores], "{:.2%}".format)
            for key, title in _SCORES.items()
        ),
        Column("status", [one.status for one in cases]),
        Column("training", [one.training.verdict if one.training else "" for one in cases]),
        Column("verified by", list(map(_verified_by, cases))),
        Column("findings", [", ".join(one.findings) for one in cases]),
    ]
    matrices: dict[str, list[str]] = {}
    for name, score in zip(names, scores, strict=True):
        if score and score.confusion:
            lines = (" ".join(f"{count:5}" for count in counts) for counts in score.confusion)
            matrices.setdefault("\n".join(lines), []).append(name)
    remarks = [
        f"{name}: {text}"
        for name, one in zip(names, cases, strict=True)
        for text in filter(None, [one.reason, *one.found.notes])
    ]
    sections = [
        Section("Confusion matrix (a row for each true class) of", [*shared, *matrix.split("\n")])
        for matrix, shared in matrices.items()
    ]
    described = [
        f"{name}: it {one.found.description}"
        for name, one in zip(names, cases, strict=True)
        if one.found.description
    ]
    trainings = [
        f"{name}: {one.training.verdict}. {one.training.note}"
        for name, one in zip(names, cases, strict=True)
        if one.training
    ]
    if trainings:
        sections.append(Section("Training, compared with the baseline", trainings))
    checked = _only_checked(cases)
    if not (remarks or checked):
        remarks = ["Every step passed its checks."]
    sections.append(Section("Details", described + checked + remarks))
    return f"{text_table(filled(columns))}\n\n{text_sections(sections)}"


def _loss_range(one: Verification) -> str:
    first, last = one.found.first_loss, one.found.last_loss
    return "" if first is None or last is None else f"{first:.4g} → {last:.4g}"


def _verified_by(one: Verification) -> str:
    level = one.found.verification if one.status == Status.OK else None
    return verified_by(level, one.training.verdict if one.training else None)


def _only_checked(cases: list[Verification]) -> list[str]:
    """What is known of the cases that passed, but that nothing has verified."""
    checks = dict.fromkeys(
        describe_checks(one.case.on_gpu, one.found.trains, one.found.weights_unseen)
        for one in cases
        if one.status == Status.OK and not _verified_by(one)
    )
    return [
        f"`ok` means only that the case {what}. That does not show that it computes what you meant."
        for what in checks
    ]


def profile_text(rows: list[Operator], totals: dict[str, Any]) -> str:
    on_gpu = [row for row in rows if row["kind"] != "operator"]
    on_host = [row for row in rows if row["kind"] == "operator"]
    top = on_gpu[:_TOP_OPERATORS] + on_host[: _TOP_LINES if on_gpu else _TOP_OPERATORS]
    columns = [
        figures("share", [row["share"] for row in top], "{:.1%}".format),
        figures("time a step", [row["self_s_per_step"] for row in top], format_seconds),
        figures("calls a step", [row["calls_per_step"] for row in top], "{:.3g}".format),
        Column("kind", [row["kind"] for row in top]),
        Column("name", [row["name"][:_LONGEST_NAME] for row in top]),
    ]
    lines = [f"Trace for Perfetto: {totals['trace']}"]
    if totals["gpu_busy_share"] is not None:
        lines.append(
            f"{totals['kernels_per_step']:.1f} kernels and {totals['copies_per_step']:.1f} copies "
            f"a step; the GPU is busy {totals['gpu_busy_share']:.0%} of the time"
        )
    if "phases" in totals:
        lines.insert(0, f"The phases and lines cover {totals['sampled_steps']:,} steps.")
    if "description" in totals:
        lines.insert(0, f"It {totals['description']}")
    tables = [*_time_split_tables(totals), text_table(columns)]
    return "\n\n".join([*tables, text_sections([Section(totals["case"], lines)])])


def _time_split_tables(totals: dict[str, Any]) -> list[str]:
    def time_columns(rows: list[dict]) -> list[Column]:
        return [
            figures("share", [row["share"] for row in rows], "{:.1%}".format),
            figures("time a step", [row["s_per_step"] for row in rows], format_seconds),
            Column("phase", [row["phase"] for row in rows]),
        ]

    tables = []
    if phases := totals.get("phases"):
        tables.append(text_table(time_columns(phases)))
    if lines := totals.get("lines", [])[:_TOP_LINES]:
        places = [f"{Path(one['file']).name}:{one['line']} in {one['function']}" for one in lines]
        sources = [shorten(one["source"], _LONGEST_SOURCE, placeholder=" …") for one in lines]
        columns = [*time_columns(lines), Column("your line", places), Column("source", sources)]
        tables.append(text_table(columns))
    return tables


def memory_text(lines: list[MemoryLine], about: dict[str, Any]) -> str:
    def place(line: MemoryLine) -> str:
        return f"{Path(line.file).name}:{line.line} in {line.function}" if line.line else line.file

    top = lines[:_TOP_OPERATORS]
    columns = [
        figures("bytes a step", [line.bytes_per_step for line in top], format_bytes),
        figures("count a step", [line.allocs_per_step for line in top], format_count),
        Column("line", list(map(place, top))),
    ]
    held = sorted(lines, key=lambda line: -line.held_bytes_per_step)[:5]
    leaks = [
        f"{format_bytes(line.held_bytes_per_step * about['steps']):>10}  {place(line)}"
        for line in held
        if line.held_bytes_per_step >= 1024
    ]
    peak = msgspec.convert(about["peak"], MemoryPeak)
    files = {
        "Memory through the step of the peak": about["plot"],
        "Snapshot, for https://pytorch.org/memory_viz": peak.snapshot,
        "Flame graph of the host's memory": about["flame_graph"],
    }
    sections = [
        Section(
            f"Still held on the host after {about['steps']} steps. The last step's own results "
            "are among it, so it is a leak only if it is more than one step needs",
            leaks or ["Next to nothing."],
        ),
        Section(about["case"], [f"{name}: {path}" for name, path in files.items() if path]),
    ]
    host = f"What the steps allocate on the host\n{text_table(columns)}"
    return "\n\n".join([text_sections(peak_sections(peak)), host, text_sections(sections)])
