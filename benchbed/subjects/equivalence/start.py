"""Gives a follower the leader's starting weights."""

import math

import numpy as np

from benchbed.spec.training import ROUNDING, Start, Trace, Variation, WeightInfo
from benchbed.subjects.equivalence.arrays import LeaderArrays, finite, norm, sample
from benchbed.subjects.equivalence.pairing import plain_name
from benchbed.subjects.user.stepper import Stepper
from benchbed.subjects.user.tensors import Weight

_MOST_FROZEN_NUMBERS = 2**28  # that are saved. Beyond this, only their norms are compared
_EQUAL = 1e-6  # relative
# One update moves the weights by less than this, and another random start by more than 1.
_ONE_UPDATE_APART = 0.3


class Weights:
    """A run's weights, under the leader's names once they are paired."""

    def __init__(self, runner: Stepper) -> None:
        self._runner, self._toolkit = runner, runner.toolkit
        self.renamed: dict[str, str] | None = None
        self.late_distance: float | None = None  # from the leader's, if it could not follow them
        self._first = self._find()
        # Parameters are changed in place. Other tensors may be replaced, and must be found again.
        self._stay = all(
            weight.keras_variable is None
            and (weight.is_state or self._toolkit.wants_gradient(weight.tensor) is not None)
            for weight in self._first.values()
        )

    def _find(self) -> dict[str, Weight]:
        found: dict[str, Weight] = {}
        for name, weight in self._runner.weights().items():
            found[name if plain_name(name) in found else plain_name(name)] = weight
        return found

    def now(self) -> dict[str, Weight]:
        found = self._first if self._stay else self._find()
        if self.renamed is None:
            return found
        return {self.renamed[name]: found[name] for name in found if name in self.renamed}

    def values(self, weight: Weight) -> np.ndarray:
        return self._toolkit.to_host(weight.tensor)

    def describe(self) -> dict[str, WeightInfo]:
        described = {}
        for name, weight in self.now().items():
            dtype = str(getattr(weight.tensor.dtype, "name", weight.tensor.dtype))
            values = self.values(weight)
            some = sample(values) if values.size else np.zeros(1)
            described[name] = WeightInfo(
                shape=list(values.shape),
                norm=norm(values),
                dtype=dtype.removeprefix("torch."),
                is_state=weight.is_state,
                is_trainable=weight.trainable,
                mean=finite(some.mean()),
                deviation=finite(some.std()),
            )
        return described

    def save(self, arrays: LeaderArrays) -> None:
        weights = self.now()
        frozen = sum(math.prod(w.tensor.shape) for w in weights.values() if not w.trainable)
        for name, weight in weights.items():
            if weight.trainable or frozen <= _MOST_FROZEN_NUMBERS:
                arrays.save(f"start {name}", self.values(weight))

    def follow(self, arrays: LeaderArrays, leader: Trace, is_late: bool) -> Start:
        """`is_late` is for weights that an optimiser has already moved, and has a memory of."""
        distances = self._distances(arrays, leader)
        if is_late:
            total = math.hypot(*(leader.weights[name].norm for name in distances))
            distance = math.hypot(*distances.values())
            if distance <= _ONE_UPDATE_APART * total:
                return Start.SAME
            self.late_distance = distance
            return Start.OWN
        differing = self._differing(distances, leader)
        if not differing:
            return Start.SAME
        weights = self.now()
        saved = {name: arrays.load(f"start {name}") for name in differing}
        if any(values is None for values in saved.values()):
            return Start.OWN
        for name, values in saved.items():
            weights[name].assign(self._toolkit, np.array(values))
        if self._differing(self._distances(arrays, leader), leader):
            return Start.OWN
        # A script's first step has already changed its running means.
        return Start.SAME if all(weights[name].is_state for name in differing) else Start.COPIED

    def _distances(self, arrays: LeaderArrays, leader: Trace) -> dict[str, float]:
        distances = {}
        for name, weight in self.now().items():
            values, saved = self.values(weight), arrays.load(f"start {name}")
            if saved is None:
                distances[name] = abs(norm(values) - leader.weights[name].norm)
            else:
                distances[name] = 0.0 if np.array_equal(values, saved) else norm(values - saved)
        return distances

    def _differing(self, distances: dict[str, float], leader: Trace) -> list[str]:
        differing = []
        for name, weight in self.now().items():
            is_narrow = str(weight.tensor.dtype).rstrip("'>").endswith("16")
            tolerance = ROUNDING["bfloat16"] if is_narrow else _EQUAL
            if distances[name] > tolerance * leader.weights[name].norm:
                differing.append(name)
        return differing

    def disturb(self, variation: Variation) -> bool:
        """Multiply each parameter by a random number close to 1. False if they cannot be set."""
        random, has_changed = np.random.default_rng(variation.noise_seed), False
        for name, weight in self.now().items():
            if weight.is_state:
                continue
            values = np.array(self.values(weight))
            noise = 2 * random.random(values.shape, np.float32) - 1
            weight.assign(self._toolkit, values + values * (variation.weight_noise * noise))
            if not has_changed:
                has_changed = not np.array_equal(self.values(self.now()[name]), values)
        return has_changed
