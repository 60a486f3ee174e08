"""From the values of the axes to a list of cases, for any kind of subject."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from benchbed.analysis.row import FIRST_COLUMNS
from benchbed.data.limits import check_case_count
from benchbed.spec import BenchbedError, Case
from benchbed.spec.case import AXES
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import Declaration
from benchbed.spec.sweep import MLP_SETTINGS, SETTINGS, Sweep, split_subject
from benchbed.store import hiding
from benchbed.subjects import kind_of
from benchbed.subjects.kind import Axes, Family, Inputs, Kind
from benchbed.supervisor.host import Host

_OUR_NAMES = {*FIRST_COLUMNS, *SETTINGS, "round", "block", "epoch", "out"}
_RESERVED = _OUR_NAMES - {*AXES, *MLP_SETTINGS, "target_accuracy", "name"}


def plan(host: Host, defaults: Axes | None = None) -> list[Case]:
    """The cases of the host's sweep on this machine. `defaults` replace the usual values."""
    return expand(host.sweep, host.inputs, host.servers.devices, defaults, read_declarations(host))


def read_declarations(host: Host) -> list[Declaration]:
    hiding.admit(host.sweep)
    require_source_file(host)
    try:
        return host.declarations()
    except CaseFailed as failure:
        verb = "run" if host.sweep.command else "load"
        raise BenchbedError(f"cannot {verb} {host.sweep.subject}: {failure.reason}") from None


def require_source_file(host: Host) -> None:
    file = host.workspace.source_file
    if file and file.suffix.lower() != ".py":
        raise BenchbedError(
            f"{host.sweep.subject} was a function in a notebook or a script: to go on, give it to "
            "benchbed.run again"
        )
    if file and not file.is_file():
        given = split_subject(str(host.sweep.subject))[0]
        raise BenchbedError(f"cannot read {given}: no such file")
    if file and _is_training_script(file.read_bytes()):
        # Importing it would run the whole training, with nothing to protect its checkpoints.
        raise BenchbedError(
            f"{host.sweep.subject} has no subject, and looks like a training script. To measure "
            f"it, end the command with `-- python {host.sweep.subject}`."
        )


def _is_training_script(source: bytes) -> bool:
    trains = re.search(rb"\.(backward|fit|train|mark)\(", source)
    return bool(trains) and not re.search(rb"subject|Step\b|script\(|benchbed_axes", source)


def expand(
    sweep: Sweep,
    inputs: Inputs,
    devices_of: Callable[[list[str]], dict[str, list[str]]],
    defaults: Axes | None = None,
    declarations: Sequence[Declaration] = (),
) -> list[Case]:
    """Every case, in the order of the axes. `devices_of` starts workers, so it is asked last."""
    hiding.remember(sweep, declarations)
    kind = kind_of(sweep)
    families = kind.families(sweep, inputs, declarations, defaults or {})
    check_case_count(sum(_size(family) for family in families))
    points = [_points(kind, family) for family in families]
    kind.check_cases([Case(backend="", **fields) for some in points for fields in some], inputs)

    labels = dict.fromkeys(label for family in families for label in family.backends)
    found, cases = devices_of(list(labels)), list[Case]()
    for family, family_points in zip(families, points, strict=True):
        for backend in family.backends:
            for device in family.devices or found[backend]:
                cases += [Case(backend=backend, device=device, **one) for one in family_points]
                check_case_count(len(cases))
    hiding.remember_cases(cases, declarations)
    return cases


def _size(family: Family) -> int:
    """The number of its cases, if each backend finds one device."""
    points = sum(math.prod(map(len, grid.values())) for grid in family.grids)
    return points * len(family.backends) * len(family.devices or ["cpu"])


def _points(kind: Kind, family: Family) -> list[dict[str, Any]]:
    """The fields of each of its cases, apart from the backend and the device."""
    points = []
    for grid in family.grids:
        own_names = sorted(name for name in grid if name not in kind.axes)
        for name in _RESERVED.intersection(own_names):
            raise BenchbedError(
                f"{family.subject}: {name} is a column or setting of ours; rename the axis"
            )
        for values in itertools.product(*grid.values()):
            fields = dict(zip(grid, values, strict=True))
            own_axes = tuple((name, fields.pop(name)) for name in own_names)
            names = {"subject": family.subject, "source": family.source, "own_axes": own_axes}
            points.append(fields | names | family.fields)
    return points
