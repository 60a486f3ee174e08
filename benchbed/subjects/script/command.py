"""Reads a script's command: what it runs, and its placeholders."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchbed.spec import BenchbedError
from benchbed.spec.case import AXES

# `{{name}}` is a literal `{name}`. `${name}` is left for the script, as Hydra needs.
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_][\w-]*\})\}|(?<!\$)\{([A-Za-z_][\w-]*)\}")
_INTERPRETER = re.compile(r"python[\d.]*")
_HARMLESS_OPTIONS = ("-u", "-B")  # a worker is unbuffered, and its writes are discarded
_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed", "fabric"),
    *("accelerate", "accelerate-launch", "accelerate.commands.launch"),
    *("mpirun", "mpiexec", "srun", "horovodrun"),
}


class Program(NamedTuple):
    form: Literal["file", "module", "installed"]
    target: str
    arguments: list[str]
    interpreter: str | None = None  # None stands for the worker's own

    @property
    def name(self) -> str:
        return self.target if self.form == "module" else Path(self.target).name


def read_program(command: Sequence[str]) -> Program:
    """Raises BenchbedError for a command that cannot be run inside one Python process."""
    first, *rest = command
    if re.match(r"\w+=", first):
        raise BenchbedError(f"no shell runs the command, so set {first} before starting benchbed")
    if _INTERPRETER.fullmatch(Path(first).name):
        program = _after_interpreter(rest)._replace(interpreter=_other_interpreter(first))
    elif first.endswith(".py") or os.sep in first:
        program = Program("file", first, rest)
    else:
        program = Program("installed", first, rest)
    if program.name in _LAUNCHERS:
        raise BenchbedError(
            f"{program.name} is a launcher, which starts the training in other processes. benchbed "
            "times one process, and one rank's speed is not the job's. Give the command of a "
            "single process, such as `python train.py`."
        )
    return program


def _after_interpreter(words: list[str]) -> Program:
    while words and words[0] in _HARMLESS_OPTIONS:
        words = words[1:]
    if not words or words == ["-m"]:
        raise BenchbedError("the command names no script: write `python train.py`")
    first, *rest = words
    if first == "-m":
        return Program("module", rest[0], rest[1:])
    if first.startswith("-m"):
        return Program("module", first[2:], rest)
    if first.startswith("-"):
        raise BenchbedError(
            f"benchbed cannot pass {first} to Python. Give a script or `-m module`, and use "
            "variables such as PYTHONOPTIMIZE or PYTHONWARNINGS for Python's own options."
        )
    return Program("file", first, rest)


def _other_interpreter(given: str) -> str | None:
    if given in ("python", "python3"):
        return None
    found = shutil.which(os.path.expanduser(given))  # noqa: PTH111
    if found is None:
        raise BenchbedError(f"cannot find the interpreter {given}")
    # Not resolved: a virtual environment's python is a link that must stay one.
    path, ours = Path(found).absolute(), Path(sys.executable)
    return None if path.parent == ours.parent and path.samefile(ours) else str(path)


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
