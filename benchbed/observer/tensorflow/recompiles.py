"""Finds the cause of each tracing of a `tf.function`."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import tensorflow as tf

from benchbed.observer.patches import Patches
from benchbed.observer.recompiles import Argument, Compilations
from benchbed.observer.tensorflow.private import tracing_function


@cache
def compilations() -> Compilations:
    """Those from the first call on."""
    found = Compilations()

    def trace(original: Callable, function_type: Any, *others: Any) -> Any:
        if not tf.inside_function():
            options = others[-1]
            parameters = function_type.parameters.items()
            arguments = {name: _assumption(one.type_constraint) for name, one in parameters}
            found.note(inspect.unwrap(options.python_function), options.name, arguments)
        return original(function_type, *others)

    Patches().wrap(*tracing_function(), trace)
    return found


def _assumption(kind: Any) -> Argument:
    if isinstance(getattr(kind, "value", None), int | float):
        return Argument("number", kind.value)
    text = repr(kind)
    return Argument("shape" if "TensorSpec" in text else "object", text)
