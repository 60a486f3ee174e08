"""Thin commands, which import what they need only when they run."""

from importlib import import_module
from typing import Annotated

import typer

from benchbed import __version__

_MODULES = {
    "run": "measure",
    "tune": "tune",
    "faster": "faster",
    "watch": "watch",
    "show": "measure",
    "report": "measure",
    "verify": "investigate",
    "profile": "investigate",
    "compare": "regress",
    "gate": "regress",
    "history": "regress",
    "doctor": "investigate",
}


def create_app(wanted: list[str] | None = None) -> typer.Typer:
    """With only the wanted commands, if they exist, since their flags take a while to make."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback(invoke_without_command=True)(overview)
    for name in [name for name in wanted or () if name in _MODULES] or _MODULES:
        module = import_module(f"benchbed.cli.{_MODULES[name]}")
        if name == "watch":
            app.command(context_settings=module.SETTINGS)(module.watch)
        else:
            app.command(cls=import_module("benchbed.cli.flags").GroupedHelp)(getattr(module, name))
    return app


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
