"""Finds the weights and the batch among a call's arguments, and the loss in its result."""

from collections.abc import Sequence
from typing import Any

import jax

from benchbed.observer.jax.events import Call
from benchbed.observer.jax.gradients import Gradient, name_of


def leaves_of(call: Call) -> list[Any]:
    return jax.tree.leaves((call.arguments, call.keywords))


def weight_places(call: Call, gradients: Sequence[Gradient]) -> dict[str, int]:
    """For each weight's name, the place among the call's leaves of the array most like it.

    An optimiser's moments have the same shapes and names, so Optax's come last.
    """
    inputs = (call.arguments, call.keywords)
    moments = {id(leaf) for part in _optax_states(inputs) for leaf in jax.tree.leaves(part)}
    by_shape: dict[tuple, list[tuple[int, str, bool]]] = {}
    for place, (path, leaf) in enumerate(jax.tree.leaves_with_path(inputs)):
        if "float" in str(getattr(leaf, "dtype", "")):
            shape = leaf.shape[1:] if call.kind == "pmap" else leaf.shape
            by_shape.setdefault(shape, []).append((place, name_of(path), id(leaf) in moments))

    places: dict[str, int] = {}
    for number, gradient in enumerate(gradients):
        for name, shape in zip(gradient.names, gradient.shapes, strict=True):
            if alike := by_shape.get(shape):
                best = min(alike, key=lambda one: (one[2], not one[1].endswith(name), one[0]))
                alike.remove(best)
                name = name.removesuffix(".value") or "weights"
                places[f"{number}.{name}" if name in places else name] = best[0]
    return places


def _optax_states(tree: Any) -> list[Any]:
    def is_state(node: Any) -> bool:
        return type(node).__module__.startswith("optax")

    return list(filter(is_state, jax.tree.leaves(tree, is_leaf=is_state)))


def batch_place(call: Call, gradient: Gradient) -> int | None:
    """Of an array whose first axis is the batch, and so follows a short last one."""
    first_axis = 1 if call.kind == "pmap" else 0
    for place, leaf in enumerate(leaves_of(call)):
        shape = getattr(leaf, "shape", ())[first_axis:]
        if shape[:1] == (gradient.rows,) and shape not in gradient.shapes:
            return place
    return None


def loss_place(result: Any, has_value: bool) -> int | None:
    """Among the result's leaves: a number that is named so, or else the first one at the top."""
    unnamed = []
    for place, (path, leaf) in enumerate(jax.tree.leaves_with_path(result)):
        if getattr(leaf, "size", 0) == 1 and "float" in str(leaf.dtype):
            if name_of(path).lower().endswith("loss"):
                return place
            if all(isinstance(key, jax.tree_util.SequenceKey) for key in path):
                unnamed.append(place)
    return unnamed[0] if unnamed and has_value else None
