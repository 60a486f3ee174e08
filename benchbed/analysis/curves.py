"""A case's memory, time, loss and accuracy over its first round."""

import math
from itertools import accumulate

from benchbed.analysis.row import Row
from benchbed.spec.record import Round

Curve = list[tuple[float, float]]


def curves_of(row: Row) -> dict[str, Curve]:
    """Those that were measured. Accuracy is against seconds, and the others against the step."""
    if not (row.record and row.record.rounds):
        return {}
    first = row.record.rounds[0]
    steps_before = (first.first_step or 1) - 1
    block_ends = [steps_before + steps for steps in accumulate(first.block_steps)]
    curves = {
        "host": _known(block_ends, first.block_rss_bytes),
        "device": _known(block_ends, first.block_device_bytes) if row.on_gpu else [],
        "loss": _loss(first, steps_before),
    }
    if row.verified or row.course:
        blocks = zip(first.block_seconds, first.block_steps, strict=True)
        curves["step"] = _known(block_ends, [seconds / steps for seconds, steps in blocks])
        elapsed = list(accumulate(epoch.seconds for epoch in first.epochs))
        curves["accuracy"] = _known(elapsed, [epoch.accuracy for epoch in first.epochs])
    return {name: curve for name, curve in curves.items() if curve}


def _known(places: list, values: list) -> Curve:
    pairs = zip(places, values, strict=True)
    return [(place, value) for place, value in pairs if value is not None and math.isfinite(value)]


def _loss(one: Round, steps_before: int) -> Curve:
    if one.loss_curve:
        return list(one.loss_curve)
    # An epoch's steps are not stored, but its seconds are the sum of its blocks'.
    ends, blocks = [], zip(accumulate(one.block_seconds), accumulate(one.block_steps), strict=True)
    for elapsed in accumulate(epoch.seconds for epoch in one.epochs):
        reached = (steps for seconds, steps in blocks if seconds >= elapsed * (1 - 1e-6))
        ends.append(steps_before + next(reached, one.steps))
    return _known(ends, [epoch.loss for epoch in one.epochs])


def thinned(curve: Curve, most: int) -> Curve:
    """At most so many points: both ends, and the lowest and highest of each stretch between."""
    if len(curve) <= most:
        return curve
    inner = curve[1:-1]
    size = math.ceil(len(inner) / (most // 2 - 1))
    kept = {curve[0], curve[-1]}
    for start in range(0, len(inner), size):
        by_value = sorted(inner[start : start + size], key=lambda point: point[1])
        kept |= {by_value[0], by_value[-1]}
    return sorted(kept)
