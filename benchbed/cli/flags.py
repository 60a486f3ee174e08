"""Flags made from the fields of Case and Sweep, so that a new axis needs no code here."""

import inspect
import os
import re
import shlex
from collections.abc import Callable, Iterable
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from benchbed.observer.levers import all_levers
from benchbed.spec import BenchbedError
from benchbed.spec.case import AXES
from benchbed.spec.errors import FAILURES, NOT_RUN, unknown
from benchbed.spec.script import script
from benchbed.spec.sweep import DATA_SETTINGS, MLP_SETTINGS, split_subject
from benchbed.spec.text import user_path
from benchbed.spec.values import TYPES
from benchbed.sweep.options import describe_option

Command = TypeVar("Command", bound=Callable)
SweepFile = Annotated[
    Path | None,
    typer.Argument(
        metavar="[FILE]",
        help="Your subjects (bench.py or bench.py:train), or a sweep file. Flags override it. "
        "For a script, end with `-- python train.py --batch-size {batch_size}` instead.",
    ),
]
Paths = Annotated[
    list[Path],
    typer.Argument(
        metavar="PATH...", help="Runs, folders of runs, pytest-benchmark or Julia files."
    ),
]
Whole = Annotated[
    bool, typer.Option("--whole", help="Run a script to its own end, however long that takes.")
]
LIMITS = ("memory_limit", "timeout", "start_timeout", "allow_writes", "allow_network")
_MODEL_AXES, _MODEL_DATA = "Axes of the built-in model", "Data and weights of the built-in model"
_GENERAL_PANELS = ("Arguments", "Options", "Axes", "Measuring", "Limits")
WORKER_SETTINGS = (*DATA_SETTINGS, *LIMITS)


def with_flags(
    *settings: str, built_in_axes: bool = True, **defaults: str
) -> Callable[[Command], Command]:
    """Gives a command's `**options` a flag for every axis and for these settings.

    `defaults` has the words for those defaults that differ from `run`'s.
    """
    axes = [name for name, axis in AXES.items() if axis.general or built_in_axes]

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=_flag(name, defaults.get(name)),
            )
            for name in (*axes, "levers", "set", "command", *settings)
        ]
        command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        return command

    return decorate


def _flag(name: str, default: str | None) -> Any:
    flag, panel = name.replace("_", "-"), _panel(name)
    if name == "command":  # GroupedHelp fills it with what follows `--`
        return Annotated[str | None, typer.Option("--command", hidden=True)]
    if name == "levers":
        text = f"speed levers for your own code, joined with +: {', '.join(all_levers())}"
        return Annotated[
            list[str] | None,
            typer.Option("--levers", metavar="A+B,C", help=text, rich_help_panel=panel),
        ]
    if name == "set":
        text = "values for one of a subject's own axes; repeatable [default: as it declares]"
        return Annotated[
            list[str] | None,
            typer.Option("--set", metavar="AXIS=A,B", help=text, rich_help_panel=panel),
        ]
    about: dict[str, Any] = {"help": describe_option(name, default), "rich_help_panel": panel}
    if TYPES[name].__origin__ in (bool, bool | None):
        return Annotated[bool | None, typer.Option(f"--{flag}/--no-{flag}", **about)]
    if name == "allow_writes":
        return Annotated[list[str] | None, typer.Option(f"--{flag}", metavar="PATH", **about)]
    if name in AXES:
        return Annotated[list[str] | None, typer.Option(f"--{flag}", metavar="A,B", **about)]
    return Annotated[str | None, typer.Option(f"--{flag}", metavar="VALUE", **about)]


def _panel(name: str) -> str:
    if name in ("set", "levers") or (name in AXES and AXES[name].general):
        return "Axes"
    if name in AXES:
        return _MODEL_AXES
    if name in MLP_SETTINGS:
        return _MODEL_DATA
    return "Limits" if name in LIMITS else "Measuring"


class GroupedHelp(TyperCommand):
    """Lists the options under their panels' headings, and takes a script's command after `--`.

    The built-in model's options come last, and are left out if the user's own code is named.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if any(parameter.name == "command" for parameter in self.params):
            args, command = _split_command(args)
            _refuse_spaced_values(args)
            ctx.meta["is_own_code"] = bool(command) or any(
                split_subject(word)[0].lower().endswith(".py") for word in args
            )
            if command:
                args = [f"--command={shlex.join(command)}", *args]
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in _GENERAL_PANELS}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            title = getattr(parameter, "rich_help_panel", None)
            if record := parameter.get_help_record(ctx):
                sections.setdefault(title if isinstance(title, str) else usual, []).append(record)
        for title, records in sections.items():
            is_beside_the_point = ctx.meta.get("is_own_code") and title in (
                _MODEL_AXES,
                _MODEL_DATA,
            )
            if records and not is_beside_the_point:
                with formatter.section(title):
                    formatter.write_dl(records)


def _refuse_spaced_values(words: list[str]) -> None:
    """In `--batch-size 32 64`, the 64 would be taken for the name of a file."""
    for at, word in enumerate(words):
        if word.startswith("--") and word[2:].replace("-", "_") in AXES:
            values = list(takewhile(_is_bare_value, words[at + 1 :]))
            if len(values) > 1:
                joined = ",".join(value.strip(",") for value in values)
                raise BenchbedError(f"join the values with commas and no spaces: {word} {joined}")


def _is_bare_value(word: str) -> bool:
    return bool(re.fullmatch(r"(\d*\.\d+|\w+),?", word)) and not Path(word).exists()


def _split_command(words: list[str]) -> tuple[list[str], list[str]]:
    """benchbed's own words, and a script's command. A lone file after `--` is not a command."""
    if "--" not in words:
        for at, word in enumerate(words):
            is_side = at and words[at - 1] in ("--base", "--head")
            starts_command = at == 0 or re.fullmatch(r"-m|.*\.py", "".join(words[at + 1 : at + 2]))
            if word in ("python", "python3") and starts_command and not is_side:
                example = f"benchbed ... -- {shlex.join(words[at:])}"
                raise BenchbedError(f"put `--` before the command: {example}")
        return words, []
    at = words.index("--")
    command = words[at + 1 :]
    if len(command) == 1:
        file = user_path(split_subject(command[0])[0])
        is_data_file = file.is_file() and not os.access(file, os.X_OK)
        is_quoted_command = len(command[0].split()) > 1 and not file.exists()
        has_file_suffix = file.suffix.lower() in (".py", ".toml")
        if is_data_file or (has_file_suffix and not re.match(r"\S*python[\d.]*\s", command[0])):
            return words, []
        if is_quoted_command:
            command = list(script(command[0]).command)
    return words[:at], command


def given(options: dict[str, Any]) -> dict[str, Any]:
    """A flag that is repeated adds to its list."""
    options = {name: value for name, value in options.items() if value not in (None, [])}
    if "command" in options:
        options["command"] = script(options["command"])
    for setting in options.pop("set", []):
        name, equals, values = setting.partition("=")
        if not equals:
            raise BenchbedError(f"write --set as AXIS=A,B, not {setting!r}")
        options[name.strip()] = [*options.get(name.strip(), []), values]
    for name, value in options.items():
        if isinstance(value, list) and name != "allow_writes":  # a path may hold a comma
            options[name] = ",".join(value)
    return options


def format_option(*styles: str) -> Any:
    def check(style: str) -> str:
        if style.lower() not in styles:
            raise unknown("format", style, styles)
        return style.lower()

    return typer.Option(
        "--format", metavar="|".join(styles), callback=check, help="How to print it."
    )


def exit_code(statuses: Iterable[str]) -> int:
    seen = set(statuses)
    return 2 if seen <= NOT_RUN else int(bool(seen & FAILURES))
