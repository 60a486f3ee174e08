"""The state that outlives a step, although no optimiser moves it: running statistics, and copies of
the weights such as a moving average."""

import math
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from benchbed.backends.probe import Probe
from benchbed.backends.toolkit import Toolkit
from benchbed.spec.training import Trace
from benchbed.subjects.equivalence.arrays import norm, sample
from benchbed.subjects.equivalence.start import Weights

_COPY = "the copy of "
_MATRICES_FOLLOWED = 3  # a moving average covers all the weights alike
_LARGEST_BUFFER = 2**20  # numbers. Larger ones are tables and masks
_ROUNDING = 1e-6  # of a tensor's norm
_SAME_PACE = 1.2
_SAME_DISTANCE = 0.01
_DOUBLED_PACE = 2.5  # checkpointing runs a batch norm twice in each step


class StateWatch:
    """Create it while the weights are still those that the code made, so that copies equal them."""

    def __init__(self, weights: Weights, toolkit: Toolkit, probe: Probe) -> None:
        self._weights = weights
        self._toolkit = toolkit
        self._copies: dict[int, list[Callable[[], Any]]] = {}  # weak references, by a weight's id
        trained = [weight.tensor for weight in weights.now().values() if weight.trainable]
        matrices = [tensor for tensor in trained if len(tensor.shape) > 1]
        for tensor in matrices[:_MATRICES_FOLLOWED]:
            self._copies[id(tensor)] = probe.copies_of(tensor)
        self._first: dict[str, NDArray] = {}

    def begin(self, weights_were_replaced: bool) -> None:
        for weight in self._weights.now().values() if weights_were_replaced else ():
            for reference in self._copies.get(id(weight.tensor), ()):
                if (copy := reference()) is not None:
                    self._toolkit.assign(copy, self._weights.values(weight))
        self._first = self._samples()

    def movements(self) -> dict[str, float | None]:
        """How far each tensor is from its start, or None if the code has replaced it. Of several
        copies, the furthest counts."""
        moved: dict[str, float] = {}
        lost = set()
        now = self._samples()
        for key, first in self._first.items():
            name = key.partition("\0")[0]
            if key not in now or now[key].shape != first.shape:
                lost.add(name)
            elif (distance := norm(now[key] - first)) > _ROUNDING * norm(first):
                moved[name] = max(distance, moved.get(name, 0))
            else:
                moved.setdefault(name, 0)
        return {**moved, **dict.fromkeys(lost)}

    def _samples(self) -> dict[str, NDArray]:
        samples = {}
        for name, weight in self._weights.now().items():
            if weight.is_state and 0 < math.prod(weight.tensor.shape) <= _LARGEST_BUFFER:
                samples[name] = sample(self._weights.values(weight))
            for number, reference in enumerate(self._copies.get(id(weight.tensor), ())):
                if (copy := reference()) is not None:
                    samples[f"{_COPY}{name}\0{number}"] = sample(self._toolkit.to_host(copy))
        return samples


def other_state(leader: Trace, candidate: Trace, is_exact: bool) -> str | None:
    """A sentence on the first tensor of state that moves differently, if there is one."""
    late = None
    if len(leader.losses) == len(candidate.losses):
        for name, theirs in leader.state_at_end.items():
            # A buffer that only the baseline has may be a cache. A copy that is gone was in use.
            mine = candidate.state_at_end.get(name, 0 if name.startswith(_COPY) else theirs)
            if mine is not None and theirs is not None and bool(mine) != bool(theirs):
                return _only_one_moves(name, is_baseline=bool(theirs))
            is_comparable = name.startswith(_COPY) and leader.losses == candidate.losses
            if is_comparable and mine and theirs and abs(mine / theirs - 1) > _SAME_DISTANCE:
                late = (
                    f"By the last step, {name} has moved {mine / theirs:.3g} times as far as in "
                    "the baseline, although the losses are equal, so look at its decay."
                )
    for name, theirs in leader.state_after_first_steps.items():
        mine = candidate.state_after_first_steps.get(name, 0)
        limit = _SAME_PACE if is_exact and name.startswith(_COPY) else _DOUBLED_PACE
        if mine and theirs and not 1 / limit < mine / theirs < limit:
            return (
                f"In the first steps, {name} moves {mine / theirs:.3g} times as far as in the "
                "baseline, so look at its momentum or decay."
            )
    return late


def _only_one_moves(name: str, is_baseline: bool) -> str:
    what = "a moving average or a target network" if name.startswith(_COPY) else "its momentum"
    if is_baseline:
        return f"In the baseline {name} changes, and here it never does, so look at {what}."
    return f"Here {name} changes, and in the baseline it never does, so look at {what}."
