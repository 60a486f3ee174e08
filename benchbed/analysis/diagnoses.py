"""What `benchbed verify` and `benchbed profile` print."""

from typing import Any

from benchbed.analysis.labels import label, naming_axes
from benchbed.analysis.rows import Row
from benchbed.analysis.summary import Section
from benchbed.analysis.tables import Column, figures, filled, plain_sections, plain_table
from benchbed.spec.text import format_seconds

_SCORES = {
    "accuracy": "accuracy",
    "mean_precision": "precision",
    "mean_recall": "recall",
    "f1": "F1",
}
_TOP_OPERATORS = 15
_LONGEST_NAME = 80


def verification_text(rows: list[Row]) -> str:
    axes = naming_axes(rows)
    names = [label(row, axes) for row in rows]
    columns = [
        Column("case", names),
        figures("steps", [row["steps"] or None for row in rows], str),
        *(
            figures(title, [row[key] for row in rows], "{:.2%}".format)
            for key, title in _SCORES.items()
        ),
        Column("status", [row["status"] for row in rows]),
        Column("findings", [", ".join(row["findings"]) for row in rows]),
    ]
    matrices: dict[str, list[str]] = {}
    for name, row in zip(names, rows, strict=True):
        if row["confusion"]:
            lines = (" ".join(f"{count:5}" for count in counts) for counts in row["confusion"])
            matrices.setdefault("\n".join(lines), []).append(name)
    remarks = [
        f"{name}: {text}"
        for name, row in zip(names, rows, strict=True)
        for text in filter(None, [row["reason"], *row["notes"]])
    ]
    sections = [
        Section("Confusion matrix (a row for each true class) of", [*shared, *matrix.split("\n")])
        for matrix, shared in matrices.items()
    ]
    sections.append(Section("Details", remarks or ["Every step matches the reference."]))
    return f"{plain_table(filled(columns))}\n\n{plain_sections(sections)}"


def profile_text(rows: list[Row], totals: dict[str, Any]) -> str:
    top = rows[:_TOP_OPERATORS]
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
    return f"{plain_table(columns)}\n\n{plain_sections([Section(totals['case'], lines)])}"
