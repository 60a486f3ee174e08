"""faster."""

from typing import Annotated, Any

import typer

from benchbed.cli.flags import LIMITS, SweepFile, exit_code, format_option, given, with_flags
from benchbed.cli.measure import Out, Resume, resumable
from benchbed.spec.errors import CaseFailed
from benchbed.supervisor.console import emit, warn


@with_flags(
    "seconds",
    *LIMITS,
    built_in_axes=False,
    batch_size="the code's own",
    seconds="1/150 of the budget, and at least 1",
)
def faster(
    sweep: SweepFile = None,
    budget: Annotated[
        str | None, typer.Option(metavar="S", help="A limit in seconds. [default: about 300]")
    ] = None,
    out: Out = None,
    resume: Resume = False,
    style: Annotated[str, format_option("table", "json")] = "table",
    **options: Any,
) -> None:
    """Find settings that make your training faster without changing what it learns.

    It tries "levers" such as torch.compile, and writes a patch for your script. --levers
    limits the search to those that you name.

    \b
    Example:
      benchbed faster -- python train.py
    """
    from benchbed.actions import faster_into
    from benchbed.store.folder import RunFolder
    from benchbed.views.formats import to_json
    from benchbed.views.levers import levers_table

    folder = RunFolder.at(out, resume)
    try:
        with resumable(folder, "faster"):
            options = given(options | {"budget": budget})
            answer, rows, command = faster_into(folder, sweep, options, resume)
    except CaseFailed as failure:
        warn(f"error: {failure.reason}")
        raise typer.Exit(exit_code([failure.status])) from None
    emit(to_json(rows) if style == "json" else f"{answer}\n\n{levers_table(rows)}")
    warn(f"The tries are in {folder.path}, with levers.png.")
    if command:
        warn(f"To apply the patch: {command}")
