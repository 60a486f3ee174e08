"""tune."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from benchbed.cli.flags import (
    WORKER_SETTINGS,
    SweepFile,
    exit_code,
    format_option,
    given,
    with_flags,
)
from benchbed.cli.measure import Out, Resume, resumable
from benchbed.supervisor.console import emit, warn

if TYPE_CHECKING:
    from benchbed.search.tries import Tuning
    from benchbed.spec import Case

_ENDINGS = {
    "memory": "memory ended the search, and the largest size keeps a margin of 5%",
    "data": "the data's size ended the search",
    "budget": "the budget ended the search, so a larger batch may be faster, and may fit",
    "plateau": "the speed levelled off. Larger batches may fit: --memory-limit finds the end",
}


@with_flags("seconds", "budget", "target_accuracy", "epochs", *WORKER_SETTINGS)
def tune(
    sweep: SweepFile = None,
    out: Out = None,
    resume: Resume = False,
    style: Annotated[str, format_option("table", "json")] = "table",
    **options: Any,
) -> None:
    """Find the largest, the fastest and the recommended batch size.

    One --batch-size is where it starts, and several are its bounds. With --target-accuracy, it
    searches batch size and learning rate for the shortest time to that, within --epochs (20).

    \b
    Example:
      benchbed tune bench.py --memory-limit 8GiB
    """
    from benchbed.actions import tune_into, tuning_columns
    from benchbed.store.folder import RunFolder
    from benchbed.views.formats import to_json

    folder = RunFolder.at(out, resume)
    with resumable(folder, "tune"):
        found = tune_into(folder, sweep, given(options), resume)
    emit(to_json(tuning_columns(found)) if style == "json" else _text(found))
    warn(f"The tries are in {folder.path}, with a plot.")
    raise typer.Exit(exit_code(tuning.status for _, tuning in found))


def _text(found: list[tuple["Case", "Tuning"]]) -> str:
    from benchbed.analysis.answers import Section
    from benchbed.analysis.labels import label, naming_axes
    from benchbed.analysis.row import Row
    from benchbed.spec.text import format_count, format_seconds
    from benchbed.views.tables import Column, figures, filled, text_sections, text_table

    rows = [Row.of_case(case) for case, _ in found]
    axes = [axis for axis in naming_axes(rows) if axis != "batch_size"]
    names, tunings = [label(row, axes) for row in rows], [tuning for _, tuning in found]

    def column(title: str, field: str, show: Any = "{:,}".format) -> Column:
        return figures(title, [getattr(tuning, field) for tuning in tunings], show)

    columns = [
        Column("case", names),
        column("recommended", "recommended_batch_size", str),
        column("learning rate", "recommended_learning_rate", "{:g}".format),
        column("to target", "time_to_target_s", format_seconds),
        column("with compiling", "time_to_target_with_compile_s", format_seconds),
        column("samples/s", "samples_per_s", format_count),
        column("fastest", "fastest_batch_size", str),
        column("largest", "largest_batch_size", str),
        column("tries", "tries"),
        Column("status", [tuning.status for tuning in tunings]),
    ]
    remarks: list[str] = []
    for name, tuning in zip(names, tunings, strict=True):
        remarks += filter(None, [f"{name}: {_remark(tuning)}.", tuning.coverage])
    return f"{text_table(filled(columns))}\n\n{text_sections([Section('Details', remarks)])}"


def _remark(tuning: "Tuning") -> str:
    if tuning.reason:
        return tuning.reason
    if tuning.time_to_target_s and tuning.ended_by == "budget":
        return "the budget ended the search, so another size or rate may be sooner"
    if tuning.time_to_target_s:
        what = "size or rate" if tuning.recommended_learning_rate else "size"
        return f"no neighbouring {what} was sooner. Times are means of 3 seeds (no interval)"
    ending = _ENDINGS.get(str(tuning.ended_by), f"it ended at {tuning.ended_by}")
    return f"{ending}. {tuning.comparison}".removesuffix(".")
