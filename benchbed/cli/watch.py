"""watch. The command waits for this module's imports, so they are few."""

from pathlib import Path
from typing import Annotated

import typer

from benchbed.cli import STARTING_ENVIRONMENT

# All that follows the command's first word belongs to the command.
SETTINGS = {"allow_interspersed_args": False}


def watch(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND...", help="Any command that trains in Python."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder. [default: new under results/]")
    ] = None,
    levers: Annotated[
        str | None, typer.Option(metavar="L", help="Levers to apply, such as graphs+fused.")
    ] = None,
) -> None:
    """Run a training for real, once, and record it from start to end.

    \b
    Example:
      benchbed watch -- python train.py --epochs 90
      benchbed watch --out results/night -- bash train.sh
    """
    from benchbed.spec.script import script
    from benchbed.watching.command import watch_command
    from benchbed.watching.signals import end_like

    words = command or []
    if len(words) == 1 and " " in words[0] and not Path(words[0]).exists():
        words = list(script(words[0]).command)
    end_like(watch_command(words, out, STARTING_ENVIRONMENT, levers))
