"""The tensors in whatever a user hands over: a model, a collection, or a function."""

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from benchbed.backends.toolkit import Toolkit


class Weight(NamedTuple):
    tensor: Any
    trainable: bool
    is_state: bool = False  # such as a running mean, which no optimiser moves
    keras_variable: Any = None
    place: tuple[Any, Any] | None = None  # the dict or list that holds it, and its key there

    def assign(self, toolkit: Toolkit, values: NDArray) -> None:
        """It may have no effect, since some tensors can be neither changed nor replaced."""
        if self.keras_variable is not None:
            self.keras_variable.assign(values)
        elif not toolkit.assign(self.tensor, values) and self.place:
            holder, key = self.place
            if (replacement := toolkit.replacement(self.tensor, values)) is not None:
                holder[key] = replacement


def find_weights(toolkit: Toolkit, given: Any) -> dict[str, Weight]:
    """The floating-point tensors, by names that are the same in every process."""
    is_getter = inspect.isroutine(given) or isinstance(given, partial)
    found: dict[str, Weight] = {}
    for name, weight in _walk(toolkit, given() if is_getter else given, "", {}):
        if toolkit.is_tensor(weight.tensor) and toolkit.is_floating(weight.tensor):
            name = name or "weights"
            found[f"{name}#{len(found)}" if name in found else name] = weight
    return found


def count_parameters(weights: Mapping[str, Weight]) -> tuple[int, int]:
    """The trainable ones and the frozen ones. Keras does not tell frozen weights from state."""
    counts = {True: 0, False: 0}
    for weight in weights.values():
        if not weight.is_state or weight.keras_variable is not None:
            counts[weight.trainable] += math.prod(weight.tensor.shape)
    return counts[True], counts[False]


def _walk(toolkit: Toolkit, value: Any, path: str, seen: dict) -> Iterator[tuple[str, Weight]]:
    if id(value) in seen:
        return
    seen[id(value)] = value  # held, so that its id is not used again
    prefix = f"{path}." if path else ""
    if hasattr(value, "regularizer") and hasattr(value, "path"):  # a Keras variable
        yield value.path, Weight(value.value, value.trainable, not value.trainable, value)
    elif toolkit.is_tensor(value):
        yield path, Weight(value, toolkit.wants_gradient(value) is not False)
    elif hasattr(value, "named_buffers") and not hasattr(value, "trainable_weights"):
        yield from _walk(toolkit, dict(value.named_parameters()), path, seen)
        for name, buffer in value.named_buffers():
            yield prefix + name, Weight(buffer, trainable=False, is_state=True)
    else:
        for key, member in _members(toolkit, value):
            for name, weight in _walk(toolkit, member, f"{prefix}{key}", seen):
                is_held_here = weight.tensor is member and type(value) in (dict, list)
                yield name, weight._replace(place=(value, key)) if is_held_here else weight


def _members(toolkit: Toolkit, value: Any) -> Iterable[tuple[Any, Any]]:
    if hasattr(value, "trainable_weights"):  # a Keras layer or model
        return enumerate(value.weights)
    if type(value) not in (dict, list, tuple) and (parts := toolkit.parts(value)) is not None:
        return parts
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | Iterator | type({}.values())):
        return enumerate(value)
    if isinstance(value, type) or inspect.ismodule(value) or inspect.isroutine(value):
        return ()
    return getattr(value, "__dict__", {}).items()


def arrays_in(value: Any) -> Iterator[Any]:
    """Whatever has a shape, in a batch or in a step's outputs."""
    if hasattr(value, "shape"):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from arrays_in(member)
