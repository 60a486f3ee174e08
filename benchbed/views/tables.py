"""Tables of text, for a terminal and for Markdown. Whatever is in a cell stays text."""

import io
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from rich.box import Box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchbed.analysis.labels import heading, naming_axes
from benchbed.analysis.row import Row
from benchbed.analysis.speedups import speed_half_width
from benchbed.analysis.summary import Section
from benchbed.spec import Status
from benchbed.spec.metrics import METRICS, Unit
from benchbed.spec.record import Level
from benchbed.spec.text import format_bytes, format_count, format_seconds, plus_minus, printable
from benchbed.spec.training import Training
from benchbed.stats.speedups import Interval
from benchbed.subjects import kind_of

_RULED_HEADINGS = Box("    \n    \n ─  \n    \n    \n    \n    \n    \n")
FORMATS: dict[Unit, Callable[[float], str]] = {
    "count": format_count,
    "bytes": format_bytes,
    "seconds": format_seconds,
    "share": "{:.1%}".format,
    "ratio": "{:.2f}".format,
    "flops": lambda flops: f"{flops / 1e9:,.1f}",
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
    columns = [_axis_column(axis, [row.get(axis) for row in rows]) for axis in naming_axes(rows)]
    imported = any(row.status == Status.IMPORTED for row in rows)
    compiles_long = any(row.verified and (row.compile_s or 0) >= 3 for row in rows)
    for name, metric in METRICS.items():
        matters = (name == "gc_share" and imported) or (name == "compile_s" and compiles_long)
        if metric.heading and (wide or matters or not metric.wide_only):
            columns.append(
                figures(
                    metric.heading,
                    [shown_figure(row, name) for row in rows],
                    FORMATS[metric.unit] if name != "accuracy" else "{:.2%}".format,
                )
            )
        if name in _INTERVALS:
            columns.append(figures("95%", list(map(_INTERVALS[name], rows)), plus_minus))
    findings = Column("findings", [", ".join(row.findings) for row in rows])
    columns = [*filled(columns), Column("status", [row.status for row in rows])]
    if len({(row.first_timed_step, row.last_timed_step) for row in rows if row.verified}) > 1:
        columns[-1:-1] = filled([Column("timed steps", [_timed_steps(row) for row in rows])])
    if any(kind_of(row).is_users_code for row in rows):
        columns += filled([Column("training", [row.training or "" for row in rows])])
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
    return None if is_total and row.verified and not row.epochs else row.get(metric)


def _speedup_width(row: Row) -> float | None:
    interval = Interval(row.speedup or 0, row.speedup_low, row.speedup_high)
    return None if row.baseline is row else interval.half_width


_INTERVALS = {"samples_per_s": speed_half_width, "speedup": _speedup_width}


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


def markdown_sections(sections: list[Section]) -> str:
    return "\n\n".join(
        f"**{markdown_text(title)}**\n" + "".join(f"\n- {markdown_text(x)}" for x in lines)
        for title, lines in sections
    )
