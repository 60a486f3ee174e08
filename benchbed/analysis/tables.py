"""Tables of text, for a terminal and for Markdown. Whatever is in a cell stays text."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from rich.cells import cell_len

from benchbed.analysis.findings import half_width
from benchbed.analysis.labels import alike_but_for, naming_axes
from benchbed.analysis.rows import Row
from benchbed.analysis.summary import Section
from benchbed.spec.text import format_bytes, format_seconds, printable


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
    best: dict[int, float] = {}
    for rivals in alike_but_for((row for row in rows if row["samples_per_s"]), "backend"):
        fastest = max(row["samples_per_s"] for row in rivals)
        best |= {id(row): row["samples_per_s"] / fastest for row in rivals}

    def of(column: str) -> list[Any]:
        return [row[column] for row in rows]

    totals = [row["train_s"] if row["epochs"] or not row["verified"] else None for row in rows]
    imported = any(row["status"] == "imported" for row in rows)
    columns = [_axis_column(axis, of(axis)) for axis in naming_axes(rows)]
    columns += [
        figures("samples/s", of("samples_per_s"), "{:,.0f}".format),
        figures("95%", [r["samples_per_s_high"] and half_width(r) for r in rows], "±{:.0%}".format),
        figures("vs best", [best.get(id(row)) for row in rows], "{:.2f}".format),
        figures("step", of("step_s"), format_seconds),
        figures("time", totals, format_seconds),
        figures("accuracy", of("accuracy"), "{:.2%}".format),
        figures("GFLOP/s", of("flops_per_s"), lambda flops: f"{flops / 1e9:,.1f}"),
    ]
    if imported:
        columns.append(figures("allocated", of("alloc_bytes"), format_bytes))
    if wide or imported:
        columns.append(figures("GC", of("gc_share"), "{:.2%}".format))
    if wide:
        columns += [
            figures("compile", of("compile_s"), format_seconds),
            figures("allocated/step", of("alloc_bytes_per_step"), format_bytes),
            figures("peak RSS", of("peak_rss_bytes"), format_bytes),
            figures("peak device", of("peak_device_bytes"), format_bytes),
        ]
    findings = Column("findings", [", ".join(codes) for codes in of("findings")])
    return [*filled(columns), Column("status", of("status")), *filled([findings])]


def _axis_column(axis: str, values: list[Any]) -> Column:
    title = axis.removesuffix("_size").replace("_", " ")
    if any(isinstance(value, str) for value in values):
        return Column(title, [value or "" for value in values])
    return figures(
        title, values, lambda value: f"{value:g}" if isinstance(value, float) else str(value)
    )


def plain_table(columns: list[Column]) -> str:
    """Never wrapped or cut, so that a pipe gets every figure."""
    padded = []
    for column in columns:
        cells = [printable(cell) for cell in (column.title, *column.cells)]
        width = max(map(cell_len, cells))
        cells.insert(1, "─" * width)
        gaps = [" " * (width - cell_len(cell)) for cell in cells]
        padded.append(
            [c + g if column.numbers is None else g + c for c, g in zip(cells, gaps, strict=True)]
        )
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def plain_sections(sections: list[Section]) -> str:
    return "\n\n".join(
        "\n  ".join(printable(line) for line in (title, *lines, *[f"→ {advice}"] * bool(advice)))
        for title, lines, advice in sections
    )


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
        f"**{title}** {advice}".rstrip() + "\n" + "".join(f"\n- {markdown_text(x)}" for x in lines)
        for title, lines, advice in sections
    )
