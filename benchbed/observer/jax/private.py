"""The observer's uses of JAX's private API. A test fails when one goes."""

import inspect
import sys
import traceback
from typing import Any

import jax

from benchbed.observer.recompiles import Argument


def call_being_compiled() -> tuple[Any, dict[str, Argument]]:
    """The innermost function that has missed JAX's cache, and what its program assumes."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "cache_miss" and "jit_info" in frame.f_locals:
            seen = frame.f_locals
            info = seen["jit_info"]
            given = {**dict(enumerate(seen["args"])), **seen["kwargs"]}
            static = {*info.static_argnums, *info.static_argnames}
            names = _parameter_names(seen["fun"])
            arguments = {}
            for key, value in given.items():
                arguments[names.get(key, str(key))] = _assumption(value, key in static)
            return seen["fun"], arguments
    return None, {}


def _parameter_names(function: Any) -> dict[Any, str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    return dict(enumerate(one.name for one in parameters if one.kind < one.VAR_POSITIONAL))


def _assumption(value: Any, is_static: bool) -> Argument:
    if not is_static:
        return Argument("shape", [getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(value)])
    if isinstance(value, int | float):
        return Argument("number", value)
    return Argument("object", hash(value))
