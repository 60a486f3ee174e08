"""Every use of TensorFlow's private API. A test fails when one goes.

Each import is made where it is used, since training must not depend on any.
"""

import inspect
from collections.abc import Callable
from typing import Any

from benchbed.observer.patches import Patches


def has_started() -> bool:
    """Whether TensorFlow has set up its devices. Any public way to ask would set them up."""
    from tensorflow.python.eager import context

    return bool(getattr(context.context_safe(), "_initialized", False))


def empty_profile() -> Any:
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    return XSpace()


def tracing_seconds() -> float:
    """Spent so far in building the graphs of `tf.function`s."""
    from tensorflow.python.eager.polymorphic_function import tracing_compilation

    return tracing_compilation._graph_building_time_counter.get_cell().value() / 1e6


def uses_onednn() -> bool:
    from tensorflow.python.util import _pywrap_util_port

    return _pywrap_util_port.IsMklEnabled()


def global_seed() -> int | None:
    from tensorflow.python.eager import context

    return context.global_seed()


def watch_tracing(note: Callable[[Any, str, dict[str, Any]], None]) -> None:
    """`note` is given each function that is traced, its name, and the type of each argument."""
    from tensorflow.python.eager.polymorphic_function import tracing_compilation
    from tensorflow.python.framework import ops

    def trace(original: Callable, function_type: Any, *others: Any) -> Any:
        if not ops.inside_function():
            options = others[-1]
            types = {name: one.type_constraint for name, one in function_type.parameters.items()}
            note(inspect.unwrap(options.python_function), options.name, types)
        return original(function_type, *others)

    Patches().wrap(tracing_compilation, "_create_concrete_function", trace)
