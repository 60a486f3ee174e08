"""What honest rounding does to a pass. Every limit of the checks comes from here.

The reference runs again on copies of the rows, with random errors a few times as large as the
precision's. How far each row's results move is how far a trainer's may.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchbed.spec import Layer, Model
from benchbed.subjects.mlp.reference import Exact, Pass, run_pass, times_weight

MARGIN = 4  # standard deviations
_NOISY_ROWS = 60  # with fewer distinct rows than this, each is copied
_RUNNING_SUM = 32  # rows that XLA adds one by one in the working precision, for a bias's gradient


class Precision(NamedTuple):
    """The relative error of one rounding, as a standard deviation."""

    operands: float  # of a product
    sums: float
    loss: float  # in the softmax and after it
    bias: float = 0  # tensor cores may cut an operand off, which errs to one side


class BlockRounding(NamedTuple):
    """Norms for each kept block of a gradient, if the rows' terms were independent."""

    errors: NDArray
    sizes: NDArray

    def of(self, true_sizes: NDArray) -> NDArray:
        """Where the rows' terms add up to more than independent ones would, so may their errors."""
        alignment = np.divide(
            true_sizes, self.sizes, out=np.ones_like(self.sizes), where=self.sizes > 0
        )
        return self.errors * np.maximum(1, alignment)


def _deviation(bits: int) -> float:
    return 0.43 * 2.0**-bits


_DOUBLE, _SINGLE, _TF32, _BRAIN = map(_deviation, (53, 24, 11, 8))
PRECISIONS = {
    "float64": Precision(_DOUBLE, _DOUBLE, _DOUBLE),
    "float32": Precision(_SINGLE, _SINGLE, _SINGLE),
    "tf32": Precision(_TF32, _SINGLE, _SINGLE, bias=2.0**-10),
    "bfloat16": Precision(_BRAIN, _SINGLE, _BRAIN),
}


class _Noisy(Exact):
    def __init__(self, precision: Precision, exact: Pass, copies: int) -> None:
        self._precision, self._exact, self._copies = precision, exact, copies
        self._random = np.random.default_rng(0)

    def _noise(self, deviation: NDArray) -> NDArray:
        # Signs, and not a bell curve: no copy then gets an error that is small by chance.
        signs = self._random.integers(0, 2, deviation.shape, np.int8) * 2 - 1
        return MARGIN * deviation * signs

    def _rounded(self, sums: NDArray, squared_terms: NDArray, count: int) -> NDArray:
        variance = 2 * self._precision.operands**2 + (2 + count / 2) * self._precision.sums**2
        noise = self._noise(np.sqrt(variance * (squared_terms + sums**2)))
        return sums * (1 - self._precision.bias) + noise

    def forward(self, model: Model, layer: Layer, inputs: NDArray) -> NDArray:
        bias = (model.params | model.frozen)[layer.bias]
        squares = times_weight(model, layer, inputs**2, power=2) + bias.astype(np.float64) ** 2
        return self._rounded(super().forward(model, layer, inputs), squares, layer.inputs)

    def backward(self, model: Model, layer: Layer, delta: NDArray) -> NDArray:
        squares = times_weight(model, layer, delta**2, backward=True, power=2)
        return self._rounded(super().backward(model, layer, delta), squares, layer.outputs)

    def is_on(self, layer: Layer, sums: NDArray) -> NDArray:
        """Within rounding of zero, either side of a ReLU is right: so take the other."""
        exact = np.tile(self._exact.sums[layer.name], (self._copies, 1))
        squares = (sums - exact) ** 2
        by_unit = np.tile(_over_copies(squares, self._copies), (self._copies, 1))
        reach = np.maximum(by_unit, np.median(by_unit, axis=1, keepdims=True))
        return (exact > 0) != (exact**2 < reach)

    def after_loss(self, values: NDArray, size: NDArray) -> NDArray:
        return values + self._noise(2 * self._precision.loss * size)


def _over_copies(values: NDArray, copies: int) -> NDArray:
    return values.reshape(copies, -1, *values.shape[1:]).mean(axis=0)


@dataclass
class Limits:
    """For the rows of an exact pass."""

    model: Model
    exact: Pass
    noisy: Pass
    copies: int
    precision: Precision

    @classmethod
    def of(
        cls, model: Model, exact: Pass, inputs: NDArray, labels: NDArray | None, precision: str
    ) -> "Limits":
        copies = max(1, _NOISY_ROWS // len(inputs))
        rows = np.tile(np.arange(len(inputs)), copies)
        arithmetic = _Noisy(PRECISIONS[precision], exact, copies)
        noisy = run_pass(model, inputs[rows], None if labels is None else labels[rows], arithmetic)
        return cls(model, exact, noisy, copies, PRECISIONS[precision])

    def _row_errors(self, noisy: NDArray, exact: NDArray) -> NDArray:
        errors = noisy.reshape(self.copies, len(exact), -1) - exact.reshape(len(exact), -1)
        return np.sqrt(np.mean(np.sum(errors**2, axis=2), axis=0))

    def logits(self) -> float:
        """By norm."""
        return float(np.linalg.norm(self._row_errors(self.noisy.logits, self.exact.logits)))

    def summing(self, terms: int) -> float:
        """The relative error of adding up a batch. Equal rows round the same way each time."""
        return MARGIN * self.precision.operands + terms * self.precision.sums

    def running_sum(self, terms: int) -> float:
        """What a bias's gradient errs by on top, as a share of its terms. Each partial sum is
        rounded, and their squares average a third of the total's."""
        return MARGIN * self.precision.loss * (min(terms, _RUNNING_SUM) / 3) ** 0.5

    def loss(self, shares: NDArray, batch_size: int) -> float:
        terms = batch_size * (
            1 if self.model.loss == "cross-entropy" else self.exact.logits.shape[1]
        )
        errors = self._row_errors(self.noisy.losses, self.exact.losses)
        return float(shares @ (errors + terms * self.precision.sums * self.exact.losses))

    def output_bias(self, shares: NDArray, batch_size: int) -> NDArray:
        """For each entry of its gradient. A class that no row is near being given has no doubt in
        it: its entry counts the rows with that label, in any precision."""
        name = self.model.layers[-1].name
        exact = self.exact.deltas[name]
        squares = (self.noisy.deltas[name] - np.tile(exact, (self.copies, 1))) ** 2
        errors = 1.5 * np.sqrt(_over_copies(squares, self.copies))
        summing = self.summing(batch_size) + self.running_sum(batch_size)
        return shares @ (errors + summing * abs(exact))

    def gradients(self, shares: NDArray, batch_size: int) -> dict[str, float]:
        """By norm, for each tensor. The rows' errors may all point one way, so they are added."""
        limits = {}
        for layer in self.model.layers:
            delta, inputs = self.exact.deltas[layer.name], self.exact.inputs[layer.name]
            delta_size, input_size = np.linalg.norm(delta, axis=1), np.linalg.norm(inputs, axis=1)
            delta_error = self._row_errors(self.noisy.deltas[layer.name], delta)
            delta_error += self.summing(batch_size) * delta_size
            input_error = self._row_errors(self.noisy.inputs[layer.name], inputs)
            weight_error = delta_error * (input_size + input_error) + delta_size * input_error
            bias_error = delta_error + self.running_sum(batch_size) * delta_size
            limits[layer.weight], limits[layer.bias] = shares @ weight_error, shares @ bias_error
        return limits

    def gradient_scales(self, shares: NDArray) -> dict[str, float]:
        """For each tensor, the part of the rows' errors that lies along the gradient itself, as a
        share of the gradient. ReLUs that flip turn a gradient much more than they scale it."""
        limits = {}
        for layer in self.model.layers:
            delta = self.exact.deltas[layer.name]
            inputs = self.exact.inputs[layer.name]
            # The product of two rows' gradients is that of their deltas times that of their inputs.
            exact_deltas = delta @ delta.T
            noisy_deltas = self.noisy.deltas[layer.name] @ delta.T
            exact_weights = exact_deltas * (inputs @ inputs.T)
            noisy_weights = noisy_deltas * (self.noisy.inputs[layer.name] @ inputs.T)
            limits[layer.weight] = self._scale_error(noisy_weights, exact_weights, shares)
            limits[layer.bias] = self._scale_error(noisy_deltas, exact_deltas, shares)
        return limits

    def _scale_error(self, noisy: NDArray, exact: NDArray, shares: NDArray) -> float:
        """`noisy` and `exact` hold the product of each row's gradient with each exact row's."""
        squared_size = float(shares @ exact @ shares)
        if squared_size <= 0:
            return math.inf
        return float(shares @ self._row_errors(noisy @ shares, exact @ shares)) / squared_size

    def block_gradients(self, layer: Layer, shares: NDArray, batch_size: int) -> BlockRounding:
        assert layer.pattern and layer.pattern.blocks
        size, grid = layer.pattern.blocks.size, layer.pattern.blocks.grid

        def by_block(squares: NDArray) -> NDArray:
            return np.add.reduceat(squares, np.arange(0, squares.shape[1], size), axis=1)

        def sizes_and_errors(noisy: NDArray, exact: NDArray) -> tuple[NDArray, NDArray]:
            errors = _over_copies((noisy - np.tile(exact, (self.copies, 1))) ** 2, self.copies)
            return by_block(exact**2), by_block(errors)

        name = layer.name
        delta, delta_error = sizes_and_errors(self.noisy.deltas[name], self.exact.deltas[name])
        inputs, input_error = sizes_and_errors(self.noisy.inputs[name], self.exact.inputs[name])
        delta_error += self.summing(batch_size) ** 2 * delta
        weights = shares[:, None] ** 2
        squares = (weights * delta_error).T @ (inputs + input_error)
        squares += (weights * delta).T @ input_error
        sizes = (weights * delta).T @ inputs
        return BlockRounding(np.sqrt(grid.pick(squares)), np.sqrt(grid.pick(sizes)))
