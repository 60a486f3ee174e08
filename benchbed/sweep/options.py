"""One reader for flags, sweep files and keyword arguments, which share their names."""

import os
import re
import sys
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from benchbed.spec import BenchbedError
from benchbed.spec.case import AXES, DEFAULTS, Scalar
from benchbed.spec.errors import unknown
from benchbed.spec.script import Script, script
from benchbed.spec.step import AXES_ATTRIBUTE
from benchbed.spec.sweep import SETTINGS, Environment, Sweep, split_subject
from benchbed.spec.text import read_text, user_path
from benchbed.spec.values import PATH_SETTINGS, TYPES, axis_values, choices, read_value
from benchbed.subjects import kind_of
from benchbed.subjects.script.command import read_program

_DEFAULTS_IN_WORDS = {
    "backend": "all that are installed",
    "device": "all that are found",
    "threads": "all that may be used",
    "heap": "`steady`, but `default` where run, verify or profile takes your own code",
    "seconds": "0.5; for your own code, 1,000 steps and a whole pass",
    "rounds": "3 or more, by --within; 1 with --epochs",
    "within": "3%",
    "budget": "5.5 s for each case, or 15 s for your own code",
    "batch_size": "100,512,1024,2048; your own code keeps its own",
    "baseline": "the fastest backend on the same work",
    "data": "MNIST",
    "allow_writes": "none; its writes are discarded",
    **dict.fromkeys(("label", "drop", "header", "scale"), "detected from the file"),
}


def read_sweep(
    file: str | os.PathLike | Callable | Script | None,
    options: Mapping[str, Any],
    base: Sweep | None = None,
) -> Sweep:
    """The base, overridden by the file, overridden by the options that are not None.

    The file is a sweep file, a Python file of subjects, `file.py:name`, a subject or a script.
    """
    # A stored sweep may have been edited.
    sweep = _apply(base, base.axes, Path()) if base else Sweep()
    if isinstance(file, Script):
        sweep = _apply(sweep, {"command": file}, Path())
    elif callable(file):
        sweep = _with_function(sweep, file)
    elif file is not None and split_subject(str(file))[0].lower().endswith(".py"):
        sweep = msgspec.structs.replace(sweep, subject=str(file), command=None)
    elif file is not None:
        path = user_path(file)
        text = read_text(path)
        try:
            sweep = _apply(sweep, tomllib.loads(text), path.parent)
        except tomllib.TOMLDecodeError as error:
            raise BenchbedError(f"{path} is not valid TOML: {error}") from None
        except BenchbedError as error:
            raise BenchbedError(f"{path}: {error}") from None
    return _apply(sweep, {k: v for k, v in options.items() if v is not None}, Path())


def _with_function(sweep: Sweep, function: Callable) -> Sweep:
    """One that is at the top of a file is loaded from there. Any other is pickled."""
    if not hasattr(function, AXES_ATTRIBUTE):
        name = getattr(function, "__name__", function)
        raise BenchbedError(f"{name} is not a subject: put @benchbed.subject(...) above it")
    name, module = function.__name__, sys.modules.get(function.__module__)
    file = getattr(module, "__file__", None) if function.__module__ != "__main__" else None
    if file and file.endswith(".py") and getattr(module, name, None) is function:
        return msgspec.structs.replace(sweep, subject=f"{file}:{name}")
    import cloudpickle

    try:
        return msgspec.structs.replace(sweep, subject=name, function=cloudpickle.dumps(function))
    except Exception as error:
        raise BenchbedError(
            f"{name} cannot be sent to a worker ({error}). Make inside it whatever it uses that "
            "cannot be pickled."
        ) from None


def _with_script(sweep: Sweep, given: Any) -> Sweep:
    found = given if isinstance(given, Script) else script(given)
    if sweep.subject and not sweep.command:
        raise BenchbedError(f"give either {sweep.subject} or a command, not both")
    name = read_program(found.command).name
    sweep = msgspec.structs.replace(sweep, subject=name, command=list(found.command))
    return _apply(sweep, found.axes, Path())


def _apply(sweep: Sweep, options: Mapping[str, Any], folder: Path) -> Sweep:
    axes, changes, options = dict(sweep.axes), dict[str, Any](), dict(options)
    if subject := options.pop("subject", None):
        sweep = msgspec.structs.replace(sweep, subject=str(folder / user_path(str(subject))))
    # A Step may have an axis of its own by this name.
    if isinstance(options.get("command"), Script) or ("command" in options and not sweep.subject):
        sweep = _with_script(sweep, options.pop("command"))
        axes = dict(sweep.axes)
    kind = kind_of(sweep)
    if kind.declares_axes:  # any name that the kind does not know is one of the subject's own axes
        known = {*kind.axes, *kind.settings, "backends"}
        own_axes = changes["own_axes"] = dict(sweep.own_axes)
        for name in list(options):
            if _key(name) not in known or _is_own_target(name, options[name]):
                own_axes[name] = _own_values(name, options.pop(name))
    if "levers" in options:
        raise BenchbedError("levers apply to your own script or Step, not to the built-in model")
    for key, value in _by_key(options, [*AXES, *SETTINGS, "backends"]).items():
        if key == "baseline":
            changes[key] = parse_baseline(value)
        elif key in AXES:
            axes[key] = axis_values(key, value)
        elif key == "backends":
            changes[key] = _environments(value, folder)
        elif key == "allow_writes":
            changes[key] = _allowed_paths(value, folder)
        elif key in PATH_SETTINGS:
            changes[key] = str(folder / user_path(read_value(key, value)))
        else:
            changes[key] = read_value(key, value)
    lengths = {"seconds", "epochs"} & changes.keys()
    if len(lengths) == 2:
        raise BenchbedError("give seconds or epochs, not both")
    if lengths:
        changes = {"seconds": None, "epochs": None} | changes
    return msgspec.structs.replace(sweep, axes=axes, **changes)


def _allowed_paths(given: Any, folder: Path) -> list[str]:
    paths = given if isinstance(given, list | tuple) else [given]
    for path in paths:
        # An unset shell variable gives an empty path, which would allow the whole working folder.
        if not isinstance(path, str | os.PathLike) or not str(path).strip():
            raise BenchbedError(f"allow_writes takes a path or a list of paths, not {path!r}")
    return [str((folder / user_path(path)).absolute()) for path in paths]


def _is_own_target(name: str, given: Any) -> bool:
    """A subject may have an axis named `target_accuracy`, and only an axis takes several values."""
    is_several = "," in given if isinstance(given, str) else isinstance(given, Iterable)
    return _key(name) == "target_accuracy" and is_several


def _own_values(name: str, given: Any) -> list[Any]:
    """Typed text is kept as it is until the subject has said what kind of values it takes."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    values = []
    for value in given:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        values.append(value.item() if isinstance(value, np.generic) else value)
    if not values or not all(isinstance(value, Scalar) for value in values):
        raise BenchbedError(
            f"{name} needs one value or more, each a number, a text or a truth value"
        )
    return values


def parse_baseline(given: Any) -> dict[str, Any]:
    """Read `AXIS=VALUE`, several of those with commas between them, or a mapping."""
    malformed = BenchbedError("write the baseline as AXIS=VALUE, such as mode=eager")
    if isinstance(given, str):
        text, given = given, {}
        for part in text.split(","):
            axis, _, value = part.partition("=")
            given[axis.strip()] = value.strip()
    if not isinstance(given, Mapping):
        raise malformed

    baseline = {}
    for axis, value in given.items():
        if not isinstance(value, Scalar) or value == "":
            raise malformed
        if _key(axis) in AXES:
            axis = _key(axis)
        baseline[axis] = value
    if "device" in baseline:
        baseline["device"] = read_value("device", baseline["device"])
    return baseline


def _key(written: str) -> str:
    return re.sub(r"[-\s]", "_", written.strip().lower())


def _by_key(options: Mapping[str, Any], known: Iterable[str]) -> dict[str, Any]:
    keyed = {}
    for written, value in options.items():
        key = _key(written)
        if key not in known:
            raise unknown("key", written, known)
        if key in keyed:
            raise BenchbedError(f"{key} is given twice")
        keyed[key] = value
    return keyed


def describe_option(name: str, default_in_words: str | None = None) -> str:
    """An axis or a setting, with its choices and its default."""
    text = AXES[name].help if name in AXES else TYPES[name].__metadata__[-1].description
    if options := choices(TYPES[name]):
        text += f": {', '.join(options)}"
    if name in AXES:
        default = ",".join(map(str, AXES[name].sweep or [DEFAULTS[name]]))
    else:
        default = str(getattr(Sweep(), name)).lower()
    return f"{text} [default: {default_in_words or _DEFAULTS_IN_WORDS.get(name, default)}]"


def _environments(tables: Any, folder: Path) -> dict[str, Environment]:
    if not isinstance(tables, Mapping) or not all(isinstance(t, Mapping) for t in tables.values()):
        raise BenchbedError("backends holds a table for each label; to list names, use backend")
    environments = {}
    for label, table in tables.items():
        fields = _by_key(table, Environment.__struct_fields__)
        if isinstance(variables := fields.get("env"), Mapping):
            fields["env"] = {k: str(v) if type(v) is int else v for k, v in variables.items()}
        if os.sep in (python := str(fields.get("python", ""))):
            fields["python"] = os.path.join(folder, user_path(python))  # noqa: PTH118
        try:
            environments[read_value("backend", label)] = msgspec.convert(fields, Environment)
        except msgspec.ValidationError as error:
            raise BenchbedError(f"backends.{label}: {error}") from None
    return environments
