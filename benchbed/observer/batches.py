"""Reads the size of a batch from its tensors, where the evidence is clear."""

from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

_MEMBERS_READ = 16  # of a list. A longer one holds samples, not the parts of a batch
_data_sets: WeakValueDictionary[int, Any] = WeakValueDictionary()


def shapes_in(value: Any) -> list[tuple]:
    """Of the tensors and arrays in nested lists, tuples and dicts."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [shape for member in value[:_MEMBERS_READ] for shape in shapes_in(member)]
    shape = getattr(value, "shape", None) if hasattr(value, "dtype") else None
    has_rank = shape is not None and getattr(shape, "rank", 0) is not None
    return [tuple(shape)] if has_rank else []  # type: ignore[arg-type]


def shared_rows(shapes: Iterable[tuple]) -> int | None:
    """The length of the first axis, if it is the same in all but the scalars."""
    lengths = {shape[0] for shape in shapes if shape}
    return lengths.pop() if len(lengths) == 1 else None


def rows_in(batch: Any) -> int | None:
    return shared_rows(shapes_in(batch))


def is_new(data_set: Any) -> bool:
    """Whether it is asked about for the first time. A plain list cannot be followed."""
    if id(data_set) in _data_sets:
        return False
    try:
        _data_sets[id(data_set)] = data_set
    except TypeError:
        return False
    return True
