"""The axes of a script: those that its command takes, and those that benchbed sets around it."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from benchbed import backends
from benchbed.spec import BenchbedError, levers
from benchbed.spec.case import DEFAULTS, Scalar
from benchbed.spec.protocol import Declaration
from benchbed.spec.sweep import Sweep
from benchbed.spec.values import axis_values
from benchbed.subjects.kind import GENERAL_AXES, Axes, Family
from benchbed.subjects.script.command import filled, placeholders, read_program
from benchbed.subjects.step.axes import read_levers_axis

# These take effect without a placeholder. One seed does too, but most scripts then set their own.
_SET_FROM_OUTSIDE = ("backend", "device", "threads", "heap", levers.AXIS)
_TRIAL_BATCH_SIZE = 8


def declare(name: str, command: Sequence[str], axes: Axes) -> Declaration:
    read_program(command)
    return Declaration(name, axes, placeholders(command), [], list(command))


def family(sweep: Sweep, script: Declaration, defaults: Axes, has_siblings: bool) -> Family:
    """`has_siblings` is for a file of subjects, where an axis may be meant for another one."""
    axes = given_axes(sweep, script, has_siblings)
    if "batch_size" in script.parameters and "batch_size" in defaults:
        axes.setdefault("batch_size", defaults["batch_size"])
    require_values(script, list(axes))
    labels, devices = axes.pop("backend"), axes.pop("device", None)
    fields = {"is_script": True, "chooses_batch_size": "batch_size" not in axes}
    grid = {"batch_size": [1]} | axes
    return Family(labels, devices, [grid], script.name, fields=fields)


def require_values(script: Declaration, given: list[str]) -> None:
    for name in script.parameters:
        if name not in given and name not in ("backend", "device", "seed", "task"):
            flag = f"--{name.replace('_', '-')} " if name in GENERAL_AXES else f"--set {name}="
            raise BenchbedError(
                f"the command has {{{name}}}, but no values for it: give them with {flag}A,B. "
                f"To pass the braces to the script, write {{{{{name}}}}}."
            )


def given_axes(sweep: Sweep, script: Declaration, has_siblings: bool) -> Axes:
    """What the script declares, overridden by the sweep."""
    axes = dict(script.axes)
    for name in axes.keys() & set(GENERAL_AXES):
        axes[name] = axis_values(name, axes[name])
    axes |= sweep.axes
    if sweep.backends and "backend" not in sweep.axes:
        axes["backend"] = list(sweep.backends)
    spellings = {name.lower(): name for name in script.parameters}
    for written, values in sweep.own_axes.items():
        name = written.strip().replace("-", "_")
        if name not in script.parameters:
            name = spellings.get(name.lower(), name)
        if name in (*script.parameters, levers.AXIS) or not has_siblings:
            axes[name] = _as_typed(values)
    read_levers_axis(script, axes)

    for name, values in axes.items():
        if not values:
            raise BenchbedError(f"{script.name}: {name} has no values")
        is_one_seed = name == "seed" and len(values) == 1
        if not (name in script.parameters or name in _SET_FROM_OUTSIDE or is_one_seed):
            unfilled = [one for one in script.parameters if one not in axes]
            if alike := difflib.get_close_matches(name, unfilled, 1):
                raise BenchbedError(f"the command has {{{alike[0]}}}: write it as {{{name}}}")
            raise BenchbedError(
                f"the command has no {{{name}}}, so {script.name} would do the same for every "
                f"value of {name}. Put the placeholder where the script takes that value, as in "
                f"`--{name.replace('_', '-')} {{{name}}}`."
            )
    return {name: list(dict.fromkeys(values)) for name, values in axes.items()}


def _as_typed(given: list[Scalar]) -> list[Scalar]:
    """Typed values become numbers only if the script then still gets the very same text."""
    if len(given) != 1 or not isinstance(given[0], str):
        return given
    texts = [text.strip() for text in given[0].split(",") if text.strip()]
    numbers = [_number(text) for text in texts]
    return list(texts) if None in numbers else list(numbers)


def _number(text: str) -> float | None:
    for kind in (int, float):
        try:
            number = kind(text)
        except ValueError:
            continue
        if str(number) == text and text[-1].isdigit():
            return number
    return None


def command_for(script: Declaration, values: Mapping[str, Any], adapter: str | None) -> list[str]:
    """The command with a case's values in it."""
    framework = backends.framework(adapter) if adapter else None
    # A worker sees only the GPU that it is to use, so the device has no number.
    device = "cpu"
    if values.get("device", "cpu") != "cpu":
        device = framework.gpu_name if framework else "gpu"
    usual = {"batch_size": _TRIAL_BATCH_SIZE, "seed": DEFAULTS["seed"], "task": DEFAULTS["task"]}
    chosen = {"device": device, "backend": adapter or "torch"}
    return filled(script.command or (), usual | dict(values) | chosen)
