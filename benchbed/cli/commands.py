"""Thin commands, which import what they need only when they run."""

from typing import Annotated

import typer

from benchbed import __version__
from benchbed.cli import faster, investigate, measure, regress, tune
from benchbed.cli.flags import GroupedHelp

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    *(measure.run, tune.tune, faster.faster, measure.show, measure.report),
    *(investigate.verify, investigate.profile),
    *(regress.compare, regress.gate, regress.history),
    investigate.doctor,
):
    app.command(cls=GroupedHelp)(command)


@app.callback(invoke_without_command=True)
def overview(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Verified training benchmarks for PyTorch, TensorFlow, JAX and NumPy.

    \b
    Example:
      benchbed run --backend torch,jax --batch-size 100,512
    """
    if version:
        print(__version__)
        raise typer.Exit
