"""Mode tuned: the backward pass written out, and a fused optimiser."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from benchbed.backends.torch import private
from benchbed.backends.torch.blocks import block_layer, has_kernels
from benchbed.backends.torch.layers import (
    OneDnnDense,
    Sparse,
    TunedLayer,
    fastest_dense,
    feature_major,
)
from benchbed.backends.torch.trainer import TorchTrainer, to_host
from benchbed.spec import Case, Dataset, Layer, Model


class TunedTrainer(TorchTrainer):
    def __init__(self, case: Case, model: Model, data: Dataset) -> None:
        super().__init__(case, model, data)
        self.stored_gradients = [torch.zeros_like(tensor) for tensor in self.stored]
        self.first = [torch.zeros_like(t) for t in self.stored if case.optimizer == "adam"]
        self.second = [torch.zeros_like(tensor) for tensor in self.first]
        self.step = torch.zeros((), device=self.device)
        self.operands = [self.stored, self.stored_gradients, self.first, self.second]
        self.gradients = self.named(self.stored_gradients)
        self.layers = {layer: self._layer(layer) for layer in model.layers}
        self.compute_dtype = torch.bfloat16 if case.precision == "bfloat16" else self.dtype
        self.minus_one = -torch.ones(1, 1, dtype=self.dtype, device=self.device)
        self.activations: dict[str, Tensor] = {}
        self.losses: list[Tensor] = []
        self.technique = "written-out backward pass, fused optimiser"
        self.is_feature_major = case.weights == "sparse" and not has_kernels(case)
        if case.stores_blocks:
            product = "Triton kernels" if has_kernels(case) else "batched products"
            self.technique += f", {product} for the blocks"
        elif case.weights == "sparse":
            product = "CSR product" if case.on_gpu else "embedding_bag product"
            self.technique += f", {product}, sampled_addmm gradient"
        if case.task == "infer":
            self.technique = "fused bias and ReLU"
        if count := sum(isinstance(layer, OneDnnDense) for layer in self.layers.values()):
            self.technique += f", oneDNN products in {count} of {len(self.layers)} layers"

    def _layer(self, layer: Layer) -> TunedLayer:
        values = self.named(self.stored) | self.frozen
        tensors = values[layer.weight], values[layer.bias], self.gradients[layer.weight]
        if layer.pattern and self.case.stores_blocks:
            return block_layer(self.case, layer, *tensors)
        if layer.pattern and self.case.weights == "sparse":
            return Sparse(layer, *tensors, by_column=self.case.layout == "csc")
        is_first = any(layer is chain[0] for chain in self.model.chains)
        return fastest_dense(self.case, layer, is_first, *tensors)

    def off_critical_path(self, *used: Tensor) -> AbstractContextManager:
        """Marks work on these tensors that only the update waits for."""
        return nullcontext()

    def logits(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.compute_dtype)
        self.batch = feature_major(inputs) if self.is_feature_major else inputs
        ends = []
        for chain in self.model.chains:
            outputs = self.batch
            for layer in chain:
                outputs = self.activations[layer.name] = self.layers[layer].forward(outputs)
            ends.append(outputs.to(self.dtype))
        return ends[0] if len(ends) == 1 else torch.stack(ends).mean(dim=0)

    def _slope(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The loss's derivative by each chain's output."""
        chains = len(self.model.chains)
        if self.model.loss == "squared-error":
            return (logits - labels).mul_(2 / chains)
        minus_ones = self.minus_one.expand(len(labels), 1)
        slope = logits.softmax(dim=1).scatter_add_(1, labels[:, None], minus_ones)
        return slope.div_(len(labels) * chains)

    def differentiate(self, inputs: Tensor, labels: Tensor) -> Tensor:
        logits = self.logits(inputs)
        with self.off_critical_path(logits, labels):
            loss = self.loss(logits, labels)
        slope = self._slope(logits, labels).to(self.compute_dtype)
        for chain in self.model.chains:
            delta = slope
            for depth, layer in reversed(list(enumerate(chain))):
                below = self.activations[chain[depth - 1].name] if depth else self.batch
                if layer.bias in self.gradients:
                    with self.off_critical_path(delta):
                        torch.sum(delta, 0, dtype=self.dtype, out=self.gradients[layer.bias])
                with self.off_critical_path(delta):
                    self.layers[layer].weight_gradient(delta, below)
                if depth:
                    delta = self.layers[layer].delta_below(delta, below)
        return loss

    def update(self) -> None:
        self.update_part(*self.operands)
        self.constrain()

    def update_part(
        self,
        params: list[Tensor],
        gradients: list[Tensor],
        first: list[Tensor],
        second: list[Tensor],
    ) -> None:
        if self.case.optimizer == "sgd":
            private.add_scaled(params, gradients, -self.case.learning_rate)
        else:
            private.fused_adam(params, gradients, first, second, self.step, self.case.learning_rate)

    def train(self, batches: NDArray) -> None:
        self.losses = []
        for rows in torch.from_numpy(batches):
            self.losses.append(self.differentiate(*self.gather(rows)))
            self.step += 1
            self.update()

    def wait(self) -> NDArray:
        return to_host(torch.stack(self.losses))

    def trace(self, inputs: Tensor, labels: Tensor) -> tuple[dict[str, Tensor], Sequence[Tensor]]:
        self.differentiate(inputs, labels)
        return self.activations, self.stored_gradients

    def optimizer_state(self) -> tuple[list[Tensor], list[Tensor], int]:
        return self.first, self.second, int(self.step)

    def layout(self) -> str:
        return self.layers[self.model.layers[0]].layout

    def holdings(self) -> dict[str, Any]:
        return super().holdings() | {
            "gradients": self.packing.by_name(self.stored_gradients),
            "activations": self.activations,
            "structure": {layer: one for layer, one in self.layers.items() if layer.pattern},
            "buffers": self.layers,
        }
