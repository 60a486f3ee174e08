"""Judges the first steps' gradients, updates and outputs, tensor by tensor."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from benchbed.spec.training import ROUNDING, Reading, Trace
from benchbed.subjects.equivalence.arrays import sampled_share

Part = Literal["gradients", "updates", "outputs"]

# A limit is a floor, plus so many times what the baseline differs from itself by.
_FACTOR = 5.0
# A gradient that is zero in theory is all rounding. Its error is measured against this share of
# the size that the other tensors have.
_LEAST_SHARE = 0.1
# Rounding flips a ReLU now and then, which moves one step's gradients by up to about this much.
_FLIPPED_UNIT = 0.1
_EXACT_UPDATE = 2e-4  # a fused optimiser computes its corrections in float32
_STORAGE_ROUNDINGS = 3
BLIND = 0.5  # a limit beyond which a wrong tensor would pass


class Excess(NamedTuple):
    """A tensor that is further from the baseline's than its limit. Both figures are relative."""

    step: int
    part: Part
    name: str
    error: float
    limit: float


def readings(trace: Trace, index: int, part: Part) -> dict[str, Reading]:
    return getattr(trace.steps[index], part) if index < len(trace.steps) else {}


def errors(leader: Trace, follower: Trace, part: Part) -> dict[str, dict[int, float]]:
    """Each tensor's relative error, by the number of the step."""
    found: dict[str, dict[int, float]] = {}
    for index, step in enumerate(leader.steps):
        theirs, mine = readings(leader, index, part), readings(follower, index, part)
        scales = _scales(leader, theirs, part)
        for name in [name for name in theirs if name in mine]:
            distance = mine[name].distance
            if part == "updates":
                distance -= _storage_error(leader, follower, name, theirs[name])
            if scales[name] or distance > 0:
                error = max(distance, 0) / (scales[name] or distance)
                found.setdefault(name, {})[step.number] = error
    return found


def _scales(leader: Trace, theirs: dict[str, Reading], part: Part) -> dict[str, float]:
    if part == "outputs" or not theirs:
        return {name: reading.norm for name, reading in theirs.items()}
    roots = {}
    for name in theirs:
        shape = leader.weights[name].shape
        share = sampled_share(shape) if part == "updates" else 1
        roots[name] = math.sqrt(max(1, math.prod(shape) * share))
    usual = statistics.median_high(theirs[name].norm / roots[name] for name in theirs)
    return {name: max(theirs[name].norm, _LEAST_SHARE * usual * roots[name]) for name in theirs}


def _storage_error(leader: Trace, follower: Trace, name: str, update: Reading) -> float:
    """An update is the difference of two rounded weights."""
    info = leader.weights[name]
    dtypes = info.dtype, follower.weights[name].dtype
    rounding = max(ROUNDING.get(dtype, ROUNDING["float32"]) for dtype in dtypes)
    size = info.norm * math.sqrt(sampled_share(info.shape)) + update.norm
    return _STORAGE_ROUNDINGS * rounding * size


def limits(
    leader: Trace, part: Part, floor: float, yardsticks: Sequence[Trace]
) -> dict[str, float]:
    """The largest relative error that is honest, for each tensor."""
    names = {name for step in leader.steps for name in getattr(step, part)}
    spreads = dict.fromkeys(names, 0.0)
    for yardstick in yardsticks:
        own = {name: max(found.values()) for name, found in errors(leader, yardstick, part).items()}
        usual = statistics.median(own.values()) if own else 0.0
        for name in names:
            spreads[name] = max(spreads[name], own.get(name, 0.0), usual)
    return {name: floor + _FACTOR * spread for name, spread in spreads.items()}


def is_blind(tensor_limits: dict[str, float]) -> bool:
    return not tensor_limits or statistics.median(tensor_limits.values()) > BLIND


def excesses(
    leader: Trace, candidate: Trace, part: Part, tensor_limits: dict[str, float]
) -> list[Excess]:
    """Those that rounding does not explain, the earliest and then the worst first."""
    found = []
    for name, by_step in errors(leader, candidate, part).items():
        limit = tensor_limits[name]
        over = {step: error for step, error in by_step.items() if error > limit}
        is_gross = max(over.values(), default=0) > limit + _FLIPPED_UNIT
        if is_gross or len(over) > len(by_step) / 2:
            found += [Excess(step, part, name, error, limit) for step, error in over.items()]
    return in_order(found)


def exact_update_excesses(leader: Trace, candidate: Trace) -> list[Excess]:
    """From the same weights and gradients, two honest optimisers give the same update."""
    found = []
    for name, by_step in errors(leader, candidate, "updates").items():
        for step, error in by_step.items():
            if error > _EXACT_UPDATE:
                found.append(Excess(step, "updates", name, error, _EXACT_UPDATE))
    return in_order(found)


def in_order(found: list[Excess]) -> list[Excess]:
    """Within a step, the gradients come before the updates that are made from them."""
    return sorted(found, key=lambda one: (one.step, one.part, -one.error / one.limit))


def size_ratios(leader: Trace, follower: Trace, part: Part) -> dict[int, float]:
    """The size of all the follower's tensors together over that of the leader's, by step."""
    ratios = {}
    for index, step in enumerate(leader.steps):
        theirs, mine = readings(leader, index, part), readings(follower, index, part)
        shared = [name for name in theirs if name in mine]
        if total := math.hypot(*(theirs[name].norm for name in shared)):
            ratios[step.number] = math.hypot(*(mine[name].norm for name in shared)) / total
    return ratios


def common_scale(leader: Trace, candidate: Trace, part: Part, step: int) -> float | None:
    """The factor by which every tensor differs from the leader's in this step, if there is one."""
    index = step - leader.first_step
    theirs, mine = readings(leader, index, part), readings(candidate, index, part)
    scales = _scales(leader, theirs, part)
    names = [name for name in theirs if name in mine and 0 < theirs[name].norm >= scales[name]]
    if not names:
        return None
    factor = statistics.median(mine[name].scale for name in names)
    tolerance = 0.1 * min(abs(factor), abs(factor - 1))
    for name in names:
        size = mine[name].norm / theirs[name].norm
        if abs(mine[name].scale - factor) > tolerance or abs(size - abs(factor)) > tolerance:
            return None
    return None if factor == 1 else factor


def trained_tensors(trace: Trace) -> set[str]:
    """Those that moved in the first steps."""
    names = set()
    for step in trace.steps:
        names |= {name for name, reading in step.updates.items() if reading.norm}
    return names
