"""Tables of text, for a terminal and for Markdown. Whatever is in a cell stays text."""

import io
import re
import shutil
import sys
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple, TextIO

from rich.box import Box
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchbed.analysis.answers import Section
from benchbed.analysis.labels import heading, naming_axes, shown_value, varying
from benchbed.analysis.row import Row
from benchbed.analysis.summary import Summary
from benchbed.spec.metrics import METRICS, Unit
from benchbed.spec.record import Level
from benchbed.spec.text import (
    format_bytes,
    format_count,
    format_interval,
    format_ratio,
    format_seconds,
    printable,
)
from benchbed.spec.training import Training
from benchbed.subjects import kind_of
from benchbed.views.training_words import training_word

_LONGEST_TITLE = 28  # beside its text. A longer one gets a line of its own
_NARROWEST_TEXT = 30  # columns
_RULED_HEADINGS = Box("    \n    \n ─  \n    \n    \n    \n    \n    \n")
FORMATS: dict[Unit, Callable[[float], str]] = {
    "count": format_count,
    "bytes": format_bytes,
    "seconds": format_seconds,
    "share": "{:.1%}".format,
    "ratio": format_ratio,
    "flops": lambda flops: format_count(flops / 1e9),
    "number": "{:g}".format,
}


class Column(NamedTuple):
    title: str
    cells: list[str]
    numbers: list[Any] | None = None  # what the cells stand for, if they are figures


def figures(title: str, numbers: list[Any], show: Callable[[Any], str]) -> Column:
    return Column(title, ["" if number is None else show(number) for number in numbers], numbers)


def filled(columns: list[Column]) -> list[Column]:
    return [column for column in columns if any(column.cells)]


def results_table(rows: list[Row], wide: bool = False) -> list[Column]:
    """The columns that have something in them. `wide` adds the less used ones."""
    axes = dict.fromkeys([*naming_axes(rows), *varying(rows, ["run"])])
    columns = [_axis_column(axis, [shown_value(row, axis) for row in rows]) for axis in axes]
    compiles_long = any(r.verified and not r.course and (r.compile_s or 0) >= 3 for r in rows)
    for name, metric in METRICS.items():
        matters = name == "compile_s" and compiles_long
        if metric.heading and (wide or matters or not metric.wide_only):
            columns.append(
                figures(
                    metric.heading,
                    [shown_figure(row, name) for row in rows],
                    FORMATS[metric.unit] if name != "accuracy" else "{:.2%}".format,
                )
            )
        if name in ("samples_per_s", "speedup"):
            columns.append(_interval_column(rows, name))
    if any(row.course for row in rows):
        columns.append(figures("steps", [row.steps for row in rows], "{:,.0f}".format))
    if any(row.ranks > 1 for row in rows):
        columns.append(figures("ranks", [row.ranks for row in rows], str))
    findings = Column("findings", [", ".join(row.findings) for row in rows])
    columns = [*filled(columns), Column("status", [row.status for row in rows])]
    measured = [row for row in rows if row.verified and not row.course]
    if len({(row.first_timed_step, row.last_timed_step) for row in measured}) > 1:
        columns[-1:-1] = filled([Column("timed steps", [_timed_steps(row) for row in rows])])
    if not all(kind_of(row).has_reference for row in rows):
        columns += filled([Column("training", [training_word(row) or "" for row in rows])])
        columns += filled(
            [Column("verified by", [verified_by(r.verification, r.training) for r in rows])]
        )
    return [*columns, *filled([findings])]


def verified_by(verification: str | None, training: str | None) -> str:
    """Empty for a user's code that has only passed the checks which all code gets."""
    if verification in (Level.REFERENCE, Level.TWIN):
        return str(verification)
    return "baseline" if verification and training in (Training.SAME, Training.CLOSE) else ""


def _timed_steps(row: Row) -> str:
    return f"{row.first_timed_step:,}–{row.last_timed_step:,}" if row.first_timed_step else ""


def shown_figure(row: Row, metric: str) -> float | None:
    """A total says nothing where a round is simply timed for so long."""
    is_total = metric in ("train_s", "alloc_bytes")
    is_arbitrary = (row.verified and not row.epochs) or row.course
    return None if is_total and is_arbitrary else row.get(metric)


def _interval_column(rows: list[Row], metric: str) -> Column:
    intervals = []
    for row in rows:
        low, high = row.get(f"{metric}_low"), row.get(f"{metric}_high")
        is_own_baseline = metric == "speedup" and row.baseline is row
        intervals.append((low, high) if low and high and not is_own_baseline else None)
    show = FORMATS[METRICS[metric].unit]
    return figures("95%", intervals, lambda ends: format_interval(ends[0], ends[1], show))


def _axis_column(axis: str, values: list[Any]) -> Column:
    title = heading(axis)
    if any(isinstance(value, str) for value in values):
        return Column(title, ["" if value is None else str(value) for value in values])
    return figures(
        title, values, lambda value: f"{value:g}" if isinstance(value, float) else str(value)
    )


def text_table(columns: list[Column]) -> str:
    """Never wrapped or cut, so that a pipe gets every figure."""
    table = Table(box=_RULED_HEADINGS, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column in columns:
        align: Any = "left" if column.numbers is None else "right"
        table.add_column(Text(printable(column.title)), justify=align, no_wrap=True)
    for cells in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*(Text(printable(cell)) for cell in cells))
    text = io.StringIO()
    Console(file=text, width=10**6, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def text_summary(summary: Summary, width: int | None = None) -> str:
    """The answers as an aligned block, then the notes. Lines are wrapped only if given a width."""
    titles = [printable(answer.title) for answer in summary.answers]
    short_titles = [title for title in titles if cell_len(title) <= _LONGEST_TITLE]
    margin = max(map(cell_len, short_titles), default=0) + 3
    block = []
    for title, answer in zip(titles, summary.answers, strict=True):
        lead = set_cell_size(title, margin)
        if title not in short_titles:
            block.append(title)
            lead = " " * margin
        for line in answer.lines:
            block.append(_wrapped(line, lead, " " * (margin + 2), width))
            lead = " " * margin
    notes = [_wrapped(note, "", "  ", width) for note in summary.notes]
    return "\n\n".join("\n".join(lines) for lines in (block, notes) if lines)


def _wrapped(line: str, lead: str, indent: str, width: int | None) -> str:
    if width is None or width < len(indent) + _NARROWEST_TEXT:
        return lead + printable(line)
    return textwrap.fill(
        printable(line),
        width,
        initial_indent=lead,
        subsequent_indent=indent,
        break_long_words=False,  # so that a path or a flag can be copied
        break_on_hyphens=False,
    )


def terminal_width(stream: TextIO | None = None) -> int | None:
    """None for a pipe or a notebook, whose lines stay whole. The stream is stdout by default."""
    stream = stream or sys.stdout
    return shutil.get_terminal_size().columns if stream and stream.isatty() else None


def text_sections(sections: list[Section]) -> str:
    return "\n\n".join("\n  ".join(map(printable, [title, *lines])) for title, lines in sections)


def markdown_text(text: str) -> str:
    text = re.sub(r"([\\`*_\[\]|$~#!])", r"\\\1", printable(text))
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return text.replace("@", "@&#8203;")  # or GitHub would notify whoever has that name


def markdown_table(columns: list[Column]) -> str:
    cells = [
        [markdown_text(title), "---" if numbers is None else "--:", *map(markdown_text, texts)]
        for title, texts, numbers in columns
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*cells, strict=True))


def markdown_summary(summary: Summary) -> str:
    answers = []
    for title, lines in summary.answers:
        if len(lines) == 1:
            answers.append(f"- **{markdown_text(title)}:** {markdown_text(lines[0])}")
        else:
            answers.append(f"- **{markdown_text(title)}**")
            answers += [f"  - {markdown_text(line)}" for line in lines]
    notes = [f"- {markdown_text(note)}" for note in summary.notes]
    return "\n\n".join(filter(None, ["\n".join(answers), "**Notes**", "\n".join(notes)]))


def markdown_sections(sections: list[Section]) -> str:
    return "\n\n".join(
        f"**{markdown_text(title)}**\n" + "".join(f"\n- {markdown_text(x)}" for x in lines)
        for title, lines in sections
    )
