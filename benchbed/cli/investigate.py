"""verify, profile and doctor."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from benchbed.cli.flags import (
    WORKER_SETTINGS,
    SweepFile,
    Whole,
    exit_code,
    format_option,
    given,
    with_flags,
)
from benchbed.spec.errors import CaseFailed
from benchbed.spec.training import Training
from benchbed.supervisor.console import emit, warn
from benchbed.sweep.options import read_sweep

Style = Annotated[str, format_option("table", "json")]


@with_flags("epochs", "baseline", *WORKER_SETTINGS)
def verify(
    sweep: SweepFile = None, whole: Whole = False, style: Style = "table", **options: Any
) -> None:
    """Check every step against the reference or a subject's invariants, without timing.

    With --baseline, also say whether each case trains like that one, and exit 1 if one does not.

    \b
    Example:
      benchbed verify --backend torch --precision float32,float64
      benchbed verify bench.py --baseline variant=plain
    """
    from benchbed.diagnose.verify import verify_sweep
    from benchbed.views.formats import to_json
    from benchbed.views.investigations import verification_text

    rows = verify_sweep(read_sweep(sweep, given(options)), whole)
    emit(
        to_json([row.to_columns() for row in rows]) if style == "json" else verification_text(rows)
    )
    differs = any(row.training and row.training.verdict == Training.DIFFERENT for row in rows)
    raise typer.Exit(exit_code(row.status for row in rows) or int(differs))


@with_flags("seconds", *WORKER_SETTINGS)
def profile(
    sweep: SweepFile = None,
    out: Annotated[
        Path | None, typer.Option(help="The trace or flame graph. [default: new under results/]")
    ] = None,
    memory: Annotated[bool, typer.Option("--memory", help="Say what fills the memory.")] = False,
    style: Style = "table",
    **options: Any,
) -> None:
    """Show where one case spends its time: by phase, by your own lines, and by operator.

    With --memory, show what is alive at the peak of a step: by role, by module and by line.

    \b
    Example:
      benchbed profile --backend torch --weights sparse --batch-size 512
    """
    from benchbed.actions import profile_into, profile_memory_into
    from benchbed.views.formats import to_json
    from benchbed.views.investigations import memory_text, profile_text

    try:
        if memory:
            lines, about = profile_memory_into(out, sweep, given(options))
            content, text = about | {"lines": msgspec.to_builtins(lines)}, memory_text(lines, about)
        else:
            rows, totals = profile_into(out, sweep, given(options))
            content, text = totals | {"operators": rows}, profile_text(rows, totals)
    except CaseFailed as failure:
        warn(f"error: cannot profile this case: {failure}")
        raise typer.Exit(exit_code([failure.status])) from None
    emit(to_json(content) if style == "json" else text)


def doctor(sweep: SweepFile = None) -> None:
    """Say what can run here, why a GPU goes unused, and what adds noise.

    \b
    Example:
      benchbed doctor
    """
    from benchbed.analysis.answers import Section
    from benchbed.diagnose.doctor import examine
    from benchbed.views.tables import text_sections

    emit(text_sections([Section(*part) for part in examine(read_sweep(sweep, {})).items()]))
