"""compare, gate and history."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from benchbed.cli.flags import (
    WORKER_SETTINGS,
    Paths,
    SweepFile,
    Whole,
    format_option,
    given,
    with_flags,
)
from benchbed.spec import BenchbedError
from benchbed.spec.text import listed
from benchbed.supervisor.console import emit, warn
from benchbed.sweep.options import read_sweep

if TYPE_CHECKING:
    from benchbed.regression.outcome import Outcome

Threshold = Annotated[str, typer.Option(help="The smallest change in time that matters.")]
Strict = Annotated[
    bool, typer.Option("--strict", help="Also fail where there is no clear verdict.")
]
_METRICS_HELP = (
    "What to judge: time, start, bytes, memory, gc, growth, accuracy, latency. [default: all]"
)
_BUDGET_HELP = (
    "Seconds after which no more pairs are started, once there are four. Timing a script to its "
    "end, comparing the training and explaining a regression come on top. [default: 160 a case]"
)
Style = Annotated[str, format_option("table", "markdown", "json")]


def compare(
    base: Annotated[Path, typer.Argument(help="A run, or a pytest-benchmark file.")],
    head: Annotated[Path, typer.Argument(help="The one to judge against it.")],
    threshold: Threshold = "3%",
    strict: Strict = False,
    style: Style = "table",
) -> None:
    """Judge one stored run against another.

    \b
    Example:
      benchbed compare results/before results/after
    """
    from benchbed.regression.compare import compare_runs

    _conclude(compare_runs(base, head, threshold, warn), style, strict)


@with_flags("seconds", *WORKER_SETTINGS, batch_size="512; your own code keeps its own")
def gate(
    base: Annotated[str, typer.Option(metavar="SIDE", help="A git revision or an interpreter.")],
    sweep: SweepFile = None,
    head: Annotated[
        str | None, typer.Option(metavar="SIDE", help="The working tree, if absent.")
    ] = None,
    threshold: Threshold = "3%",
    strict: Strict = False,
    bisect: Annotated[
        bool, typer.Option("--bisect", help="Exit 125 where it cannot tell.")
    ] = False,
    same_training: Annotated[
        bool, typer.Option("--same-training", help="Fail if the head trains differently.")
    ] = False,
    whole: Whole = False,
    budget: Annotated[float | None, typer.Option(min=0, help=_BUDGET_HELP)] = None,
    metrics: Annotated[str | None, typer.Option(metavar="A,B", help=_METRICS_HELP)] = None,
    style: Style = "table",
    **options: Any,
) -> None:
    """Measure two sides in pairs, and fail if the head is worse.

    \b
    Example:
      benchbed gate --base main --threads 1 -- python train.py
      benchbed gate bench.py --base main --threads 1
    """
    from benchbed.regression.gate import run_gate
    from benchbed.regression.outcome import SKIP_COMMIT

    try:
        chosen = (
            [name.strip().lower() for name in metrics.split(",")] if metrics is not None else None
        )
        asked = read_sweep(sweep, given(options))
        outcome = run_gate(asked, base, head, threshold, budget, chosen, whole)
    except BenchbedError as error:
        warn(f"error: {error}")
        raise typer.Exit(SKIP_COMMIT if bisect else 2) from None
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write(f"### benchbed gate\n\n{outcome.render('markdown')}\n")
        except OSError as error:
            warn(f"warning: cannot write the step summary: {error}")
    if os.environ.get("GITHUB_ACTIONS") == "true":
        for command in outcome.annotations():
            print(command, file=sys.stderr)  # the runner reads both streams, and JSON stays clean
    _conclude(outcome, style, strict, bisect, same_training)


def _conclude(
    outcome: "Outcome", style: str, strict: bool, bisect: bool = False, same_training: bool = False
) -> None:
    emit(outcome.render(style))
    if not outcome.verdicts:
        warn("error: nothing to compare: no case could be measured on the base")
    elif outcome.is_in_doubt:
        warn("warning: the column `verdict` has `inconclusive` or `not measured` in some rows")
    if outcome.unreached:
        warn(f"warning: {outcome.notes[0]}")
    if same_training and any(one.verdict == "unknown" for one in outcome.trainings.values()):
        warn("warning: it is not known whether the head trains the same: see `Training` above")
    code = outcome.exit_code(strict, bisect, same_training)
    if code == 1:
        warn(f"Failed: {listed(outcome.failures(strict and not bisect, same_training))}.")
    raise typer.Exit(code)


def history(
    paths: Paths,
    style: Annotated[str, format_option("table", "json")] = "table",
    threshold: Threshold = "3%",
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 1 on a slowdown among the latest five runs.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(help="The PNG to write; with a table, results/history.png.")
    ] = None,
) -> None:
    """Find where the speed changed for good, in a series of stored runs.

    \b
    Example:
      benchbed history .benchmarks --format json
    """
    from benchbed.analysis.results import Results
    from benchbed.regression.history import trace_history
    from benchbed.regression.history_views import changes_text, history_png, too_few_runs
    from benchbed.regression.verdicts import parse_threshold
    from benchbed.store.folder import write_file
    from benchbed.views.formats import to_json

    least_change = parse_threshold(threshold)
    series = trace_history(Results(paths, warn).rows, least_change)
    if style == "json":
        emit(to_json([change._asdict() for one in series for change in one.changes]))
        if doubt := too_few_runs(series):
            warn(f"warning: {doubt}")
    else:
        emit(changes_text(series))
        plot = plot or Path("results", "history.png")
    if plot:
        write_file(plot, history_png(series))
        warn(f"Wrote {plot}.")
    has_slowed = any(one.has_slowed_lately(least_change) for one in series)
    raise typer.Exit(1 if strict and has_slowed else 0)
