"""Which rows should train like their baseline, and what was found when they were compared."""

from collections.abc import Iterator, Mapping
from typing import Any

from benchbed.analysis.row import Row
from benchbed.analysis.speedups import baseline_pairs
from benchbed.spec.training import Training
from benchbed.subjects import kind_of

# A change in one of these is known to change the training.
_OTHER_TRAINING = ("batch_size", "seed", "task")
_NOT_COMPARED = (
    "It was not compared with this baseline. To compare them, give the same --baseline to "
    "`benchbed run` or `benchbed verify`."
)
_NOT_SEARCHED = "It was not checked, because it was not among the search's finalists."


def pairs_to_compare(rows: list[Row], baseline: Mapping[str, Any]) -> Iterator[tuple[Row, Row]]:
    """Each row of a user's code with its baseline. The built-in model has its reference."""
    if any(axis in baseline for axis in _OTHER_TRAINING):
        return
    for row, base in baseline_pairs(rows, baseline):
        if row is not base and row.get("task") != "infer" and not kind_of(row).has_reference:
            yield row, base


def add_training(rows: list[Row], baseline: Mapping[str, Any], is_search: bool = False) -> None:
    for row, base in pairs_to_compare([row for row in rows if row.verified], baseline):
        stored = row.record.training if row.record else None
        if stored and stored.baseline == base.id:
            row.training, row.training_note = stored.verdict.value, stored.note
        else:
            row.training = Training.UNKNOWN.value
            row.training_note = _NOT_SEARCHED if is_search else _NOT_COMPARED


def caveat(row: Row) -> str:
    """What must stand in any sentence that presents the row as a winner."""
    if row.training == Training.DIFFERENT:
        return ", but it trains differently from the baseline"
    if row.training == Training.UNKNOWN:
        return ", but it is not known to train like the baseline"
    return ""


def checks_passed(row: Row) -> str:
    is_unseen = bool(row.record and row.record.weights_unseen)
    return describe_checks(row.on_gpu, row.get("task") != "infer", is_unseen)


def describe_checks(on_gpu: bool, trains: bool, weights_unseen: bool) -> str:
    """What is known of a user's code that has no twin and no matching baseline."""
    device = "GPU" if on_gpu else "CPU"
    if weights_unseen:
        return f"ran on the {device} and stayed finite"
    weights = "changed the weights" if trains else "left the weights alone"
    return f"ran on the {device}, stayed finite, and {weights}"
