"""Reads a script's command: what it runs, and its placeholders."""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchbed.spec import BenchbedError
from benchbed.spec.case import AXES
from benchbed.spec.script import split_variables

# `{{name}}` is a literal `{name}`. `${name}` is left for the script, as Hydra needs.
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_][\w-]*\})\}|(?<!\$)\{([A-Za-z_][\w-]*)\}")
_INTERPRETER = re.compile(r"python[\d.]*")
_HARMLESS_OPTIONS = ("-u", "-B")  # a worker is unbuffered, and its writes are discarded
_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed", "fabric"),
    *("accelerate", "accelerate-launch", "accelerate.commands.launch"),
    *("horovodrun", "poetry", "pdm", "pipenv", "hatch"),
}


class Program(NamedTuple):
    """What a command runs. Of a launcher's command, it is the script that is named there."""

    form: Literal["file", "module", "installed"]
    target: str
    arguments: list[str]
    is_launched: bool = False  # so the worker cannot run it inside its own process

    @property
    def name(self) -> str:
        return self.target if self.form == "module" else Path(self.target).name


def read_program(command: Sequence[str]) -> Program:
    variables, words = split_variables(command)
    if not words:
        raise BenchbedError("the command only sets variables: write `VAR=1 python train.py`")
    program = _plain_program(*words)
    if program and not (variables or program.name in _LAUNCHERS):
        return program
    for earlier, word in pairwise(["", *words]):
        if word.endswith((".py", ".sh")) and not re.search(r"[\s=]", word):
            return Program("file", word, [], is_launched=True)
        if earlier == "-m" and word not in _LAUNCHERS:
            return Program("module", word, [], is_launched=True)
    return Program("file" if os.sep in words[0] else "installed", words[0], [], is_launched=True)


def _plain_program(first: str, *rest: str) -> Program | None:
    """None unless benchbed's own interpreter would run it, with no options."""
    if _INTERPRETER.fullmatch(Path(first).name):
        return _after_interpreter(list(rest)) if _is_own_interpreter(first) else None
    if first.endswith(".py") or _PLACEHOLDER.fullmatch(first):
        return Program("file", first, list(rest))
    installed = Path(sysconfig.get_path("scripts"), first)
    if os.sep in first or not installed.is_file():
        return None
    with installed.open("rb") as opened:
        start = opened.read(512)
    # Where the interpreter's path is long, an installer starts the file with a line of shell.
    is_python = b"python" in start.partition(b"\n")[0] or b"'''exec'" in start
    return Program("installed", first, list(rest)) if is_python else None


def _after_interpreter(words: list[str]) -> Program | None:
    while words and words[0] in _HARMLESS_OPTIONS:
        words = words[1:]
    if not words or words == ["-m"]:
        raise BenchbedError("the command names no script: write `python train.py`")
    first, *rest = words
    if first == "-m":
        return Program("module", rest[0], rest[1:])
    if first.startswith("-m"):
        return Program("module", first[2:], rest)
    return None if first.startswith("-") else Program("file", first, rest)


def _is_own_interpreter(given: str) -> bool:
    if given in ("python", "python3"):
        return True
    found = shutil.which(os.path.expanduser(given))  # noqa: PTH111
    # Not resolved: a virtual environment's python is a link to another environment's.
    ours = Path(sys.executable)
    return bool(found and Path(found).absolute().parent == ours.parent and ours.samefile(found))


def placeholders(command: Sequence[str]) -> list[str]:
    names = []
    for word in command:
        names += [_axis_name(name) for _, name in _PLACEHOLDER.findall(word) if name]
    return list(dict.fromkeys(names))


def filled(command: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    """A value stays inside its word, whatever it holds."""

    def replacement(match: re.Match) -> str:
        return match[1] or str(values[_axis_name(match[2])])

    return [_PLACEHOLDER.sub(replacement, word) for word in command]


def _axis_name(written: str) -> str:
    name = written.replace("-", "_")
    return name.lower() if name.lower() in AXES and AXES[name.lower()].general else name
