"""How a user's versions compare with their baseline, in speed and in training."""

from collections.abc import Iterator, Mapping
from typing import Any

from benchbed.analysis.answers.phrases import (
    Section,
    baseline_name,
    short_ratio,
    shortened,
    times_as_fast,
)
from benchbed.analysis.labels import case_name, differing
from benchbed.analysis.rankings import Comparison
from benchbed.analysis.row import Row
from benchbed.analysis.speedups import baseline_pairs
from benchbed.analysis.training import caveat
from benchbed.spec.text import joined
from benchbed.spec.training import Training
from benchbed.stats.speedups import Interval
from benchbed.stats.standing import Standing, is_open, standing
from benchbed.subjects import kind_of

_MOST_VERSIONS = 8


def against_baseline(rows: list[Row], baseline: Mapping[str, Any]) -> Iterator[Section]:
    if not baseline:
        return
    versions = [row for row in rows if not kind_of(row).has_reference]
    axes, name = differing(versions), baseline_name(baseline)
    compared = sorted((row for row in versions if row.training), key=lambda r: -(r.speedup or 0))
    lines = [f"{case_name(row, axes)} {_gain(row)}{_training(row)}." for row in compared]
    lines = shortened(lines, _MOST_VERSIONS)

    paired = {id(row) for row, _ in baseline_pairs(versions, baseline)}
    if alone := [case_name(row, axes) for row in versions if id(row) not in paired]:
        lines.append(
            f"No speed-up for {joined(alone, 2)}: no case with {name} was timed on the same "
            "device, at the same batch size and with the other axes alike."
        )
    if lines:
        yield Section(f"Against {name}", lines)


def version_comparisons(rows: list[Row]) -> Iterator[Comparison]:
    for row in rows:
        if row.training and row.baseline:
            yield Comparison.of([(row, row.baseline)])


def _gain(row: Row) -> str:
    if not row.speedup:
        return "is not ranked"
    found = Interval(row.speedup, row.speedup_low, row.speedup_high)
    if standing(found) == Standing.TIED:
        return f"is tied with the baseline ({short_ratio(found)})"
    if is_open(found):
        return f"may be faster or slower (this run cannot tell: {short_ratio(found)})"
    return f"is {times_as_fast(found)}"


def _training(row: Row) -> str:
    if row.training == Training.SAME:
        return " and trains the same"
    if row.training == Training.CLOSE:
        return " and trains alike, in a lower precision"
    return caveat(row).replace(" from the baseline", "")
