"""How far the results were checked."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from benchbed.analysis.answers.phrases import Section, cases
from benchbed.analysis.labels import own_axes, varying
from benchbed.analysis.row import Row
from benchbed.analysis.training import checks_passed
from benchbed.spec import Status
from benchbed.spec.errors import FAILURES
from benchbed.spec.record import Level
from benchbed.spec.training import Training
from benchbed.subjects import kind_of


def checks(rows: list[Row], baseline: Mapping[str, Any]) -> Iterator[Section]:
    lines = []
    for outcome, count in Counter(map(_outcome, rows)).items():
        if count < len(rows):
            who = cases(count)
        else:
            who = {1: "The case", 2: "Both cases"}.get(count, f"All {cases(count)}")
        lines.append(f"{who} {outcome}.")
    if not (baseline or any(row.training for row in rows)):
        lines += _suggest_baseline([row for row in rows if row.verified])
    yield Section("Checks", lines)


def _outcome(row: Row) -> str:
    """In the past tense, which fits one case or many. Only the first three verify a case."""
    if row.verification == Level.REFERENCE:
        return "matched a float64 reference"
    if row.verification == Level.TWIN:
        return "matched the same code on the CPU"
    if row.verification and row.training in (Training.SAME, Training.CLOSE):
        return "passed the usual checks, and also trained like the baseline"
    if row.verification:
        return checks_passed(row)
    if row.status in FAILURES:
        return "failed and got no timing"
    if row.status == Status.IMPORTED:
        return "came from imported timings, which benchbed cannot check"
    if row.status == Status.UNSUPPORTED:
        return "could not run here"
    return "went unchecked"


def _suggest_baseline(rows: list[Row]) -> Iterator[str]:
    trained = [row for row in rows if not kind_of(row).has_reference and row.get("task") != "infer"]
    for axis in varying(trained, ["subject", *own_axes(trained)])[:1]:
        value = next(row.get(axis) for row in trained if row.get(axis) is not None)
        yield "They were not checked against each other, so a faster one may do less work."
        yield f"To see whether they train alike, add --baseline {shlex.quote(f'{axis}={value}')}."
