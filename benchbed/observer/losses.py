"""Keeps a step's loss for later, without waiting for the device."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any


def keep(loss: Any) -> Any:
    """A number, or a tensor that the next step will not overwrite."""
    kind: type = type(loss)
    return _keeper(kind)(loss)


@cache
def _keeper(kind: type) -> Callable[[Any], Any]:
    torch = sys.modules.get("torch")
    tensorflow = sys.modules.get("tensorflow")
    if torch and issubclass(kind, torch.Tensor):
        return _copy_from_torch
    if tensorflow and issubclass(kind, tensorflow.Variable):
        return lambda variable: variable.read_value()
    is_tensorflows = tensorflow and issubclass(kind, tensorflow.Tensor)
    if is_tensorflows or kind.__module__.startswith("jax"):
        return lambda tensor: tensor  # their tensors never change
    return float


def _copy_from_torch(loss: Any) -> Any:
    # A CUDA graph reuses the memory of its output.
    return loss.item() if loss.is_cpu else loss.detach().clone()


def is_traced(value: Any) -> bool:
    """Whether the value only stands for a tensor, while a function is being compiled."""
    jax = sys.modules.get("jax")
    tensorflow = sys.modules.get("tensorflow")
    if jax and isinstance(value, jax.core.Tracer):
        return True
    return bool(tensorflow and tensorflow.is_symbolic_tensor(value))
