"""Modes eager and compiled: autograd, `torch.optim`, and the stock sparse product."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from benchbed.backends.torch.blocks import BlockGrid
from benchbed.backends.torch.trainer import LAYOUTS, TorchTrainer, to_host
from benchbed.spec import BETA1, BETA2, EPSILON, Case, Dataset, Layer, Model, Pattern


class AutogradTrainer(TorchTrainer):
    def __init__(self, case: Case, model: Model, data: Dataset) -> None:
        super().__init__(case, model, data)
        for tensor in self.stored:
            tensor.requires_grad_()
        patterns = {layer.name: layer.pattern for layer in model.layers if layer.pattern}
        self.masks, self.matrices, self.grids = {}, {}, {}
        if case.weights == "masked":
            self.masks = {name: self.place(p.mask(case.dtype)) for name, p in patterns.items()}
        elif case.stores_blocks:
            self.grids = {name: BlockGrid(p, self.device) for name, p in patterns.items()}
        else:
            self.matrices = {name: self._matrix_maker(p) for name, p in patterns.items()}
        compiled = case.mode == "compiled"
        if case.optimizer == "adam":
            self.optimizer = torch.optim.Adam(
                self.stored, case.learning_rate, (BETA1, BETA2), EPSILON, fused=compiled or None
            )
        else:
            self.optimizer = torch.optim.SGD(self.stored, case.learning_rate)
        self.objective: Callable[[Tensor, Tensor], Tensor] = self._objective
        self.sparse_product = self._sparse_product
        self.technique = "autograd through torch.sparse.mm" if self.matrices else "autograd"
        if compiled:
            if case.task == "infer":
                self.forward = torch.compile(self.logits, dynamic=False)
            self.objective = torch.compile(self._objective, dynamic=False)
            self.sparse_product = torch.compiler.disable(self._sparse_product)
            self.technique = "torch.compile"
            if self.matrices:
                self.technique += ", torch.sparse.mm outside it"
        self.losses: list[Tensor] = []
        self.steps = 0  # for SGD, which keeps no count of its own

    def _matrix_maker(self, pattern: Pattern) -> Callable[[Tensor], Tensor]:
        if self.case.layout == "csr":
            starts, columns = self.place(pattern.row_starts), self.place(pattern.columns)
            return lambda values: torch.sparse_csr_tensor(starts, columns, values, pattern.shape)
        indices = self.place(np.stack([pattern.rows, pattern.columns])).long()
        return lambda values: torch.sparse_coo_tensor(
            indices, values, pattern.shape, is_coalesced=True
        )

    def _sparse_product(self, name: str, values: Tensor, inputs: Tensor) -> Tensor:
        return torch.sparse.mm(self.matrices[name](values), inputs.T).T

    def _linear(self, layer: Layer, values: dict[str, Tensor], inputs: Tensor) -> Tensor:
        weight, bias = values[layer.weight], values[layer.bias]
        if layer.name in self.matrices:
            return self.sparse_product(layer.name, weight, inputs) + bias
        if layer.name in self.grids:
            return self.grids[layer.name].product(weight, inputs) + bias
        if layer.name in self.masks:
            weight = weight * self.masks[layer.name]
        return F.linear(inputs, weight, bias)

    def logits(self, inputs: Tensor, activations: dict[str, Tensor] | None = None) -> Tensor:
        values, ends = self.named(self.stored) | self.frozen, []
        mixed = self.case.precision == "bfloat16"
        with torch.autocast(self.device.type, torch.bfloat16, enabled=mixed):
            for chain in self.model.chains:
                outputs = inputs
                for layer in chain:
                    outputs = self._linear(layer, values, outputs)
                    outputs = outputs.relu() if layer.relu else outputs
                    if activations is not None:
                        activations[layer.name] = outputs
                ends.append(outputs.to(self.dtype))
        return ends[0] if len(ends) == 1 else torch.stack(ends).mean(dim=0)

    def _objective(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.loss(self.logits(inputs), labels)

    def train(self, batches: NDArray) -> None:
        self.losses = []
        for rows in torch.from_numpy(batches).to(self.data_device):
            self.optimizer.zero_grad()
            loss = self.objective(*self.gather(rows))
            loss.backward()
            self.optimizer.step()
            self.constrain()
            self.losses.append(loss.detach())
            self.steps += 1

    def wait(self) -> NDArray:
        return to_host(torch.stack(self.losses))

    def trace(self, inputs: Tensor, labels: Tensor) -> tuple[dict[str, Tensor], Sequence[Tensor]]:
        activations: dict[str, Tensor] = {}
        loss = self.loss(self.logits(inputs, activations), labels)
        return activations, torch.autograd.grad(loss, self.stored)

    def optimizer_state(self) -> tuple[list[Tensor], list[Tensor], int]:
        if self.case.optimizer == "sgd" or not self.optimizer.state:
            return [], [], self.steps
        states = [self.optimizer.state[tensor] for tensor in self.stored]
        first, second = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq"))
        return first, second, int(states[0]["step"])

    def layout(self) -> str:
        layer = self.model.layers[0]
        if layer.name in self.matrices:
            return LAYOUTS[self.matrices[layer.name](self.named(self.stored)[layer.weight]).layout]
        if self.grids:
            return "bsr"
        return "masked" if self.masks else "dense"

    def holdings(self) -> dict[str, Any]:
        return super().holdings() | {"structure": [self.masks, self.matrices, self.grids]}
