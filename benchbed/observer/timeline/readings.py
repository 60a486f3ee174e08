"""Reads numbers from a framework without making the host wait for its device."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

LARGEST_SAMPLED = 2**16  # numbers in a weight that is read whole
_WEIGHTS_SAMPLED = 12

# Gives the numbers once they have arrived, and None until then.
Pending = Callable[[], list[float] | None]


class DeviceMemory(NamedTuple):
    in_use: int
    peak: int
    size: int | None


class Readings:
    """This base class serves NumPy, and TensorFlow, whose values are read when they are asked."""

    def numbers(self, values: list[Any]) -> Pending:
        """Each value holds one number."""
        return lambda: [float(one if not getattr(one, "ndim", 0) else one[0]) for one in values]

    def sample(self, weights: list[Any]) -> Pending | None:
        """Some numbers of these weights. None if they cannot be read just now."""
        numpy = sys.modules["numpy"]
        small = [one for one in weights if size_of(one) <= LARGEST_SAMPLED] or weights[-1:]
        numbers = []
        for weight in spread(small):
            values = numpy.asarray(weight).reshape(-1)
            numbers += values[:: max(1, len(values) // 256)].astype(float).tolist()
        return lambda: numbers

    def device_of(self, tensor: Any) -> str:
        place = str(getattr(tensor, "backing_device", None) or getattr(tensor, "device", ""))
        return "gpu" if "GPU" in place else "cpu"

    def memory(self, tensor: Any) -> DeviceMemory | None:
        """Of the GPU that holds this tensor."""
        tensorflow = sys.modules.get("tensorflow")
        if not tensorflow or self.device_of(tensor) != "gpu":
            return None
        found = tensorflow.config.experimental.get_memory_info(tensor.device)
        return DeviceMemory(found["current"], found["peak"], None)

    def mark_progress(self) -> Any:
        """Something by which `device_seconds` can tell when the device got this far."""
        return None

    def device_seconds(self, earlier: Any, later: Any) -> Pending:
        raise NotImplementedError

    def is_busy(self, result: Any) -> bool:
        """Whether the device is still computing this. It may be asked from any thread."""
        return False


def readings_for(framework: str, on_gpu: bool = False) -> Readings:
    if framework == "torch":
        return import_module("benchbed.observer.torch.readings").TorchReadings(on_gpu)
    if framework == "jax":
        return import_module("benchbed.observer.jax.readings").JaxReadings()
    return Readings()


def size_of(tensor: Any) -> int:
    size = 1
    for length in tensor.shape:
        size *= length
    return size


def spread(weights: list[Any]) -> list[Any]:
    """A few, counted from the last one, which is the likeliest to be trained."""
    return weights[:: -max(1, len(weights) // _WEIGHTS_SAMPLED)][:_WEIGHTS_SAMPLED]


def trained_tensors(holder: Any) -> list[Any]:
    """Those of a model, or of a collection of models and tensors."""
    if hasattr(holder, "trainable_weights"):
        return [variable.value for variable in holder.trainable_weights]
    if hasattr(holder, "named_parameters"):
        return [weight for weight in holder.parameters() if weight.requires_grad]
    if hasattr(holder, "shape"):
        return [holder] if "float" in str(getattr(holder, "dtype", "")) else []
    if hasattr(holder, "trainable_variables"):
        return list(holder.trainable_variables)
    if hasattr(holder, "values"):
        holder = list(holder.values())
    if isinstance(holder, list | tuple):
        return [tensor for member in holder for tensor in trained_tensors(member)]
    return []


def framework_of(tensor: Any) -> str | None:
    packages = {kind.__module__.partition(".")[0] for kind in type(tensor).__mro__}
    return next((name for name in ("torch", "jax", "tensorflow") if name in packages), None)
