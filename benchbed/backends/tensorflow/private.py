"""Every use of TensorFlow's private API. A test fails when one goes.

Each import is made where it is used, since training must not depend on any.
"""

import _thread
from contextlib import suppress
from typing import Any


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


def free_iterators_in_background() -> None:
    """Freeing an iterator of `tf.data` stops its tuning thread, which may miss the signal and sleep
    for up to a minute. A process that is paused between turns meets that race far more often than a
    plain one, and waits longer."""
    from tensorflow.python.data.ops.iterator_ops import OwnedIterator

    def hand_over(iterator: Any) -> None:
        with suppress(RuntimeError):  # Python is shutting down
            _thread.start_new_thread(list.clear, ([vars(iterator).pop("_iterator_resource", 0)],))

    OwnedIterator.__del__ = hand_over
