"""The training step, with its backward pass written out."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchbed.backends.numpy.layers import BlockSparse, Buffers, Dense, Sparse
from benchbed.backends.packing import Packing
from benchbed.backends.traces import trace_python
from benchbed.spec import (
    BETA1,
    BETA2,
    EPSILON,
    Case,
    Dataset,
    Evidence,
    Inspection,
    Layer,
    Model,
)

_ADAM_PIECE = 2**18  # elements: Adam's passes over a piece this long stay in the cache


class NumpyTrainer:
    def __init__(self, case: Case, model: Model, data: Dataset) -> None:
        self.case, self.model, self.labels = case, model, data.labels
        self.inputs = data.inputs.astype(case.dtype, copy=False)
        self.packing, self.buffer = Packing(case, model), Buffers(case)
        self.stored = self.packing.pack(model.params)
        self.stored_gradients = [np.zeros_like(values) for values in self.stored]
        self.first = [np.zeros_like(values) for values in self.stored if case.optimizer == "adam"]
        self.second = [np.zeros_like(values) for values in self.first]
        self.values = self.packing.named(self.stored) | model.frozen
        self.gradients = self.packing.named(self.stored_gradients)
        self.products = {layer: self._product(layer) for layer in model.layers}
        self.activations: dict[str, NDArray] = {}
        self.losses: list[float] = []
        self.step = 0

    def _product(self, layer: Layer) -> Dense | Sparse | BlockSparse:
        if layer.pattern and self.case.stores_blocks:
            return BlockSparse(layer, self.values[layer.weight], self.buffer)
        if layer.pattern and self.case.weights == "sparse":
            return Sparse(layer, self.values[layer.weight], self.buffer, self.case)
        return Dense(layer, self.values[layer.weight], self.buffer)

    def train(self, batches: NDArray) -> None:
        self.losses = []
        for rows in batches:
            self.losses.append(self._differentiate(*self._gather(rows)))
            self._update()

    def wait(self) -> NDArray:
        return np.array(self.losses)

    def _gather(self, rows: NDArray) -> tuple[NDArray, NDArray]:
        shape = len(rows), self.inputs.shape[1]
        # With "clip", take() writes straight into `out`.
        inputs = self.inputs.take(rows, 0, self.buffer("rows", *shape, order="C"), "clip")
        if self.case.weights == "sparse":
            inputs, by_row = self.buffer("inputs", *shape), inputs
            for start in range(0, len(rows), 64):  # a transposition that stays in the cache
                inputs[start : start + 64] = by_row[start : start + 64]
        return inputs, self.labels[rows]

    def _forward(self, inputs: NDArray) -> NDArray:
        for chain in self.model.chains:
            values = inputs
            for layer in chain:
                values = self.activations[layer.name] = self.products[layer].product(values)
                values += self.values[layer.bias]
                if layer.relu:
                    np.maximum(values, 0, out=values)
        ends = [self.activations[chain[-1].name] for chain in self.model.chains]
        return sum(ends[1:], ends[0]) / len(ends)

    def _loss(self, logits: NDArray, labels: NDArray) -> float:
        """The loss. Leaves its slope in `logits`."""
        if self.model.loss == "squared-error":
            logits -= labels
            loss = np.vdot(logits, logits)
            logits *= 2
            return float(loss)
        right = np.arange(len(labels)), labels
        logits -= logits.max(axis=1, keepdims=True)
        chosen = logits[right]
        totals = np.exp(logits, out=logits).sum(axis=1)
        logits /= totals[:, None]
        logits[right] -= 1
        logits /= len(labels)
        return float((np.log(totals) - chosen).mean())

    def _differentiate(self, inputs: NDArray, labels: NDArray) -> float:
        slope = self._forward(inputs)
        loss = self._loss(slope, labels)
        slope /= len(self.model.chains)
        for chain in self.model.chains:
            delta = slope
            for depth, layer in reversed(list(enumerate(chain))):
                below = self.activations[chain[depth - 1].name] if depth else inputs
                self.products[layer].weight_gradient(delta, below, self.gradients[layer.weight])
                if layer.bias in self.gradients:
                    delta.sum(axis=0, out=self.gradients[layer.bias])
                if depth:
                    delta = self.products[layer].input_gradient(delta)
                    delta *= np.greater(below, 0, out=self.buffer("on", *below.shape, dtype=bool))
        return loss

    def _update(self) -> None:
        self.step += 1
        if self.case.optimizer == "sgd":
            for values, gradient in zip(self.stored, self.stored_gradients, strict=True):
                gradient *= self.case.learning_rate
                values -= gradient
        operands = self.stored, self.stored_gradients, self.first, self.second
        for arrays in zip(*operands, strict=False):  # SGD has no moments, so none for it
            for start in range(0, arrays[0].size, _ADAM_PIECE):
                self._adam(*(array.reshape(-1)[start : start + _ADAM_PIECE] for array in arrays))
        if self.model.unit_columns:
            for layer in self.model.layers:
                weight = self.values[layer.weight]
                weight /= np.sqrt(np.einsum("oi,oi->i", weight, weight))

    def _adam(self, values: NDArray, gradient: NDArray, first: NDArray, second: NDArray) -> None:
        """The moments are kept without their factors of 1 - beta, which saves two passes."""
        root = ((1 - BETA2**self.step) / (1 - BETA2)) ** 0.5
        first *= BETA1
        first += gradient
        scratch = np.square(gradient, out=gradient)
        second *= BETA2
        second += scratch
        np.sqrt(second, out=scratch)
        scratch += EPSILON * root
        np.divide(first, scratch, out=scratch)
        scratch *= self.case.learning_rate * root * (1 - BETA1) / (1 - BETA1**self.step)
        values -= scratch

    def predict(self, inputs: NDArray) -> NDArray:
        return self._forward(inputs.astype(self.case.dtype, copy=False))

    def state(self) -> Model:
        params = [array.copy() for array in self.stored]
        first = [(1 - BETA1) * array for array in self.first]
        second = [(1 - BETA2) * array for array in self.second]
        return self.packing.state(params, first, second, self.step)

    def evidence(self) -> Evidence:
        tuned = self.case.mode == "tuned"
        return Evidence(
            device=self.stored[0].device,
            dtype=self.stored[0].dtype.name,
            layout=self.products[self.model.layers[0]].layout,
            stored_values=sum(array.size for array in self.stored),
            optimizer_values=sum(array.size for array in self.first + self.second),
            tensors=len(self.stored),
            technique="preallocated buffers" if tuned else "new arrays each step",
        )

    def holdings(self) -> dict[str, Any]:
        named = self.packing.by_name
        return {
            "weights": named(self.stored),
            "gradients": named(self.stored_gradients),
            "optimizer": [named(self.first), named(self.second)],
            "activations": self.activations,
            "data": [self.inputs, self.labels],
            "structure": {layer: one for layer, one in self.products.items() if layer.pattern},
            "buffers": self.buffer.for_batch(self.case.batch_size),
        }

    def inspect(self, rows: NDArray) -> Inspection:
        inputs, labels = self._gather(rows)
        self._differentiate(inputs, labels)
        gradients = self.packing.unpack(self.stored_gradients)
        return Inspection(inputs, labels, self.activations, gradients)

    def profile(self, path: Path) -> AbstractContextManager:
        return trace_python(path, lambda module: module.startswith(str(__package__)))
