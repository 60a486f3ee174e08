"""Reads the sizes in a batch, to find the one that is its number of samples."""

import dataclasses
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any, Literal, NamedTuple

_MEMBERS_READ = 16  # of a long list, whose other members are taken to be alike
_DEEPEST = 6


class _Attribute(NamedTuple):
    name: str


class Place(NamedTuple):
    """Where a size is found in a batch: the keys that lead to an array or a list, and which of
    its sizes is meant. A time-major array has its samples along the second axis."""

    keys: tuple[Any, ...]
    size: Literal["first axis", "second axis", "length"]

    def read(self, batch: Any) -> int:
        for key in self.keys:
            batch = getattr(batch, key.name) if type(key) is _Attribute else batch[key]
        if self.size == "length":
            return len(batch)
        return batch.shape[0 if self.size == "first axis" else 1]


def sizes_in(batch: Any) -> dict[Place, int]:
    """Every size that could be the batch's number of samples."""
    sizes = {}
    for keys, value in _walk(batch):
        if shape := _shape_of(value):
            sizes[Place(keys, "first axis")] = shape[0]
            # The second axis of a matrix of floats holds its features.
            if len(shape) > 2 or (len(shape) == 2 and "int" in str(getattr(value, "dtype", ""))):
                sizes[Place(keys, "second axis")] = shape[1]
        elif _could_list_samples(value):
            sizes[Place(keys, "length")] = len(value)
    return sizes


def shared_first_axis(batch: Any) -> int | None:
    """The size of the first axis, if all the batch's arrays agree on it."""
    lengths = {shape[0] for shape in _shapes(batch)}
    return lengths.pop() if len(lengths) == 1 else None


def shares_second_axis(batch: Any) -> bool:
    """Whether the second axis could hold the samples as well as the first."""
    return len({shape[1:2] for shape in _shapes(batch)}) == 1


def could_be_micro_batches(batch: Any) -> bool:
    """Whether the batch holds several parts of the same shapes, as with gradient accumulation."""
    for _, value in _walk(batch):
        if not isinstance(value, list | tuple) or len(value) < 2:
            continue
        is_input_and_target = isinstance(value, tuple) and len(value) == 2 and _shape_of(value[0])
        if is_input_and_target:
            continue
        # Padding can give micro-batches different lengths, so only their first axes must match.
        layouts = {_layout(member) for member in value[:_MEMBERS_READ]}
        if len(layouts) == 1 and layouts != {()}:
            return True
    return False


def describe(batch: Any) -> str:
    """The shapes of the batch's arrays, such as `(35, 16), (560,)`."""
    shapes = [str(shape) for shape in _shapes(batch)]
    if len(shapes) > 4:
        return f"{', '.join(shapes[:3])} and {len(shapes) - 3} more"
    return ", ".join(shapes)


def _layout(part: Any) -> tuple:
    """The first axis, the number of axes and the type of each array. A single array has its whole
    shape compared, since a loader gives inputs and targets in a list too."""
    if shape := _shape_of(part):
        return (shape, str(getattr(part, "dtype", "")))
    return tuple((shape[0], len(shape)) for shape in _shapes(part))


def _could_list_samples(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    kinds = {(type(member), len(_shape_of(member))) for member in value[:_MEMBERS_READ]}
    is_pair_of_indices = isinstance(value, tuple) and isinstance(value[0], Number)
    return len(kinds) == 1 and not is_pair_of_indices


def _shapes(batch: Any) -> list[tuple[int, ...]]:
    return [shape for _, value in _walk(batch) if (shape := _shape_of(value))]


def _shape_of(value: Any) -> tuple[int, ...]:
    """Empty for a scalar and for what is no array. A ragged axis has the size 0."""
    try:
        return tuple(int(size or 0) for size in value.shape)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return ()


def _walk(value: Any, keys: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    yield keys, value
    if len(keys) < _DEEPEST and not hasattr(value, "shape"):
        for key, member in _members(value):
            yield from _walk(member, (*keys, key))


def _members(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value[:_MEMBERS_READ]))
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    elif not callable(value):
        names = list(getattr(value, "__dict__", ()))
    else:
        names = []
    return [(_Attribute(name), getattr(value, name, None)) for name in names]
