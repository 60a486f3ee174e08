"""From the values of the axes to a list of cases."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from benchbed import backends
from benchbed.spec import BenchbedError, Case
from benchbed.spec.case import AXES
from benchbed.spec.sweep import Environment, Sweep
from benchbed.sweep.inputs import Inputs, check_fit
from benchbed.workloads.catalog import WORKLOADS
from benchbed.workloads.limits import MAX_CASES

Axes = dict[str, list[Any]]

DEFAULTS: Axes = {
    "batch_size": [100, 512, 1024, 2048],
    "weights": ["dense", "sparse"],
    "density": [0.1],
    "pattern": ["random"],
    "layout": ["auto"],
}
_NOT_APPLICABLE = {"dense": ("density", "pattern", "layout"), "masked": ("layout",), "sparse": ()}


def backend_labels(sweep: Sweep) -> list[str]:
    labels = sweep.axes.get("backend") or list(sweep.backends) or backends.installed()
    for label in labels:
        environment = sweep.backends.get(label, Environment())
        if not environment.python:  # another interpreter has plug-ins of its own
            backends.target(environment.adapter or label)
    return labels


def expand(
    sweep: Sweep,
    inputs: Inputs,
    devices_of: Callable[[list[str]], dict[str, list[str]]],
    defaults: Axes | None = None,
) -> list[Case]:
    """Every case, in the order of the axes. `devices_of` starts workers, so it is asked last."""
    labels = backend_labels(sweep)
    grids = list(_grids(sweep, inputs, defaults or {}))
    size = sum(math.prod(map(len, grid.values())) for grid in grids)
    _check_count(size * len(labels) * len(sweep.axes.get("device", ["cpu"])))
    points = [
        dict(zip(grid, values, strict=True))
        for grid in grids
        for values in itertools.product(*grid.values())
    ]
    check_fit([Case(backend="", **point) for point in points], inputs)
    found = devices_of(labels)
    places = [(name, d) for name in labels for d in sweep.axes.get("device") or found[name]]
    _check_count(size * len(places))
    return [Case(backend=name, device=d, **point) for name, d in places for point in points]


def _grids(sweep: Sweep, inputs: Inputs, defaults: Axes) -> Iterator[Axes]:
    """A grid for each workload and kind of weights, without the axes that do not apply to it."""
    for name in sweep.axes.get("workload", ["mnist"]):
        workload = WORKLOADS[name]
        usual, rows = DEFAULTS | defaults | workload.defaults, workload.shape(inputs.data).rows
        usual["batch_size"] = [size for size in usual["batch_size"] if size <= rows] or [rows]
        axes = usual | sweep.axes | {"workload": [name]}
        for weights in axes["weights"]:
            left_out = ("backend", "device", *_NOT_APPLICABLE[weights])
            grid = {axis: axes[axis] for axis in AXES if axis in axes and axis not in left_out}
            yield grid | {"weights": [weights]}


def _check_count(cases: int) -> None:
    if cases > MAX_CASES:
        raise BenchbedError(f"the sweep has {cases:,} cases, and the limit is {MAX_CASES:,}")
