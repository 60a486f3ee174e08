"""What one call of a gradient shows of the training: its weights, and its batch."""

import functools
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax

from benchbed.observer.batches import shared_rows
from benchbed.observer.jax.events import Call

SEVERAL_TIMES = "one call of its compiled function takes several gradients of the same weights"
_NO_BATCH = "no batch of data was seen on its way to the loss"
_REPEATING = ("/jax/_src/lax/control_flow/loops.py", "/jax/_src/interpreters/batching.py")
_WRAPPED = ("func", "f", "__wrapped__", "__func__")  # where a callable keeps the one that it calls

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Gradient:
    """It holds no array, since those of a trace must not outlive it."""

    structure: Any  # of the weights
    names: tuple[str, ...]
    shapes: tuple[Shape, ...]
    rows: int | str  # the samples, or why they are not known
    has_value: bool

    @property
    def is_one_array(self) -> bool:
        """Such a gradient may be that of the inputs, as for an adversarial example."""
        return jax.tree_util.treedef_is_leaf(self.structure)


def describe(call: Call, is_traced: bool, earlier: dict[Any, tuple[str, ...]]) -> Gradient:
    """`earlier` keeps the names for each structure, which are slow to make."""
    numbers = call.options.get("argnums", 0)
    positions = [numbers] if isinstance(numbers, int) else list(numbers)
    chosen = [call.arguments[at] for at in positions]
    weights = chosen[0] if len(chosen) == 1 else chosen
    leaves, structure = jax.tree.flatten(weights)
    if structure not in earlier:
        earlier[structure] = tuple(name_of(path) for path, _ in jax.tree.leaves_with_path(weights))
    shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
    others = [one for at, one in enumerate(call.arguments) if at not in positions]
    rows = _rows([*others, *call.keywords.values()], call.function, set(shapes))
    if is_traced and _is_repeated():
        rows = SEVERAL_TIMES
    return Gradient(structure, earlier[structure], shapes, rows, call.kind == "value_and_grad")


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_repeated() -> bool:
    """Whether the code is being traced for a loop or for `vmap`."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(file.endswith(_REPEATING) for file in files)


def _rows(arguments: list[Any], function: Any, weight_shapes: set[Shape]) -> int | str:
    """The data may be given to the loss function, or be in its closure, or be global."""
    like_weights: list[int] = []
    for values in _sources(arguments, function):
        # A value is taken for data if its arrays agree on their first axis. A model's do not.
        candidates = [shapes for value in values if shared_rows(shapes := _shapes_in(value))]
        unlike_weights = [shapes for shapes in candidates if not set(shapes) <= weight_shapes]
        lengths = sorted({shapes[0][0] for shapes in unlike_weights})
        if len(lengths) > 1:
            return f"its loss gets arrays of different lengths ({lengths[0]:,} and {lengths[-1]:,})"
        if lengths:
            return lengths[0]
        like_weights += [shapes[0][0] for shapes in candidates if len(shapes) == 1]
    # Inputs and targets may have a weight's shape by chance. Two that agree are still a batch.
    return like_weights[0] if len(like_weights) > 1 == len(set(like_weights)) else _NO_BATCH


def _sources(arguments: list[Any], function: Any) -> Iterator[list[Any]]:
    while not hasattr(function, "__code__") or hasattr(function, "__wrapped__"):
        if isinstance(function, functools.partial):
            arguments = [*arguments, *function.args, *function.keywords.values()]
        inner = [getattr(function, name) for name in _WRAPPED if hasattr(function, name)]
        if not inner:
            break
        function = inner[0]
    yield arguments
    if code := getattr(function, "__code__", None):
        yield [_content(cell) for cell in function.__closure__ or ()]
        yield [function.__globals__.get(name) for name in code.co_names]


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _shapes_in(value: Any) -> list[Shape]:
    """Without scalars and random keys."""
    shapes = []
    for leaf in jax.tree.leaves(value):
        if isinstance(shape := getattr(leaf, "shape", None), tuple) and shape:
            dtype = str(getattr(leaf, "dtype", ""))
            if not (dtype.startswith("key") or (dtype == "uint32" and shape[-1] == 2)):
                shapes.append(shape)
    return shapes
