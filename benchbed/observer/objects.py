"""Finds the program's objects of a kind, where no event has shown them."""

import gc
from typing import Any


def instances(kind: type | tuple[type, ...]) -> list[Any]:
    # By the type alone, since `isinstance` wakes lazy objects up.
    return [one for one in gc.get_objects() if issubclass(type(one), kind)]
