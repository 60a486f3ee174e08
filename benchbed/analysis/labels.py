"""Grouping rows, and naming them by what tells them apart."""

import contextlib
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from benchbed.analysis.row import ADDED_COLUMNS, AXIS_COLUMNS, Row
from benchbed.spec.case import AXES, DEFAULTS, subject_name

_BARE = (
    "name",
    "subject",
    "source",
    "machine",
    *(name for name, axis in AXES.items() if axis.names_itself),
)
_FEW_AXES = 6
_ALWAYS = ("name", "subject", "backend", "device", "weights", "batch_size", "mode")


def own_axes(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.own_axes))


def axis_columns(rows: Iterable[Row]) -> list[str]:
    """A subject's own axis keeps its place when the built-in model gains one of the same name."""
    own = own_axes(rows)
    built_in = [axis for axis in AXIS_COLUMNS if not (axis in own and axis in ADDED_COLUMNS)]
    return [*built_in, *own]


def identity(rows: Iterable[Row]) -> list[str]:
    """What makes these rows different experiments, beside where and when they ran."""
    return list(dict.fromkeys(["name", *axis_columns(rows), "data", "init"]))


def group(rows: Iterable[Row], by: Sequence[str]) -> dict[tuple, list[Row]]:
    groups: dict[tuple, list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(axis) for axis in by), []).append(row)
    return groups


def alike_but_for(rows: Iterable[Row], *ignored: str) -> list[list[Row]]:
    """Rows of one run and machine that differ in these axes alone."""
    rows = list(rows)
    axes = [axis for axis in (*identity(rows), "machine", "run") if axis not in ignored]
    return list(group(rows, axes).values())


def varying(rows: Sequence[Row], axes: Iterable[str]) -> list[str]:
    """The axes with two values or more. One that does not apply to a row is no value."""
    return [axis for axis in axes if len({row.get(axis) for row in rows} - {None}) > 1]


def naming_axes(rows: Sequence[Row]) -> list[str]:
    """The usual axes, and whatever else it takes to tell these rows apart."""
    several = varying(rows, identity(rows))
    if any(row.get("task") == "infer" for row in rows):
        several.append("task")
    if any(row.get("block_size") and not row.subject for row in rows):
        several += ["pattern", "block_size"]
    used = [axis for axis in _ALWAYS if any(row.get(axis) is not None for row in rows)]
    axes = [axis for axis in identity(rows) if axis in used or axis in several]
    for extra in ("data", "init", "run", "machine"):
        if extra not in axes and len(group(rows, [*axes, extra])) > len(group(rows, axes)):
            axes.append(extra)
    return axes


def phrase(axis: str, value: Any) -> str:
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return text if axis in _BARE and isinstance(value, str) else f"{heading(axis)} {text}"


def heading(axis: str) -> str:
    return "batch" if axis == "batch_size" else axis.replace("_", " ")


def label(row: Row, axes: Iterable[str]) -> str:
    """A short name, for plots and exports."""
    return " ".join(phrase(axis, value) for axis, value in _telling_values(row, axes).items())


def case_name(row: Row, axes: Iterable[str]) -> str:
    """A name for use in a sentence. A user's own axes read as they are typed: `width=64`."""
    words = []
    for axis, value in _telling_values(row, axes).items():
        if axis in row.own_axes or axis == "levers":
            words.append(f"{axis}={value:g}" if isinstance(value, float) else f"{axis}={value}")
        else:
            words.append(phrase(axis, value))
    return " ".join(filter(None, words))


def shown_value(row: Row, axis: str) -> Any:
    return subject_name(row.axes) if axis == "subject" and row.subject else row.get(axis)


def _telling_values(row: Row, axes: Iterable[str]) -> dict[str, Any]:
    axes = list(axes)
    # Among many axes, a value that is the default goes without saying.
    unsaid = {} if len(axes) <= _FEW_AXES else {a: DEFAULTS[a] for a in AXES if a not in _ALWAYS}
    values = {axis: shown_value(row, axis) for axis in axes}
    return {a: v for a, v in values.items() if v is not None and v != unsaid.get(a)}


def warm_rows(rows: Sequence[Row]) -> list[Row]:
    """Of an imported timing that one file repeats, the median of those that did not compile."""
    kept = []
    for repeats in group(rows, [*identity(rows), "run", "id"]).values():
        warm = [row for row in repeats if (row.compile_s or 0) <= 0.05 * (row.seconds or 0)]
        ordered = sorted(warm or repeats[-1:], key=lambda row: row.seconds or 0)
        kept.append(ordered[(len(ordered) - 1) // 2])
    return kept


def in_order(rows: Iterable[Row]) -> list[list[Row]]:
    """The rows of each run, by the time of its commit and then by its own."""
    runs = list(group(rows, ["run"]).values())
    for column in ("started", "commit_time"):  # the sorts are stable, so the last one leads
        if all(_moment(run[0].get(column)) for run in runs):
            runs.sort(key=lambda run: _moment(run[0].get(column)) or datetime.min)
    return runs


def _moment(text: object) -> datetime | None:
    with contextlib.suppress(ValueError):
        moment = datetime.fromisoformat(str(text))
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return None


def causes_first(axes: Sequence[str]) -> list[str]:
    """A lever can set the thread count, which then says nothing more than the lever does."""
    return sorted(axes, key=lambda axis: axis == "threads" and "levers" in axes)


def differing(rows: Sequence[Row], *but: str) -> list[str]:
    """The axes that tell these rows apart. Those that only follow from others are left out.

    An axis says more than a run's name, so the run comes first only if that makes names shorter.
    """
    if all(row.course for row in rows):  # their other axes were not chosen
        return _splitting(rows, ["run", "subject", *own_axes(rows)], but)
    observed = {axis for row in rows if row.record for axis in row.record.observed_axes}
    axes = sorted(causes_first(identity(rows)), key=observed.__contains__)
    choices = [_splitting(rows, order, but) for order in ([*axes, "run"], ["run", *axes])]
    return min(choices, key=len)


def _splitting(rows: Sequence[Row], axes: list[str], but: Sequence[str]) -> list[str]:
    chosen: list[str] = []
    for axis in axes:
        if axis not in but and len(group(rows, [*chosen, axis])) > len(group(rows, chosen)):
            chosen.append(axis)
    return chosen
