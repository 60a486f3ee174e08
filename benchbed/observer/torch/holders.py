"""Tells the role and the module of each of torch's lasting tensors."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from benchbed.observer.memory import roles
from benchbed.observer.memory.arrays import keras_optimizer_state
from benchbed.observer.objects import instances
from benchbed.observer.torch import models, private

Label = tuple[Any, str, str]  # a tensor, its role and its module


class Holders:
    """The models and optimisers that are alive. Of several labels for a tensor, the last holds."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}  # of modules, by their ids
        self.optimizers: list[Optimizer] = []
        self.weights: dict[Tensor, str] = {}  # with their modules

    def look(self) -> list[Label]:
        """Search the whole process, and label every tensor that Python can see."""
        objects = instances((Tensor, Optimizer))
        self.optimizers = [one for one in objects if isinstance(one, Optimizer)]
        tensors = [one for one in objects if not isinstance(one, Optimizer)]
        labels: list[Label] = []
        for tensor in tensors:
            is_derived = type(tensor) is Tensor and tensor.grad_fn is not None
            labels.append((tensor, roles.ACTIVATIONS if is_derived else roles.DATA, ""))
        self.weights = {one: "" for one in tensors if isinstance(one, nn.Parameter)}
        for optimizer in self.optimizers:
            self.weights |= dict.fromkeys(models.parameters_of(optimizer), "")
        for name, module in self._named_modules():
            self.names[id(module)] = name
            labels += [(buffer, roles.BUFFERS, name) for buffer in module.buffers(recurse=False)]
            for weight in module.parameters(recurse=False):
                self.weights[weight] = self.weights.get(weight) or name
        # On torch, Keras keeps its optimiser's state in parameters too.
        keras_state = [variable.value for variable in keras_optimizer_state()]
        for tensor in keras_state:
            if isinstance(tensor, Tensor):
                self.weights.pop(tensor, None)
                labels.append((tensor, roles.OPTIMIZER, ""))
        return [*labels, *self.training_state()]

    def _named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        for model in map(models.unwrapped, models.owners(list(self.weights))):
            for path, module in model.named_modules():
                # The members of a list are added up, unless they are single layers.
                end = r"\.|$" if next(module.children(), None) is not None else r"\."
                yield re.sub(rf"(^|\.)\d+(?={end})", r"\1*", path) or type(model).__name__, module

    def training_state(self) -> Iterator[Label]:
        """The weights, with the gradients and the optimiser's state that they have just now."""
        for weight, module in self.weights.items():
            if weight.is_leaf:
                yield weight.grad, roles.GRADIENTS, module
            for optimizer in self.optimizers:
                for value in private.flatten(optimizer.state.get(weight, {}))[0]:
                    yield value, roles.OPTIMIZER, module
            yield weight, roles.WEIGHTS, module
