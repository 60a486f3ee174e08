"""The formats of `benchbed show`."""

import csv
import io
import json
from collections.abc import Callable
from typing import Any, TextIO

from benchbed.analysis.labels import group, label, naming_axes, own_axes, varying
from benchbed.analysis.results import Results
from benchbed.analysis.row import ADDED_COLUMNS, FIRST_COLUMNS, Row
from benchbed.analysis.summary import details, summarize
from benchbed.spec import BenchbedError
from benchbed.spec.metrics import METRICS
from benchbed.spec.record import Record
from benchbed.spec.text import format_bytes, printable
from benchbed.store import pytest_benchmark
from benchbed.views import tables

EXTRA_INFO = (*(name for name, metric in METRICS.items() if metric.exported), "technique")


def as_table(results: Results, stream: TextIO | None = None) -> str:
    lead = tables.text_summary(summarize(results), tables.terminal_width(stream))
    table = tables.text_table(tables.results_table(results.rows))
    return f"{lead}\n\n{table}\n\n{tables.text_sections(details(results.rows))}".rstrip()


def as_markdown(results: Results) -> str:
    lead = tables.markdown_summary(summarize(results))
    table = tables.markdown_table(tables.results_table(results.rows))
    return f"{lead}\n\n{table}\n\n{tables.markdown_sections(details(results.rows))}".rstrip()


def as_json(results: Results) -> str:
    return to_json(results.columns())


def to_json(value: Any) -> str:
    """JSON has no infinity, so a figure that overflowed becomes null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=1)


def as_csv(results: Results) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    own = set(own_axes(results.rows))
    own_columns = [name for name in results.column_names if name in own]
    names = list(dict.fromkeys([*FIRST_COLUMNS, *own_columns, *ADDED_COLUMNS]))
    writer.writerow(map(_csv_cell, names))
    writer.writerows([_csv_cell(row.get(name)) for name in names] for row in results.rows)
    return text.getvalue().removesuffix("\n")


def _csv_cell(value: Any) -> Any:
    if isinstance(value, dict):
        value = "; ".join(f"{key}: {item}" for key, item in value.items())
    if isinstance(value, list):
        value = " ".join(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    # A spreadsheet would run it as a formula.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_time(results: Results) -> str:
    axes = [axis for axis in naming_axes(results.rows) if axis != "batch_size"]
    blocks = []
    for rows in group(results.rows, axes).values():
        heading = [f"# {name}:"] if (name := label(rows[0], axes)) else []
        blocks.append("\n".join(map(printable, heading + [_time_line(row) for row in rows])))
    if any(row.allocs_estimated for row in results.rows):
        blocks.append("Allocation totals are estimates, scaled up from a short pass of their own.")
    return "\n\n".join(blocks)


def _time_line(row: Row) -> str:
    start = f"batch size {row.batch_size}: " if row.batch_size else ""
    seconds = row.step_s if row.train_s is None else row.train_s
    if seconds is None:
        return f"{start}{row.status} ({row.reason})"
    details = []
    if row.allocs is not None and row.alloc_bytes is not None:
        noun = "allocation" if row.allocs == 1 else "allocations"
        details.append(f"{_count(row.allocs)} {noun}: {format_bytes(row.alloc_bytes, 3)}")
    if row.gc_share is not None:
        details.append(f"{row.gc_share:.2%} gc time")
    time = f"{seconds:.{3 if seconds >= 0.01 else 6}f} seconds"
    return f"{start}{time} ({', '.join(details)})" if details else start + time


def _count(number: float) -> str:
    for scale, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= scale:
            return f"{number / scale:.2f} {prefix}"
    return f"{number:.0f}"


def _exportable(results: Results) -> list[tuple[Any, Record, Row, str]]:
    """Verified cases, under names that stay the same from one run to the next."""
    verified = [
        (s.manifest, r, row) for s, r, row in results.recorded if row.verified and s.manifest
    ]
    if not verified:
        raise BenchbedError("nothing to export: no case is ok")
    extra = varying([row for *_, row in verified], ("threads", "run"))
    return [(m, r, row, f"{r.planned_case} {label(row, extra)}".strip()) for m, r, row in verified]


def as_pytest_benchmark(results: Results) -> str:
    cases = [
        (manifest, record, {"name": name} | {key: row.get(key) for key in EXTRA_INFO})
        for manifest, record, row, name in _exportable(results)
    ]
    return to_json(pytest_benchmark.export(cases))


def as_github(results: Results) -> str:
    """github-action-benchmark's `customBiggerIsBetter`."""
    entries = []
    named = [(row, row.name) for row in results.rows if row.name and row.samples_per_s]
    if not named or any(row.verified for row in results.rows):
        named += [(row, name) for _, _, row, name in _exportable(results)]
    for row, name in named:
        entry = {"name": name, "unit": "samples/s", "value": row.samples_per_s}
        if row.samples_per_s is None and row.step_s:
            entry |= {"unit": "steps/s", "value": 1 / row.step_s}
        if row.samples_per_s_high and row.samples_per_s_low:
            half_range = (row.samples_per_s_high - row.samples_per_s_low) / 2
            entry["range"] = f"± {half_range:.0f}" if half_range >= 100 else f"± {half_range:.3g}"
        entries.append(entry | {"extra": "\n".join(filter(None, [row.technique, row.machine]))})
    return to_json(entries)


FORMATS: dict[str, Callable[[Results], str]] = {
    "table": as_table,
    "time": as_time,
    "csv": as_csv,
    "json": as_json,
    "markdown": as_markdown,
    "pytest-benchmark": as_pytest_benchmark,
    "github": as_github,
}
