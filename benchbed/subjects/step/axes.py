"""The axes of a user's subjects: what each declares, overridden by the sweep."""

from collections.abc import Sequence

from benchbed.spec import BenchbedError, levers
from benchbed.spec.case import Scalar
from benchbed.spec.errors import unknown
from benchbed.spec.levers import read_levers
from benchbed.spec.protocol import Declaration
from benchbed.spec.sweep import Sweep, split_subject
from benchbed.spec.values import axis_values
from benchbed.subjects.kind import GENERAL_AXES, Axes


def chosen(sweep: Sweep, declarations: Sequence[Declaration]) -> list[Declaration]:
    """Those that the sweep names. Raises BenchbedError if there are none."""
    file, name = split_subject(str(sweep.subject))
    if not declarations:
        raise BenchbedError(
            f"{file} has no subject: put @benchbed.subject(...) above a function. If it is a "
            f"training script, end the command with `-- python {file}`."
        )
    if name and name not in (names := [one.name for one in declarations]):
        raise unknown(f"subject in {file}:", name, names)
    return [one for one in declarations if name in (None, one.name)]


def subject_axes(sweep: Sweep, subjects: list[Declaration]) -> dict[str, Axes]:
    """The values of each Step's axes, by the subject's name."""
    own_names = [levers.AXIS]
    for subject in subjects:
        own_names += [n for n in [*subject.axes, *subject.parameters] if n not in GENERAL_AXES]

    overrides = {}
    for written, values in sweep.own_axes.items():
        spelling = written.strip().replace("-", "_").lower()
        matches = [name for name in own_names if name.lower() == spelling]
        if not matches:
            choices = dict.fromkeys([*own_names, *GENERAL_AXES])
            raise unknown(f"axis of {sweep.subject}:", written, choices)
        overrides[written if written in matches else matches[0]] = values
    if "target_accuracy" in own_names and sweep.target_accuracy != Sweep().target_accuracy:
        overrides.setdefault("target_accuracy", [sweep.target_accuracy])
    steps = [one for one in subjects if not one.command]
    return {one.name: _axes(sweep, one, overrides, steps) for one in steps}


def _axes(sweep: Sweep, one: Declaration, overrides: Axes, subjects: list[Declaration]) -> Axes:
    axes = _declared_axes(one)
    declared_backends = axes.get("backend", [])
    axes |= sweep.axes
    if "backend" in sweep.axes:
        axes["backend"] = _backends_for(sweep.axes["backend"], declared_backends, subjects)
    elif sweep.backends:
        axes["backend"] = list(sweep.backends)
    elif not declared_backends:
        raise BenchbedError(f"say which framework {one.name} uses: @benchbed.subject(backend=...)")

    for name, values in overrides.items():
        if name == levers.AXIS and name not in one.parameters:
            axes[name] = values
        elif name in one.axes or name in one.parameters:
            axes[name] = []
            for value in values:
                axes[name] += _typed(name, value, one.axes.get(name, []))
    read_levers_axis(one, axes)
    _check(one, axes)
    return {name: list(dict.fromkeys(values)) for name, values in axes.items()}


def read_levers_axis(one: Declaration, axes: Axes) -> None:
    """Check the values of `levers`, unless the subject takes an axis of that name itself."""
    if levers.AXIS in axes and levers.AXIS not in one.parameters:
        typed = [part for value in axes[levers.AXIS] for part in str(value).split(",")]
        axes[levers.AXIS] = [read_levers(part) for part in typed if part.strip()]


def _declared_axes(one: Declaration) -> Axes:
    axes: Axes = dict(one.axes)
    for name in axes:
        if name not in GENERAL_AXES:
            continue
        try:
            axes[name] = axis_values(name, axes[name])
        except BenchbedError as error:
            raise BenchbedError(f"{one.name}: {error}") from None
    return axes


def _backends_for(asked: list[str], declared: list[str], subjects: list[Declaration]) -> list[str]:
    """In a file of several subjects, a backend that some of them declare goes to those alone."""
    taken = set()
    for subject in subjects:
        for name in subject.axes.get("backend", []):
            taken.add(str(name).lower())
    return [name for name in asked if name in declared or name not in taken]


def _check(one: Declaration, axes: Axes) -> None:
    for name, values in axes.items():
        if not values and name != "backend":
            raise BenchbedError(f"{one.name}: {name} has no values")
        must_be_passed = name == "batch_size" or name not in (*GENERAL_AXES, levers.AXIS)
        is_changed = len(values) > 1 or values != one.axes.get(name)
        if must_be_passed and is_changed and name not in one.parameters:
            raise BenchbedError(
                f"{one.name} has no parameter {name}, so its values would all do the same"
            )
    for name in one.required:
        if name not in axes and (name == "batch_size" or name not in GENERAL_AXES):
            raise BenchbedError(
                f"{one.name} needs a value for {name}: give one in @benchbed.subject({name}=...)"
            )


def _typed(name: str, given: Scalar, declared: list[Scalar]) -> list[Scalar]:
    """Text from a flag, read as the kind of value that the subject declares."""
    if not isinstance(given, str) or given in declared:
        return [given]
    spellings = {str(value).lower(): value for value in declared}
    values = []
    for text in filter(None, map(str.strip, given.split(","))):
        if text.lower() in spellings:
            values.append(spellings[text.lower()])
        elif declared and all(isinstance(value, str) for value in declared):
            values.append(text)
        else:
            values.append(_literal(text))
            if declared and isinstance(values[-1], str) and str not in map(type, declared):
                raise BenchbedError(f"{name} cannot be {text!r}: its values are like {declared[0]}")
    return values


def _literal(text: str) -> Scalar:
    words: dict[str, Scalar] = {"true": True, "false": False, "none": None}
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return words.get(text.lower(), text)
